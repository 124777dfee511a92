package couch

import (
	"context"
	"errors"
	"net/http"
	"sync/atomic"
	"time"
)

// maxPatienceDoublings lets a slow page take 32 times the usual patience.
const maxPatienceDoublings = 5

var errSearchTooLong = errors.New("the server has found no match for a long time")

// searchHabits are what a source has learned about how long its server needs to find a page.
//
// CouchDB sends nothing while a filter searches, so we or a proxy may give up on it. Only
// as a longpoll does it show life meanwhile. But a longpoll without a match does not end
// while the database is being written to. So each form is used until it takes too long.
type searchHabits struct {
	silences   atomic.Int32 // requests for a page, in a row, that took too long
	asLongpoll atomic.Bool
}

// searchPatience is how long the server may be silent while it finds a page. It doubles
// after each silence, since a server that is merely slow must get through in the end.
func (s *Source) searchPatience() time.Duration {
	return s.client.patience << min(s.habits.silences.Load(), maxPatienceDoublings)
}

// shapeFilteredSearch makes a request for a filtered page a longpoll, if that is needed.
func (s *Source) shapeFilteredSearch(r *request) {
	if !s.filter.searches() || !s.habits.asLongpoll.Load() {
		return
	}
	r.query.Set("feed", "longpoll")
	r.query.Set("timeout", "100")
	r.searchLimit = 4 * s.searchPatience()
}

// noteSearch is given the outcome of each request for a page. It reports whether a
// filtered page is worth asking for again at once, because it will now be a longpoll.
func (s *Source) noteSearch(err error, took time.Duration) (hasSwitched bool) {
	habits := &s.habits
	wasSlow := took >= s.cfg.Heartbeat
	refused, isRefusal := errors.AsType[*statusError](err)
	proxyGaveUp := isRefusal && refused.status == http.StatusGatewayTimeout && wasSlow
	switch {
	case err == nil:
		habits.silences.Store(0)
		if !wasSlow {
			habits.asLongpoll.Store(false)
		}
	case errors.Is(err, errSearchTooLong):
		habits.silences.Add(1)
		habits.asLongpoll.Store(false)
	case errors.Is(err, errSilent), proxyGaveUp:
		habits.silences.Add(1)
		return s.filter.searches() && habits.asLongpoll.CompareAndSwap(false, true)
	}
	return false
}

// search is eachRow for a request that may need a slow query.
func (s *Source) search(ctx context.Context, r request, yield func(*row) error) (ending, error) {
	r.patience = s.searchPatience()
	began := time.Now()
	end, err := s.eachRow(ctx, r, yield)
	if err != nil { // A success says little about the feed's own pages.
		s.noteSearch(err, time.Since(began))
	}
	return end, err
}
