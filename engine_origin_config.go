package couchflow

import (
	"context"
	"errors"
	"fmt"
	"maps"

	"github.com/couchflow/couchflow/internal/engine/layout"
	"github.com/couchflow/couchflow/internal/engine/optional"
)

func isOriginsPosition(position string) bool {
	_, isLayout := layout.Count(position)
	return isLayout
}

// originsPosition returns the position of the job's own checkpoint, which never moves.
func (c *config) originsPosition() string { return layout.Position(c.part.total()) }

// checkpointName returns the name under which the pipeline's own checkpoint is stored.
func (c *config) checkpointName() string { return PartName(c.env.Job, c.part.index) }

// readsOrigin reports whether the origin belongs to the pipeline's part of the job.
func (c *config) readsOrigin(origin string) bool { return c.part.has(origin) }

// takeRereaders notes how a source can read its documents again.
func (c *config) takeRereaders(source Source) {
	c.rereader, _ = optional.As[Rereader](source)
	if c.rereader != nil {
		c.bulkRereader, _ = optional.As[BulkRereader](source)
		c.lister, _ = optional.As[Lister](source)
	}
}

// takeMultiSource notes whether the source has many origins. The job's rereaders are then those
// of the prototype, which only tell what the source of each origin can do.
func (c *config) takeMultiSource() {
	c.multi, _ = optional.As[MultiSource](c.source)
	if c.multi == nil {
		return
	}
	c.env.ManyOrigins = true
	c.takeRereaders(c.multi.Prototype())
	c.originStore, _ = optional.As[OriginStore](c.chosenStore())
}

func (c *config) validateMultiSource() {
	if c.multi == nil {
		return
	}
	needsNoStore := c.env.DryRun && c.chosenStore() == nil
	c.require(c.originStore != nil || needsNoStore, "WithCheckpoints",
		"a job with many databases needs a store that keeps a position for each: use a file or a SQL database")
	c.require(progressKeeperOf(c.sink) == nil, "WithSink",
		"the sink records the progress of one database, so it cannot take many: use a job for each database")
	c.require(c.shared == nil, "WithSource", "a source of many origins cannot be shared among processes")
}

// originPolicies returns the policies for one origin's source. The pool of readers, and no grace period,
// waits for a database that is missing.
func originPolicies(policies map[Stage]stagePolicy) map[Stage]stagePolicy {
	contact := &sourceContact{}
	contact.notePage()
	source := policies[StageSource]
	source.contact = contact
	policies = maps.Clone(policies)
	policies[StageSource] = source
	return policies
}

// forOrigin returns the settings that a job of that one origin would have. It fails if the source does not select the origin.
func (c *config) forOrigin(origin string) (*config, error) {
	source, err := c.multi.SourceOf(origin)
	if err != nil {
		return nil, err
	}
	single, ok := optional.As[SingleOrigin](source)
	if !ok {
		return nil, Fatal(fmt.Errorf("the source of the origin %.200q is no SingleOrigin", origin))
	}
	own := *c
	own.multi = nil
	own.source = source
	own.takeRereaders(source)
	own.hasOneOrigin = true
	own.env.Origin, own.keyspace = single.Origin()
	if own.env.Origin != origin {
		return nil, Fatal(fmt.Errorf("the source of the origin %.200q has the origin %.200q", origin, own.env.Origin))
	}
	own.env.Logger = c.env.Logger.With("origin", origin)
	own.policies = originPolicies(c.policies)
	return &own, nil
}

// checkManyOrigins returns an error if the source has many origins, and a driver would mix up their documents.
func (c *config) checkManyOrigins(ctx context.Context) error {
	if c.multi == nil {
		return nil
	}
	var failures []error
	if checker, ok := optional.As[OriginChecker](c.attachments); ok {
		failures = append(failures, c.stageError(StageAttachments, Fatal(checker.CheckManyOrigins(ctx))))
	}
	if checker, ok := optional.As[OriginChecker](c.sink); ok {
		failures = append(failures, c.stageError(StageSink, Fatal(checker.CheckManyOrigins(ctx))))
	}
	return errors.Join(failures...)
}

// checkKindOfCheckpoint returns an error if the job's checkpoint was made for one database and the source has many, or the reverse.
func (c *config) checkKindOfCheckpoint(saved Checkpoint) error {
	const remedy = "reset the checkpoint to read everything again, or give the job another id"
	switch {
	case saved.Position == "" || isOriginsPosition(saved.Position) == (c.multi != nil):
		return nil
	case c.multi != nil:
		return fmt.Errorf("%w: it was made for a single database, and the source has many; %s", ErrSourceChanged, remedy)
	}
	return fmt.Errorf("%w: it was made for many databases, and the source is a single one; %s", ErrSourceChanged, remedy)
}
