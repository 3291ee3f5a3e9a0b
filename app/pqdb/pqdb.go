// Package pqdb opens the pool that app.Run uses, on lib/pq. A program that embeds the service may use it too:
//
//	db, err := pqdb.Open(url, pqdb.Options{Primary: true})
//	svc, err := service.New(service.Config{Name: "billing", Modules: modules, DB: db, BrokerURL: brokerURL})
//
// A service works on any pool. This one finds the primary among the URL's hosts, has a deadline on each call, notices
// a pooler, and can get a fresh password at each connect. It is also faster, since it keeps its statements prepared.
package pqdb

import (
	"context"
	"database/sql"
	"fmt"
	"net"
	"time"

	"github.com/lib/pq"

	"example.com/millrace/internal/connect"
)

// Options shape a pool.
type Options = connect.Options

// Open returns a pool, which the caller closes. It does not connect.
func Open(url string, o Options) (*sql.DB, error) { return connect.Open(url, o, open) }

func open(ctx context.Context, host connect.Host) (connect.Conn, error) {
	connector, err := pq.NewConnectorConfig(host.Config)
	if err != nil {
		return nil, err
	}
	connector.Dialer(dialer(host.Dial))
	opened, err := connector.Connect(ctx)
	if err != nil {
		return nil, err
	}
	inner, ok := opened.(pqConn)
	if !ok {
		opened.Close()
		return nil, fmt.Errorf("the connection of this version of lib/pq, %T, lacks a method; use the version that Millrace's go.mod names", opened)
	}
	pq.SetNoticeHandler(opened, func(notice *pq.Error) { host.Notice(string(notice.Code), notice.File, notice.Routine) })
	return &conn{pqConn: inner, shared: host.Shared, prepared: map[string]pqStmt{}}, nil
}

// dialer has the methods that lib/pq wants. It calls only DialContext.
type dialer func(ctx context.Context, network, address string) (net.Conn, error)

func (d dialer) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	return d(ctx, network, address)
}

func (d dialer) Dial(network, address string) (net.Conn, error) {
	return d(context.Background(), network, address)
}

func (d dialer) DialTimeout(network, address string, timeout time.Duration) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	return d(ctx, network, address)
}
