package config

import (
	"io"
	"net/http"
	"sync"

	"github.com/couchflow/couchflow/internal/protocol/httpx"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/internal/blocks"
	"github.com/couchflow/couchflow/source/couch"
)

// A sourceTransport makes the requests of a job's couch source. The source is built when the config
// is loaded, before any manager has the job, so it can join the other jobs only while the job is open.
type sourceTransport struct {
	env driver.Env
	key string
	// newTransport returns the transport to share, for the case that no other job has one.
	newTransport func() httpx.Transport
	// unshared serves the job while it is not open. Nothing would close its connections, so it keeps none.
	unshared *http.Transport

	mu     sync.Mutex
	shared httpx.Transport // nil while users is 0
	users  int
}

// shareTransport gives cfg a client whose connections the job shares with the others that read the same server.
func (b *jobBuilder) shareTransport(cfg *couch.Config) {
	t := &sourceTransport{env: runEnv(b.trialEnv(b.keys.Gateway))}
	tlsConfig := cfg.TLS
	if b.job.HasManyOrigins {
		t.key = b.gateway.TransportKey("origins", cfg.URL)
		t.newTransport = func() httpx.Transport { return httpx.NewOriginsTransport(tlsConfig) }
	} else {
		t.key = b.gateway.TransportKey("source", cfg.URL)
		t.newTransport = func() httpx.Transport { return httpx.NewSourceTransport(tlsConfig) }
	}
	t.unshared = httpx.NewSourceTransport(cfg.TLS)
	t.unshared.DisableKeepAlives = true
	cfg.TLS, cfg.Client = nil, &http.Client{Transport: t}
	b.job.transport = t
}

func (t *sourceTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	return t.current().RoundTrip(req)
}

func (t *sourceTransport) current() httpx.Transport {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.shared == nil {
		return t.unshared
	}
	return t.shared
}

// join sends the requests through the transport in resources, until the result is closed.
func (t *sourceTransport) join(resources *driver.Resources) io.Closer {
	shared, release := blocks.ShareTransport(withResources(t.env, resources), t.key, t.newTransport())
	t.mu.Lock()
	defer t.mu.Unlock()
	t.shared = shared
	t.users++
	return closerFunc(sync.OnceValue(func() error {
		t.leave()
		return release()
	}))
}

func (t *sourceTransport) leave() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.users--
	if t.users == 0 {
		t.shared = nil
	}
}

type closerFunc func() error

func (f closerFunc) Close() error { return f() }

func withResources(env driver.Env, resources *driver.Resources) driver.Env {
	env.Resources = resources
	return env
}
