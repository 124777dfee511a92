package couch

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"net/url"
	"strconv"

	"github.com/couchflow/couchflow"
)

// seqInterval is how often a row carries a sequence while catching up. CouchDB
// spends about a third of its time on them otherwise. Some are still wanted, so
// that a response which is read in parts has places to resume from.
const seqInterval = 250

// A feed makes one request after another. A response that is larger than a page
// stays open, and is handed on in parts.
type feed struct {
	src      *Source
	instance string
	sizer    pageSizer
	release  func()

	// Requests outlive a call of Next, so they have a context of their own.
	ctx    context.Context
	cancel context.CancelFunc

	since    string
	announce bool // since was "now", and the pipeline has yet to learn what that is
	caughtUp bool
	request  request
	response *results // nil between requests
}

func newFeed(ctx context.Context, src *Source, info databaseInfo, pageBytes int) *feed {
	f := &feed{src: src, instance: info.instance(), release: src.client.keepAlive(), sizer: newPageSizer(cmp.Or(pageBytes, 4<<20), src.cfg.PageSize)}
	f.ctx, f.cancel = context.WithCancel(context.WithoutCancel(ctx))
	return f
}

func (f *feed) Next(ctx context.Context) (couchflow.Page, error) {
	if f.announce {
		f.announce = false
		return couchflow.Page{Position: f.since}, nil
	}
	defer context.AfterFunc(ctx, f.cancel)()

	page, rows, err := f.readPage()
	if err != nil {
		return couchflow.Page{}, cmp.Or(ctx.Err(), err)
	}
	// A deleted database ends its feeds in good order, and one made anew answers
	// an old position from its beginning. Neither is an error, so we have to ask.
	if rows == 0 || page.Position != "" && updateCount(page.Position) < updateCount(f.since) {
		if err := f.checkDatabase(ctx); err != nil {
			return couchflow.Page{}, err
		}
	}
	f.since = cmp.Or(page.Position, f.since)
	return page, nil
}

// readPage also returns the number of rows, since not all become changes.
func (f *feed) readPage() (page couchflow.Page, rows int, err error) {
	if f.response == nil {
		if err := f.ask(); err != nil {
			return page, 0, err
		}
	}
	changes := f.src.newPageBuilder(f.sizer.expectedRows(f.caughtUp))
	end, err := f.response.read(changes.add)
	if err != nil {
		return page, 0, f.src.client.wrap(f.request, err)
	}
	page, rows = changes.page, changes.rows
	page.Bytes = f.response.window.held()
	f.sizer.observe(rows, changes.bytes)

	if end != nil {
		page.Position = string(end.LastSeq)
		if end.Pending != nil {
			page.Backlog, page.BacklogKnown = *end.Pending, true
		}
		f.caughtUp = f.response.rows == 0 || page.BacklogKnown && page.Backlog == 0
		page.CaughtUp = f.caughtUp
		f.closeResponse()
	}
	return page, rows, f.src.fillBodies(f.ctx, &page, changes.bodiless)
}

func (f *feed) ask() error {
	query := url.Values{"since": {f.since}, "include_docs": {"true"}, "limit": {strconv.Itoa(f.sizer.limit)}}
	if f.caughtUp {
		// Ending each idle poll does a heartbeat's job, and also shows a reset.
		query.Set("feed", "longpoll")
		query.Set("timeout", strconv.FormatInt(f.src.cfg.Heartbeat.Milliseconds(), 10))
	} else {
		query.Set("seq_interval", strconv.Itoa(seqInterval))
		// This saves a network write for each row, but the server then holds the
		// page in memory, so we wait until we know how large that will be.
		if f.sizer.rowBytes > 0 {
			query.Set("buffer_response", "true")
		}
	}
	f.request = request{method: http.MethodGet, path: f.src.path("_changes"), query: query}
	resp, err := f.src.client.do(f.ctx, f.request) //nolint:bodyclose // closeResponse does.
	if err != nil {
		return err
	}
	f.response = newResults(resp.Body, f.sizer.expectedBytes(f.caughtUp), f.sizer.pageBytes)
	return nil
}

func (f *feed) checkDatabase(ctx context.Context) error {
	info, err := f.src.info(ctx)
	if err != nil {
		return err
	}
	if now := info.instance(); now != f.instance && now != "" && f.instance != "" {
		return fmt.Errorf("couch: %w: %s was created anew", couchflow.ErrSourceReset, f.src.keyspace)
	}
	if info.Cluster.Copies > 1 {
		return nil // The position would only draw the same warning again.
	}
	return f.src.checkPosition(ctx, info, f.since)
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
