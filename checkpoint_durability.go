package couchflow

import "github.com/couchflow/couchflow/internal/engine/optional"

// A CheckpointDependent is a [Source] that may skip changes when it has no checkpoint, since
// it then starts at the present moment. [New] refuses it without a durable checkpoint store.
type CheckpointDependent interface {
	// CheckWithoutCheckpoint returns nil if a start without a checkpoint loses nothing that
	// the user wants. Otherwise its error names the setting to change. It does no I/O.
	CheckWithoutCheckpoint() error
}

// A VolatileStore is a [CheckpointStore] whose checkpoints may vanish in normal operation,
// such as with the process or with the source's database. Any other store is taken to be durable.
type VolatileStore interface {
	// IsVolatile does no I/O.
	IsVolatile() bool
}

// validateCheckpointStore refuses a source that would skip changes once its checkpoint is gone.
func (c *config) validateCheckpointStore() {
	source, ok := optional.As[CheckpointDependent](c.source)
	if !ok || c.env.DryRun || c.hasDurableCheckpoints() {
		return
	}
	err := source.CheckWithoutCheckpoint()
	c.require(err == nil, "WithCheckpoints", "no durable checkpoint store: use a file or a SQL database, since %w", err)
}

func (c *config) hasDurableCheckpoints() bool {
	store := c.checkpoints
	if store == nil {
		store, _ = optional.As[CheckpointStore](c.source)
	}
	volatile, ok := optional.As[VolatileStore](store)
	return store != nil && (!ok || !volatile.IsVolatile())
}
