package jobs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strconv"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/internal/config"
	"github.com/couchflow/couchflow/jobs/internal/store"
	"github.com/couchflow/couchflow/metrics"
)

const checkTimeout = 30 * time.Second

// A builder turns definitions into pipelines, and knows which stores each job uses.
type builder struct {
	// maxStall is how long a resumable operation may keep failing without progress.
	maxStall time.Duration

	env    couchflow.Env
	state  *store.Store
	stores *config.Stores
	leaser couchflow.Leaser // nil on SQLite
	lease  time.Duration
	// resources are the pools and transports that the jobs share.
	resources driver.Resources
}

func newBuilder(cfg Config, state *store.Store) *builder {
	given := couchflow.Env{Logger: cfg.Logger, MeterProvider: cfg.MeterProvider, TracerProvider: cfg.TracerProvider}
	withDefaults := couchflow.EnvFrom(couchflow.ContextWithEnv(context.Background(), given))
	b := &builder{env: withDefaults, state: state, stores: config.NewStores(cfg.DB), lease: cfg.Lease, maxStall: defaultMaxStall}
	if !state.IsSQLite() {
		b.leaser = state.Leaser()
	}
	return b
}

// A pipeline is a built job, with the components that must be closed after it.
type pipeline struct {
	*couchflow.Pipeline
	components *config.Components
}

// defineInCode returns the definition of a job from code, or what is wrong with its options.
func (b *builder) defineInCode(job *Job) (*definition, error) {
	def := &definition{id: job.ID, name: job.ID, isEnabled: true, managedBy: byCode, code: job, parts: cmp.Or(job.Parts, 1)}
	// Options are opaque, but the status of a pipeline shows what they set.
	if trial, err := couchflow.New(job.ID, append(slices.Clip(job.Options), couchflow.WithDLQ(b.stores.DLQ))...); err == nil {
		status := trial.Status()
		_, def.hasAttachments = status.Stages[couchflow.StageAttachments]
		def.isShared = status.Shared
		def.isDryRun = status.DryRun
		def.hasManyOrigins = status.Origins != nil
	}
	// As in a run, so that a second maintainer, or parts of a single origin, are refused now.
	first := wholeJob
	if def.parts < 0 || def.canBeSplit(b.state) {
		first.count = def.parts
	}
	_, err := b.buildPart(def, first, couchflow.WithMaintainer(&maintainer{}))
	return def, err
}

// buildPart is like build, for one part of the job.
func (b *builder) buildPart(def *definition, p part, more ...couchflow.Option) (*pipeline, error) {
	if p != wholeJob || def.hasManyOrigins && def.canBeSplit(b.state) {
		more = append(more, couchflow.WithPart(p.index, p.count))
	}
	return b.build(def, more...)
}

// build returns the pipeline of a whole job, which has not connected to anything yet.
func (b *builder) build(def *definition, more ...couchflow.Option) (*pipeline, error) {
	components, err := openComponents(def, &b.resources)
	if err != nil {
		return nil, err
	}
	options := []couchflow.Option{
		couchflow.WithName(def.name),
		couchflow.WithDLQ(b.dlqOf(def)),
		couchflow.WithLogger(b.env.Logger),
		couchflow.WithMeterProvider(b.env.MeterProvider),
		couchflow.WithTracerProvider(b.env.TracerProvider),
	}
	if checkpoints := b.checkpointsOf(def); checkpoints != nil {
		options = append(options, couchflow.WithCheckpoints(checkpoints))
	}
	if b.leaser != nil && !def.isShared {
		options = append(options, couchflow.WithLease(b.leaser, b.lease))
	}
	if b.hasPrivateDLQ(def) && def.code != nil { // Before the job's own options, which may override it.
		options = append(options, couchflow.WithDLQOptions(couchflow.DLQOptions{NoReplayAtStart: true}))
	}
	options = slices.Concat(options, more, components.Options)
	if b.hasPrivateDLQ(def) && def.config != nil {
		dlqOptions := def.config.DLQOptions
		dlqOptions.NoReplayAtStart = true
		options = append(options, couchflow.WithDLQOptions(dlqOptions))
	}
	built, err := couchflow.New(def.id, options...)
	if err != nil {
		return nil, errors.Join(err, components.Close())
	}
	return &pipeline{Pipeline: built, components: components}, nil
}

func openComponents(def *definition, resources *driver.Resources) (*config.Components, error) {
	if def.err != nil {
		return nil, def.err
	}
	if def.code != nil {
		return &config.Components{Options: def.code.Options}, nil
	}
	components, err := def.config.Open(resources)
	if err != nil {
		return nil, fmt.Errorf("jobs: job %q: %w", def.name, err)
	}
	return components, nil
}

// checkpointsOf returns a job's checkpoint store, or nil if the job keeps no checkpoint.
func (b *builder) checkpointsOf(def *definition) couchflow.CheckpointStore {
	switch {
	case def.config != nil:
		checkpoints, _ := b.stores.Of(def.config)
		return checkpoints
	case def.code == nil:
		return nil
	case def.isShared:
		return def.code.Checkpoints
	}
	return cmp.Or(def.code.Checkpoints, b.stores.Checkpoints)
}

// dlqOf returns a job's dead-letter queue.
func (b *builder) dlqOf(def *definition) couchflow.DLQ {
	switch {
	case def.config != nil:
		_, queue := b.stores.Of(def.config)
		return queue
	case def.code != nil && def.code.DLQ != nil:
		return def.code.DLQ
	}
	return b.stores.DLQ
}

// hasPrivateDLQ is true for a worker of a shared source whose dead letters other machines cannot see.
func (b *builder) hasPrivateDLQ(def *definition) bool {
	return def.isShared && b.state.IsSQLite() && (def.code == nil || def.code.DLQ == nil)
}

// check tests a job's source, destinations and stores once, and writes nothing.
func (b *builder) check(ctx context.Context, def *definition, more ...couchflow.Option) error {
	built, err := b.build(def, more...)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(def.withKeys(ctx), checkTimeout)
	defer cancel()
	err = built.Check(ctx)
	if err == nil {
		_, err = b.checkLocations(b.dryRunContext(ctx), def)
		err = def.checkpointError(err)
	}
	return errors.Join(withRemedies(def.addHints(err)), built.components.Close())
}

// dryRunContext returns a context in which no database or table is created.
func (b *builder) dryRunContext(ctx context.Context) context.Context {
	env := b.env
	env.DryRun = true
	return couchflow.ContextWithEnv(ctx, env)
}

func (b *builder) logger(def *definition) *slog.Logger {
	return b.env.Logger.With("job_id", def.name, "pipeline", def.name)
}

func (b *builder) recorder(job target) *metrics.Recorder {
	recorder := metrics.NewRecorder(b.env.MeterProvider, job.def.name, job.def.name)
	if job.part != wholeJob {
		return recorder.With("part", strconv.Itoa(job.part.index))
	}
	return recorder
}
