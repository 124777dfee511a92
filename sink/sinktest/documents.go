package sinktest

import (
	"fmt"
	"reflect"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// A docSpec is a document as a case describes it. Its members are JSON text.
type docSpec struct{ id, members string }

func newChange(id, rev string) couchflow.Change {
	return couchflow.Change{ID: id, Rev: rev, Seq: rev, Origin: origin, Keyspace: couchflow.Keyspace{Database: origin}}
}

// upsert returns an upsert whose body has the given members. If the target has a NewDoc, the body
// comes from that, and two bodies are equal only if their ids and the given members are.
func (s *subject) upsert(id, rev, members string) couchflow.Change {
	s.T.Helper()
	c := newChange(id, rev)
	if s.NewDoc == nil {
		c.Doc = fmt.Appendf(nil, `{"_id":%s,"_rev":%q,%s}`, rawjson.Quote(id), rev, members)
		return c
	}
	spec := docSpec{id, members}
	if s.docNumbers[spec] == 0 {
		s.docNumbers[spec] = len(s.docNumbers) + 1
	}
	c.Doc = s.ownDoc(id, rev, s.docNumbers[spec])
	return c
}

// ownDoc returns the body of the target's document number n.
func (s *subject) ownDoc(id, rev string, n int) []byte {
	s.T.Helper()
	text, err := rawjson.Marshal(s.NewDoc(n))
	s.Must("encode the result of NewDoc", err)
	text, err = rawjson.Body([]byte(text))
	s.Must("the result of NewDoc", err)
	members := rawjson.Open(text)
	members.Put("_id", rawjson.Quote(id))
	members.Put("_rev", rawjson.Quote(rev))
	return []byte(members.String())
}

// sameBody compares two bodies. The documents of NewDoc need not keep their _id and _rev.
func (s *subject) sameBody(want, got []byte) bool {
	s.T.Helper()
	wantMembers, gotMembers := s.Parse(want), s.Parse(got)
	if s.NewDoc != nil {
		for _, name := range []string{"_id", "_rev"} {
			delete(wantMembers, name)
			delete(gotMembers, name)
		}
	}
	return reflect.DeepEqual(wantMembers, gotMembers)
}

func tombstone(id, rev string, op couchflow.Op) couchflow.Change {
	c := newChange(id, rev)
	c.Op = op
	return driverutil.BareTombstone(c)
}
