package testsoak_test

import (
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// A link passes TCP connections on to a server, until it is told to do worse.
type link struct {
	listener net.Listener
	// flow is locked to stall every connection, new ones too.
	flow   sync.RWMutex
	isSlow atomic.Bool
	// cutIn, if it is positive, is the number of bytes after which a connection is cut.
	cutIn atomic.Int64
	open  sync.Map // of net.Conn
}

func newLink(t *testing.T, upstream string) *link {
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	l := &link{listener: listener}
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			server, err := new(net.Dialer).DialContext(t.Context(), "tcp", upstream)
			if err != nil {
				_ = client.Close()
				continue
			}
			go l.carry(client, server)
			go l.carry(server, client)
		}
	}()
	t.Cleanup(func() {
		_ = listener.Close()
		l.cut()
	})
	return l
}

func (l *link) carry(from, to net.Conn) {
	l.open.Store(from, nil)
	defer l.open.Delete(from)
	defer func() { _, _ = from.Close(), to.Close() }()
	for buffer := make([]byte, 16<<10); ; {
		n, err := from.Read(buffer)
		l.flow.RLock()
		l.flow.RUnlock() //nolint:staticcheck // It only waits.
		if l.isSlow.Load() {
			<-time.After(20*time.Millisecond + time.Duration(n)*time.Second/200_000)
		}
		if left := l.cutIn.Load(); left > 0 && l.cutIn.Add(-int64(n)) <= 0 {
			_, _ = to.Write(buffer[:min(int64(n), left)])
			return
		}
		if _, writeErr := to.Write(buffer[:n]); err != nil || writeErr != nil {
			return
		}
	}
}

// cut ends every connection, and drops what is on its way.
func (l *link) cut() {
	for conn := range l.open.Range {
		_ = conn.(net.Conn).Close()
	}
}
