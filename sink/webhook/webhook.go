// Package webhook sends changes to an HTTP service: a request for each document,
// or one for each batch.
//
// A 2xx reply means that the service has the change for good. Every change has an
// idempotency key that stays the same across retries and restarts. A request for a single
// document also has the headers Couchflow-Op, Couchflow-Origin, Couchflow-Id and
// Couchflow-Rev, percent-encoded.
//
// A sink that PUTs and DELETEs by id mirrors the source, so it also sends a DELETE for a
// document that a filter does not select. Any other sink sends events.
//
// A 404 to a delete may come from a proxy whose backend is down. The sink checks it with an
// OPTIONS request and a second delete, which a service avoids by answering 204 or 410.
package webhook

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/encoding/wire"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/protocol/httpauth"
	"github.com/couchflow/couchflow/internal/protocol/httpx"
)

// concurrency is the default number of requests for single documents at once.
const concurrency = 20

// A Sink sends to one service. It is safe for concurrent use, and several
// pipelines may share it.
type Sink struct {
	cfg       Config
	url       *template
	signer    *standardwebhooks.Webhook // nil without a secret
	client    *http.Client              // adds the credentials, and renews them
	anonymous *http.Client              // adds no credentials
	transport *http.Transport           // nil if Config.Client is set
	origins   driverutil.OriginGuards
	receivers httpx.Receivers
}

var _ interface {
	couchflow.Sink
	couchflow.Checker
	couchflow.Limiter
	couchflow.Mirror
	couchflow.Eraser
	couchflow.OriginChecker
	couchflow.StateHolder
	couchflow.Versioner
} = (*Sink)(nil)

// New returns a sink for cfg. It does not connect, and reports all the invalid fields
// of cfg together.
func New(cfg Config) (*Sink, error) {
	var v driverutil.Validator
	url := cfg.resolve(&v)
	signer, err := newSigner(cfg.Secret)
	v.Add("Secret", err)
	if err := v.Err("webhook"); err != nil {
		return nil, err
	}
	s := &Sink{cfg: cfg, url: url, signer: signer}
	base := cfg.Client
	if base == nil {
		s.transport = httpx.NewWebhookTransport(cfg.TLS)
		base = &http.Client{Transport: s.transport}
	}
	s.anonymous = httpx.WithoutRedirects(httpx.WithTraceContext(base))
	if cfg.FollowRedirects {
		s.anonymous.CheckRedirect = followIfSafe
	}
	s.client = httpauth.Client(s.anonymous, cfg.login().Source())
	return s, nil
}

// Limits asks for one change at a time, so that a slow request holds up no other document,
// unless the sink sends batches.
func (s *Sink) Limits() couchflow.Limits {
	if s.cfg.Batch {
		return couchflow.Limits{MaxBytes: 1 << 20, Occurrences: true}
	}
	return couchflow.Limits{MaxChanges: 1, Concurrency: concurrency, Occurrences: true}
}

// Write sends the batch.
func (s *Sink) Write(ctx context.Context, b couchflow.Batch) error {
	if s.cfg.Batch {
		return s.sendBatch(ctx, b)
	}
	var failed couchflow.BatchError
	// After a failure that is not about one document, the remaining changes fail unsent.
	// That also keeps a document's later changes from overtaking the failed one.
	var batchErr error
	// A postponed delete holds back only its own document, since another document's write may confirm it.
	postponed := map[couchflow.DocKey]error{}
	for i, c := range b.Changes {
		var err error
		switch {
		case postponed[c.Key()] != nil:
			err = postponed[c.Key()]
		case batchErr != nil:
			err = batchErr
		default:
			err = s.wrap(s.sendOne(ctx, c))
		}
		if err == nil {
			continue
		}
		failed.Add(i, err)
		_, isPostponed := errs.PostponedFor(err)
		switch {
		case isPostponed:
			postponed[c.Key()] = err
		case couchflow.ClassOf(err) != couchflow.ClassRejected && !errors.Is(err, couchflow.ErrSkip):
			batchErr = err
		}
	}
	return failed.Err()
}

func (s *Sink) sendOne(ctx context.Context, c couchflow.Change) (err error) {
	job := couchflow.EnvFrom(ctx).Job
	m := message{method: s.cfg.Method, contentType: "application/json", header: http.Header{}, key: IdempotencyKey(job, c)}
	// If this fails, so does the expansion for the change itself.
	m.baseURL, _ = s.url.expand(job, couchflow.Change{ID: "x", Rev: "x", Origin: c.Origin, Keyspace: c.Keyspace})
	if s.url.uses("doc_id") {
		if err := s.admitOrigin(ctx, m.baseURL, c.Origin); err != nil {
			return err
		}
		m.docID = c.ID
	}
	m.url, err = s.url.expand(job, c)
	if err != nil {
		return err
	}
	if c.Op != couchflow.Upsert {
		m.method = s.cfg.DeleteMethod
		// At an address that all documents share, a 404 is about the address.
		m.mayBeGone = m.docID != ""
	}
	m.body, err = s.bodyOf(c, m.method)
	if err != nil {
		return err
	}
	for name, value := range map[string]string{"Op": c.Op.String(), "Origin": c.Origin, "Id": c.ID, "Rev": c.Rev} {
		m.header.Set("Couchflow-"+name, httpx.Escape(value))
	}
	return s.send(ctx, m)
}

// bodyOf returns the body of the request for one change, or nil if it has none.
func (s *Sink) bodyOf(c couchflow.Change, method string) ([]byte, error) {
	isPlainDelete := method == http.MethodDelete && !s.cfg.SendDeleteBody
	switch {
	case isPlainDelete && s.signer == nil:
		return nil, nil
	case isPlainDelete: // The body is only there to be signed, and Encode may not expect a tombstone.
		return tombstoneWithID(c), nil
	case s.cfg.Encode != nil:
		return wire.EncodeChange(s.cfg.Encode, c)
	case c.Op != couchflow.Upsert && s.signer != nil:
		return tombstoneWithID(c), nil
	}
	return c.Doc, nil
}

// Check tests that the host answers. It sends a HEAD for its root, with no
// credentials, since a request for the real URL could have side effects.
func (s *Sink) Check(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, s.cfg.Timeout)
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, http.MethodHead, s.url.root+"/", nil)
	if err != nil {
		return s.wrap(err)
	}
	req.Close = true
	resp, err := s.anonymous.Do(req)
	if err != nil {
		return s.wrap(httpx.TransportError(err))
	}
	return resp.Body.Close()
}

// Close closes the idle connections, unless the client is the caller's.
func (s *Sink) Close() error {
	if s.transport != nil {
		s.transport.CloseIdleConnections()
	}
	return nil
}

func (s *Sink) wrap(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("webhook: %s: %w", s.url.root, err)
}
