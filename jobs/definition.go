package jobs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/settings"
	"github.com/couchflow/couchflow/jobs/internal/config"
	"github.com/couchflow/couchflow/jobs/internal/records"
)

const checkTimeout = 30 * time.Second

// An owner is where a job is defined, and so the only place where it can be changed.
type owner string

const (
	byCode   owner = "code"
	byConfig owner = "config"
	byAPI    owner = "api"
)

// A definition is what a job is. It never changes; a job gets a new one.
type definition struct {
	id, name string
	enabled  bool
	owner    owner
	// One of these three is set. err says why a stored document cannot be run.
	code   *Job
	config *config.Job
	err    error
	// These are known before the job has run.
	hasAttachments, isShared, isDryRun bool
	// document is that of a job made through the API, with its secrets.
	document []byte
}

func fromConfig(j *config.Job, by owner) *definition {
	return &definition{id: j.ID, name: j.Name, enabled: j.Enabled, owner: by, config: j, hasAttachments: j.HasAttachments(), isShared: j.Shared, isDryRun: j.DryRun}
}

// runsEverywhere is true for a job that is not given to one replica.
func (d *definition) runsEverywhere() bool { return d.isShared || d.isDryRun }

func (d *definition) runsAs(other *definition) bool {
	return d == other || d.config != nil && other.config != nil && d.config.Same(other.config)
}

func (d *definition) notYours() error {
	return refuse(http.StatusConflict, "read_only", "the job is managed by %s, and can be changed only there", d.owner)
}

// checkUnique refuses an id or name that a job has which is not about to be replaced.
func (m *Manager) checkUnique(def *definition, isReplaced func(*definition) bool) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, j := range m.jobs {
		if other := j.def; !isReplaced(other) && (other.id == def.id || other.name == def.name) {
			return refuse(http.StatusConflict, "name_taken", "a job that is managed by %s already has the name or id of %q", other.owner, def.name)
		}
	}
	return nil
}

// storesOf returns no checkpoint store for a job that keeps none.
func (m *Manager) storesOf(def *definition) (couchflow.CheckpointStore, couchflow.DLQ) {
	if def.config != nil {
		return m.stores.Of(def.config)
	}
	code := cmp.Or(def.code, &Job{})
	if def.isShared {
		return code.Checkpoints, cmp.Or(code.DLQ, m.stores.DLQ)
	}
	return cmp.Or(code.Checkpoints, m.stores.Checkpoints), cmp.Or(code.DLQ, m.stores.DLQ)
}

// hasPrivateLetters is true for a worker of a shared source whose dead letters the others cannot see.
func (m *Manager) hasPrivateLetters(def *definition) bool {
	return def.isShared && m.replica == nil && (def.code == nil || def.code.DLQ == nil)
}

// A built job is a pipeline, with the parts to close after it.
type built struct {
	*couchflow.Pipeline
	parts *config.Parts
}

// open connects to nothing yet.
func (m *Manager) open(def *definition) (b built, err error) {
	switch {
	case def.err != nil:
		return built{}, def.err
	case def.code != nil:
		b.parts = &config.Parts{Options: def.code.Options}
	default:
		if b.parts, err = def.config.Open(); err != nil {
			return built{}, fmt.Errorf("jobs: job %q: %w", def.name, err)
		}
	}
	checkpoints, letters := m.storesOf(def)
	options := []couchflow.Option{
		couchflow.WithName(def.name), couchflow.WithDLQ(letters),
		couchflow.WithLogger(m.env.Logger), couchflow.WithMeterProvider(m.env.MeterProvider), couchflow.WithTracerProvider(m.env.TracerProvider),
	}
	if checkpoints != nil {
		options = append(options, couchflow.WithCheckpoints(checkpoints))
	}
	if m.replica != nil && !def.isShared {
		options = append(options, couchflow.WithLease(m.replica.leaser, m.replica.lease))
	}
	own := b.parts.Options
	if m.hasPrivateLetters(def) && def.config != nil {
		use := def.config.DLQOptions
		use.NoReplayAtStart = true
		own = append(slices.Clip(own), couchflow.WithDLQOptions(use))
	} else if m.hasPrivateLetters(def) { // Code may know better.
		options = append(options, couchflow.WithDLQOptions(couchflow.DLQOptions{NoReplayAtStart: true}))
	}
	if b.Pipeline, err = couchflow.New(def.id, append(options, own...)...); err != nil {
		return built{}, errors.Join(err, b.parts.Close())
	}
	return b, nil
}

// ofCheckpoint makes an error, unless it is nil, one that halts the job.
func (d *definition) ofCheckpoint(err error) error {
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

// addHints appends its hint to each of the pipeline's failures in err.
func (d *definition) addHints(err error) error {
	hint := d.hint(err)
	if hint == "" {
		return err
	}
	switch err := err.(type) { //nolint:errorlint // It rebuilds the tree.
	case *couchflow.Error:
		failure := *err
		failure.Err = fmt.Errorf("%w; %s", failure.Err, hint)
		return &failure
	case interface{ Unwrap() []error }:
		var all []error
		for _, err := range err.Unwrap() {
			all = append(all, d.addHints(err))
		}
		return errors.Join(all...)
	}
	return err
}

// storedDefinition gives one also for a document that cannot be run: it must still be there to be mended.
func (m *Manager) storedDefinition(record records.Record) *definition {
	def := m.definitionOf(record.ID, record.Body)
	if def.err = cmp.Or(record.Err, def.err); def.err != nil {
		def.err = couchflow.Fatal(fmt.Errorf("jobs: job %q: %w", def.name, def.err))
	}
	return def
}

// definitionOf has the document's mistakes as its err.
func (m *Manager) definitionOf(id string, document []byte) *definition {
	doc, err := settings.Parse("", document)
	if err != nil {
		return &definition{id: id, name: id, enabled: true, owner: byAPI, err: invalid("%w", err)}
	}
	j, err := m.loader.Document(doc)
	def := &definition{id: id, name: cmp.Or(j.Name, id), enabled: j.Enabled || j.ID == "", owner: byAPI, err: err, document: document}
	if err == nil {
		def.config, def.hasAttachments, def.isShared, def.isDryRun = j, j.HasAttachments(), j.Shared, j.DryRun
	}
	return def
}
