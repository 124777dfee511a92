package couch

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/couchflow/couchflow"
)

// A feed implements [couchflow.Feed] by making one request after another. A response that is
// larger than a page stays open, and is returned as several pages.
type feed struct {
	src     *Source
	dialect *dialect
	sizer   pageSizer
	guard   *feedGuard
	goal    catchUpGoal
	edits   filterWatch
	// fetchesLeaves is set if the occurrences of each page need a request of their own.
	fetchesLeaves bool
	// wantsUnmatched is [couchflow.OpenRequest.Unmatched].
	wantsUnmatched bool
	// matcher is nil unless the feed must see the rows that CouchDB's filter hides.
	matcher *matcher
	// hasWaitedForPostponed is set once the feed has made an extra request for the documents
	// that the matcher postponed.
	hasWaitedForPostponed bool
	// marker is nil unless the feed is that of an origin of a [MultiSource].
	marker *marker
	refresher

	// A request outlives a call of Next, so requests have a context of their own, lifetime.
	// ctx is lifetime with the trace span of the present call.
	lifetime, ctx      context.Context
	cancel             context.CancelFunc
	releaseConnections func()

	position    position // after the last row that was read
	caughtUp    bool
	requestedAt time.Time
	returnedAt  time.Time     // when Next last returned
	interval    time.Duration // the least time from requestedAt to the next request
	request     request
	response    *response    // nil between requests
	buffered    *pageBuilder // rows that were read but not yet returned
}

func newFeed(ctx context.Context, src *Source, guard *feedGuard, from position, req couchflow.OpenRequest) *feed {
	f := &feed{
		src:                src,
		dialect:            src.db.dialect(),
		sizer:              newPageSizer(cmp.Or(req.PageBytes, 4<<20), src.cfg.PageSize),
		guard:              guard,
		goal:               newCatchUpGoal(src.db.dialect(), guard.state),
		edits:              filterWatch{design: src.design, checkedAt: time.Now()},
		fetchesLeaves:      req.Occurrences && src.filter.searches(),
		wantsUnmatched:     req.Unmatched,
		releaseConnections: src.db.client.keepConnections(),
		position:           from,
		returnedAt:         time.Now(),
	}
	f.sizer.everySeq = req.EverySeq
	f.lifetime, f.cancel = context.WithCancel(context.WithoutCancel(ctx))
	f.untilRefresh, f.signalRefresh = context.WithCancel(f.lifetime)
	return f
}

func (f *feed) Next(ctx context.Context) (couchflow.Page, error) {
	stop := context.AfterFunc(ctx, f.cancel)
	defer stop()
	f.ctx = trace.ContextWithSpan(f.lifetime, trace.SpanFromContext(ctx))
	f.notePause(time.Since(f.returnedAt))
	f.beginRefreshIfAsked()
	page, err := f.nextPage()
	if errors.Is(err, errWaitEnded) {
		page, err = couchflow.Page{CaughtUp: f.refresh == nil}, nil
	}
	if err == nil {
		page.FilterVersion, err = f.checkFilterVersion()
	}
	if err != nil {
		if ctx.Err() != nil {
			err = ctx.Err()
		}
		return couchflow.Page{}, explainAbsence(ctx, f.src.db, err)
	}
	rejectTooDeep(&page)
	page.Fingerprint = f.guard.history.fingerprint(page.Position)
	page.Warnings = slices.Concat(f.guard.warnings(), f.src.design.warnings(), f.copies.warnings())
	page.Doubts = f.guard.takeDoubts()
	page.Mark = f.marker.markOf(&page, f.guard.state)
	f.returnedAt = time.Now()
	return page, nil
}

// checkFilterVersion returns the version of the filter function or view if it is new to the feed, and
// otherwise "". It then drops all that an earlier version may have selected for later pages.
func (f *feed) checkFilterVersion() (string, error) {
	if f.buffered != nil { // These rows have passed the filter already.
		return "", nil
	}
	version, err := f.edits.check(f.ctx)
	if version == "" {
		return "", err
	}
	f.matcher.reset()
	if f.isFiltered() {
		f.closeResponse()
	}
	return version, nil
}

// rejectTooDeep marks each change as rejected whose body [checkDepth] refuses.
func rejectTooDeep(page *couchflow.Page) {
	for i := range page.Changes {
		if err := checkDepth(page.Changes[i].Doc); err != nil {
			if page.Rejected == nil {
				page.Rejected = map[int]error{}
			}
			page.Rejected[i] = err
		}
	}
}

func (f *feed) Close() error {
	f.cancel()
	f.closeResponse()
	f.releaseConnections()
	return nil
}

// notePause records a time during which the feed was not listening to the server.
func (f *feed) notePause(d time.Duration) {
	f.guard.pausedFor += d
	if f.matcher != nil {
		f.matcher.notePause(d)
	}
}

// usesMatcher reports whether the feed reads every id at present, and leaves the filter to its matcher.
func (f *feed) usesMatcher() bool { return f.matcher != nil && !f.position.isLoading() }

// isFiltered reports whether the server applies the filter to the feed's own requests at present.
func (f *feed) isFiltered() bool { return f.src.filter.runsOnServer(f.dialect) && !f.usesMatcher() }

// nextPage returns the buffered rows that have bodies. It first reads rows if none are
// buffered, and fetches up to a page of the missing bodies.
func (f *feed) nextPage() (page couchflow.Page, err error) {
	if f.buffered == nil {
		f.buffered, err = f.readRows()
		if err != nil {
			return page, err
		}
	}
	rows := f.buffered
	ready, err := f.src.documents.fillBodies(f.ctx, rows, f.sizer.pageBytes)
	if err != nil || ready == len(rows.page.Changes) {
		f.buffered = nil
		return rows.page, err
	}
	page = rows.takeFirst(ready)
	if !rows.isRewound { // After a rewind, the sequences of the rows are not safe to resume from.
		page.Position = position{since: page.Changes[ready-1].Seq, load: rows.from.load, until: rows.from.until}.String()
	}
	return page, nil
}

// readRows reads the next part of the open response, or of a new response, and checks that
// the database is still the same.
func (f *feed) readRows() (*pageBuilder, error) {
	if err := f.prepareRefreshRequest(); err != nil {
		return nil, err
	}
	wasCaughtUp := f.caughtUp
	usesMatcher := f.usesMatcher()
	rows, end, err := f.readPart()
	if err != nil {
		return nil, err
	}
	f.edits.hasSeenRow = f.edits.hasSeenRow || rows.hasFilterRow
	f.position.since = rows.lastSeq
	rows.page.CaughtUp = f.response.isStream
	isEmpty := end != nil && f.response.rows == 0
	isShort := end != nil && !f.response.isFull()
	if end != nil {
		if err := f.finishResponse(end, rows); err != nil {
			return nil, err
		}
	}

	hasJustCaughtUp := f.caughtUp && !wasCaughtUp
	isIdle := (isEmpty || hasJustCaughtUp) && f.refresh == nil // A refresh checks the database at its start.
	resumeAt, err := f.guard.checkProgress(f.ctx, rows, f.position, isIdle)
	if err != nil {
		return nil, err
	}
	if resumeAt != f.position {
		f.closeResponse()
		f.position = resumeAt
		f.setCaughtUp(&rows.page, false)
		rows.isRewound = true
		f.copies = copyComparer{}
	}
	rows.page.Position = f.position.String()
	if usesMatcher {
		err = f.applyMatcher(rows)
	} else {
		err = f.addOccurrences(rows.page.Changes)
	}
	if err != nil {
		return nil, err
	}
	if f.refresh != nil {
		f.advanceRefresh(&rows.page, isShort)
	}
	return rows, nil
}

func (f *feed) setCaughtUp(page *couchflow.Page, caughtUp bool) {
	f.caughtUp = caughtUp
	page.CaughtUp = caughtUp
}

// applyMatcher applies the filter to rows that the guard has already seen.
func (f *feed) applyMatcher(rows *pageBuilder) error {
	if rows.isRewound { // A copy that was rolled back uses its sequences again.
		f.matcher.reset()
		defer f.matcher.reset()
	}
	read := rows.page.Changes
	result, err := f.matcher.apply(f.ctx, rows)
	if err != nil {
		return err
	}
	rows.page.Bytes = 0 // No body is in the response's buffer.
	f.sizer.observe(rows.rows, rows.bytes+result.bodyBytes)
	// The later rows of postponed documents are worth one more request. A document that keeps
	// changing gets no more, except in a refresh.
	if f.refresh != nil {
		f.refresh.notePostponed(read, result.postponed)
	} else if len(result.postponed) > 0 && rows.page.CaughtUp && f.response == nil && !f.hasWaitedForPostponed {
		f.hasWaitedForPostponed = true
		f.setCaughtUp(&rows.page, false)
		f.interval = 0
	}
	if result.hasLaterRevisions {
		return f.addOccurrences(rows.page.Changes)
	}
	return nil
}

// readPart reads rows. It also returns the response's trailer if the response has ended.
func (f *feed) readPart() (*pageBuilder, *trailer, error) {
	isPage := !f.waitsForChanges()
	rows, end, err := f.tryReadPart()
	isSearchResult := err != nil || !f.usesMatcher() // A quick page of ids says nothing about the filter.
	if isPage && isSearchResult && !errors.Is(err, errWaitEnded) {
		shouldRetry := f.src.search.noteResult(err, time.Since(f.requestedAt))
		if shouldRetry {
			f.closeResponse()
			return f.readPart()
		}
	}
	return rows, end, err
}

func (f *feed) tryReadPart() (*pageBuilder, *trailer, error) {
	if f.response == nil {
		if err := f.waitForInterval(); err != nil {
			return nil, nil, err
		}
	}
	began := time.Now()
	if f.response == nil {
		if err := f.openResponse(); err != nil {
			return nil, nil, f.unlessWaitEnded(err, began)
		}
	}
	rows := &pageBuilder{
		decoder:      f.src.decoder,
		dialect:      f.dialect,
		copiesBodies: f.caughtUp, // The rows of a live feed are few, and would each keep a buffer alive.
		isFiltered:   f.isFiltered(),
		listsLeaves:  f.asksForLeaves(),
		page:         couchflow.Page{Changes: make([]couchflow.Change, 0, f.sizer.expectedRows(f.caughtUp))},
		from:         f.position,
		lastSeq:      f.position.since,
	}
	end, err := f.response.read(rows.add)
	if err != nil {
		return nil, nil, f.unlessWaitEnded(f.src.db.client.wrap(f.request, err), began)
	}
	if !f.caughtUp {
		rows.page.Bytes = f.response.buffer.size
	}
	f.sizer.observe(rows.rows, rows.bytes)
	return rows, end, nil
}

// finishResponse closes a response that has ended, and decides what to ask for next.
func (f *feed) finishResponse(end *trailer, rows *pageBuilder) (err error) {
	cfg, page := f.src.cfg, &rows.page
	last := f.response
	f.closeResponse()
	waitedInVain := last.waits() && last.rows == 0
	f.interval = 0
	if waitedInVain { // This avoids a busy loop if every such request ends at once.
		f.interval = min(cfg.Heartbeat, time.Second) / 2
	}
	if end.LastSeq == "" {
		if !last.waits() {
			return f.src.db.client.wrap(f.request, errors.New("the response has no last_seq"))
		}
		f.caughtUp = false // A request that does not wait will give the feed's position.
		page.CaughtUp = true
		return nil
	}
	rows.sequenced = len(page.Changes)

	// After a full, filtered page, CouchDB's last_seq can lie past matches in other shards
	// that it never sent, and its count of pending rows leaves them out. The sequence of
	// the last row is safe.
	mayHaveOvershot := last.isFull() && f.dialect.overshoots && f.isFiltered()
	caughtUp := false
	if !mayHaveOvershot {
		f.position.since = string(end.LastSeq)
		caughtUp, err = f.hasCaughtUp(last, end.Pending)
	}
	if end.Pending != nil && !caughtUp {
		page.Backlog = *end.Pending
	}
	page.BacklogKnown = end.Pending != nil
	if f.position.isLoading() && (caughtUp || f.dialect.hasPassed(f.position.since, f.position.until)) {
		f.position = f.position.afterLoad()
		caughtUp = false
	}

	f.setCaughtUp(page, caughtUp)
	if waitedInVain && f.dialect.waitIncludesQuery {
		// The wait may have timed out inside a slow query. A normal request has no timeout.
		f.caughtUp = false
	}
	if f.caughtUp && cfg.Feed == FeedNormal {
		f.interval = cfg.PollInterval
	}
	return err
}

// hasCaughtUp reports whether the feed has no more rows after a finished response. pending
// is nil unless the server counts the rows that are left.
func (f *feed) hasCaughtUp(last *response, pending *int64) (bool, error) {
	switch {
	case last.rows > 0 && pending != nil: // With a list of ids, the count can stay above zero at the end.
		return *pending == 0 || !last.isFull(), nil
	case last.rows > 0 && last.waits():
		return true, nil
	}
	return f.goal.isReached(f.ctx, f.src.db, pageEnd{resumeAt: f.position.since, rows: last.rows, isFull: last.isFull()})
}

// waitForInterval waits until the next request is due.
func (f *feed) waitForInterval() error {
	if wait := time.Until(f.requestedAt.Add(f.interval)); wait > 0 {
		began := time.Now()
		select {
		case <-time.After(wait):
		case <-f.untilRefresh.Done():
		}
		f.notePause(time.Since(began))
		if f.untilRefresh.Err() != nil {
			return cmp.Or(f.ctx.Err(), errWaitEnded)
		}
	}
	f.requestedAt = time.Now()
	return nil
}

func (f *feed) closeResponse() {
	if f.response != nil {
		_ = f.response.body.Close() // The rest of the body is not needed.
		f.response = nil
	}
}
