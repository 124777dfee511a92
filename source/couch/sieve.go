package couch

import (
	"context"
	"slices"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/protocol/couchseq"
)

// CouchDB's filtered feed says nothing of a document that stops matching, nor of a delete that
// a function does not pass. To learn of those, a feed reads the ids of all rows, and a sieve
// then reads the filtered feed over the same updates of the same copies. That gives the
// matching bodies. A row that it lacks does not match, unless its document has changed meanwhile.

// A sieve applies a selector, function or view to the rows of the unfiltered feed.
type sieve struct {
	src   *Source
	guard *feedGuard
	// removes is set if a document that does not match gives a Remove.
	removes bool
	// sizer follows the size of the matching rows.
	sizer pageSizer
	// hasAsked is set once the server has run the filter.
	hasAsked bool

	// A request for the filtered feed cannot name where to stop, so it may read far ahead.
	// scans keeps what it has found there, by shard, and scanTime is how long that took.
	scans    map[couchseq.Range]*shardScan
	scanTime time.Duration
	// heldBytes counts the bodies in scans.
	heldBytes int
}

// A shardScan has every match among the updates first to last of one copy.
type shardScan struct {
	file        couchseq.Copy
	first, last uint64
	matches     map[string]*match
}

// A match is a row of the filtered feed.
type match struct {
	// change has no Doc if the body is yet to be fetched.
	change      couchflow.Change
	seq         uint64
	isDelivered bool
}

func newSieve(src *Source, guard *feedGuard, req couchflow.OpenRequest, pageBytes int) *sieve {
	s := &sieve{src: src, guard: guard, removes: req.Unmatched, sizer: newPageSizer(pageBytes, src.cfg.PageSize)}
	s.forget()
	return s
}

// forget drops what was read ahead.
func (s *sieve) forget() {
	s.scans = map[couchseq.Range]*shardScan{}
	s.scanTime = 0
	s.heldBytes = 0
}

// noteAbsence drops what was read ahead if a restore could have replaced it. It keeps a scan
// that took longer than the pause, or a slow sink would make every page repeat it.
func (s *sieve) noteAbsence(d time.Duration) {
	if d > max(restoreTakes, s.scanTime) {
		s.forget()
	}
}

// A siftOutcome is what sifting has done to a page, besides changing it.
type siftOutcome struct {
	bodyBytes int
	// hasLaterStates is set if a change is of a later revision than its row.
	hasLaterStates bool
	// hasPostponed is set if a row was dropped since its document has a later one.
	hasPostponed bool
}

// sift replaces the changes of an unfiltered page with those that the filter gives.
func (s *sieve) sift(ctx context.Context, rows *pageBuilder) (outcome siftOutcome, _ error) {
	changes := rows.page.Changes
	if len(changes) == 0 {
		return outcome, s.checkFilter(ctx)
	}
	span, err := spanOf(rows, s.guard.state.isPartitioned)
	if err != nil {
		return outcome, err
	}
	if err := s.findMatches(ctx, span, changes); err != nil {
		return outcome, err
	}

	isDropped := make([]bool, len(changes))
	var hidden []int
	for i, row := range changes {
		at := span.places[i]
		found := s.scans[at.file.Range].matches[row.ID]
		switch {
		case found != nil && found.seq >= at.seq:
			isDropped[i] = found.isDelivered
			changes[i] = found.inPlaceOf(row)
			found.isDelivered = true
			outcome.bodyBytes += len(changes[i].Doc)
			outcome.hasLaterStates = outcome.hasLaterStates || changes[i].Rev != row.Rev
		case row.Op == couchflow.Delete: // It has no body.
		case s.removes:
			hidden = append(hidden, i)
		default:
			isDropped[i] = true
		}
	}
	s.release(span)

	isCurrent, err := s.confirmHidden(ctx, span, changes, hidden)
	if err != nil {
		return outcome, err
	}
	for _, i := range hidden {
		changes[i] = unmatched(changes[i])
		isDropped[i] = !isCurrent[i]
		outcome.hasPostponed = outcome.hasPostponed || isDropped[i]
	}
	rows.drop(isDropped)
	return outcome, nil
}

// inPlaceOf returns the match as the change of a row. If the document has changed since that
// row, it is the later state, so that a document which keeps changing is still delivered.
func (m *match) inPlaceOf(row couchflow.Change) couchflow.Change {
	c := m.change
	c.Seq = row.Seq
	if c.Rev == row.Rev {
		c.Occurrence, c.IsNew = row.Occurrence, row.IsNew
	}
	return c
}

// checkFilter runs the filter once, so that one which does not exist is reported at the start.
func (s *sieve) checkFilter(ctx context.Context) error {
	if s.hasAsked {
		return nil
	}
	_, err := s.src.readStretch(ctx, stretch{since: s.guard.state.end, limit: 1, isFiltered: true}, func(*row) {})
	s.hasAsked = err == nil
	return err
}

// findMatches extends the scans until they cover every row of the span.
func (s *sieve) findMatches(ctx context.Context, span feedSpan, changes []couchflow.Change) error {
	s.hasAsked = true
	if span.vector == nil {
		return s.findMatchesToTheEnd(ctx, span, changes)
	}
	began := time.Now()
	wanted := boundsOf(span.places)
	for file, bounds := range wanted {
		scan := s.scans[file.Range]
		if scan == nil || scan.file != file || bounds.first < scan.first {
			s.startScan(file, bounds.first)
		} else {
			bounds.first = max(bounds.first, scan.last+1)
			wanted[file] = bounds
		}
	}
	// The limit has room to spare, so that a request near the end of the feed reaches that.
	var rows, bytes int
	limit := func() int {
		s.sizer.observe(rows, bytes)
		return min(s.sizer.limit, len(changes)+firstLimit)
	}
	reached, err := s.src.walk(ctx, span, wanted, stretch{isFiltered: true}, limit, func(r *row, at place) {
		rows++
		bytes += r.size
		s.keep(s.scans[at.file.Range], r, at.seq)
	})
	if err != nil {
		return err
	}
	s.sizer.observe(rows, bytes)
	for file, last := range reached {
		s.scans[file.Range].last = last
	}
	if len(reached) > 0 {
		s.scanTime = time.Since(began)
	}
	return nil
}

// findMatchesToTheEnd is for sequences of an unknown format. It reads the rest of the filtered
// feed for each page, and keeps only the matches of that page's documents.
func (s *sieve) findMatchesToTheEnd(ctx context.Context, span feedSpan, changes []couchflow.Change) error {
	s.forget()
	scan := s.startScan(couchseq.Copy{}, 0)
	isWanted := map[string]bool{}
	for _, c := range changes {
		isWanted[c.ID] = true
	}
	return s.src.walkToTheEnd(ctx, stretch{since: span.since, limit: s.src.cfg.PageSize, isFiltered: true}, func(r *row) {
		if isWanted[r.id] {
			s.keep(scan, r, 0)
		}
	})
}

func (s *sieve) startScan(file couchseq.Copy, first uint64) *shardScan {
	if old := s.scans[file.Range]; old != nil {
		for id := range old.matches {
			s.remove(old, id)
		}
	}
	scan := &shardScan{file: file, first: first, matches: map[string]*match{}}
	s.scans[file.Range] = scan
	return scan
}

// keep adds a row of the filtered feed to a scan. Once two pages of bodies are held, it
// leaves further ones to be fetched in their turn.
func (s *sieve) keep(scan *shardScan, r *row, seq uint64) {
	if !s.src.filter.admits(r.id) {
		return
	}
	if s.heldBytes >= 2*s.sizer.pageBytes && !r.deleted {
		r.doc = ""
	}
	c := s.src.changeOf(r, true)
	s.remove(scan, c.ID)
	scan.matches[c.ID] = &match{change: c, seq: seq}
	s.heldBytes += len(c.Doc)
}

func (s *sieve) remove(scan *shardScan, id string) {
	if found := scan.matches[id]; found != nil {
		s.heldBytes -= len(found.change.Doc)
		delete(scan.matches, id)
	}
}

// release drops the matches that the feed has passed.
func (s *sieve) release(span feedSpan) {
	for file, bounds := range boundsOf(span.places) {
		scan := s.scans[file.Range]
		scan.first = bounds.last + 1
		for id, found := range scan.matches {
			if found.seq <= bounds.last {
				s.remove(scan, id)
			}
		}
	}
}

// confirmHidden is given the indexes of the rows that the filtered feed lacks. It reports which
// of them are still the latest of their documents, and so were really seen by the filter.
func (s *sieve) confirmHidden(ctx context.Context, span feedSpan, changes []couchflow.Change, hidden []int) (isCurrent map[int]bool, err error) {
	if len(hidden) == 0 {
		return nil, nil
	}
	latest := map[string]int{}
	var places []place
	for _, i := range hidden {
		latest[changes[i].ID] = i
		places = append(places, span.places[i])
	}
	isCurrent = map[int]bool{}
	visit := func(r *row, at place) {
		if i, isHidden := latest[r.id]; isHidden && at == span.places[i] && r.rev() == changes[i].Rev {
			isCurrent[i] = true
		}
	}
	limit := len(changes) + firstLimit
	if span.vector == nil {
		err = s.src.walkToTheEnd(ctx, stretch{since: span.since, limit: limit}, func(r *row) { visit(r, place{}) })
	} else {
		_, err = s.src.walk(ctx, span, boundsOf(places), stretch{}, func() int { return limit }, visit)
	}
	if err != nil || s.guard.state.copies <= 1 {
		return isCurrent, err
	}
	return isCurrent, s.confirmWithQuorum(ctx, changes, isCurrent)
}

// confirmWithQuorum takes out of isCurrent the rows that come from a copy which is behind.
// That copy gives another row once it has caught up. Without the right to ask a quorum, the
// rows stand, and that later row restores the document.
func (s *sieve) confirmWithQuorum(ctx context.Context, changes []couchflow.Change, isCurrent map[int]bool) error {
	indexByID := map[string]int{}
	var ids []string
	for i := range isCurrent {
		indexByID[changes[i].ID] = i
		ids = append(ids, changes[i].ID)
	}
	_, err := s.src.tryOptional(ctx, func() error {
		for chunk := range slices.Chunk(ids, s.src.cfg.FetchSize) {
			err := s.src.eachTree(ctx, chunk, fromQuorum, func(id string, tree revisionTree) {
				i := indexByID[id]
				if rev := changes[i].Rev; tree.knows(rev) && tree[0].rev != rev {
					delete(isCurrent, i)
				}
			})
			if err != nil {
				return err
			}
		}
		return nil
	})
	return err
}
