package couch

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"sync/atomic"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/protocol/couchseq"
)

// maxTimeoutDoublings lets a slow page take 32 times the usual idle timeout.
const maxTimeoutDoublings = 5

var errSearchTooLong = errors.New("the server has found no match for a long time")

// A searcher makes the requests for pages that the server may be slow to find, and adapts
// later requests to how long the server needs.
//
// CouchDB sends nothing while a filter searches, so the client or a proxy may time out. Only
// a longpoll sends heartbeats meanwhile. But a longpoll without a match does not end while
// the database is being written to. So each form is used until it takes too long.
type searcher struct {
	db     *database
	filter *filter

	timeouts    atomic.Int32 // how many requests for a page, in a row, took too long
	useLongpoll atomic.Bool
}

// idleTimeout returns how long the server may be silent while it finds a page. It doubles
// after each timeout, since a server that is merely slow must get through in the end.
func (s *searcher) idleTimeout() time.Duration {
	return s.db.client.idleTimeout << min(s.timeouts.Load(), maxTimeoutDoublings)
}

// addLongpollIfSlow makes a request for a filtered page a longpoll, if a normal request has timed out.
func (s *searcher) addLongpollIfSlow(r *request) {
	if !s.filter.searches() || !s.useLongpoll.Load() {
		return
	}
	r.query.Set("feed", "longpoll")
	r.query.Set("timeout", "100")
	r.searchTimeout = 4 * s.idleTimeout()
}

// noteResult records the outcome of a request for a page. It reports whether a filtered page
// is worth asking for again at once, because the next request will be a longpoll.
func (s *searcher) noteResult(err error, took time.Duration) (shouldRetry bool) {
	wasSlow := took >= s.db.cfg.Heartbeat
	reply, hasReply := errors.AsType[*statusError](err)
	proxyTimedOut := hasReply && reply.status == http.StatusGatewayTimeout && wasSlow
	switch {
	case err == nil:
		s.timeouts.Store(0)
		if !wasSlow {
			s.useLongpoll.Store(false)
		}
	case errors.Is(err, errSearchTooLong):
		s.timeouts.Add(1)
		s.useLongpoll.Store(false)
	case errors.Is(err, errSilent), proxyTimedOut:
		s.timeouts.Add(1)
		return s.filter.searches() && s.useLongpoll.CompareAndSwap(false, true)
	}
	return false
}

// readRows is [client.readRows] for a request that may need a slow query.
func (s *searcher) readRows(ctx context.Context, r request) ([]row, trailer, error) {
	r.idleTimeout = s.idleTimeout()
	began := time.Now()
	rows, end, err := s.db.client.readRows(ctx, r)
	if err != nil { // A success says little about the feed's own pages.
		s.noteResult(err, time.Since(began))
	}
	return rows, end, err
}

// explainMissingFilter adds a hint to a 404 that is about the filter function or view.
func (s *searcher) explainMissingFilter(ctx context.Context, err error) error {
	if s.db.cfg.Filter != "" && hasStatus(err, http.StatusNotFound) && !serverError(err).isAboutDatabase() {
		return fmt.Errorf("%w; the database lacks the function or view that %s names", err, errs.SettingName(ctx, "Filter"))
	}
	return err
}

// matches reports whether c's revision passes CouchDB's selector, function or view. Only the
// feed can run all three. So matches finds the document's row without the filter, and then
// reads the filtered feed of the same copies from just before that row.
func (s *searcher) matches(ctx context.Context, c couchflow.Change) (bool, error) {
	current, end, err := s.db.currentRow(ctx, c.ID)
	if err != nil {
		return false, err
	}
	errOtherRev := fmt.Errorf("couch: the copy that ran the filter for %q is behind or ahead of its revision %s: %w", c.ID, c.Rev, errOtherRevision)
	if current.rev() != c.Rev {
		return false, errOtherRev
	}

	rowPosition, _ := couchseq.Parse(current.sequence())
	start, isKnownFormat := startBeforeRow(current, end)
	since := "0"
	if isKnownFormat {
		since = start.String()
	}
	for {
		const limit = 100
		rows, end, err := s.readRows(ctx, s.requestToFind(c.ID, since, limit))
		isFull := len(rows) >= limit
		since = string(end.LastSeq)
		if isFull { // The last_seq can lie past unsent matches.
			since = rows[len(rows)-1].sequence()
		}
		reached, _ := couchseq.Parse(since)
		switch rev := findRow(rows, c.ID).rev(); {
		case err != nil:
			return false, err
		case rev == c.Rev:
			return true, nil
		case rev != "", !hasAllCopies(reached, start):
			return false, errOtherRev
		case !isFull, isKnownFormat && hasReached(reached, rowPosition):
			return false, nil
		}
	}
}

// startBeforeRow returns a sequence from which the same copies give a row again. The row is the only
// one of a response that has ended with end. The row's sequence does not say which shard the document
// is in, so each shard that the sequence shows as read gives its last row again.
func startBeforeRow(only *row, end trailer) (start couchseq.Vector, isKnownFormat bool) {
	rowPosition, _ := couchseq.Parse(only.sequence())
	start, isKnownFormat = couchseq.Parse(string(end.LastSeq))
	for i, shard := range start {
		if read, isRead := rowPosition.Find(shard.Copy); isRead && read.Seq > 0 {
			start[i].Seq = read.Seq - 1
		}
	}
	return start, isKnownFormat
}

// hasAllCopies reports whether position names every copy that other names.
func hasAllCopies(position, other couchseq.Vector) bool {
	return !slices.ContainsFunc(other, func(shard couchseq.Shard) bool { return !position.Has(shard.Copy) })
}

// hasReached reports whether position is at or past goal in every shard.
func hasReached(position, goal couchseq.Vector) bool {
	return !slices.ContainsFunc(goal, func(wanted couchseq.Shard) bool {
		shard, _ := position.Find(wanted.Copy)
		return shard.Seq < wanted.Seq
	})
}

// requestToFind returns a request for a page of the filtered feed, in which only one document matters.
func (s *searcher) requestToFind(id, since string, limit int) request {
	r := s.db.changesRequest(since, limit)
	s.filter.addTo(&r)
	if s.filter.selector != nil { // Every other document passes, so the server never searches far.
		anyOther := map[string]any{"_id": map[string]string{"$ne": id}}
		r.body = s.filter.selectorOr(anyOther)
	}
	s.addLongpollIfSlow(&r)
	return r
}
