package kafkakit

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/sasl"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/errs"
)

// This file keeps passwords and tokens off connections that others can read. It looks at
// each connection once that is made, since brokers advertise addresses of their own, a
// name can resolve to any machine, and a user's dialer may or may not add TLS.

type dialFunc = func(ctx context.Context, network, address string) (net.Conn, error)

// A cleartextError is the refusal to log in at a broker.
type cleartextError struct{ broker string }

func (e *cleartextError) Error() string {
	return fmt.Sprintf("the password or token was not sent to the broker %s, which is on another machine and is reached without TLS", e.broker)
}

func isCleartextRefusal(err error) bool {
	_, isRefusal := errors.AsType[*cleartextError](err)
	return isRefusal
}

// guardedDialer returns the dialer of a client with these options, changed to refuse the
// connections that would expose its login. It returns nil if no connection could.
func guardedDialer(options []kgo.Opt) (dialFunc, error) {
	// Only a client can tell what its options amount to. This one makes no request. The sink
	// overrides the two options that are added here, so the user's values must not fail it.
	overridden := []kgo.Opt{kgo.RequiredAcks(kgo.AllISRAcks()), kgo.ProducerBatchMaxBytes(1 << 10)}
	client, err := kgo.NewClient(slices.Concat(options, overridden)...)
	if err != nil {
		return nil, err
	}
	defer client.Close()
	hasTLS, _ := client.OptValue(kgo.DialTLS).(bool)
	mechanisms, _ := client.OptValue(kgo.SASL).([]sasl.Mechanism)
	if hasTLS || !slices.ContainsFunc(mechanisms, sendsSecret) {
		return nil, nil
	}

	dial := client.OptValue(kgo.Dialer).(dialFunc)
	return func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := dial(ctx, network, address)
		if err != nil {
			return nil, err
		}
		if !isEncrypted(conn) && !isLocal(conn.RemoteAddr()) {
			_ = conn.Close() // Nothing was written.
			return nil, &cleartextError{broker: address}
		}
		return conn, nil
	}, nil
}

// sendsSecret reports whether a mechanism sends the password or token itself. SCRAM sends only a proof.
func sendsSecret(mechanism sasl.Mechanism) bool {
	return mechanism.Name() == "PLAIN" || mechanism.Name() == "OAUTHBEARER"
}

func isEncrypted(conn net.Conn) bool {
	_, hasTLS := conn.(interface{ ConnectionState() tls.ConnectionState })
	return hasTLS
}

func isLocal(peer net.Addr) bool {
	if peer == nil {
		return false
	}
	address, err := netip.ParseAddrPort(peer.String())
	return peer.Network() == "unix" || err == nil && address.Addr().IsLoopback()
}

// checkAdvertised returns the refusal, if any, to log in at one of the brokers. The client
// would meet it only when it needs that broker, and then retry in silence for a while.
func (t *Topic) checkAdvertised(ctx context.Context, brokers []kmsg.MetadataResponseBroker) error {
	if t.guardedDial == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, dueCheckTimeout)
	defer cancel()
	for _, broker := range brokers {
		conn, err := t.guardedDial(ctx, "tcp", net.JoinHostPort(broker.Host, strconv.Itoa(int(broker.Port))))
		if isCleartextRefusal(err) {
			return err
		}
		if err == nil { // A broker that is down is left for the work itself to report.
			_ = conn.Close()
		}
	}
	return nil
}

func (t *Topic) refusedCleartext(ctx context.Context, refusal *cleartextError) error {
	option := errs.SettingName(errs.WithinField(ctx, t.component), "AllowCleartextLogin")
	return couchflow.Fatal(fmt.Errorf("%w; turn on TLS, or set %s if you trust the network", refusal, option))
}
