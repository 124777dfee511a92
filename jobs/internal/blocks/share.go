package blocks

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/couchflow/couchflow/internal/protocol/httpx"
	"github.com/couchflow/couchflow/jobs/driver"
)

// SharedPoolSize is the default of pool_max for a pool that jobs can share.
const SharedPoolSize = 12

// DigestFiles returns text that changes with the contents of the files. As part of the key of
// a shared resource, it gives new connections to a job that starts after a certificate was replaced.
func DigestFiles(paths ...string) string {
	sum := sha256.New()
	for _, path := range paths {
		content, _ := os.ReadFile(path) // An unreadable file is reported where it is used.
		_, _ = fmt.Fprintf(sum, "%q", content)
	}
	return fmt.Sprintf("%x", sum.Sum(nil))
}

// A poolOwner is a SQL sink whose Config is C.
type poolOwner[S, C any] interface {
	io.Closer
	OnSamePool(C) (S, error)
}

// ShareSink returns a sink for cfg on the pool with the given key. If no job has that pool, it is that of
// the sink which open returns. The caller must call release in place of the sink's Close.
func ShareSink[S poolOwner[S, C], C any](env driver.Env, key string, cfg C, open func(C) (S, error)) (sink S, release func() error, err error) {
	owner, releasePool, err := driver.Share(env, key, func() (S, error) { return open(cfg) })
	if err != nil {
		return sink, nil, err
	}
	sink, err = owner.OnSamePool(cfg)
	if err != nil {
		return sink, nil, errors.Join(err, releasePool())
	}
	return sink, func() error { return errors.Join(sink.Close(), releasePool()) }, nil
}

// TransportKey returns the key for [ShareTransport] of a transport that is used for
// one purpose, with these settings, to reach the server in address.
func (t TLS) TransportKey(purpose, address string) string {
	server := ""
	if u, err := httpx.ParseURL(address); err == nil {
		server = u.Scheme + "://" + u.Host
	}
	return fmt.Sprintf("%q %q %t %s", purpose, server, t.AcceptSelfSigned, DigestFiles(t.CAFile, t.CertFile, t.KeyFile))
}

// ShareTransport returns the transport that other jobs use under the key, or else the given one.
// A transport holds no login but a client certificate, since each request has its own.
func ShareTransport(env driver.Env, key string, own httpx.Transport) (shared httpx.Transport, release func() error) {
	closer, release, _ := driver.Share(env, key, func() (transportCloser, error) { return transportCloser{own}, nil }) // Nothing here fails.
	return closer.Transport, release
}

type transportCloser struct{ httpx.Transport }

func (t transportCloser) Close() error {
	t.CloseIdleConnections()
	return nil
}
