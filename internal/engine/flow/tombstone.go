package flow

import (
	"fmt"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// TombstoneBody returns a body that has only _id, _rev, and _removed or else _deleted.
func TombstoneBody(id, rev string, isRemoval bool) []byte {
	flag := "_deleted"
	if isRemoval {
		flag = "_removed"
	}
	return fmt.Appendf(nil, `{"_id":%s,"_rev":%s,"%s":true}`, rawjson.Quote(id), rawjson.Quote(rev), flag)
}
