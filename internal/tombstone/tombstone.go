// Package tombstone takes the body off a Delete or a Remove. Applications often delete a
// document by adding _deleted to it, so a tombstone can have every field of the document.
package tombstone

import (
	"fmt"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/jsonpath"
)

// Bare returns a Delete or Remove without attachments, whose body has only _id, _rev, and
// _deleted or _removed.
func Bare(c couchflow.Change) couchflow.Change {
	flag := "_deleted"
	if c.Op == couchflow.Remove {
		flag = "_removed"
	}
	c.Doc = fmt.Appendf(nil, `{"_id":%s,"_rev":%s,"%s":true}`, jsonpath.Quote(c.ID), jsonpath.Quote(c.Rev), flag)
	c.Attachments = nil
	return c
}
