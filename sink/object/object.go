// Package object writes documents to any store of package blob: one object for
// each, or many to an object as lines of JSON.
//
// Different ids get different keys on every store. The sink holds nothing back,
// so the checkpoint passes a change only once its object is stored.
package object

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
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

// A Sink writes changes to a store. It is safe for concurrent use, and several pipelines may share it.
type Sink struct {
	cfg      Config
	key      *blobkey.Template
	prefix   *blobprefix.Prefix
	reader   *objectReader
	writer   *objectWriter
	provider string
	// keepsHistory is set if a document's changes can have different keys.
	keepsHistory bool
	// hasStableKeys is set if a document always has the same key.
	hasStableKeys bool
	// namesOwners is set if each object's metadata says which document it belongs to.
	namesOwners bool

	warnings    atomic.Pointer[[]string]
	location    atomic.Value // the store's, as a string, once Start has run
	clock       uniqueClock
	compressors sync.Pool // of *gzip.Writer
	// Each of these logs its message only once.
	logSanitized, logCannotRemove sync.Once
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
	couchflow.OriginChecker
	couchflow.Warner
	couchflow.Verifier
	couchflow.StateHolder
	couchflow.Versioner
} = (*Sink)(nil)

// New returns a sink for cfg, or all the validation errors of cfg.
func New(cfg Config) (*Sink, error) {
	key, err := cfg.resolve()
	if err != nil {
		return nil, err
	}
	s := &Sink{cfg: cfg, key: key, provider: "custom"}
	s.keepsHistory = slices.ContainsFunc(key.Volatile(), func(name string) bool { return !blobkey.IsField(name) })
	s.hasStableKeys = len(key.Volatile()) == 0
	s.namesOwners = cfg.Sanitize || !key.Has("origin") && (cfg.AllowMixedOrigins || key.HasKeyspace())
	// The names of batches never collide, so their prefix needs no owner.
	s.prefix = &blobprefix.Prefix{Store: cfg.Store, Key: key, AllowMixedOrigins: cfg.AllowMixedOrigins || cfg.Batch != nil}
	s.reader = &objectReader{prefix: s.prefix, expectsJSON: strings.Contains(s.cfg.ContentType, "json")}
	s.writer = &objectWriter{store: cfg.Store, contentType: cfg.ContentType}
	_, listsMetadata := optional.As[blob.MetadataLister](cfg.Store)
	s.writer.addsSummaries.Store(listsMetadata && s.CheckVerifiable() == nil)
	if named, ok := optional.As[blob.NamedStore](cfg.Store); ok {
		s.provider = named.Provider()
	}
	return s, nil
}

// Limits returns the limits of Config.Batch. Without a Batch it asks for one change at a time,
// so that a slow document delays no other.
func (s *Sink) Limits() couchflow.Limits {
	if b := s.cfg.Batch; b != nil {
		return couchflow.Limits{MaxChanges: b.MaxDocs, MaxBytes: b.MaxBytes, MaxWait: b.MaxWait, EveryChange: true}
	}
	return couchflow.Limits{MaxChanges: 1, Concurrency: concurrency, EveryChange: s.keepsHistory, EverySeq: s.key.Has("seq")}
}

// Start checks the store, but accepts an account that may only write.
func (s *Sink) Start(ctx context.Context, env couchflow.Env) error {
	ctx = couchflow.ContextWithEnv(ctx, env)
	logger := couchflow.EnvFrom(ctx).Logger
	for _, c := range []metrics.Counter{uploads, deletes, retries, uploaded} {
		s.meter(ctx).Add(ctx, c, 0)
	}
	s.meter(ctx).With("class", string(blob.ReasonConnection)).Add(ctx, failures, 0)
	if s.cfg.Sanitize && s.cfg.Batch == nil {
		s.logSanitized.Do(func() { logger.WarnContext(ctx, "keys are sanitized, so ids such as a:b and a_b overwrite each other") })
	}
	if err := blobkit.Start(ctx, s.cfg.Store); err != nil {
		return err
	}
	s.location.Store(blobkit.Location(ctx, s.cfg.Store))
	s.prefix.ForgetMarkers()
	warnings := slices.Concat(s.prefix.Warnings(ctx), s.otherJobsWarnings(ctx), s.keyOrderWarnings(ctx))
	s.warnings.Store(&warnings)
	return nil
}

// Warnings implements [couchflow.Warner]. It warns if the account may not see who owns the
// prefix, if unmatched documents stay because of another job, or if one origin's objects cannot be listed alone.
func (s *Sink) Warnings() []string {
	if warnings := s.warnings.Load(); warnings != nil {
		return *warnings
	}
	return nil
}

// Check runs the store's own check, if it has one, and fails if another origin owns the prefix.
func (s *Sink) Check(ctx context.Context) error {
	if err := blobkit.Check(ctx, s.cfg.Store); err != nil || s.cfg.Batch != nil {
		return err
	}
	return s.prefix.Check(ctx)
}

// HoldsState implements [couchflow.StateHolder]. It is false for batches, and for a Key with a
// revision, a sequence or a time.
func (s *Sink) HoldsState() bool { return s.cfg.Batch == nil && !s.keepsHistory }

// Version implements [couchflow.Versioner]. It covers the store's address, the keys, the content
// type, and whether objects name their owners.
func (s *Sink) Version() string {
	location, _ := s.location.Load().(string)
	return fmt.Sprintf("object %q %q colon=%q type=%q owners=%t",
		location, s.key, s.cfg.keyOptions().ColonReplacement, s.cfg.ContentType, s.namesOwners)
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
		return "", couchflow.Reject(fmt.Errorf("object: build the key: %w", err))
	}
	return key, nil
}

func (s *Sink) put(ctx context.Context, key string, data []byte, metadata map[string]string) error {
	began := time.Now()
	if err := s.writer.put(ctx, key, data, metadata); err != nil {
		return s.reportFailure(ctx, key, err)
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
		return s.reportFailure(ctx, key, err)
	}
	s.meter(ctx).Add(ctx, deletes, 1)
	return nil
}

// reportFailure counts a failure of the store, and returns the error to report. That error shows
// the template in place of a key that holds fields of the document.
func (s *Sink) reportFailure(ctx context.Context, key string, err error) error {
	err = s.key.RedactKey(key, err)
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
