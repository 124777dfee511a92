package couch

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/protocol/couchseq"
)

// A matcher applies CouchDB's selector, function or view to the rows of the unfiltered feed.
//
// The filtered feed says nothing about a document that stops matching, or about a delete that a
// function does not pass. To learn of both, a feed reads the ids of all rows, and its matcher
// then reads the filtered feed over the same updates of the same copies. That gives the matching
// bodies. A row that the filtered feed lacks does not match, unless its document has changed meanwhile.
type matcher struct {
	matcherOptions
	src   *Source
	state *databaseState // the matcher's owner keeps it up to date
	// sizer follows the size of the matching rows.
	sizer pageSizer
	// hasRunFilter is set once the server has been asked to run the filter.
	hasRunFilter bool

	// A request for the filtered feed cannot name where to stop, so it may read far ahead.
	// scans keeps the matches that were found, by shard.
	scans     map[couchseq.Range]*shardScan
	scanTime  time.Duration // how long the last scan took
	heldBytes int           // the size of the bodies in scans
}

// matcherOptions say what a [matcher] delivers.
type matcherOptions struct {
	// removesUnmatched is set if a document that does not match gives a Remove.
	removesUnmatched bool
	withBodies       bool
	pageBytes        int
}

// A shardScan has every match among the updates first to last of one copy, by id.
type shardScan struct {
	shardCopy   couchseq.Copy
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

func newMatcher(src *Source, state *databaseState, opts matcherOptions) *matcher {
	m := &matcher{matcherOptions: opts, src: src, state: state, sizer: newPageSizer(opts.pageBytes, src.cfg.PageSize)}
	m.reset()
	return m
}

// reset drops the matches that were read ahead.
func (m *matcher) reset() {
	m.scans = map[couchseq.Range]*shardScan{}
	m.scanTime = 0
	m.heldBytes = 0
}

// notePause resets the matcher if the database could have been restored during a pause of the
// feed. It keeps a scan that took longer than the pause, or a slow sink would make every page
// repeat the scan.
func (m *matcher) notePause(d time.Duration) {
	if d > max(minRestoreTime, m.scanTime) {
		m.reset()
	}
}

// A matchResult describes what [matcher.apply] has done to a page.
type matchResult struct {
	bodyBytes int
	// hasLaterRevisions is set if a change has a later revision than its row.
	hasLaterRevisions bool
	// postponed has the ids of the rows that were dropped because their documents have later rows.
	postponed []string
}

// apply replaces the changes of an unfiltered page with the changes that the filter gives.
func (m *matcher) apply(ctx context.Context, rows *pageBuilder) (result matchResult, err error) {
	changes := rows.page.Changes
	if len(changes) == 0 {
		return result, m.checkFilter(ctx)
	}
	span, err := spanOf(rows, m.state.isPartitioned)
	if err != nil {
		return result, err
	}
	if err := m.findMatches(ctx, span, changes); err != nil {
		return result, err
	}

	isDropped := make([]bool, len(changes))
	var unmatched []int
	for i, row := range changes {
		update := span.updates[i]
		found := m.scans[update.shardCopy.Range].matches[row.ID]
		switch {
		case found != nil && found.seq >= update.seq:
			isDropped[i] = found.isDelivered
			changes[i] = found.changeFor(row)
			found.isDelivered = true
			result.bodyBytes += len(changes[i].Doc)
			result.hasLaterRevisions = result.hasLaterRevisions || changes[i].Rev != row.Rev
		case row.Op == couchflow.Delete: // The delete is delivered without its body.
		case m.removesUnmatched:
			unmatched = append(unmatched, i)
		default:
			isDropped[i] = true
		}
	}
	m.dropPassed(span)

	isCurrent, err := m.confirmUnmatched(ctx, span, changes, unmatched)
	if err != nil {
		return result, err
	}
	for _, i := range unmatched {
		changes[i] = asUnmatched(changes[i])
		isDropped[i] = !isCurrent[i]
		if isDropped[i] {
			result.postponed = append(result.postponed, changes[i].ID)
		}
	}
	rows.page.Changes = nil
	for i, c := range changes {
		if !isDropped[i] {
			rows.page.Changes = append(rows.page.Changes, c)
		}
	}
	return result, nil
}

// changeFor returns the match as the change of a row. If the document has changed since that
// row, the change has the later state, so that a document which keeps changing is still delivered.
func (m *match) changeFor(row couchflow.Change) couchflow.Change {
	c := m.change
	c.Seq = row.Seq
	if c.Rev == row.Rev {
		c.Occurrence = row.Occurrence
		c.IsNew = row.IsNew && len(c.Conflicts) == 0
	}
	return c
}

// checkFilter runs the filter once, so that a missing function or view is reported at the start.
func (m *matcher) checkFilter(ctx context.Context) error {
	if m.hasRunFilter {
		return nil
	}
	_, err := m.src.search.readPage(ctx, pageQuery{since: m.state.end, limit: 1, isFiltered: true}, func(*row) {})
	m.hasRunFilter = err == nil
	return err
}

// findMatches extends the scans until they cover every row of the span.
func (m *matcher) findMatches(ctx context.Context, span feedSpan, changes []couchflow.Change) error {
	m.hasRunFilter = true
	if span.vector == nil {
		return m.findMatchesToEnd(ctx, span, changes)
	}
	began := time.Now()
	wanted := boundsOf(span.updates)
	for shardCopy, bounds := range wanted {
		scan := m.scans[shardCopy.Range]
		if scan == nil || scan.shardCopy != shardCopy || bounds.first < scan.first {
			m.startScan(shardCopy, bounds.first)
		} else {
			bounds.first = max(bounds.first, scan.last+1)
			wanted[shardCopy] = bounds
		}
	}
	var rows, bytes int
	nextLimit := func() int {
		m.sizer.observe(rows, bytes)
		return min(m.sizer.limit, len(changes)+firstLimit) // The spare rows let a request near the end of the feed reach the end.
	}
	query := pageQuery{isFiltered: true, withBodies: m.withBodies}
	reached, err := m.src.search.readUpdates(ctx, span, wanted, query, nextLimit, func(r *row, update shardUpdate) {
		rows++
		bytes += r.size
		m.addMatch(m.scans[update.shardCopy.Range], r, update.seq)
	})
	if err != nil {
		return err
	}
	m.sizer.observe(rows, bytes)
	for shardCopy, last := range reached {
		m.scans[shardCopy.Range].last = last
	}
	if len(reached) > 0 {
		m.scanTime = time.Since(began)
	}
	return nil
}

// findMatchesToEnd is findMatches for sequences of an unknown format. It reads the rest of the
// filtered feed for each page, and keeps only the matches of that page's documents.
func (m *matcher) findMatchesToEnd(ctx context.Context, span feedSpan, changes []couchflow.Change) error {
	m.reset()
	scan := m.startScan(couchseq.Copy{}, 0)
	isWanted := map[string]bool{}
	for _, c := range changes {
		isWanted[c.ID] = true
	}
	query := pageQuery{since: span.since, limit: m.src.cfg.PageSize, isFiltered: true, withBodies: m.withBodies}
	_, err := m.src.search.readToEnd(ctx, query, func(r *row) {
		if isWanted[r.id] {
			m.addMatch(scan, r, 0)
		}
	})
	return err
}

// startScan replaces the scan of a shard with an empty scan that starts at the update first.
func (m *matcher) startScan(shardCopy couchseq.Copy, first uint64) *shardScan {
	if old := m.scans[shardCopy.Range]; old != nil {
		for id := range old.matches {
			m.removeMatch(old, id)
		}
	}
	scan := &shardScan{shardCopy: shardCopy, first: first, matches: map[string]*match{}}
	m.scans[shardCopy.Range] = scan
	return scan
}

// addMatch adds a row of the filtered feed to a scan. Once two pages of bodies are held, it
// drops further bodies, which are then fetched when their page is due.
func (m *matcher) addMatch(scan *shardScan, r *row, seq uint64) {
	if !m.src.filter.allowsID(r.id) {
		return
	}
	if m.heldBytes >= 2*m.pageBytes && !r.deleted {
		r.doc = ""
	}
	c := m.src.decoder.fromRow(r, true)
	m.removeMatch(scan, c.ID)
	scan.matches[c.ID] = &match{change: c, seq: seq}
	m.heldBytes += len(c.Doc)
}

func (m *matcher) removeMatch(scan *shardScan, id string) {
	if found := scan.matches[id]; found != nil {
		m.heldBytes -= len(found.change.Doc)
		delete(scan.matches, id)
	}
}

// dropPassed drops the matches that the feed has passed.
func (m *matcher) dropPassed(span feedSpan) {
	for shardCopy, bounds := range boundsOf(span.updates) {
		scan := m.scans[shardCopy.Range]
		scan.first = bounds.last + 1
		for id, found := range scan.matches {
			if found.seq <= bounds.last {
				m.removeMatch(scan, id)
			}
		}
	}
}

// confirmUnmatched takes the indexes of the changes that the filtered feed lacks. It returns the
// indexes whose rows are still the latest of their documents, and so were really seen by the filter.
func (m *matcher) confirmUnmatched(ctx context.Context, span feedSpan, changes []couchflow.Change, unmatched []int) (map[int]bool, error) {
	if len(unmatched) == 0 {
		return nil, nil
	}
	indexByID := map[string]int{}
	var updates []shardUpdate
	for _, i := range unmatched {
		indexByID[changes[i].ID] = i
		updates = append(updates, span.updates[i])
	}
	isCurrent := map[int]bool{}
	visit := func(r *row, update shardUpdate) {
		if i, isUnmatched := indexByID[r.id]; isUnmatched && update == span.updates[i] && r.rev() == changes[i].Rev {
			isCurrent[i] = true
		}
	}
	limit := len(changes) + firstLimit
	var err error
	if span.vector == nil {
		_, err = m.src.search.readToEnd(ctx, pageQuery{since: span.since, limit: limit}, func(r *row) { visit(r, shardUpdate{}) })
	} else {
		_, err = m.src.search.readUpdates(ctx, span, boundsOf(updates), pageQuery{}, func() int { return limit }, visit)
	}
	if err != nil || m.state.copies <= 1 {
		return isCurrent, err
	}
	return isCurrent, m.confirmWithQuorum(ctx, changes, isCurrent)
}

// confirmWithQuorum removes from isCurrent the rows that come from a copy which is behind.
// That copy gives another row once it has caught up. If the account may not ask a quorum, the
// rows stay, and the later row restores the document.
func (m *matcher) confirmWithQuorum(ctx context.Context, changes []couchflow.Change, isCurrent map[int]bool) error {
	indexByID := map[string]int{}
	for i := range isCurrent {
		indexByID[changes[i].ID] = i
	}
	ids := slices.Collect(maps.Keys(indexByID))
	_, err := m.src.db.tryOptional(ctx, func() error {
		for chunk := range slices.Chunk(ids, m.src.cfg.FetchSize) {
			err := m.src.db.eachTree(ctx, chunk, fromQuorum, func(id string, tree revisionTree) {
				i := indexByID[id]
				if rev := changes[i].Rev; tree.contains(rev) && tree[0].rev != rev {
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
