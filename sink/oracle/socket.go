package oracle

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"fmt"
	"net"
	"sync/atomic"
	"time"
)

// When a context ends, go-ora asks the server to stop and keeps reading, so it never returns
// from a server that has stopped answering. The types here know each connection's socket,
// and close it to end the wait.

// gracePeriod is how long a server has to answer a request to stop, or to log off.
const gracePeriod = 2 * time.Second

// A socket is the network connection under a connection of the driver. A login may dial several times.
type socket struct {
	current atomic.Pointer[net.Conn]
	closed  atomic.Bool
}

func (s *socket) close() {
	s.closed.Store(true)
	if conn := s.current.Load(); conn != nil {
		_ = (*conn).Close()
	}
}

// closeAfter closes the socket gracePeriod after ctx ends, unless stop is called first.
func (s *socket) closeAfter(ctx context.Context) (stop func()) {
	stopped := make(chan struct{})
	cancel := context.AfterFunc(ctx, func() {
		select {
		case <-stopped:
		case <-time.After(gracePeriod):
			s.close()
		}
	})
	return func() {
		cancel()
		close(stopped)
	}
}

// socketKey is the key of the *socket in the context of a login.
type socketKey struct{}

// A dialer records what it dials in the socket of the login.
type dialer struct{ timeout time.Duration }

func (d dialer) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	conn, err := (&net.Dialer{Timeout: d.timeout}).DialContext(ctx, network, address)
	if s, ok := ctx.Value(socketKey{}).(*socket); ok && err == nil {
		s.current.Store(&conn)
	}
	return conn, err
}

// A connector wraps a driver's connector that uses a [dialer].
type connector struct{ driver.Connector }

func (c connector) Connect(ctx context.Context) (driver.Conn, error) {
	s := &socket{}
	stop := s.closeAfter(ctx)
	defer stop()
	opened, err := c.Connector.Connect(context.WithValue(ctx, socketKey{}, s))
	if err != nil {
		s.close() // The driver leaves it open after a failed login.
		return nil, err
	}
	conn, ok := opened.(driverConn)
	if !ok {
		s.close()
		return nil, fmt.Errorf("the driver's connection, a %T, lacks methods that the sink needs", opened)
	}
	return &connection{driverConn: conn, socket: s}, nil
}

// driverConn has the methods of go-ora's connection that database/sql looks for.
type driverConn interface {
	driver.Conn
	driver.ConnBeginTx
	driver.ConnPrepareContext
	driver.ExecerContext
	driver.QueryerContext
	driver.NamedValueChecker
	driver.Pinger
	driver.SessionResetter
}

// A connection is a connection of the driver, with its socket.
type connection struct {
	driverConn
	socket *socket
}

// IsValid keeps a connection whose socket was closed from returning to the pool.
func (c *connection) IsValid() bool { return !c.socket.closed.Load() }

// Close logs off, and waits for the answer no longer than gracePeriod.
func (c *connection) Close() error {
	timer := time.AfterFunc(gracePeriod, c.socket.close)
	defer timer.Stop()
	return c.driverConn.Close()
}

// watch implements [sqlsink.Handle.Watch]. It can do nothing for a handle that the caller opened.
func watch(ctx context.Context, conn *sql.Conn) (stop func()) {
	stop = func() {}
	_ = conn.Raw(func(raw any) error { // If conn is closed, its next call says so.
		if ours, ok := raw.(*connection); ok {
			stop = ours.socket.closeAfter(ctx)
		}
		return nil
	})
	return stop
}
