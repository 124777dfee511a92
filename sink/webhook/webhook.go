// Package webhook sends changes to an HTTP service: a request for each document,
// or one for each batch.
//
// A 2xx reply means that the service has the change for good. Every request has
// an Idempotency-Key that stays the same when it is retried. One for a single
// document also has the headers Couchflow-Op, Couchflow-Origin, Couchflow-Id and
// Couchflow-Rev, percent-encoded.
package webhook

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/http"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/envelope"
	"github.com/couchflow/couchflow/internal/httpauth"
	"github.com/couchflow/couchflow/internal/httpx"
	"github.com/couchflow/couchflow/internal/origins"
	"github.com/couchflow/couchflow/internal/setting"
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
	own       *http.Transport           // nil if the user brought a client
	origins   origins.ByPlace
}

var _ interface {
	couchflow.Sink
	couchflow.Checker
	couchflow.Limiter
} = (*Sink)(nil)

// New returns a sink for cfg. It does not connect, and reports all the mistakes
// in cfg together.
func New(cfg Config) (*Sink, error) {
	url, err := cfg.resolve()
	s := &Sink{cfg: cfg, url: url}
	if cfg.Secret != "" {
		var secretErr error
		if s.signer, secretErr = standardwebhooks.NewWebhook(cfg.Secret); secretErr != nil {
			err = errors.Join(err, errors.New("Secret must be base64, with or without whsec_ in front"))
		}
	}
	if err != nil {
		return nil, fmt.Errorf("webhook: %w", err)
	}
	base := cfg.Client
	if base == nil {
		s.own = httpx.NewTransport(cfg.TLS, 256)
		base = &http.Client{Transport: s.own}
	}
	s.anonymous = httpx.WithoutRedirects(base)
	if cfg.FollowRedirects {
		s.anonymous.CheckRedirect = followIfSafe
	}
	s.client = httpauth.Client(s.anonymous, cfg.login().Source())
	return s, nil
}

// Limits asks for documents singly, so that a slow one holds up no other, unless
// the sink sends batches.
func (s *Sink) Limits() couchflow.Limits {
	if s.cfg.Batch {
		return couchflow.Limits{MaxBytes: 1 << 20}
	}
	return couchflow.Limits{MaxChanges: 1, Concurrency: concurrency}
}

// Write sends the batch.
func (s *Sink) Write(ctx context.Context, b couchflow.Batch) error {
	if s.cfg.Batch {
		return s.sendBatch(ctx, b)
	}
	var failed couchflow.BatchError
	var trouble error // It spares the rest, and keeps a document's later changes behind.
	for i, c := range b.Changes {
		err := trouble
		if err == nil {
			err = s.wrap(s.sendOne(ctx, c))
		}
		if err != nil {
			failed.Add(i, err)
			if couchflow.ClassOf(err) != couchflow.ClassRejected && !errors.Is(err, couchflow.ErrSkip) {
				trouble = err
			}
		}
	}
	return failed.Err()
}

func (s *Sink) sendOne(ctx context.Context, c couchflow.Change) (err error) {
	job := couchflow.EnvFrom(ctx).Job
	if s.url.uses("doc_id") {
		place, _ := s.url.expand(job, couchflow.Change{ID: "x", Rev: "x", Origin: c.Origin, Keyspace: c.Keyspace}) // Its error comes again below.
		if err := s.origins.Admit(place, c.Origin); err != nil {
			return fmt.Errorf("%w; put {origin} in the %s", err, setting.Name(ctx, "URL"))
		}
	}
	m := message{method: s.cfg.Method, contentType: "application/json", header: http.Header{}}
	if m.url, err = s.url.expand(job, c); err != nil {
		return err
	}
	if c.Op != couchflow.Upsert {
		// At an address that all documents share, a 404 is about the address.
		m.method, m.mayBeGone = s.cfg.DeleteMethod, s.url.uses("doc_id")
	}
	if m.method != http.MethodDelete || s.cfg.SendDeleteBody {
		if m.body = c.Doc; s.cfg.Encode != nil {
			if m.body, err = envelope.Encode(s.cfg.Encode, c); err != nil {
				return err
			}
		}
	}
	for name, value := range map[string]string{"Op": c.Op.String(), "Origin": c.Origin, "Id": c.ID, "Rev": c.Rev} {
		m.header.Set("Couchflow-"+name, httpx.Escape(value))
	}
	m.key = idempotencyKey(job, c)
	return s.send(ctx, m)
}

func (s *Sink) sendBatch(ctx context.Context, b couchflow.Batch) (err error) {
	lines, failed := envelope.Lines(b.Changes, s.cfg.Encode)
	if len(lines) == 0 {
		return failed.Err()
	}
	job := couchflow.EnvFrom(ctx).Job
	m := message{method: s.cfg.Method, contentType: "application/x-ndjson", header: http.Header{}, body: lines, key: idempotencyKey(job, b.Changes...)}
	if m.url, err = s.url.expand(job, couchflow.Change{}); err == nil {
		err = s.send(ctx, m)
	}
	if err != nil {
		return s.wrap(err)
	}
	return failed.Err()
}

// idempotencyKey covers the sequence too, since a revision can rightly come
// twice: when access returns, or a conflict's winner is deleted.
func idempotencyKey(job string, changes ...couchflow.Change) string {
	sum := sha256.New()
	for _, c := range changes {
		_, _ = fmt.Fprintf(sum, "%q %q %q %q %q %d %d:%s", job, c.Origin, c.ID, c.Rev, c.Seq, c.Op, len(c.Doc), []byte(c.Doc))
	}
	return fmt.Sprintf("%.16x", sum.Sum(nil))
}

// Check tests that the host answers. It sends a HEAD for its root, with no
// credentials, since a request for the real URL could set something off.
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
	if s.own != nil {
		s.own.CloseIdleConnections()
	}
	return nil
}

func (s *Sink) wrap(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("webhook: %s: %w", s.url.root, err)
}
