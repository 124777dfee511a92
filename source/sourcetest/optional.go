package sourcetest

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/suite"
)

// optionalCases are about the optional interfaces. Each is skipped for a source that lacks the interface.
func optionalCases() []suite.Case[*subject] {
	return []suite.Case[*subject]{
		{Claim: "the identity does not change with the documents", Check: keepsIdentity},
		{Claim: "the version is stable", Check: keepsVersion},
		{Claim: "another keyspace is not taken for another filter", Check: tellsFiltersFromKeyspaces},
		{Claim: "a source that starts at the beginning needs no checkpoint", Check: needsNoCheckpoint},
		{Claim: "a feed that is opened at a sequence misses nothing", Check: resumesAtSequence},
		{Claim: "a refreshed feed has the earlier writes by the time it has caught up", Check: refreshes},
		{Claim: "a refresh ends a wait", Check: refreshesWhileWaiting},
		{Claim: "rereading gives the present state", Check: rereadsPresentState},
		{Claim: "rereading a document that is gone gives a tombstone", Check: rereadsTombstones},
		{Claim: "rereading in an outage is transient and gives no tombstone", Check: rereadsInOutage},
		{Claim: "a bulk reread keeps the order and gives at least one change", Check: rereadsInBulk},
		{Claim: "a listing has each live document once, at its revision", Check: listsLiveDocuments},
		{Claim: "a listing resumes after a page", Check: resumesListing},
		{Claim: "a listing since a position has only the later changes", Check: listsSince},
		{Claim: "a listing ends when writes outpace it", Check: listsDuringWrites},
		{Claim: "a listing since a position ends when writes outpace it", Check: listsSinceDuringWrites},
		{Claim: "a listing that is cut short ends in an error", Check: listsUntilCancelled},
		{Claim: "the only reader of a shared source holds every document", Check: holdsWholeShare},
		{Claim: "a shared source repeats what was not saved", Check: repeatsUnsaved},
	}
}

func keepsIdentity(s *subject) {
	suite.AsOrSkip[couchflow.Identifier](s.Harness, s.Source)
	before := s.identity()
	s.writeHistory()
	s.readAll()
	if found := suite.Difference(s.identity(), before); found != "" {
		s.T.Errorf("after some writes, %s", found)
	}
}

func keepsVersion(s *subject) {
	versioner := suite.AsOrSkip[couchflow.Versioner](s.Harness, s.Source)
	before := versioner.Version()
	s.writeHistory()
	s.readAll()
	suite.Start(s.Harness, s.Source)
	if after := versioner.Version(); after != before {
		s.T.Errorf("the version has changed from %q to %q", before, after)
	}
}

func tellsFiltersFromKeyspaces(s *subject) {
	changer := suite.AsOrSkip[couchflow.FilterChanger](s.Harness, s.Source)
	if own := s.identity().Feed; !changer.DiffersOnlyInFilter(own) {
		s.T.Errorf("DiffersOnlyInFilter is false for the source's own feed %q", own)
	}
	if changer.DiffersOnlyInFilter("another_keyspace") {
		s.T.Error("DiffersOnlyInFilter is true for another keyspace")
	}
}

func needsNoCheckpoint(s *subject) {
	s.Must("CheckWithoutCheckpoint", suite.AsOrSkip[couchflow.CheckpointDependent](s.Harness, s.Source).CheckWithoutCheckpoint())
}

func resumesAtSequence(s *subject) {
	sequencer := suite.AsOrSkip[couchflow.Sequencer](s.Harness, s.Source)
	readAfter := func(position string) []couchflow.Change {
		return s.newReader(couchflow.OpenRequest{Position: sequencer.Sequence(position)}).catchUp()
	}
	s.write(numbered("doc", 10)...)
	earlier, r := s.readAll()
	r.close()
	s.write(upsert("doc1", `"n":"updated"`), deletion("doc2"), upsert("new", `"n":1`))
	s.expectAllWritten(append(earlier, readAfter(r.request.Position)...))
	s.expectAllWritten(readAfter(""))
}

func refreshes(s *subject) {
	_, r := s.readAll()
	refresher := suite.AsOrSkip[couchflow.Refresher](s.Harness, r.feed)
	for round, docs := range []int{1, 0, manyDocs, 1} {
		if docs > 0 {
			s.write(numbered(fmt.Sprintf("round%d-", round), docs)...)
		}
		refresher.Refresh()
		r.catchUp()
		s.expectAllWritten(r.changes())
	}
}

func refreshesWhileWaiting(s *subject) {
	_, r := s.readAll()
	refresher := suite.AsOrSkip[couchflow.Refresher](s.Harness, r.feed)
	timer := time.AfterFunc(50*time.Millisecond, refresher.Refresh) // By then, Next is usually waiting.
	defer timer.Stop()
	r.next()
}

// asFailed returns a change as the DLQ may keep it, without a body.
func asFailed(c couchflow.Change) couchflow.Change {
	c.Doc = nil
	return c
}

func rereadsPresentState(s *subject) {
	rereader := suite.AsOrSkip[couchflow.Rereader](s.Harness, s.Source)
	s.write(withOddIDs(`"n":1`)...)
	failed, r := s.readAll()
	r.stop()
	s.write(withOddIDs(`"n":9007199254740993`)...)
	inFeed := lastByID(r.catchUp())

	reread := make([]couchflow.Change, len(failed))
	failures := make([]error, len(failed))
	var callers sync.WaitGroup
	for i, c := range failed {
		callers.Go(func() { reread[i], failures[i] = rereader.Reread(s.Ctx, asFailed(c)) })
	}
	callers.Wait()
	for i, c := range reread {
		s.Must(fmt.Sprintf("Reread of %q", failed[i].ID), failures[i])
		s.checkChange(c)
		s.expectState(c)
		if want := inFeed[failed[i].ID]; c.Key() != want.Key() || c.Rev != want.Rev {
			s.T.Errorf("Reread gives %q at %s, and the feed gives %q at %s", c.Key(), c.Rev, want.Key(), want.Rev)
		}
	}
}

func rereadsTombstones(s *subject) {
	rereader := suite.AsOrSkip[couchflow.Rereader](s.Harness, s.Source)
	s.write(upsert("deleted", `"n":1`))
	changes, _ := s.readAll()
	s.expectAllWritten(changes)
	s.write(deletion("deleted"))
	unknown := changes[0]
	unknown.ID = "unknown"

	// Some servers cannot tell a deleted document from an unknown one.
	for _, failed := range []couchflow.Change{changes[0], unknown} {
		c, err := rereader.Reread(s.Ctx, asFailed(failed))
		s.Must(fmt.Sprintf("Reread of %q", failed.ID), err)
		s.checkChange(c)
		if c.Key() != failed.Key() || c.Op == couchflow.Upsert || c.Unmatched || failed.ID == unknown.ID && c.Op != couchflow.Remove {
			s.T.Errorf("Reread of %q gives a %s of %q, with Unmatched %t", failed.ID, c.Op, c.ID, c.Unmatched)
		}
	}
}

func rereadsInOutage(s *subject) {
	rereader := suite.AsOrSkip[couchflow.Rereader](s.Harness, s.Source)
	s.write(upsert("a", `"n":1`))
	changes, _ := s.readAll()
	s.expectAllWritten(changes)
	var reread couchflow.Change
	call := func(ctx context.Context) (err error) {
		reread, err = rereader.Reread(ctx, asFailed(changes[0]))
		return err
	}

	restore := s.BeginOutage(s.CutOff)
	s.ExpectOutage("Reread", call)
	restore()
	s.MustRecover("Reread", call)
	s.expectState(reread)
}

func rereadsInBulk(s *subject) {
	rereader := suite.AsOrSkip[couchflow.BulkRereader](s.Harness, s.Source)
	s.write(padded(10, 1000)...)
	changes, _ := s.readAll()
	s.write(upsert("doc3", `"text":"updated"`))
	var docs []couchflow.Reread
	for i, c := range slices.Backward(changes) {
		docs = append(docs, couchflow.Reread{Seen: asFailed(c), IsListed: i%2 == 0})
	}

	for _, maxBytes := range []int{1, 2500, 1 << 20} {
		for left := docs; len(left) > 0; {
			reread, err := rereader.RereadAll(s.Ctx, left, maxBytes)
			s.Must("RereadAll", err)
			if len(reread) == 0 || len(reread) > len(left) {
				s.T.Fatalf("RereadAll of %d documents within %d bytes gives %d changes", len(left), maxBytes, len(reread))
			}
			for i, c := range reread {
				if c.ID != left[i].Seen.ID {
					s.T.Fatalf("RereadAll gives %q where %q was asked for", c.ID, left[i].Seen.ID)
				}
				s.checkChange(c)
				s.expectState(c)
			}
			left = left[len(reread):]
		}
	}
}

func holdsWholeShare(s *subject) {
	shared := suite.AsOrSkip[couchflow.SharedSource](s.Harness, s.Source)
	s.write(numbered("doc", 30)...)
	changes, _ := s.readAll()
	s.expectAllWritten(changes)
	for _, c := range changes {
		if !shared.Holds(c.Key()) {
			s.T.Fatalf("Holds is false for %q, which the feed has just delivered", c.ID)
		}
	}
	s.Must("CheckShare", suite.AsOrSkip[couchflow.ShareChecker](s.Harness, s.Source).CheckShare())
}

func repeatsUnsaved(s *subject) {
	suite.AsOrSkip[couchflow.SharedSource](s.Harness, s.Source)
	s.write(numbered("doc", 30)...)
	_, crashed := s.readAll()
	crashed.close()
	changes, _ := s.readAll()
	s.expectAllWritten(changes)
}
