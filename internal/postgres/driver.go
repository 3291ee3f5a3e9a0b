package postgres

import (
	"bufio"
	"net"
	"reflect"
)

// This file holds all that relies on lib/pq's private fields. The driver has no other way to tell or to do these things.

func privateField[Object any](object Object, name string) reflect.Value {
	field := reflect.ValueOf(object).Elem().FieldByName(name)
	return reflect.NewAt(field.Type(), field.Addr().UnsafePointer()).Elem()
}

// greetedBy returns the process id in the server's greeting. A pooler makes one up, since it has no session to name.
func greetedBy(c pqConn) int64 { return privateField(c, "pid").Int() }

// transactionStatus returns a function that says whether the server last reported an open transaction.
func transactionStatus(c pqConn) (isOpen func() bool) {
	const idle = 'I'
	status := privateField(c, "txnStatus")
	return func() bool { return status.Uint() != idle }
}

// nameOf returns the name under which the server has prepared a statement.
func nameOf(stmt pqStmt) string { return privateField(stmt, "name").String() }

// insertPipeline puts a pipeline between the driver and its stream, which is above any TLS.
func insertPipeline(c pqConn) *pipeline {
	stream := privateField(c, "c")
	p := &pipeline{Conn: stream.Interface().(net.Conn), replies: privateField(c, "buf").Interface().(*bufio.Reader)}
	stream.Set(reflect.ValueOf(p))
	return p
}
