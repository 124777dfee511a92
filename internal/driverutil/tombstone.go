package driverutil

import (
	"fmt"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// BareTombstone returns a Delete or Remove without attachments, whose body has only _id, _rev, and
// _deleted or _removed.
func BareTombstone(c couchflow.Change) couchflow.Change {
	flag := "_deleted"
	if c.Op == couchflow.Remove {
		flag = "_removed"
	}
	c.Doc = fmt.Appendf(nil, `{"_id":%s,"_rev":%s,"%s":true}`, rawjson.Quote(c.ID), rawjson.Quote(c.Rev), flag)
	c.Attachments = nil
	return c
}
