package oracle

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	ora "github.com/sijms/go-ora/v2"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
)

var _ driverConn = (*ora.Connection)(nil)

// silentServer returns the address of a listener that reads everything and answers nothing.
func silentServer(t *testing.T) string {
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, listener.Close()) })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			context.AfterFunc(t.Context(), func() { _ = conn.Close() })
			go func() { _, _ = io.Copy(io.Discard, conn) }()
		}
	}()
	return listener.Addr().String()
}

// A stalling driver logs in at once. From the first statement that contains stallAt, and when
// it logs off, it reads its socket as go-ora does: without regard to any context.
type stalling struct {
	*fake
	address, stallAt string
	conn             net.Conn
}

func (s stalling) Connect(ctx context.Context) (driver.Conn, error) {
	var err error
	s.conn, err = dialer{}.DialContext(ctx, "tcp", s.address)
	return s, err
}

func (s stalling) awaitReply() error {
	_, err := s.conn.Read(make([]byte, 1))
	return err
}

func (s stalling) ExecContext(ctx context.Context, query string, args []driver.NamedValue) (driver.Result, error) {
	if strings.Contains(query, s.stallAt) {
		return nil, s.awaitReply()
	}
	return s.fake.ExecContext(ctx, query, args)
}

func (s stalling) QueryContext(ctx context.Context, query string, args []driver.NamedValue) (driver.Rows, error) {
	if strings.Contains(query, s.stallAt) {
		return nil, s.awaitReply()
	}
	return s.fake.QueryContext(ctx, query, args)
}

func (s stalling) Close() error {
	_ = s.awaitReply()
	return nil
}

func (s stalling) BeginTx(context.Context, driver.TxOptions) (driver.Tx, error) { return s.fake, nil }
func (stalling) PrepareContext(context.Context, string) (driver.Stmt, error) {
	return nil, driver.ErrSkip
}
func (stalling) Ping(context.Context) error         { return nil }
func (stalling) ResetSession(context.Context) error { return nil }

// resultOf returns the result of a call, which must return by itself.
func resultOf(t *testing.T, call func() error) error {
	result := make(chan error, 1)
	go func() { result <- call() }()
	select {
	case err := <-result:
		return err
	case <-time.After(30 * time.Second):
		t.Fatal("the call is still waiting for the server")
		return nil
	}
}

func requireWriteTimesOut(t *testing.T, sink *Sink) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	err := resultOf(t, func() error { return sink.Write(ctx, couchflow.Batch{Changes: []couchflow.Change{change("a", "")}}) })
	require.ErrorIs(t, err, context.DeadlineExceeded)
	require.Equal(t, couchflow.ClassTransient, couchflow.ClassOf(err))
	require.Zero(t, sink.DB().Stats().OpenConnections)
}

func TestAServerThatStopsAnsweringTimesOut(t *testing.T) {
	t.Parallel()
	open := func(t *testing.T, stallAt string) *Sink {
		server := documentsServer()
		server.t = t
		sink, err := New(Config{DB: sql.OpenDB(connector{stalling{fake: server, address: silentServer(t), stallAt: stallAt}})})
		require.NoError(t, err)
		return sink
	}
	for _, stallAt := range []string{"all_tab_cols", "MERGE", "COMMIT"} {
		t.Run("at "+stallAt, func(t *testing.T) {
			t.Parallel()
			requireWriteTimesOut(t, open(t, stallAt))
		})
	}
	t.Run("at logoff", func(t *testing.T) {
		t.Parallel()
		sink := open(t, "no statement")
		require.NoError(t, sink.Check(t.Context()))
		require.NoError(t, resultOf(t, sink.DB().Close))
	})
}

func TestTheRealDriverDialsThroughTheSocket(t *testing.T) {
	t.Parallel()
	opened, err := newConnector("oracle://u:p@" + silentServer(t) + "/service?TIMEOUT=1")
	require.NoError(t, err)
	s := &socket{}
	_, err = opened.(connector).Connector.Connect(context.WithValue(t.Context(), socketKey{}, s))
	require.True(t, needsReconnect(err), "a read that timed out: %v", err)
	require.NotNil(t, s.current.Load())
	s.close()
}
