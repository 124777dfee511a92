package config

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach"
	"github.com/couchflow/couchflow/internal/engine/optional"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/source/couch"
)

// A Job can be opened any number of times. It never changes.
type Job struct {
	ID, Name        string
	Enabled, DryRun bool
	// Shared is set if its source is a [couchflow.SharedSource].
	Shared bool
	// Source and Output name its drivers. Source is empty if the server will be asked.
	Source, Output string
	// Retention is how long to keep a dead letter, or 0 for good.
	Retention  time.Duration
	DLQOptions couchflow.DLQOptions
	// Warnings are those of a job document that came through the API.
	Warnings []string
	Places   Places

	nameAt      node
	keyNames    map[string]string // config keys by Go name; see keynames.go
	fingerprint [sha256.Size]byte
	// hasOwnKeys is set if the job's id is part of the keys or URLs that it writes.
	hasOwnKeys bool

	couch           *couch.Source
	openSource      func() (couchflow.Source, error) // nil if that is couch
	openSink        func() (couchflow.Sink, error)
	openAttachments func() (*attachments, error) // nil if they are off
	options         []couchflow.Option

	concurrency, batchSize int
	checkpoint             checkpointKeys
}

// Same reports whether two jobs were read from the same settings and files.
func (j *Job) Same(other *Job) bool { return j.fingerprint == other.fingerprint }

// KeepsStateInFiles reports whether its checkpoint or its dead letters are in one.
func (j *Job) KeepsStateInFiles() bool {
	return j.checkpoint.Enabled && j.checkpoint.Store == "file" || j.Places.Letters != ""
}

// HasAttachments reports whether they are enabled.
func (j *Job) HasAttachments() bool { return j.openAttachments != nil }

// Server returns the one that the documents come from, or nil if the job names none.
func (j *Job) Server() *couch.Source { return j.couch }

// Parts are all of a pipeline but its stores.
type Parts struct {
	Options []couchflow.Option
	// Attachments is nil if they are off.
	Attachments *attach.Handler

	opened []any
}

// Close closes what Open has opened.
func (p *Parts) Close() error { return closeAll(p.opened...) }

// Open connects to nothing yet.
func (j *Job) Open() (_ *Parts, err error) {
	p, source := &Parts{}, couchflow.Source(j.couch)
	defer func() {
		if err != nil {
			err = errors.Join(err, p.Close())
		}
	}()
	defer catch(&err)
	if j.openSource != nil {
		if source, err = j.openSource(); err != nil {
			return nil, err
		}
		p.opened = append(p.opened, source)
	}
	sink, err := j.openSink()
	if err != nil {
		return nil, err
	}
	p.opened = append(p.opened, sink)
	p.Options = append([]couchflow.Option{couchflow.WithSource(source), couchflow.WithSink(sink), couchflow.WithLimits(j.limitsFor(sink))}, j.options...)
	if j.openAttachments != nil {
		files, err := j.openAttachments()
		if err != nil {
			return nil, err
		}
		p.opened, p.Attachments = append(p.opened, files), files.handler
		p.Options = append(p.Options, couchflow.WithAttachments(files.handler))
	}
	return p, nil
}

// limitsFor does not give a sink of batches more of them at once than it asks for,
// since max_concurrent is usually a number of documents.
func (j *Job) limitsFor(sink couchflow.Sink) couchflow.Limits {
	suggested := couchflow.Limits{}
	if limiter, ok := optional.As[couchflow.Limiter](sink); ok {
		suggested = limiter.Limits()
	}
	limits := couchflow.Limits{MaxChanges: j.batchSize, Concurrency: j.concurrency}
	if suggested.MaxChanges != 1 && j.concurrency >= cmp.Or(suggested.Concurrency, 4) {
		limits.Concurrency = 0
	}
	return limits
}

// try opens a part and closes it again.
func try[T any](open func(driver.Env) (T, error), env driver.Env) (err error) {
	defer catch(&err)
	part, err := open(env)
	if err != nil {
		return err
	}
	return closeAll(part)
}

func closeAll(parts ...any) (err error) {
	for _, part := range parts {
		if closer, ok := part.(io.Closer); ok {
			err = errors.Join(err, closeOne(closer))
		}
	}
	return err
}

func closeOne(part io.Closer) (err error) {
	defer catch(&err)
	return part.Close()
}

// catch is deferred around a driver's code.
func catch(err *error) {
	if cause := recover(); cause != nil {
		*err = fmt.Errorf("panic in a driver: %v", cause)
	}
}
