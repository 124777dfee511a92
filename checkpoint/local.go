package checkpoint

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"

	"github.com/couchflow/couchflow"
)

// LocalDocs is a database with _local documents, which are neither replicated
// nor shown in the feed. The Source of package couch implements it.
type LocalDocs interface {
	// GetLocal returns the document, or nil if there is none.
	GetLocal(ctx context.Context, name string) (json.RawMessage, error)
	// PutLocal writes the document, which holds the _rev that GetLocal returned, if any.
	PutLocal(ctx context.Context, name string, doc json.RawMessage) error
}

// Local keeps each job's checkpoint in the source, as the document
// _local/couchflow-JOB. It needs no other storage, but has limits:
//   - The checkpoint vanishes with its database. If the database is recreated while
//     the job is stopped, the job starts over without an error.
//   - CouchDB cannot compare and set these documents, so in a rare race a save from an
//     earlier run is accepted.
//   - Sync Gateway drops a _local document that has not been used for 90 days.
//   - A job of many databases cannot use it, and needs a [File] or [SQL].
type Local struct {
	docs LocalDocs
}

// NewLocal returns a store in docs, whose account must be allowed to write.
func NewLocal(docs LocalDocs) *Local { return &Local{docs: docs} }

// IsVolatile implements [couchflow.VolatileStore]: the checkpoints end with the database.
func (*Local) IsVolatile() bool { return true }

// localName keeps slashes and percent signs out of the name, since not every
// server can address a document that has them.
func localName(job string) string {
	return "couchflow-" + strings.NewReplacer("~", "~7E", "/", "~2F", "%", "~25").Replace(job)
}

// Load implements [couchflow.CheckpointStore].
func (l *Local) Load(ctx context.Context, job string) (couchflow.Checkpoint, error) {
	doc, err := l.docs.GetLocal(ctx, localName(job))
	if err != nil {
		return couchflow.Checkpoint{}, wrapLocal(job, err)
	}
	c, err := decode(job, doc)
	return c, wrapLocal(job, err)
}

// Save implements [couchflow.CheckpointStore].
func (l *Local) Save(ctx context.Context, c couchflow.Checkpoint) error {
	old, err := l.docs.GetLocal(ctx, localName(c.Job))
	if err != nil {
		return wrapLocal(c.Job, err)
	}
	doc, err := encode(c, old)
	if err != nil {
		return wrapLocal(c.Job, err)
	}
	return wrapLocal(c.Job, l.docs.PutLocal(ctx, localName(c.Job), doc))
}

func wrapLocal(job string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("checkpoint: _local/%s: %w", localName(job), err)
}
