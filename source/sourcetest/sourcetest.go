// Package sourcetest is the conformance suite for sources. Every source of couchflow passes it,
// and yours can too:
//
//	func TestConformance(t *testing.T) {
//		sourcetest.Run(t, func(t *testing.T) sourcetest.Target {
//			db := newEmptyDatabase(t)
//			return sourcetest.Target{Source: newSource(db), Write: db.write}
//		})
//	}
package sourcetest

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"testing"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/suite"
)

// A Target is a source with nothing in it, and a way to fill it. The source must start at the
// beginning of its feed, and have no filter.
type Target struct {
	Source couchflow.Source
	// Write stores the Doc of each Upsert, and deletes the document of each Delete. A change has only
	// its ID, its Op and its Doc, which has an _id, and for a Delete also _deleted. The database chooses
	// the revisions. A call has each document once.
	Write func(ctx context.Context, changes []couchflow.Change) error
	// Recreate, if it is set, replaces the database with an empty one, and returns a source for that.
	Recreate func() couchflow.Source
	// CutOff, if it is set, keeps the source from its server until restore is called. Write must still work.
	CutOff func() (restore func())
}

// Run checks the contracts of [couchflow.Source] and [couchflow.Feed], and those of the optional
// interfaces that the source has. It calls newTarget once for each case, and starts the source itself.
// A source that is a [couchflow.CheckpointStore] is given its positions to save, as in a pipeline.
//
// The large cases have 600 documents, so choose settings that make several pages of those.
func Run(t *testing.T, newTarget func(t *testing.T) Target) {
	t.Helper()
	suite.Run(t, slices.Concat(feedCases(), optionalCases()), func(t *testing.T) *subject {
		s := &subject{Target: newTarget(t), Harness: suite.NewHarness(t, job), written: map[string]couchflow.Change{}}
		suite.CheckAndStart(s.Harness, s.Source)
		return s
	})
}

const (
	job      = "sourcetest"
	manyDocs = 600
)

// A subject is a target under test.
type subject struct {
	Target
	suite.Harness
	// written has the last change that the case has written of each document.
	written map[string]couchflow.Change
}

func (s *subject) write(changes ...couchflow.Change) {
	s.T.Helper()
	s.Must("the target's Write", s.Write(s.Ctx, changes))
	for _, c := range changes {
		s.written[c.ID] = c
	}
}

// expectState checks that a change from the source gives the state that the case wrote last.
func (s *subject) expectState(got couchflow.Change) {
	s.T.Helper()
	want, ok := s.written[got.ID]
	switch {
	case !ok:
		s.T.Fatalf("the source has the document %.40q, which was never written", got.ID)
	case got.Op != want.Op:
		s.T.Fatalf("the last change of %.40q is a %s, and should be a %s", got.ID, got.Op, want.Op)
	case got.Op == couchflow.Upsert:
		s.ExpectMembers(got, want.Doc)
	}
}

// expectAllWritten checks that the changes leave each document in the state that the case wrote last.
func (s *subject) expectAllWritten(changes []couchflow.Change) {
	s.T.Helper()
	last := lastByID(changes)
	for _, c := range last {
		s.expectState(c)
	}
	for _, id := range slices.Sorted(maps.Keys(s.written)) {
		if _, ok := last[id]; !ok {
			s.T.Fatalf("the feed has left out %d of %d documents, such as %.40q", len(s.written)-len(last), len(s.written), id)
		}
	}
}

func lastByID(changes []couchflow.Change) map[string]couchflow.Change {
	last := map[string]couchflow.Change{}
	for _, c := range changes {
		last[c.ID] = c
	}
	return last
}

// upsert returns an upsert whose body has the given members, as JSON text.
func upsert(id, members string) couchflow.Change {
	return couchflow.Change{ID: id, Doc: fmt.Appendf(nil, `{"_id":%s,%s}`, rawjson.Quote(id), members)}
}

func deletion(id string) couchflow.Change {
	c := upsert(id, `"_deleted":true`)
	c.Op = couchflow.Delete
	return c
}

func numbered(prefix string, n int) []couchflow.Change {
	changes := make([]couchflow.Change, n)
	for i := range changes {
		changes[i] = upsert(fmt.Sprint(prefix, i), fmt.Sprintf(`"n":%d`, i))
	}
	return changes
}

// withOddIDs returns an upsert for each of some ids that need escaping, or that look alike.
func withOddIDs(members string) []couchflow.Change {
	var changes []couchflow.Change
	for _, id := range []string{"a+b", "a b", "a/b", "A/b", "/a", "a%41", "aA", "100%", "a?b#c", "a&b=c", "<z>", "é😀", "\uFFFD", "line\nbreak", `q"uote\`} {
		changes = append(changes, upsert(id, members))
	}
	return changes
}
