package couchtest

import (
	"cmp"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/couchflow/couchflow/internal/protocol/couchseq"
)

// globalChanges is the database without which CouchDB has no _db_updates.
const globalChanges = "_global_changes"

// An event says that a database was "created", "updated" or "deleted".
type event struct{ database, kind string }

// An eventLog is the content of _global_changes. Like CouchDB, it keeps only the latest of equal events.
type eventLog struct {
	database *database

	mu      sync.Mutex
	seq     int
	entries []loggedEvent // by sequence, with some that a later one has replaced
	latest  map[event]int
	changed chan struct{} // closed and replaced at each event
}

type loggedEvent struct {
	event
	seq int
}

// announce records an event, if the server has _global_changes.
func (s *Server) announce(database, kind string) {
	log := s.events.Load()
	if log == nil || database == globalChanges {
		return
	}
	log.mu.Lock()
	defer log.mu.Unlock()
	log.seq++
	log.latest[event{database, kind}] = log.seq
	log.entries = append(log.entries, loggedEvent{event{database, kind}, log.seq})
	if len(log.entries) > 2*len(log.latest) {
		log.entries = slices.DeleteFunc(log.entries, log.isReplaced)
	}
	close(log.changed)
	log.changed = make(chan struct{})
}

func (l *eventLog) isReplaced(e loggedEvent) bool { return l.latest[e.event] != e.seq }

func (l *eventLog) formatSeq(seq int) string {
	return couchseq.Vector{l.database.shardAt(0, nodeName(0), seq)}.String()
}

// parseSeq starts from the beginning for a sequence of another _global_changes.
func (l *eventLog) parseSeq(text string) int {
	l.mu.Lock()
	defer l.mu.Unlock()
	if text == "now" {
		return l.seq
	}
	shards, _ := couchseq.Parse(text)
	shard, _ := shards.Find(l.database.shardAt(0, nodeName(0), 0).Copy)
	return int(shard.Seq) //nolint:gosec // The server has made this number from an int.
}

// after returns up to limit events after a sequence, the sequence that they reach, and a channel that the next event closes.
func (l *eventLog) after(since, limit int) (results []object, last int, changed <-chan struct{}) {
	l.mu.Lock()
	defer l.mu.Unlock()
	first, _ := slices.BinarySearchFunc(l.entries, since+1, func(e loggedEvent, seq int) int { return cmp.Compare(e.seq, seq) })
	results, last = []object{}, since
	for _, e := range l.entries[first:] {
		if len(results) == limit {
			break
		}
		if !l.isReplaced(e) {
			results = append(results, object{"db_name": e.database, "type": e.kind, "seq": l.formatSeq(e.seq)})
			last = e.seq
		}
	}
	return results, last, l.changed
}

// serveDBUpdates has the modes normal and longpoll.
func serveDBUpdates(c *call) error {
	log := c.server.events.Load()
	if log == nil {
		return errNoDatabase
	}
	query := c.URL.Query()
	limit, _ := strconv.Atoi(query.Get("limit"))
	timeout, _ := strconv.Atoi(cmp.Or(query.Get("timeout"), "60000"))
	since := log.parseSeq(query.Get("since"))
	results, last, changed := log.after(since, cmp.Or(limit, -1))
	if len(results) == 0 && query.Get("feed") == "longpoll" {
		select {
		case <-changed:
			results, last, _ = log.after(since, cmp.Or(limit, -1))
		case <-time.After(time.Duration(timeout) * time.Millisecond):
		case <-log.database.dropped:
		case <-c.server.closing:
		case <-c.Context().Done():
		}
	}
	return c.reply(http.StatusOK, object{"results": results, "last_seq": log.formatSeq(last)})
}
