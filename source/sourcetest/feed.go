package sourcetest

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/engine/optional"
	"github.com/couchflow/couchflow/internal/suite"
)

func feedCases() []suite.Case[*subject] {
	return []suite.Case[*subject]{
		{Claim: "an empty source catches up", Check: catchesUpEmpty},
		{Claim: "a feed has every document by the time it has caught up", Check: catchesUp},
		{Claim: "a document ends at its latest state", Check: endsAtLatest},
		{Claim: "ids and values are exact", Check: exactValues},
		{Claim: "a feed that has caught up delivers later changes", Check: follows},
		{Claim: "a resumed feed has the later changes and no earlier ones", Check: resumes},
		{Claim: "a feed resumes after any page without a loss", Check: resumesAnywhere},
		{Claim: "a feed keeps its pages near the requested size", Check: limitsPages},
		{Claim: "a page is not changed once it is returned", Check: givesPagesAway},
		{Claim: "each change has its own sequence on request", Check: givesEverySeq},
		{Claim: "a cancelled wait is transient and loses nothing", Check: cancelled},
		{Claim: "an outage is transient and loses nothing", Check: outlivesOutage},
		{Claim: "a recreated database is noticed", Check: noticesReset},
	}
}

func catchesUpEmpty(s *subject) {
	changes, _ := s.readAll()
	s.expectAllWritten(changes)
}

func catchesUp(s *subject) {
	s.write(numbered("doc", manyDocs)...)
	changes, _ := s.readAll()
	s.expectAllWritten(changes)
}

// writeHistory leaves the documents "updated" and "returned", and deletes "deleted".
func (s *subject) writeHistory() {
	s.T.Helper()
	s.write(upsert("updated", `"n":1`), upsert("deleted", `"n":2`), upsert("returned", `"n":3`))
	s.write(upsert("updated", `"n":4`), deletion("deleted"), deletion("returned"))
	s.write(upsert("returned", `"n":5`))
}

func endsAtLatest(s *subject) {
	s.writeHistory()
	changes, _ := s.readAll()
	s.expectAllWritten(changes)
}

func exactValues(s *subject) {
	s.write(withOddIDs(`"z":9007199254740993,"a":12345678901234567890123,"nul":"a\u0000b","text":"é😀<&>\u2028",` +
		`"tricky":"}],\"seq\":\\","doc":{"_removed":true,"deleted":true,"id":"inner"}`)...)
	changes, _ := s.readAll()
	s.expectAllWritten(changes)
}

func follows(s *subject) {
	s.write(upsert("old", `"n":1`))
	_, r := s.readAll()
	for _, c := range []couchflow.Change{upsert("new", `"n":2`), deletion("old")} {
		s.write(c)
		for !r.hasRead(c) {
			r.next()
		}
	}
	s.expectAllWritten(r.changes())
}

func resumes(s *subject) {
	s.write(numbered("doc", 10)...)
	_, r := s.readAll()
	r.stop()
	if repeated := r.catchUp(); len(repeated) > 0 {
		s.T.Errorf("a feed that is opened at the end repeats %d changes", len(repeated))
	}
	r.stop()

	s.write(upsert("doc1", `"n":"updated"`), deletion("doc2"), upsert("new", `"n":1`))
	if later := r.catchUp(); len(later) != 3 {
		s.T.Errorf("the resumed feed has %d changes by the time it has caught up, and should have 3", len(later))
	}
	s.expectAllWritten(r.changes())
}

// padded returns n upserts of about the given size.
func padded(n, size int) []couchflow.Change {
	changes := make([]couchflow.Change, n)
	for i := range changes {
		changes[i] = upsert(fmt.Sprint("doc", i), fmt.Sprintf(`"text":"%d%s"`, i, strings.Repeat("x", size)))
	}
	return changes
}

func resumesAnywhere(s *subject) {
	const docs = 40
	s.write(padded(docs, 1000)...)
	r := s.newReader(couchflow.OpenRequest{PageBytes: 10_000})
	for range 2 * docs {
		page := r.next()
		for len(page.Changes) == 0 && !page.CaughtUp {
			page = r.next()
		}
		if page.CaughtUp {
			s.expectAllWritten(r.changes())
			return
		}
		r.stop()
	}
	s.T.Error("a feed that is opened anew after each page never catches up")
}

func limitsPages(s *subject) {
	const pageBytes = 20_000
	small := padded(150, 2000)
	s.write(small[:100]...)
	s.write(upsert("large", `"text":"`+strings.Repeat("x", 3*pageBytes)+`"`))
	s.write(small[100:]...)
	r := s.newReader(couchflow.OpenRequest{PageBytes: pageBytes})
	s.expectAllWritten(r.catchUp())
	for _, page := range r.pages {
		var size, largest int
		for _, c := range page.Changes {
			size += len(c.Doc)
			largest = max(largest, len(c.Doc))
		}
		// A source learns a change's size by reading it, into a buffer that may have had to double.
		if size > pageBytes+2*largest {
			s.T.Fatalf("a page has %d bytes in changes of at most %d, and PageBytes is %d", size, largest, pageBytes)
		}
	}
}

func givesPagesAway(s *subject) {
	s.write(padded(40, 1000)...)
	r := s.newReader(couchflow.OpenRequest{PageBytes: 10_000})
	var copies []couchflow.Change
	for isCaughtUp := false; !isCaughtUp; {
		page := r.next()
		for _, c := range page.Changes {
			copies = append(copies, driverutil.CloneChange(c))
		}
		isCaughtUp = page.CaughtUp
	}
	r.close()
	for i, c := range r.changes() {
		if found := suite.Difference(c, copies[i]); found != "" {
			s.T.Fatalf("the source has reused the memory of a page: %s", found)
		}
	}
}

func givesEverySeq(s *subject) {
	s.write(numbered("doc", 30)...)
	idOfSeq := map[string]string{}
	for _, c := range s.newReader(couchflow.OpenRequest{EverySeq: true}).catchUp() {
		if other, isTaken := idOfSeq[c.Seq]; c.Seq == "" || isTaken && other != c.ID {
			s.T.Fatalf("the change of %q has the sequence %.40q, which is empty or another change's", c.ID, c.Seq)
		}
		idOfSeq[c.Seq] = c.ID
	}
}

// readUntilFailure reads for at most the given time, and returns the first error.
func (r *reader) readUntilFailure(timeout time.Duration) error {
	r.s.T.Helper()
	ctx, cancel := context.WithTimeout(r.s.Ctx, timeout)
	defer cancel()
	const maxLatePages = 1000 // A feed may have pages ready, which it need not hold back.
	for latePages := 0; latePages < maxLatePages; {
		if _, err := r.tryNext(ctx); err != nil {
			return err
		}
		if ctx.Err() != nil {
			latePages++
		}
	}
	return nil
}

func cancelled(s *subject) {
	s.write(upsert("before", `"n":1`))
	_, r := s.readAll()
	s.ExpectTransient("a Next whose context ends", r.readUntilFailure(50*time.Millisecond))

	after := upsert("after", `"n":2`)
	s.write(after)
	r.await(after)
	s.expectAllWritten(r.changes())
}

func outlivesOutage(s *subject) {
	s.write(upsert("old", `"n":1`))
	_, r := s.readAll()
	meanwhile := []couchflow.Change{upsert("new", `"n":2`), deletion("old")}

	restore := s.BeginOutage(s.CutOff)
	s.write(meanwhile...)
	s.ExpectTransient("Next in an outage", r.readUntilFailure(time.Second))
	if r.feed == nil {
		s.ExpectOutage("a new feed", r.readPage)
	}
	restore()

	r.await(meanwhile...)
	s.expectAllWritten(r.changes())
}

// identity returns the source's identity, which is zero if it has none.
func (s *subject) identity() couchflow.Identity {
	s.T.Helper()
	identifier, ok := optional.As[couchflow.Identifier](s.Source)
	if !ok {
		return couchflow.Identity{}
	}
	identity, err := identifier.Identify(s.Ctx)
	s.Must("Identify", err)
	return identity
}

func noticesReset(s *subject) {
	if s.Recreate == nil {
		s.T.Skip("the target has no Recreate")
	}
	s.write(numbered("doc", 10)...)
	before := s.identity()
	_, r := s.readAll()
	r.stop()

	s.Source = s.Recreate()
	suite.Start(s.Harness, s.Source)
	if s.identity().Instance != before.Instance {
		return // The pipeline halts before it opens a feed.
	}
	if _, err := r.tryNext(s.Ctx); !errors.Is(err, couchflow.ErrSourceReset) {
		s.T.Errorf("a position of the earlier database should give ErrSourceReset, and gave %v", err)
	}
}
