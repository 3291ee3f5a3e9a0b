package postgres

import (
	"bufio"
	"context"
	"database/sql/driver"
	"encoding/binary"
	"fmt"
	"net"
)

type (
	beginLaterKey struct{}
	laterKey      struct{}
)

// BeginLater returns a context whose BEGIN, and each SET LOCAL that follows it at once, travels with the first statement.
func BeginLater(ctx context.Context) context.Context {
	return context.WithValue(ctx, beginLaterKey{}, true)
}

// Later returns a context in which a transaction's ExecContext does not wait for the server. The statement travels
// with the next one or with the commit, which then reports its error. It has no result. Give []byte only for a bytea.
func Later(ctx context.Context) context.Context { return context.WithValue(ctx, laterKey{}, true) }

// pipeline holds statements back, and sends them in front of the driver's next request. That saves their round trips.
//
// Sending several statements as one text would do that too, but their arguments would have to be
// in it, and the server writes a failed statement's text to its log. Here they stay arguments.
//
// There is no Sync message between the statements. So if one fails, the server skips the rest, the driver's too.
type pipeline struct {
	net.Conn
	replies *bufio.Reader // The driver reads from this as well.

	held     []byte // in the protocol's form
	expected []byte // the type of each reply to them
	begins   bool   // BEGIN is among them.
	failed   bool   // One has failed, and a pooler may have lost count of the requests.
}

// These are the types of the protocol's messages.
const (
	parse, parsed       = 'P', '1'
	bind, bound         = 'B', '2'
	execute, executed   = 'E', 'C'
	simpleQuery         = 'Q'
	syncPoint           = 'S'
	terminate           = 'X'
	serverError, notice = 'E', 'N'
)

// hold adds a statement, which is prepared under name unless that is empty. Its arguments must pass canHold.
func (p *pipeline) hold(query, name string, args []driver.NamedValue) {
	if name == "" {
		p.add(parse, parsed, func(body []byte) []byte { return append(body, "\x00"+query+"\x00\x00\x00"...) })
	}
	p.add(bind, bound, func(body []byte) []byte { return appendBinding(body, name, args) })
	p.add(execute, executed, func(body []byte) []byte { return append(body, 0, 0, 0, 0, 0) })
}

// add appends a message of the protocol: its type, its length and its body.
func (p *pipeline) add(kind, reply byte, appendBody func([]byte) []byte) {
	lengthAt := len(p.held) + 1
	p.held = appendBody(append(p.held, kind, 0, 0, 0, 0))
	binary.BigEndian.PutUint32(p.held[lengthAt:], uint32(len(p.held)-lengthAt))
	p.expected = append(p.expected, reply)
}

func appendBinding(body []byte, statement string, args []driver.NamedValue) []byte {
	const asText, asBinary = 0, 1
	body = append(body, "\x00"+statement+"\x00"...)
	body = binary.BigEndian.AppendUint16(body, uint16(len(args)))
	for _, arg := range args {
		if _, isBytes := arg.Value.([]byte); isBytes {
			body = binary.BigEndian.AppendUint16(body, asBinary)
		} else {
			body = binary.BigEndian.AppendUint16(body, asText)
		}
	}
	body = binary.BigEndian.AppendUint16(body, uint16(len(args)))
	for _, arg := range args {
		switch value := arg.Value.(type) {
		case []byte:
			body = append(binary.BigEndian.AppendUint32(body, uint32(len(value))), value...)
		case string:
			body = append(binary.BigEndian.AppendUint32(body, uint32(len(value))), value...)
		}
	}
	return append(body, 0, 0) // It names no formats for the result.
}

// canHold accepts the arguments that the core's statements have: strings, and bytes that are not NULL.
func canHold(args []driver.NamedValue) bool {
	for _, arg := range args {
		bytes, _ := arg.Value.([]byte)
		if _, isString := arg.Value.(string); !isString && bytes == nil {
			return false
		}
	}
	return true
}

// drop forgets what is held, and reports whether that was all of the transaction.
func (p *pipeline) drop() (neverBegan bool) {
	neverBegan = p.begins
	p.held, p.expected, p.begins = nil, nil, false
	return neverBegan
}

// Write sends the driver's request behind what is held, and reads the replies to that.
// It leaves an error for the driver to read, which takes it for its own.
func (p *pipeline) Write(request []byte) (int, error) {
	if len(p.held) == 0 || request[0] == terminate {
		return p.Conn.Write(request)
	}
	defer p.drop()
	if _, err := p.Conn.Write(append(p.held, request...)); err != nil {
		return len(request), err
	}
	for expected := p.expected; len(expected) > 0; {
		head, err := p.replies.Peek(5)
		switch {
		case err != nil:
			return len(request), err
		case head[0] == serverError:
			return len(request), p.fail(request)
		case head[0] == expected[0]:
			expected = expected[1:]
		case head[0] != notice:
			p.failed = true
			return len(request), fmt.Errorf("%w: the reply %q is out of turn", driver.ErrBadConn, head[0])
		}
		if _, err := p.replies.Discard(1 + int(binary.BigEndian.Uint32(head[1:]))); err != nil {
			return len(request), err
		}
	}
	return len(request), nil
}

// fail ends the server's skipping, if the driver's request has no Sync message of its own.
func (p *pipeline) fail(request []byte) (err error) {
	p.failed = true
	if request[0] == simpleQuery {
		_, err = p.Conn.Write([]byte{syncPoint, 0, 0, 0, 4})
	}
	return err
}
