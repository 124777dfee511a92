package couch

import (
	"slices"
	"strconv"
)

// waitsForChanges reports whether the next request waits for changes, or else asks for a page.
func (f *feed) waitsForChanges() bool { return f.caughtUp && f.src.cfg.Feed != FeedNormal }

// openResponse sends the next request.
func (f *feed) openResponse() error {
	cfg := f.src.cfg
	f.request = f.baseRequest()
	f.guard.noteRequest()
	isStream := f.waitsForChanges() && cfg.Feed != FeedLongpoll
	if !isStream {
		f.request.query.Set("limit", strconv.Itoa(f.sizer.limit))
	}
	if f.waitsForChanges() {
		f.addWaitOptions(&f.request)
	} else {
		f.addPageOptions(&f.request)
		f.addRefreshOptions(&f.request)
	}
	resp, err := f.src.db.client.do(f.requestContext(), f.request) //nolint:bodyclose // closeResponse closes it.
	if err != nil {
		return f.src.search.explainMissingFilter(f.ctx, err)
	}
	f.response = newResponse(resp.Body, f.sizer.expectedBytes(f.caughtUp), f.sizer.pageBytes)
	f.response.isStream = isStream
	f.response.limit = f.sizer.limit
	f.response.searchTimeout = f.request.searchTimeout
	if f.waitsForChanges() {
		f.response.waitTimeout = cfg.Heartbeat * 3 / 2
		f.response.buffer.maxSize = min(f.sizer.pageBytes, maxPollBytes)
	}
	return nil
}

// asksForRevocations reports whether to ask for the documents of lost channels. A server
// before Sync Gateway 3.0 ignores the parameter, and so does the admin port.
func (f *feed) asksForRevocations() bool {
	cfg := f.src.cfg
	isSupported := slices.Contains(f.dialect.options, "Revocations") && cfg.Feed != FeedWebSocket
	return cfg.Revocations || isSupported && f.wantsUnmatched && !cfg.NoRevocations
}

// asksForLeaves reports whether the feed is read with style=all_docs. That style would change
// what a filter sees; see [feed.addOccurrences].
func (f *feed) asksForLeaves() bool {
	searches := f.src.filter.searches() && f.isFiltered()
	return !searches && (f.src.cfg.AllLeaves || f.dialect.listsLeaves)
}

// baseRequest returns a request that says which rows are wanted. Everything except a filter's
// body goes in the query, since servers ignore some options in a body.
func (f *feed) baseRequest() request {
	cfg, filter := f.src.cfg, f.src.filter
	r := getRequest(f.src.db.path("_changes"))
	r.query.Set("since", f.position.since)
	r.setFlag("include_docs", cfg.feedHasBodies(f.dialect) && !f.usesMatcher())
	r.setFlag("conflicts", f.dialect.addsConflicts)
	r.setFlag("revocations", f.asksForRevocations())
	r.setFlag("active_only", f.position.load == activeOnlyLoad)
	if f.asksForLeaves() {
		r.query.Set("style", "all_docs")
	}
	if f.isFiltered() {
		filter.addTo(&r)
		if filter.selector != nil && !f.position.isLoading() {
			r.body = filter.selectorOr(map[string]bool{"_deleted": true}) // A tombstone has no fields for the selector to match.
		}
	}
	return r
}

// setFlag sets a query parameter to "true" if isOn is true.
func (r *request) setFlag(name string, isOn bool) {
	if isOn {
		r.query.Set(name, "true")
	}
}

func (f *feed) addPageOptions(r *request) {
	r.idleTimeout = f.src.search.idleTimeout()
	switch {
	case !f.dialect.hasTuningParams:
	case f.usesMatcher(): // The matcher needs the sequence of every row.
		r.query.Set("buffer_response", "true")
	case f.isFiltered(): // Every row needs its sequence, since a full page resumes from its last row.
		f.src.search.addLongpollIfSlow(r)
	default:
		// Sequences take about a third of the server's time. Some are still wanted,
		// so that a response which is read in parts, and then cut, has made progress.
		r.query.Set("seq_interval", strconv.Itoa(f.sizer.seqInterval()))
		// Buffering saves a network write for each row. The server then holds the page in
		// memory, so it is used only once the size of a row is known.
		r.setFlag("buffer_response", f.sizer.rowBytes > 0)
	}
}

// addWaitOptions asks for a timeout and no heartbeat. The end of an idle request shows that
// the server is alive as well as a heartbeat would. Unlike a heartbeat, it cannot come from
// a Sync Gateway feed that has stopped getting changes.
func (f *feed) addWaitOptions(r *request) {
	cfg := f.src.cfg
	r.query.Set("feed", f.dialect.modes[cfg.Feed])
	r.query.Set("timeout", strconv.FormatInt(cfg.Heartbeat.Milliseconds(), 10))
	switch cfg.Feed {
	case FeedEventSource:
		r.accept = "text/event-stream, application/json"
		r.closeConnection = true // CouchDB ends this response twice, which spoils the connection.
	case FeedWebSocket:
		r.roundTrip = f.src.db.client.overWebSocket(map[string]any{ //nolint:bodyclose // This makes no request yet.
			"since":        f.position.since,
			"timeout":      cfg.Heartbeat.Milliseconds(),
			"include_docs": r.query.Has("include_docs"),
			"style":        r.query.Get("style"),
			"filter":       r.query.Get("filter"),
			"channels":     r.query.Get("channels"),
		})
	}
}
