package couch

import (
	"cmp"
	"slices"

	"github.com/couchflow/couchflow"
)

// A pageBuilder turns rows into the changes of a page. A change whose body must
// still be fetched has a nil Doc.
type pageBuilder struct {
	decoder      *changeDecoder
	dialect      *dialect
	copiesBodies bool // bodies are copied out of the response's buffer
	isFiltered   bool // the server has left rows out
	listsLeaves  bool // each row has every leaf of its document

	page         couchflow.Page
	from         position // before the first row
	lastSeq      string   // the last sequence that a row gave
	sequenced    int      // the feed's position covers the changes before this index
	bulkFetched  int      // a bulk read has been made for the changes before this index
	rows, bytes  int      // how much was read, including rows that gave no change
	skippedIDs   []string // the documents whose rows gave no change
	hasPrincipal bool     // a row was about the account
	hasFilterRow bool     // a row was about the design document of the filter
	isRewound    bool     // the feed resumes from before these rows
}

func (b *pageBuilder) add(r *row) error {
	if err := r.check(); err != nil {
		return err
	}
	b.rows++
	b.bytes += r.size
	seq := r.sequence()
	b.lastSeq = cmp.Or(seq, b.lastSeq)
	b.hasFilterRow = b.hasFilterRow || r.id == b.decoder.filter.function.docID
	switch {
	case r.isPrincipal():
		b.hasPrincipal = true
	case !b.decoder.filter.allowsID(r.id):
		b.skippedIDs = append(b.skippedIDs, r.id)
	default:
		c := b.decoder.fromRow(r, b.copiesBodies)
		b.decoder.applyChannels(r, &c)
		c.Seq = b.lastSeq
		c.IsNew = b.listsLeaves && isFirstRevision(&c) && !r.hasSeveralRevs()
		c.Occurrence = b.dialect.occurrenceOfRow(r, &c)
		if !b.dialect.addsConflicts && c.Op == couchflow.Upsert && r.hasSeveralRevs() {
			c.Doc = nil // The row does not say which leaves are deleted. The document's present state does.
		}
		b.page.Changes = append(b.page.Changes, c)
	}
	if seq != "" {
		b.sequenced = len(b.page.Changes)
	}
	return nil
}

// takeFirst moves the first n changes to a new page, which has no position.
func (b *pageBuilder) takeFirst(n int) couchflow.Page {
	// The changes are copied, or the rest of the page would keep their bodies alive.
	first := couchflow.Page{Changes: slices.Clone(b.page.Changes[:n])}
	clear(b.page.Changes[:n])
	b.page.Changes = b.page.Changes[n:]
	b.bulkFetched = max(b.bulkFetched-n, 0)
	return first
}

const (
	firstLimit  = 16 // small, since the documents might be megabytes each
	limitGrowth = 8
	// rowOverhead is about what a row costs in memory beside its text.
	rowOverhead = 800
	// pollBytes is the buffer size for the answer to a poll, which is usually a row or two.
	pollBytes    = 4 << 10
	maxPollBytes = 256 << 10
)

// A pageSizer chooses how many rows to ask for. It aims a little under the page
// size, so that a response seldom has to be read in parts.
type pageSizer struct {
	pageBytes int
	maxRows   int
	limit     int  // how many rows to ask for next
	rowBytes  int  // the average size of a row in the last page; zero before the first page
	everySeq  bool // every row needs its sequence
}

func newPageSizer(pageBytes, maxRows int) pageSizer {
	limit := min(firstLimit, maxRows, pageBytes/rowOverhead)
	return pageSizer{pageBytes: pageBytes, maxRows: maxRows, limit: max(limit, 1)}
}

// observe adjusts the limit to the size of a page that was read.
func (s *pageSizer) observe(rows, bytes int) {
	if rows == 0 {
		return
	}
	s.rowBytes = bytes / rows
	fitting := s.pageBytes / 4 * 3 / (s.rowBytes + rowOverhead)
	grown := max(s.limit, rows*limitGrowth) // A few rows say little about the rest, so the limit grows in steps.
	s.limit = max(min(fitting, s.maxRows, grown), 1)
}

// seqInterval returns the value of CouchDB's seq_interval: one row in that many has a sequence.
func (s *pageSizer) seqInterval() int {
	if s.rowBytes == 0 || s.everySeq {
		return 1
	}
	return max(s.limit/4, 1)
}

// expectedRows returns how many rows to allocate for. The answer to a poll has hardly any.
func (s *pageSizer) expectedRows(isPolling bool) int {
	if isPolling {
		return 0
	}
	return s.limit
}

func (s *pageSizer) expectedBytes(isPolling bool) int {
	return pollBytes + s.expectedRows(isPolling)*s.rowBytes/8*9
}
