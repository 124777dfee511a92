package couchflow

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/couchflow/couchflow/internal/engine/optional"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/metrics"
)

// config is what the options chose. Except for contact, it does not change after New.
type config struct {
	env  Env
	name string

	source       Source
	multi        MultiSource  // nil unless the source has many origins
	originStore  OriginStore  // nil without many origins, and in a dry run without a store
	rereader     Rereader     // nil if the source cannot re-read
	bulkRereader BulkRereader // nil if the source cannot re-read in bulk
	lister       Lister       // nil if the source cannot list
	shared       SharedSource // nil if the source is not shared
	shareChecker ShareChecker
	hasOneOrigin bool     // the source is a SingleOrigin
	keyspace     Keyspace // of a SingleOrigin
	transformers []Transformer
	attachments  AttachmentHandler
	sink         Sink
	sequencer    Sequencer      // nil if the source is none
	progress     ProgressKeeper // nil unless the sink keeps progress and the source is a Sequencer
	afterWrite   func(context.Context, Change) error
	checkpoints  CheckpointStore
	dlq          DLQ
	leaser       Leaser
	maintainer   Maintainer

	version            string
	verifySchedule     VerifySchedule
	dlqOptions         DLQOptions
	chosenPolicies     map[Stage]Policy
	policies           map[Stage]stagePolicy
	contact            *sourceContact
	limits             Limits
	concurrency        int
	removesUnmatched   bool
	movesDocuments     bool // a write-back removes documents from the source
	deletesFromSource  bool // a write-back removes documents or attachments
	sequential         bool
	startOver          bool
	removesDeleted     bool // the documents of a deleted origin are removed
	checkpointInterval time.Duration
	drainTimeout       time.Duration
	leaseDuration      time.Duration
	part               part

	targets      []target // the parts of the sink that can be verified
	unverifiable []string // why the other parts cannot
	mayRedeliver bool     // it is harmless to deliver a document again

	validationErrors []error
}

func newConfig(job string, opts []Option) (*config, error) {
	c := &config{
		env:                Env{Job: job, MemoryBudget: defaultMemoryBudget},
		chosenPolicies:     map[Stage]Policy{},
		concurrency:        16,
		checkpointInterval: time.Second,
		verifySchedule:     VerifySchedule{Every: 24 * time.Hour},
		drainTimeout:       20 * time.Second,
	}
	for _, opt := range opts {
		c.require(opt != nil, "", "an option is nil")
		if opt != nil {
			opt(c)
		}
	}
	c.takeRereaders(c.source)
	c.takeMultiSource()
	c.shared, _ = optional.As[SharedSource](c.source)
	c.shareChecker = as[ShareChecker](c.source)
	c.env.Shared = c.shared != nil
	if source, ok := optional.As[SingleOrigin](c.source); ok {
		c.hasOneOrigin = true
		c.env.Origin, c.keyspace = source.Origin()
	}
	if source, ok := optional.As[Sequencer](c.source); ok {
		c.sequencer = source
		c.env.SourceAddress = source.Address()
		c.progress = progressKeeperOf(c.sink)
	}
	c.validate()
	if len(c.validationErrors) > 0 {
		return nil, c.jobError(errors.Join(c.validationErrors...))
	}
	c.fillDefaults()
	return c, nil
}

// require records a [FieldError] for the named option, unless isValid is true.
func (c *config) require(isValid bool, option, format string, args ...any) {
	if !isValid {
		c.validationErrors = append(c.validationErrors, &FieldError{Field: option, Err: errs.Errorf(format, args...)})
	}
}

// setComponent stores the argument of an option in field. It refuses a nil argument, also
// inside an interface, and a field that is already set.
func setComponent[T any](c *config, option string, field *T, value T) {
	c.require(!isNil(value), option, "the argument is nil")
	if !isNil(value) {
		c.require(isNil(*field), option, "the option was given twice")
		*field = value
	}
}

func isNil(value any) bool {
	v := reflect.ValueOf(value)
	return !v.IsValid() || (v.Kind() == reflect.Pointer || v.Kind() == reflect.Func) && v.IsNil()
}

func (c *config) validate() {
	job := c.env.Job
	c.require(job != "", "", "the job id is empty")
	c.require(utf8.ValidString(job) && !strings.ContainsFunc(job, unicode.IsControl), "", "the job id is not printable text")
	c.require(c.source != nil, "WithSource", "the job has no source")
	c.require(c.sink != nil, "WithSink", "the job has no sink")
	c.require(c.concurrency > 0, "WithConcurrency", "must be at least 1, not %d", c.concurrency)
	c.require(c.env.MemoryBudget > 0, "WithMemoryBudget", "must be at least 1 byte, not %d", c.env.MemoryBudget)
	c.require(c.checkpointInterval >= 0, "WithCheckpointInterval", "cannot be negative")
	c.require(c.drainTimeout >= 0, "WithDrainTimeout", "cannot be negative")
	c.require(c.leaser == nil || c.leaseDuration >= time.Second,
		"WithLease", "the duration must be at least a second, not %v", c.leaseDuration)
	c.require(c.shared == nil || c.checkpoints == nil && c.leaser == nil && !c.startOver, "WithSource",
		"the source is shared among processes and keeps its own position, so it takes no checkpoint store, lease or starting over")
	c.require(slices.Contains([]UnmatchedAction{"", RemoveUnmatched, KeepUnmatched}, c.env.Unmatched),
		"WithUnmatched", "must be RemoveUnmatched or KeepUnmatched, not %q", c.env.Unmatched)
	c.require(c.limits.isValid(), "WithLimits", "limits cannot be negative")
	c.require(as[Limiter](c.sink).Limits().isValid(), "WithSink", "the sink suggests negative limits")
	c.require(c.dlq != nil || c.dlqOptions == DLQOptions{}, "WithDLQOptions", "needs %s", errs.Field("WithDLQ"))
	c.require(c.dlqOptions.MaxReplays >= 0, "WithDLQOptions", "%s cannot be negative", errs.Field("MaxReplays"))
	c.require(!c.dlqOptions.OmitBodies || c.source == nil || c.rereader != nil, "WithDLQOptions",
		"%s needs a source that can re-read documents, or nothing could be replayed", errs.Field("OmitBodies"))
	c.require(c.verifySchedule.Every >= 0, "WithVerifySchedule", "%s cannot be negative", errs.Field("Every"))
	c.require(c.verifySchedule.Depth.isValid(), "WithVerifySchedule",
		"%s must be %q or %q, not %q", errs.Field("Depth"), DepthRevisions, DepthContents, c.verifySchedule.Depth)
	c.validateLinks()
	c.validateProgress()
	c.validateCheckpointStore()
	c.validateMultiSource()
	c.validatePart()
	c.validateRemoval()
	for _, stage := range slices.Sorted(maps.Keys(c.chosenPolicies)) {
		c.validatePolicy(stage, c.chosenPolicies[stage])
	}
}

func (c *config) validatePolicy(stage Stage, p Policy) {
	const option = "WithPolicy"
	if !slices.Contains(allStages(), stage) {
		c.require(false, option, "unknown stage %q", stage)
		return
	}
	c.require(p.MaxAttempts >= 0 && p.MinBackoff >= 0 && p.MaxBackoff >= 0 && p.Timeout >= 0,
		option, "stage %s: attempts and durations cannot be negative", stage)
	c.require(p.MaxBackoff <= 0 || p.MinBackoff <= p.MaxBackoff,
		option, "stage %s: %s %v is above %s %v", stage, errs.Field("MinBackoff"), p.MinBackoff, errs.Field("MaxBackoff"), p.MaxBackoff)
	c.require(p.OnFatal != ActionSkip,
		option, "stage %s: %s cannot skip, since that would drop every document", stage, errs.Field("OnFatal"))
	for _, action := range []Action{p.OnRejected, p.OnFatal} {
		switch {
		case action == "" || action == ActionHalt:
		case action != ActionDeadLetter && action != ActionSkip:
			c.require(false, option, "stage %s: unknown action %q", stage, action)
		case stage == StageSource || stage == StageCheckpoint || stage == StageDLQ:
			c.require(false, option, "stage %s can only halt, not %s", stage, action)
		case action == ActionDeadLetter:
			c.require(c.dlq != nil, option, "stage %s: %s needs %s", stage, action, errs.Field("WithDLQ"))
		}
	}
}

// validateLinks refuses a write-back that would leave files which nothing names.
func (c *config) validateLinks() {
	field := as[LinkRequirer](c.attachments).RequiredLinks()
	if field == "" {
		return
	}
	err := as[LinkChecker](c.sink).CheckLinks(LinkQuery{Field: field})
	c.require(err == nil, "WithAttachments",
		"the write-back removes documents from the source, so the sink must store the links to their files: %w", err)
}

// validateProgress refuses a source that would deliver less than the sink's record of progress claims.
func (c *config) validateProgress() {
	if c.progress == nil {
		return
	}
	err := c.sequencer.CheckComplete()
	c.require(err == nil, "WithSource", "the sink takes the place of a program that stores every document: %w", err)
}

// validateCheckpointStore refuses a source that would skip changes once its checkpoint is gone.
func (c *config) validateCheckpointStore() {
	store := c.chosenStore()
	isDurable := store != nil && !as[VolatileStore](store).IsVolatile()
	if isDurable || c.env.DryRun {
		return
	}
	err := as[CheckpointDependent](c.source).CheckWithoutCheckpoint()
	c.require(err == nil, "WithCheckpoints", "no durable checkpoint store: use a file or a SQL database, since %w", err)
}

// chosenStore returns the store that an option has set, or else the source if it is a store, or else nil.
func (c *config) chosenStore() CheckpointStore {
	if c.checkpoints != nil {
		return c.checkpoints
	}
	store, _ := optional.As[CheckpointStore](c.source)
	return store
}

func (c *config) fillDefaults() {
	name := cmp.Or(c.name, c.env.Job)
	c.env = c.env.withDefaults()
	c.env.Logger = c.env.Logger.With("job_id", name, "pipeline", name)
	c.env.Metrics = metrics.NewRecorder(c.env.MeterProvider, name, name)
	if c.part.total() > 1 {
		c.env.Logger = c.env.Logger.With("part", c.part.index)
		c.env.Metrics = c.env.Metrics.With("part", strconv.Itoa(c.part.index))
	}

	c.checkpoints = c.chosenStore()
	if c.checkpoints == nil {
		c.checkpoints = &defaultStore{}
	}

	c.removesUnmatched = c.env.Unmatched.removesFrom(c.sink)
	c.movesDocuments = as[LinkRequirer](c.attachments).RequiredLinks() != ""
	c.targets, c.unverifiable = targetsOf(c.sink, "the sink")
	c.deletesFromSource = c.movesDocuments || !as[StateHolder](c.attachments).HoldsState()
	c.mayRedeliver = holdsState(c.sink) && !c.deletesFromSource && c.afterWrite == nil
	c.limits = c.limits.withFallback(as[Limiter](c.sink).Limits()).withFallback(defaultLimits())
	if c.sequential {
		c.limits.MaxChanges = 1
	}

	c.policies = map[Stage]stagePolicy{}
	c.contact = &sourceContact{startOver: c.startOver}
	for _, stage := range allStages() {
		policy := newStagePolicy(stage, c.chosenPolicies[stage], c.dlq != nil)
		policy.contact = c.contact
		c.policies[stage] = policy
	}
	c.contact.grace = c.policies[StageSource].MaxBackoff
}

// as returns the optional interface I of a driver, or else its default. [plainDriver] must implement I.
func as[I, T any](driver T) I {
	if found, ok := optional.As[I](driver); ok {
		return found
	}
	return any(plainDriver{}).(I)
}

// A plainDriver answers for a driver that lacks an optional interface.
type plainDriver struct{}

func (plainDriver) Start(context.Context, Env) error               { return nil }
func (plainDriver) Check(context.Context) error                    { return nil }
func (plainDriver) Identify(context.Context) (Identity, error)     { return Identity{}, nil }
func (plainDriver) CheckWithoutCheckpoint() error                  { return nil }
func (plainDriver) DiffersOnlyInFilter(string) bool                { return false }
func (plainDriver) HoldsState() bool                               { return true } // For sinks, see holdsState.
func (plainDriver) Version() string                                { return "" }
func (plainDriver) CheckShare() error                              { return nil }
func (plainDriver) RequiredLinks() string                          { return "" }
func (plainDriver) CheckLinks(LinkQuery) error                     { return nil }
func (plainDriver) Limits() Limits                                 { return Limits{} }
func (plainDriver) Mirrors() bool                                  { return false }
func (plainDriver) IsEmpty(context.Context) (bool, error)          { return false, errors.ErrUnsupported }
func (plainDriver) Warnings() []string                             { return nil }
func (plainDriver) Destination() Destination                       { return Destination{} }
func (plainDriver) IsVolatile() bool                               { return false }
func (plainDriver) ServerInstance(context.Context) (string, error) { return "", nil }

func (plainDriver) WatchDrift(ctx context.Context, _ func(*Change, DriftPath)) context.Context {
	return ctx
}

// A component is a driver of the pipeline, as far as starting and checking go.
type component struct {
	stage   Stage
	starter Starter
	checker Checker
}

func componentOf[T any](stage Stage, driver T) component {
	return component{stage, as[Starter](driver), as[Checker](driver)}
}

// components lists the drivers in the order in which they start. The stores go
// early, so that a second process is turned away before it touches the sink.
func (c *config) components() []component {
	all := []component{componentOf(StageSource, c.source), componentOf(StageCheckpoint, c.checkpoints), componentOf(StageDLQ, c.dlq)}
	for _, t := range c.transformers {
		all = append(all, componentOf(StageTransform, t))
	}
	return append(all, componentOf(StageAttachments, c.attachments), componentOf(StageSink, c.sink))
}

func (c *config) hasStage(stage Stage) bool {
	switch stage {
	case StageTransform:
		return len(c.transformers) > 0
	case StageAttachments:
		return c.attachments != nil
	case StageAfterWrite:
		return c.afterWrite != nil
	case StageDLQ:
		return c.usesDLQ()
	}
	return true
}

// usesDLQ reports whether dead letters are really stored and replayed.
func (c *config) usesDLQ() bool { return c.dlq != nil && !c.env.DryRun }

func (c *config) hasCheckpointStore() bool {
	_, isDefault := c.checkpoints.(*defaultStore)
	return !isDefault
}

// isFilterChange reports whether the job reads on although the source's feed is not the checkpoint's.
func (c *config) isFilterChange(savedFeed, feed string) bool {
	return savedFeed != "" && savedFeed != feed && !c.startOver && as[FilterChanger](c.source).DiffersOnlyInFilter(savedFeed)
}

// documentsOf checks keys that a caller has given, and returns a change without a body for each distinct key.
// It leaves out the keys of other parts of the job.
func (c *config) documentsOf(keys []DocKey) ([]Change, error) {
	ownOrigin := c.env.Origin
	var docs []Change
	seen := map[DocKey]bool{}
	for _, key := range keys {
		doc := Change{ID: key.ID, Origin: key.Origin}
		if ownOrigin != "" {
			if key.Origin != "" && key.Origin != ownOrigin {
				return nil, fmt.Errorf("the document %.200q has the origin %.200q, but the source's is %q", key.ID, key.Origin, ownOrigin)
			}
			doc.Origin, doc.Keyspace = ownOrigin, c.keyspace
		}
		if doc.Origin == "" && (c.shared != nil || c.multi != nil) {
			return nil, errNoOrigin(key)
		}
		if c.multi != nil {
			doc.Keyspace = c.forStoredOrigin(doc.Origin).keyspace
		}
		if err := doc.validate(); err != nil {
			return nil, err
		}
		if !seen[doc.Key()] && c.readsOrigin(doc.Origin) {
			seen[doc.Key()] = true
			docs = append(docs, doc)
		}
	}
	return docs, nil
}

func errNoOrigin(key DocKey) error {
	return fmt.Errorf("the document %.200q needs an origin, since the source can have several", key.ID)
}

// loadCheckpoint returns the job's checkpoint, which is zero if the store has none.
func (c *config) loadCheckpoint(ctx context.Context) (Checkpoint, error) {
	if c.env.DryRun && c.part.index > 0 {
		// A dry run does no changeover, and until that is done only part 0's checkpoint counts.
		if first, err := layoutsOf(c).loadPart(ctx, 0); err != nil || !first.admits(c.part.total()) {
			return first, err
		}
	}
	return layoutsOf(c).loadPart(ctx, c.part.index)
}

func (c *config) jobError(err error) error {
	return fmt.Errorf("couchflow: job %q: %w", c.env.Job, err)
}

// stageError returns err, unless it is nil, as the [*Error] of a single attempt.
func (c *config) stageError(stage Stage, err error) error {
	if err == nil {
		return nil
	}
	return &Error{Job: c.env.Job, Stage: stage, Attempts: 1, Err: err}
}
