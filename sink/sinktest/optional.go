package sinktest

import (
	"errors"
	"fmt"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/engine/optional"
	"github.com/couchflow/couchflow/internal/suite"
)

func (s *subject) mirrors() bool {
	mirror, ok := optional.As[couchflow.Mirror](s.Sink)
	return ok && mirror.Mirrors()
}

func (s *subject) skipUnlessMirror() {
	s.T.Helper()
	if !s.mirrors() {
		s.T.Skip("the sink does not mirror")
	}
}

func unmatched(id, rev string) couchflow.Change {
	c := tombstone(id, rev, couchflow.Remove)
	c.Unmatched = true
	return c
}

func removesUnmatched(s *subject) {
	s.skipUnlessMirror()
	a, kept := s.upsert("a", "1-a", `"n":1`), s.upsert("b", "1-b", `"n":2`)
	s.write(a, kept)
	s.write(unmatched("a", "2-a"))
	s.expectAbsent(a)
	s.expectStored(kept)

	matchesAgain := s.upsert("a", "3-a", `"n":3`)
	s.write(matchesAgain)
	s.expectStored(matchesAgain)
}

func removesUnknownUnmatched(s *subject) {
	s.skipUnlessMirror()
	never, kept := unmatched("never", "2-a"), s.upsert("b", "1-b", `"n":2`)
	s.write(never)
	s.write(never, kept)
	s.expectAbsent(never)
	s.expectStored(kept)
}

func tellsIfEmpty(s *subject) {
	s.skipUnlessMirror()
	checker := suite.AsOrSkip[couchflow.EmptyChecker](s.Harness, s.Sink)
	expect := func(want bool, when string) {
		s.T.Helper()
		isEmpty, err := checker.IsEmpty(s.Ctx)
		if errors.Is(err, errors.ErrUnsupported) {
			s.T.Skip("the sink cannot tell whether it is empty")
		}
		s.Must("IsEmpty "+when, err)
		if isEmpty != want {
			s.T.Errorf("IsEmpty is %t %s", isEmpty, when)
		}
	}
	expect(true, "before any write")
	s.write(s.upsert("a", "1-a", `"n":1`), s.upsert("b", "1-b", `"n":2`))
	expect(false, "after a write")
	s.write(tombstone("a", "2-a", couchflow.Delete))
	expect(false, "with one document left")
}

func (s *subject) eraserOrSkip() couchflow.Eraser {
	s.T.Helper()
	return suite.AsOrSkip[couchflow.Eraser](s.Harness, s.Sink)
}

// erase erases documents as a pipeline would. It checks that they are gone, unless the sink
// holds events and says that it cannot reach them.
func (s *subject) erase(eraser couchflow.Eraser, ids ...string) {
	s.T.Helper()
	var removals []couchflow.Change
	for _, id := range ids {
		removals = append(removals, tombstone(id, "", couchflow.Remove))
	}
	erasure, err := eraser.Erase(s.Ctx, removals)
	s.Must(fmt.Sprintf("Erase of %q", ids), err)
	if len(erasure.Unreachable) == 0 || s.mirrors() {
		s.expectAbsent(removals...)
	}
}

func erases(s *subject) {
	eraser := s.eraserOrSkip()
	kept := []couchflow.Change{s.upsert("ab", "1-a", `"n":3`), s.upsert("a/b", "1-a", `"n":4`), s.upsert("A", "1-a", `"n":5`)}
	s.write(s.upsert("a", "1-a", `"n":1`), s.upsert("b", "1-b", `"n":2`))
	s.write(kept...)
	s.erase(eraser, "a", "never", "b")
	s.expectStored(kept...)
}

func erasesAgain(s *subject) {
	eraser := s.eraserOrSkip()
	a := s.upsert("a", "1-a", `"n":1`)
	s.write(a)
	s.erase(eraser, "a")
	s.erase(eraser, "a")

	returned := s.upsert("a", "2-a", `"n":2`)
	s.write(returned)
	s.expectStored(returned)
	s.erase(eraser, "a")
}

func erasesOneOrigin(s *subject) {
	eraser := s.eraserOrSkip()
	if !s.SeparatesOrigins {
		s.T.Skip("the sink takes one origin")
	}
	there := s.upsert("a", "1-a", `"from":"there"`)
	there.Origin = "elsewhere"
	s.write(s.upsert("a", "1-a", `"from":"here"`))
	s.write(there)
	s.erase(eraser, "a")
	s.expectStored(there)
}

func erasesBeforeStart(s *subject) {
	// Lookup may need what Start creates, so this case does not call it.
	_, err := s.eraserOrSkip().Erase(s.Ctx, []couchflow.Change{tombstone("never", "", couchflow.Remove)})
	s.Must("Erase before Start", err)
}
