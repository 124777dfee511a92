package jobs

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/settings"
	"github.com/couchflow/couchflow/jobs/internal/config"
)

// A managedBy says where a job is defined, which is the only place where it can be changed.
type managedBy string

const (
	byCode   managedBy = "code"
	byConfig managedBy = "config"
	byAPI    managedBy = "api"
)

// A definition says what a job is. It never changes; an edited job gets a new definition.
type definition struct {
	id        string
	name      string
	isEnabled bool
	managedBy managedBy

	// Exactly one of these three is set. err says why a stored document cannot be run.
	code   *Job
	config *config.Job
	err    error

	hasAttachments bool
	isShared       bool // its source is a [couchflow.SharedSource]
	isDryRun       bool
	hasManyOrigins bool // its source is a [couchflow.MultiSource]
	// parts is the number of parts that the job asks for, or 0 if it cannot be read. See [registry.partCount].
	parts int

	// A job made through the API has a document, with its secrets, and a record, which is the stored form.
	document []byte
	record   string
}

func defineInConfig(job *config.Job, by managedBy) *definition {
	return &definition{
		id: job.ID, name: job.Name, isEnabled: job.Enabled, managedBy: by, config: job,
		hasAttachments: job.HasAttachments(), isShared: job.Shared, isDryRun: job.DryRun, hasManyOrigins: job.HasManyOrigins,
		parts: job.Parts,
	}
}

// defineInDocument returns the definition of a job document. If the document is invalid,
// the definition has that as its err, so that the job still shows and can be fixed.
func defineInDocument(loader *config.Loader, id string, document []byte) *definition {
	doc, err := settings.Parse("", document)
	if err != nil {
		return &definition{id: id, name: id, isEnabled: true, managedBy: byAPI, err: invalid("%w", err)}
	}
	job, err := loader.Document(doc)
	if err != nil {
		isEnabled := job.Enabled || job.ID == "" // Without an ID, the loader did not get as far as the flag.
		return &definition{id: id, name: cmp.Or(job.Name, id), isEnabled: isEnabled, managedBy: byAPI, err: err, document: document}
	}
	def := defineInConfig(job, byAPI)
	def.id = id
	def.document = document
	return def
}

// withError returns a copy of the definition that cannot be run, for the given reason.
func (d *definition) withError(err error) *definition {
	broken := *d
	broken.config = nil
	broken.err = couchflow.Fatal(fmt.Errorf("jobs: job %q: %w", d.name, err))
	return &broken
}

// runsEverywhere is true for a job that runs in every process that has it, without a lease.
func (d *definition) runsEverywhere() bool { return d.isShared || d.isDryRun }

// runsLike reports whether two definitions give the same run.
func (d *definition) runsLike(other *definition) bool {
	switch {
	case d.config != nil && other.config != nil:
		return d.config.Same(other.config)
	case d.err != nil && other.err != nil:
		return bytes.Equal(d.document, other.document)
	}
	return d == other
}

// checkpointName tells apart the checkpoints that jobs with one ID may have.
func (d *definition) checkpointName() string {
	if d.config != nil {
		return d.config.Locations.Checkpoint
	}
	return fmt.Sprintf(`%q state "" ""`, d.id) // As for a job from config with the default store.
}

// endpoints returns a digest of the source and the output of a job from config, or "" for any other job.
func (d *definition) endpoints() string {
	if d.config == nil {
		return ""
	}
	return d.config.Endpoints
}

// digest returns the [config.Job.Digest] of a job from a config file, or "" for any other job.
func (d *definition) digest() string {
	if d.managedBy != byConfig || d.config == nil {
		return ""
	}
	return d.config.Digest()
}

func (d *definition) readOnlyError() error {
	return refuse(codeReadOnly, "the job is managed by %s, and can be changed only there", d.managedBy)
}

// checkpointError returns err as a failure of the job's checkpoint stage, or nil if err is nil.
func (d *definition) checkpointError(err error) error {
	if err == nil {
		return nil
	}
	return &couchflow.Error{Job: d.id, Stage: couchflow.StageCheckpoint, Attempts: 1, Err: err}
}

// withKeys returns the context for a call into the job's drivers. If the job comes from
// config, their messages then name its keys.
func (d *definition) withKeys(ctx context.Context) context.Context {
	if d.config == nil {
		return ctx
	}
	return d.config.WithKeys(ctx)
}

// hint returns the config's advice about a failure, or "".
func (d *definition) hint(err error) string {
	if d.config == nil {
		return ""
	}
	return d.config.Hint(err)
}

// addHints appends the config's advice to each of the pipeline's failures in err.
func (d *definition) addHints(err error) error {
	hint := d.hint(err)
	if hint == "" {
		return err
	}
	switch err := err.(type) { //nolint:errorlint // This rebuilds the tree.
	case *couchflow.Error:
		hinted := *err
		hinted.Err = fmt.Errorf("%w; %s", hinted.Err, hint)
		return &hinted
	case interface{ Unwrap() []error }:
		var all []error
		for _, err := range err.Unwrap() {
			all = append(all, d.addHints(err))
		}
		return errors.Join(all...)
	}
	return err
}
