package testenv

import (
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// A Link is a TCP proxy that can stall, slow down or cut its connections.
type Link struct {
	listener net.Listener
	// Flow is locked to stall every connection, new ones too.
	Flow sync.RWMutex
	// IsSlow delays and throttles every connection.
	IsSlow atomic.Bool
	// isDown is set while connections are closed as soon as they are made.
	isDown atomic.Bool
	// CutIn, if it is positive, is the number of bytes after which a connection is cut.
	CutIn atomic.Int64
	// StallAt, if it is set, is called with each chunk of bytes. The connection stalls until it returns.
	StallAt atomic.Pointer[func([]byte)]
	open    sync.Map // of net.Conn

	mu                sync.Mutex
	connections, peak int
}

// NewLink starts a link to upstream, which is a host and port.
func NewLink(t testing.TB, upstream string) *Link {
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	l := &Link{listener: listener}
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			if l.isDown.Load() {
				_ = client.Close()
				continue
			}
			server, err := new(net.Dialer).DialContext(t.Context(), "tcp", upstream)
			if err != nil {
				_ = client.Close()
				continue
			}
			l.count(1)
			go func() {
				l.forward(client, server)
				l.count(-1)
			}()
			go l.forward(server, client)
		}
	}()
	t.Cleanup(func() {
		_ = listener.Close()
		l.Cut()
	})
	return l
}

func (l *Link) forward(from, to net.Conn) {
	l.open.Store(from, nil)
	defer l.open.Delete(from)
	defer func() { _ = from.Close() }()
	defer func() { _ = to.Close() }()
	buffer := make([]byte, 16<<10)
	for {
		n, err := from.Read(buffer)
		if stall := l.StallAt.Load(); stall != nil {
			(*stall)(buffer[:n])
		}
		l.Flow.RLock()
		l.Flow.RUnlock() //nolint:staticcheck // It only waits.
		if l.IsSlow.Load() {
			<-time.After(20*time.Millisecond + time.Duration(n)*time.Second/200_000)
		}
		if left := l.CutIn.Load(); left > 0 && l.CutIn.Add(-int64(n)) <= 0 {
			_, _ = to.Write(buffer[:min(int64(n), left)])
			return
		}
		if _, writeErr := to.Write(buffer[:n]); err != nil || writeErr != nil {
			return
		}
	}
}

func (l *Link) count(change int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.connections += change
	l.peak = max(l.peak, l.connections)
}

// Connections returns the number of open connections.
func (l *Link) Connections() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.connections
}

// Peak returns the most connections that have been open at once.
func (l *Link) Peak() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.peak
}

// Cut ends every connection, and drops what is on its way.
func (l *Link) Cut() {
	for conn := range l.open.Range {
		_ = conn.(net.Conn).Close()
	}
}

// CutOff ends every connection, and lets no new one through until restore is called.
func (l *Link) CutOff() (restore func()) {
	l.isDown.Store(true)
	l.Cut()
	return func() { l.isDown.Store(false) }
}

// Address returns the host and port on which the link listens.
func (l *Link) Address() string { return l.listener.Addr().String() }

// Through returns a link to the server of a URL, and the URL that leads through it.
func Through(t testing.TB, address string) (*Link, string) {
	u := parseURL(t, address)
	l := NewLink(t, u.Host)
	u.Host = l.Address()
	return l, u.String()
}
