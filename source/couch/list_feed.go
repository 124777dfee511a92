package couch

import (
	"cmp"
	"context"
	"fmt"
	"hash/maphash"
	"slices"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/protocol/couchseq"
)

// listPageBytes is the memory that a listing's matcher plans with. No row has a body.
const listPageBytes = 8 << 20

// A feedListing lists documents by reading the feed without bodies, up to where the feed ended
// when the listing was opened. A document that changes meanwhile moves beyond that end.
type feedListing struct {
	rules   listRules
	dialect *dialect
	state   databaseState
	query   pageQuery // for the next page
	goal    catchUpGoal
	// matcher is nil unless the listing must see the rows that CouchDB's filter hides.
	matcher *matcher
	repeats repeatFilter
}

// openFeedListing starts after the sequence since, or at the beginning if since is empty.
func openFeedListing(ctx context.Context, rules listRules, since string, state databaseState) (*feedListing, error) {
	src := rules.src
	d := src.db.dialect()
	l := &feedListing{rules: rules, dialect: d, state: state, goal: newCatchUpGoal(d, state), repeats: newRepeatFilter()}
	l.query = pageQuery{
		since:      cmp.Or(since, "0"),
		limit:      src.cfg.PageSize,
		isFiltered: rules.needsServerFilter() && !rules.wantsUnmatched,
		activeOnly: !d.hasShards,
	}
	if rules.wantsUnmatched && src.filter.searches() {
		l.matcher = newMatcher(src, &l.state, matcherOptions{removesUnmatched: true, pageBytes: listPageBytes})
	}
	l.query.omitsSequences = d.hasTuningParams && !l.query.isFiltered && l.matcher == nil
	if state.copies > 1 {
		return l, l.chooseCopies(ctx)
	}
	return l, nil
}

// chooseCopies names the copies that a listing of a cluster reads, unless its sequence names them
// already. It then sets the goal, since each copy ends at a sequence of its own.
func (l *feedListing) chooseCopies(ctx context.Context) error {
	db := l.rules.src.db
	if l.query.since == "0" {
		start, err := db.startOfFullestCopies(ctx)
		if err != nil || start == nil {
			return err
		}
		l.query.since = start.String()
	}
	_, err := db.tryOptional(ctx, func() (err error) {
		l.goal.end, err = db.endOfCopies(ctx, l.query.since)
		return err
	})
	return err
}

func (l *feedListing) Next(ctx context.Context) (couchflow.Page, error) {
	src := l.rules.src
	rows := &pageBuilder{from: position{since: l.query.since}}
	end, err := src.search.readPage(ctx, l.query, func(r *row) {
		if !r.isPrincipal() {
			rows.page.Changes = append(rows.page.Changes, l.changeOf(r))
		}
	})
	if err != nil {
		return couchflow.Page{}, err
	}
	if err := l.markUnmatched(ctx, rows); err != nil {
		return couchflow.Page{}, err
	}
	isLast, err := l.endsAt(ctx, end)
	if err != nil {
		return couchflow.Page{}, err
	}

	l.query.since = end.resumeAt
	page := couchflow.Page{Position: listPosition{Since: end.resumeAt}.String()}
	for _, c := range rows.page.Changes {
		page.Changes = l.rules.appendListed(page.Changes, c)
	}
	page.Changes = slices.DeleteFunc(page.Changes, l.repeats.isRepeat)
	if end.pending != nil {
		page.Backlog = *end.pending
		page.BacklogKnown = true
	}
	if isLast {
		markAsLast(&page)
	}
	return page, nil
}

// changeOf returns the change of a row, which has a Seq only if the row has one.
func (l *feedListing) changeOf(r *row) couchflow.Change {
	c := l.rules.src.decoder.newChange(r.id)
	c.Rev = r.rev()
	c.Seq = r.sequence()
	c.Occurrence = l.dialect.occurrenceOfRow(r, &c)
	if r.deleted {
		c.Op = couchflow.Delete
	}
	return c
}

// markUnmatched applies the filter to rows that were read without it.
func (l *feedListing) markUnmatched(ctx context.Context, rows *pageBuilder) (err error) {
	switch {
	case l.matcher != nil:
		_, err = l.matcher.apply(ctx, rows)
	case l.rules.wantsUnmatched && l.rules.src.filter.limitsChannels():
		rows.page.Changes, err = l.rules.src.channels.markUnmatched(ctx, rows.page.Changes)
	}
	return err
}

// endsAt reports whether the page that has stopped at end is the last.
func (l *feedListing) endsAt(ctx context.Context, end pageEnd) (bool, error) {
	switch {
	case !l.dialect.hasShards:
		if end.rows > 0 { // An error inside Sync Gateway also gives an empty page, so each is asked for twice.
			l.goal.hasAwaitedCache = false
		}
		return l.goal.isReached(ctx, l.rules.src.db, end)
	case end.isFull:
		reached, _ := couchseq.Parse(end.resumeAt)
		goal, hasGoal := couchseq.Parse(l.goal.end)
		return hasGoal && hasReached(reached, goal), nil
	case !l.query.isFiltered && end.pending != nil && *end.pending > 0:
		return false, fmt.Errorf("couch: %w", cutShortError(end.rows, *end.pending))
	}
	return true, nil
}

// maxRememberedIDs limits the memory of a [repeatFilter] to a few megabytes.
const maxRememberedIDs = 100_000

// A repeatFilter remembers the first documents of a listing. The feed gives a document again after
// the loss of a node, and for each further grant of one of its channels.
type repeatFilter struct {
	seed   maphash.Seed
	hashes map[uint64]struct{}
}

func newRepeatFilter() repeatFilter {
	return repeatFilter{seed: maphash.MakeSeed(), hashes: map[uint64]struct{}{}}
}

// isRepeat reports whether it remembers a call for the same document.
func (f repeatFilter) isRepeat(c couchflow.Change) bool {
	hash := maphash.String(f.seed, c.ID)
	_, isKnown := f.hashes[hash]
	if len(f.hashes) < maxRememberedIDs {
		f.hashes[hash] = struct{}{}
	}
	return isKnown
}
