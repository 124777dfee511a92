package driverutil

import (
	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/engine/flow"
)

// BareTombstone returns a Delete or Remove without attachments, whose body has only _id, _rev, and
// _deleted or _removed.
func BareTombstone(c couchflow.Change) couchflow.Change {
	c.Doc = flow.TombstoneBody(c.ID, c.Rev, c.Op == couchflow.Remove)
	c.Attachments = nil
	return c
}
