package couch

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strconv"

	"github.com/couchflow/couchflow/internal/errs"
)

// waits reports whether the next request is one that waits for changes.
func (f *feed) waits() bool { return f.caughtUp && f.src.cfg.Feed != FeedNormal }

// ask opens the next response.
func (f *feed) ask() error {
	cfg := &f.src.cfg
	f.request = f.rowsRequest()
	f.limit = 0
	f.guard.noteRequest()
	if f.waits() {
		f.makeWait(&f.request)
	} else {
		f.makePage(&f.request)
	}
	resp, err := f.src.client.do(f.ctx, f.request) //nolint:bodyclose // closeResponse does.
	if err != nil {
		return f.src.explainMissingFilter(f.ctx, err)
	}
	f.response = newResponse(resp.Body, f.sizer.expectedBytes(f.caughtUp), f.sizer.pageBytes)
	f.response.searchLimit = f.request.searchLimit
	if f.waits() {
		f.response.idleLimit, f.response.stream = cfg.Heartbeat*3/2, cfg.Feed != FeedLongpoll
		f.response.window.maxSize = min(f.sizer.pageBytes, maxPollBytes)
	}
	return nil
}

func (s *Source) explainMissingFilter(ctx context.Context, err error) error {
	if s.cfg.Filter != "" && hasStatus(err, http.StatusNotFound) && !ownRefusal(err).isAboutDatabase() {
		return fmt.Errorf("%w; the database lacks the function or view that %s names", err, errs.SettingName(ctx, "Filter"))
	}
	return err
}

// asksForRevocations reports whether to ask for the documents of lost channels. A server
// before Sync Gateway 3.0 ignores the parameter, and so does the admin port.
func (f *feed) asksForRevocations() bool {
	cfg := &f.src.cfg
	isSupported := slices.Contains(f.dialect.options, "Revocations") && cfg.Feed != FeedWebSocket
	return cfg.Revocations || isSupported && f.wantsUnmatched && !cfg.NoRevocations
}

// rowsRequest says which rows are wanted. All but a filter's body goes in the
// query, since servers ignore some options in a body.
func (f *feed) rowsRequest() request {
	s, r := f.src, get(f.src.path("_changes"))
	r.query = url.Values{"since": {f.read.since}}
	// If we are to pick documents by id, we do not want the bodies of the rest.
	bodies := !s.cfg.IDsOnly && !f.sifts() && (s.filter.docIDs == nil || f.dialect.filtersIDs)
	for name, set := range map[string]bool{
		"include_docs": bodies, "conflicts": s.cfg.AllLeaves, "revocations": f.asksForRevocations(), "active_only": f.read.load.kind == activeOnlyLoad,
	} {
		if set {
			r.query.Set(name, "true")
		}
	}
	if f.asksForLeaves() {
		r.query.Set("style", "all_docs")
	}
	if f.isFiltered() {
		s.filter.apply(&r)
	}
	if f.isFiltered() && s.filter.selector != nil && !f.read.isLoading() {
		r.body = s.filter.selectorOr(map[string]bool{"_deleted": true}) // A tombstone has no fields for it to match.
	}
	return r
}

func (f *feed) makePage(r *request) {
	s := f.src
	f.setLimit(r)
	r.patience = s.searchPatience()
	if !f.dialect.tunable {
		return
	}
	if f.sifts() { // The sieve needs the sequence of every row.
		r.query.Set("buffer_response", "true")
		return
	}
	if f.isFiltered() { // Every row needs its sequence, since a full page resumes from its last.
		s.shapeFilteredSearch(r)
		return
	}
	// Sequences take about a third of the server's time. Some are still wanted,
	// so that a response which is read in parts, and then cut, has made progress.
	r.query.Set("seq_interval", strconv.Itoa(f.sizer.seqInterval()))
	if f.sizer.rowBytes > 0 {
		// This saves a network write for each row, but the server then holds the
		// page in memory, so we wait until we know how large that will be.
		r.query.Set("buffer_response", "true")
	}
}

func (f *feed) setLimit(r *request) {
	f.limit = f.sizer.limit
	r.query.Set("limit", strconv.Itoa(f.limit))
}

// makeWait asks for a timeout and no heartbeat. The end of an idle request shows
// that the server is alive as well as a heartbeat would, and unlike one it cannot
// come from a Sync Gateway feed that has gone deaf.
func (f *feed) makeWait(r *request) {
	cfg := &f.src.cfg
	r.query.Set("feed", f.dialect.modes[cfg.Feed])
	r.query.Set("timeout", strconv.FormatInt(cfg.Heartbeat.Milliseconds(), 10))
	switch cfg.Feed {
	case FeedLongpoll:
		f.setLimit(r)
	case FeedEventSource:
		// CouchDB ends this response twice, which spoils the connection.
		r.accept, r.last = "text/event-stream, application/json", true
	case FeedWebSocket:
		r.exchange = f.src.client.overWebSocket(map[string]any{ //nolint:bodyclose // It makes no request yet.
			"since": f.read.since, "timeout": cfg.Heartbeat.Milliseconds(), "include_docs": r.query.Has("include_docs"),
			"style": r.query.Get("style"), "filter": r.query.Get("filter"), "channels": r.query.Get("channels"),
		})
	}
}
