package couch

import (
	"cmp"
	"context"
	"errors"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/couchflow/couchflow"
)

// A feed makes one request after another. A response that is larger than a page
// stays open, and is handed on in parts.
type feed struct {
	src     *Source
	dialect *dialect
	sizer   pageSizer
	guard   *feedGuard
	goal    catchUpGoal
	release func()
	// fetchesLeaves is set if the occurrences of each page take a request of their own.
	fetchesLeaves bool
	// wantsUnmatched is [couchflow.OpenRequest.Unmatched].
	wantsUnmatched bool
	// sieve is nil unless the feed must see the rows that CouchDB's filter hides.
	sieve *sieve
	// hasWaitedForPostponed is set once the feed has read on for rows that the sieve postponed.
	hasWaitedForPostponed bool

	// Requests outlive a call of Next, so they have a context of their own. ctx is
	// lifetime with the span of the present call.
	lifetime, ctx context.Context
	cancel        context.CancelFunc

	read       position // after the last row that was read
	caughtUp   bool
	askedAt    time.Time
	returnedAt time.Time     // from the last call of Next
	pause      time.Duration // from askedAt to the next request
	request    request
	limit      int          // the most rows that the request asks for; zero for a stream
	response   *response    // nil between requests
	held       *pageBuilder // rows that are read but not yet handed on
}

func newFeed(ctx context.Context, src *Source, guard *feedGuard, from position, req couchflow.OpenRequest) *feed {
	f := &feed{
		src: src, dialect: src.dialect.Load(), guard: guard, read: from, returnedAt: time.Now(),
		goal:    catchUpGoal{end: guard.state.end, isConfirmed: guard.state.accuracy == endIsExact},
		sizer:   newPageSizer(cmp.Or(req.PageBytes, 4<<20), src.cfg.PageSize),
		release: src.client.keepAlive(),
	}
	f.sizer.everySeq = req.EverySeq
	f.wantsUnmatched = req.Unmatched
	f.fetchesLeaves = req.Occurrences && src.filter.searches()
	f.lifetime, f.cancel = context.WithCancel(context.WithoutCancel(ctx))
	return f
}

// announce makes the first page one that only gives the position.
func (f *feed) announce() {
	f.held = &pageBuilder{page: couchflow.Page{Position: f.read.String()}}
}

func (f *feed) Next(ctx context.Context) (page couchflow.Page, err error) {
	defer context.AfterFunc(ctx, f.cancel)()
	f.ctx = trace.ContextWithSpan(f.lifetime, trace.SpanFromContext(ctx))
	f.noteAbsence(time.Since(f.returnedAt))
	if f.held == nil {
		f.held, err = f.readRows()
	}
	if err == nil {
		page, err = f.handOn()
	}
	if err != nil {
		return couchflow.Page{}, cmp.Or(ctx.Err(), err)
	}
	page.Fingerprint = f.guard.history.fingerprint(page.Position)
	page.Warnings = f.guard.warnings()
	f.returnedAt = time.Now()
	return page, nil
}

// noteAbsence is told how long the feed has not been listening to the server.
func (f *feed) noteAbsence(d time.Duration) {
	f.guard.noteAbsence(d)
	if f.sieve != nil {
		f.sieve.noteAbsence(d)
	}
}

// sifts reports whether the feed now reads every id, and leaves the filter to its sieve.
func (f *feed) sifts() bool { return f.sieve != nil && !f.read.isLoading() }

// isFiltered reports whether the server now applies the filter to the feed's own requests.
func (f *feed) isFiltered() bool { return f.src.filter.onServer(f.dialect) && !f.sifts() }

// handOn returns the held rows for which there are bodies, fetching a page's
// worth if some have none.
func (f *feed) handOn() (couchflow.Page, error) {
	held := f.held
	ready, err := f.src.fillBodies(f.ctx, held, f.sizer.pageBytes)
	if err != nil || ready == len(held.page.Changes) {
		f.held = nil
		return held.page, err
	}
	part := held.cut(ready)
	if !held.isRewound { // Otherwise the sequences of its rows are not safe to resume from.
		part.Position = position{since: part.Changes[ready-1].Seq, load: held.load}.String()
	}
	return part, nil
}

// readRows reads the next part of the open response, or of a new one, and checks that
// the database is still the same.
func (f *feed) readRows() (*pageBuilder, error) {
	before, wasCaughtUp := f.read, f.caughtUp
	sifts := f.sifts()
	rows, end, err := f.readPart()
	if err != nil {
		return nil, err
	}
	f.read.since = rows.lastSeq
	rows.load = f.read.load
	rows.page.CaughtUp = f.response.stream
	progress := feedProgress{from: before, rows: rows, hasEnded: end != nil && end.LastSeq != "", isEmpty: end != nil && f.response.rows == 0}
	if end != nil {
		if err := f.finish(end, &rows.page); err != nil {
			return nil, err
		}
	}
	progress.to = f.read
	progress.hasCaughtUp = f.caughtUp && !wasCaughtUp

	resumeAt, err := f.guard.follow(f.ctx, progress)
	if err != nil {
		return nil, err
	}
	if resumeAt != f.read {
		f.closeResponse()
		f.read = resumeAt
		f.caughtUp, rows.page.CaughtUp = false, false
		rows.isRewound = true
	}
	rows.page.Position = f.read.String()
	if sifts {
		err = f.sift(rows)
	} else {
		err = f.addOccurrences(rows.page.Changes)
	}
	if err != nil {
		return nil, err
	}
	return rows, nil
}

// sift applies the filter to rows that the guard has seen.
func (f *feed) sift(rows *pageBuilder) error {
	if rows.isRewound { // A copy that was rolled back uses its sequences again.
		f.sieve.forget()
		defer f.sieve.forget()
	}
	outcome, err := f.sieve.sift(f.ctx, rows)
	if err != nil {
		return err
	}
	rows.page.Bytes = 0 // No body is in the response's window.
	f.sizer.observe(rows.rows, rows.bytes+outcome.bodyBytes)
	// The later rows are worth one more request. A document that keeps changing gets no more.
	if outcome.hasPostponed && rows.page.CaughtUp && f.response == nil && !f.hasWaitedForPostponed {
		f.hasWaitedForPostponed = true
		f.caughtUp, rows.page.CaughtUp, f.pause = false, false, 0
	}
	if outcome.hasLaterStates {
		return f.addOccurrences(rows.page.Changes)
	}
	return nil
}

// readPart reads rows, and returns the ending too if the response has ended.
func (f *feed) readPart() (*pageBuilder, *ending, error) {
	isPage := !f.waits()
	rows, end, err := f.tryReadPart()
	tellsOfSearch := err != nil || !f.sifts() // A quick page of ids says nothing of the filter.
	if isPage && tellsOfSearch && f.src.noteSearch(err, time.Since(f.askedAt)) {
		f.closeResponse()
		return f.readPart()
	}
	return rows, end, err
}

func (f *feed) tryReadPart() (*pageBuilder, *ending, error) {
	if f.response == nil {
		if err := f.rest(); err != nil {
			return nil, nil, err
		}
		if err := f.ask(); err != nil {
			return nil, nil, err
		}
	}
	// The rows of a live feed are few, and would each keep a buffer alive.
	rows := f.src.newPageBuilder(f.read.since, f.sizer.expectedRows(f.caughtUp), f.caughtUp)
	rows.isFiltered, rows.listsLeaves = f.isFiltered(), f.asksForLeaves()
	end, err := f.response.read(rows.add)
	if err != nil {
		return nil, nil, f.src.client.wrap(f.request, err)
	}
	if !f.caughtUp {
		rows.page.Bytes = f.response.window.size
	}
	f.sizer.observe(rows.rows, rows.bytes)
	return rows, end, nil
}

// finish closes a response that has ended, and decides what to ask for next.
func (f *feed) finish(end *ending, page *couchflow.Page) (err error) {
	cfg := &f.src.cfg
	answer := answerShape{
		waited:  f.response.idleLimit > 0,
		isEmpty: f.response.rows == 0,
		isFull:  f.limit > 0 && f.response.rows >= f.limit,
		pending: end.Pending,
	}
	f.closeResponse()
	f.pause = 0
	if answer.waited && answer.isEmpty { // In case something ends every such request at once.
		f.pause = min(cfg.Heartbeat, time.Second) / 2
	}
	if end.LastSeq == "" {
		if !answer.waited {
			return f.src.client.wrap(f.request, errors.New("the response has no last_seq"))
		}
		// A request that does not wait will say where the feed stands.
		f.caughtUp, page.CaughtUp = false, true
		return nil
	}

	// After a full, filtered page, CouchDB's last_seq can lie past matches in other shards
	// that it never sent, and its count of pending rows leaves them out. The sequence of
	// the last row is safe.
	answer.mayHaveOvershot = answer.isFull && f.dialect.overshoots && f.isFiltered()
	if !answer.mayHaveOvershot {
		f.read.since = string(end.LastSeq)
	}
	page.CaughtUp, err = f.hasCaughtUp(answer)
	if end.Pending != nil && !page.CaughtUp {
		page.Backlog = *end.Pending
	}
	page.BacklogKnown = end.Pending != nil
	if f.read.isLoading() && (page.CaughtUp || f.dialect.hasPassed(f.read.since, f.read.load.until)) {
		f.read = f.read.afterLoad()
		page.CaughtUp = false
	}

	f.caughtUp = page.CaughtUp
	if answer.waited && answer.isEmpty && f.dialect.waitIncludesQuery {
		// The wait may have timed out inside a slow query. A normal request has no timeout.
		f.caughtUp = false
	}
	if f.caughtUp && cfg.Feed == FeedNormal {
		f.pause = cfg.PollInterval
	}
	return err
}

// rest waits out the pause before the next request.
func (f *feed) rest() error {
	if wait := time.Until(f.askedAt.Add(f.pause)); wait > 0 {
		select {
		case <-time.After(wait):
		case <-f.ctx.Done():
			return f.ctx.Err()
		}
		f.noteAbsence(wait)
	}
	f.askedAt = time.Now()
	return nil
}

func (f *feed) closeResponse() {
	if f.response != nil {
		_ = f.response.body.Close() // Nothing more is wanted from it.
		f.response = nil
	}
}

func (f *feed) Close() error {
	f.cancel()
	f.closeResponse()
	f.release()
	return nil
}
