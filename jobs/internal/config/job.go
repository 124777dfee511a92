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
	"github.com/couchflow/couchflow/process/mapping"
	"github.com/couchflow/couchflow/source/couch"
)

// A Job is a job that was loaded from config. It is immutable, and can be opened any number of times.
type Job struct {
	ID, Name        string
	Enabled, DryRun bool
	// Shared is set if the source is a [couchflow.SharedSource].
	Shared bool
	// HasManyOrigins is set if the source is a [couchflow.MultiSource].
	HasManyOrigins bool
	// Parts is the number of parts into which the job's origins are split. It is 1 unless the job has many.
	Parts int
	// Source and Output name the drivers. Source is empty if the server will be asked what it is.
	Source, Output string
	// CheckCaveat is the [driver.Driver.CheckCaveat] of the output.
	CheckCaveat string
	// Retention is how long to keep a dead letter, or 0 to keep it forever.
	Retention  time.Duration
	DLQOptions couchflow.DLQOptions
	// Warnings is set only for config that came through the API.
	Warnings  []string
	Locations Locations
	// Endpoints is a digest of the keys of the source and of the output, with their variables replaced.
	Endpoints string

	keyNames    keyNames
	fingerprint [sha256.Size]byte
	// origin is the origin of all the job's changes, or empty if they can have any.
	origin string
	// databases are the names and globs of a job with many databases.
	databases []string
	// hasOwnKeys is set if the job's id is part of the keys or URLs that it writes.
	hasOwnKeys bool

	couch       *couch.Source
	multi       *couch.MultiSource                                // in place of couch, for many databases or collections
	transport   *sourceTransport                                  // nil without couch
	openSource  func(*driver.Resources) (couchflow.Source, error) // nil if the source is couch
	openSink    func(*driver.Resources) (couchflow.Sink, error)
	mapping     tableMapping       // zero unless the job has a mapping with tables
	attachments *attachmentsConfig // nil if attachments are off
	options     []couchflow.Option

	output        tableOutput
	loadedMapping *mapping.Set // nil unless the job has a mapping, of either kind

	concurrency, batchSize int
	checkpoint             checkpointKeys
}

// attachmentsConfig has what is needed to open an attachment handler.
type attachmentsConfig struct {
	cfg   attach.Config // without its Store
	store driver.Store  // nil in a dry run that only counts
	env   driver.Env
}

// Same reports whether two jobs were loaded from the same keys and files.
func (j *Job) Same(other *Job) bool { return j.fingerprint == other.fingerprint }

// Digest tells processes whether they have loaded a job from the same keys, files and variables.
// It is stored, and secrets go into it, so it is only long enough to notice a change.
func (j *Job) Digest() string {
	return fmt.Sprintf("%.4x", sha256.Sum256(append(j.fingerprint[:], j.Endpoints...)))
}

// KeepsStateInFiles reports whether the job keeps its checkpoint or its dead letters in a file.
func (j *Job) KeepsStateInFiles() bool {
	return j.checkpoint.Enabled && j.checkpoint.Store == "file" || j.Locations.Letters != ""
}

// HasAttachments reports whether attachments are enabled.
func (j *Job) HasAttachments() bool { return j.attachments != nil }

// Server returns the server that the documents come from, or nil if the job names none.
func (j *Job) Server() couchflow.Source {
	switch {
	case j.multi != nil:
		return j.multi
	case j.couch != nil:
		return j.couch
	}
	return nil
}

// Components are the components of a job's pipeline, except for its checkpoint store and dead letter queue.
type Components struct {
	Options []couchflow.Option
	Source  couchflow.Source
	// Attachments is nil if attachments are off.
	Attachments *attach.Handler

	opened []any
}

// Close closes the components.
func (p *Components) Close() error { return closeAll(p.opened...) }

// Open constructs the job's components. It makes no connections. The components share
// their connections with those of other jobs through resources, which may be nil.
func (j *Job) Open(resources *driver.Resources) (*Components, error) {
	p := &Components{}
	if err := p.open(j, resources); err != nil {
		return nil, errors.Join(err, p.Close())
	}
	return p, nil
}

func (p *Components) open(j *Job, resources *driver.Resources) (err error) {
	defer recoverInto(&err)
	if j.transport != nil {
		p.opened = append(p.opened, j.transport.join(resources))
	}
	source := j.Server()
	if j.openSource != nil {
		if source, err = j.openSource(resources); err != nil {
			return err
		}
		p.opened = append(p.opened, source)
	}
	sink, err := j.openSink(resources)
	if err != nil {
		return err
	}
	p.opened = append(p.opened, sink)
	p.Source = source
	p.Options = []couchflow.Option{couchflow.WithSource(source), couchflow.WithSink(sink), couchflow.WithLimits(j.limitsFor(sink))}
	p.Options = append(p.Options, j.options...)
	if _, hasVersion := optional.As[couchflow.Versioner](sink); !hasVersion { // A new destination needs a backfill all the same.
		p.Options = append(p.Options, couchflow.WithVersion(j.Locations.Destination))
	}
	if j.attachments == nil {
		return nil
	}
	cfg := j.attachments.cfg
	if j.attachments.store != nil {
		if cfg.Store, err = j.attachments.store.Open(withResources(j.attachments.env, resources)); err != nil {
			return err
		}
		p.opened = append(p.opened, cfg.Store)
	}
	p.Attachments, err = attach.New(cfg)
	p.Options = append(p.Options, couchflow.WithAttachments(p.Attachments))
	return err
}

// limitsFor returns the limits for a sink. A sink that takes batches gets no more at once
// than it suggests, because max_concurrent is usually meant as a number of documents.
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

// tryOpen opens a component and closes it again.
func tryOpen[T any](open func(driver.Env) (T, error), env driver.Env) (err error) {
	defer recoverInto(&err)
	component, err := open(env)
	if err != nil {
		return err
	}
	return closeAll(component)
}

// closeAll closes each component that is an [io.Closer].
func closeAll(components ...any) (err error) {
	for _, component := range components {
		if closer, ok := component.(io.Closer); ok {
			err = errors.Join(err, closeOne(closer))
		}
	}
	return err
}

func closeOne(component io.Closer) (err error) {
	defer recoverInto(&err)
	return component.Close()
}

// recoverInto turns a panic in a driver into an error. It must be deferred.
func recoverInto(err *error) {
	if cause := recover(); cause != nil {
		*err = fmt.Errorf("panic in a driver: %v", cause)
	}
}
