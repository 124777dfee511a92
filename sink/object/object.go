// Package object writes documents to any store of package blob: one object for
// each, or many to an object as lines of JSON.
//
// Different ids get different keys on every store. The sink holds nothing back,
// so the checkpoint passes a change only once its object is stored.
package object

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/engine/optional"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/objects/blobkey"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
	"github.com/couchflow/couchflow/internal/objects/blobprefix"
	"github.com/couchflow/couchflow/metrics"
)

// concurrency is how many documents are uploaded at once.
const concurrency = 32

var (
	uploads    = metrics.Counter{Name: "cloud_uploads_total", Unit: "{object}", Help: "Objects uploaded."}
	deletes    = metrics.Counter{Name: "cloud_deletes_total", Unit: "{object}", Help: "Objects deleted."}
	failures   = metrics.Counter{Name: "cloud_errors_total", Unit: "{error}", Help: "Uploads and deletes that failed."}
	retries    = metrics.Counter{Name: "cloud_retries_total", Unit: "{retry}", Help: "Failures that were to be retried."}
	uploaded   = metrics.Counter{Name: "cloud_bytes_uploaded_total", Help: "Bytes of the objects uploaded."}
	uploadTime = metrics.Histogram{Name: "cloud_upload_time_seconds", Help: "Time to upload one object."}
)

// A Sink is safe for concurrent use, and several pipelines may share it.
type Sink struct {
	cfg      Config
	key      *blobkey.Template
	provider string
	// keepsHistory is set if a document's changes can have different keys.
	keepsHistory bool
	// hasStableKeys is set if a document always has the same key.
	hasStableKeys bool
	// namesOwners is set if each object's metadata says which document it is of.
	namesOwners bool

	prefix           *blobprefix.Prefix
	warnings         atomic.Pointer[[]string]
	seconds          seconds
	warnOnce         sync.Once
	cannotRemoveOnce sync.Once
	compressors      sync.Pool
	// warnedOfOtherJobs has the ids of the jobs that have logged a skipped removal.
	warnedOfOtherJobs sync.Map
}

var _ interface {
	couchflow.Sink
	couchflow.Starter
	couchflow.Checker
	couchflow.Limiter
	couchflow.Mirror
	couchflow.EmptyChecker
	couchflow.Eraser
	couchflow.Warner
} = (*Sink)(nil)

// New returns a sink for cfg, or all the mistakes in it.
func New(cfg Config) (*Sink, error) {
	key, err := cfg.resolve()
	if err != nil {
		return nil, err
	}
	s := &Sink{cfg: cfg, key: key, provider: "custom"}
	_, s.keepsHistory = key.Uses(func(name string, p blobkey.Placeholder) bool { return p.Moves && !blobkey.IsField(name) })
	_, moves := key.Uses(func(_ string, p blobkey.Placeholder) bool { return p.Moves })
	s.hasStableKeys = !moves
	s.namesOwners = cfg.Sanitize || !key.Has("origin") && (cfg.AllowMixedOrigins || key.HasKeyspace())
	// The names of batches never collide, so those need no owner.
	s.prefix = &blobprefix.Prefix{Store: cfg.Store, Key: key, AllowMixedOrigins: cfg.AllowMixedOrigins || cfg.Batch != nil}
	if named, ok := optional.As[blob.NamedStore](cfg.Store); ok {
		s.provider = named.Provider()
	}
	return s, nil
}

// Limits are those of Batch. Without it they ask for documents singly, so that a
// slow one holds up no other.
func (s *Sink) Limits() couchflow.Limits {
	if b := s.cfg.Batch; b != nil {
		return couchflow.Limits{MaxChanges: b.MaxDocs, MaxBytes: b.MaxBytes, MaxWait: b.MaxWait, EveryChange: true}
	}
	return couchflow.Limits{MaxChanges: 1, Concurrency: concurrency, EveryChange: s.keepsHistory, EverySeq: s.key.Has("seq")}
}

// Start is Check, except that an account which may only write passes.
func (s *Sink) Start(ctx context.Context, env couchflow.Env) error {
	ctx = couchflow.ContextWithEnv(ctx, env)
	logger := couchflow.EnvFrom(ctx).Logger
	for _, c := range []metrics.Counter{uploads, deletes, retries, uploaded} {
		s.meter(ctx).Add(ctx, c, 0)
	}
	s.meter(ctx).With("class", string(blob.ReasonConnection)).Add(ctx, failures, 0)
	blobkit.ShowCounters(ctx, s.cfg.Store)
	if s.cfg.Sanitize && s.cfg.Batch == nil {
		s.warnOnce.Do(func() { logger.WarnContext(ctx, "keys are sanitized, so ids such as a:b and a_b overwrite each other") })
	}
	if err := blobkit.CheckAtStart(ctx, s.cfg.Store); err != nil {
		return err
	}
	s.prefix.Recheck()
	s.warnings.Store(new(append(s.prefix.Warnings(ctx), s.otherJobsWarnings(ctx)...)))
	return nil
}

// Warnings implements [couchflow.Warner]. It says so if the account may not see who owns the
// prefix, or if unmatched documents stay because of another job.
func (s *Sink) Warnings() []string {
	if warnings := s.warnings.Load(); warnings != nil {
		return *warnings
	}
	return nil
}

// Check checks the store, if that can be checked.
func (s *Sink) Check(ctx context.Context) error {
	if err := blobkit.Check(ctx, s.cfg.Store); err != nil || s.cfg.Batch != nil {
		return err
	}
	return s.prefix.Check(ctx)
}

// Write stores the batch.
func (s *Sink) Write(ctx context.Context, b couchflow.Batch) error {
	if s.cfg.Batch != nil {
		return s.writeLines(ctx, b)
	}
	return s.writeDocuments(ctx, b)
}

func (s *Sink) keyOf(v *blobkey.Values) (string, error) {
	key, err := s.key.Key(v)
	if err != nil {
		return "", couchflow.Reject(fmt.Errorf("object: the key: %w", err))
	}
	return key, nil
}

func (s *Sink) put(ctx context.Context, key string, data []byte, metadata map[string]string) error {
	began := time.Now()
	if err := s.cfg.Store.Put(ctx, blob.Object{Key: key, Body: bytes.NewReader(data), Size: int64(len(data)), ContentType: s.cfg.ContentType, Metadata: metadata}); err != nil {
		return s.failed(ctx, key, err)
	}
	meter := s.meter(ctx)
	meter.Observe(ctx, uploadTime, time.Since(began).Seconds())
	meter.Add(ctx, uploads, 1)
	meter.Add(ctx, uploaded, int64(len(data)))
	return nil
}

// countDelete counts the outcome of a delete, and returns the error to report.
func (s *Sink) countDelete(ctx context.Context, key string, err error) error {
	if err != nil {
		return s.failed(ctx, key, err)
	}
	s.meter(ctx).Add(ctx, deletes, 1)
	return nil
}

// failed counts a failure of the store, and returns the error to report, in
// which the template stands for a key that has values of the document.
func (s *Sink) failed(ctx context.Context, key string, err error) error {
	err = s.key.Hide(key, err)
	if failure, ok := errors.AsType[*blob.Error](err); ok && failure.Status == http.StatusUnsupportedMediaType {
		err = couchflow.Fatal(err) // Every object here has the same type.
	}
	if errors.Is(ctx.Err(), context.Canceled) {
		return err
	}
	meter := s.meter(ctx)
	meter.With("class", string(cmp.Or(blobkit.ReasonOf(err), "other"))).Add(ctx, failures, 1)
	return &errs.RetryObserver{Err: blobkit.Classify(err), Retried: func() { meter.Add(ctx, retries, 1) }}
}

func (s *Sink) meter(ctx context.Context) *metrics.Recorder {
	return couchflow.EnvFrom(ctx).Metrics.With("provider", s.provider)
}
