package testkafka

import (
	"context"
	"net"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// DistantHost is the name that the brokers of a [Distant] cluster advertise.
const DistantHost = "broker.invalid"

// A Distant is a fake cluster whose brokers claim to be on another machine. It listens on
// loopback like any other, so every client of it must use Dial.
type Distant struct {
	Topic string
	// Local is an address of the cluster on loopback, and Advertised is the one that it gives out.
	Local, Advertised string
	// Logins counts the SASL messages that have arrived.
	Logins atomic.Int32
}

// NewDistant returns a cluster of one broker, with an empty topic.
func NewDistant(t testing.TB, options ...kfake.Opt) *Distant {
	d := &Distant{Topic: "orders"}
	listen := func(network, _ string) (net.Listener, error) {
		listener, err := net.Listen(network, "127.0.0.1:0")
		if err != nil {
			return nil, err
		}
		d.Local = listener.Addr().String()
		_, port, _ := net.SplitHostPort(d.Local)
		d.Advertised = net.JoinHostPort(DistantHost, port)
		return renamedListener{listener, address(d.Advertised)}, nil
	}
	cluster, err := kfake.NewCluster(append(options, kfake.NumBrokers(1), kfake.ListenFn(listen))...)
	require.NoError(t, err)
	t.Cleanup(cluster.Close)
	require.NoError(t, cluster.CreateTopic(d.Topic, 1, keepingAllRecords()))
	cluster.ControlKey(kmsg.SASLAuthenticate.Int16(), func(kmsg.Request) (kmsg.Response, error, bool) {
		cluster.KeepControl()
		d.Logins.Add(1)
		return nil, nil, false
	})
	return d
}

// Dial always connects to the cluster on loopback. For any address but Local, the
// connection reports a peer on another machine.
func (d *Distant) Dial(ctx context.Context, network, to string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, network, d.Local)
	if err != nil || to == d.Local {
		return conn, err
	}
	return renamedConn{conn, "192.0.2.1:9092"}, nil
}

type address string

func (address) Network() string  { return "tcp" }
func (a address) String() string { return string(a) }

type renamedListener struct {
	net.Listener
	advertised address
}

func (l renamedListener) Addr() net.Addr { return l.advertised }

type renamedConn struct {
	net.Conn
	peer address
}

func (c renamedConn) RemoteAddr() net.Addr { return c.peer }
