package couch

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/protocol/couchseq"
)

// A markKeeper makes the marks of a [MultiSource], for its sweeps and for the feeds of its origins.
//
// In a CouchDB cluster each copy of a shard has its own counter, and a sweep may hear from other copies than
// a feed reads. Their marks would then never be equal. So while no copy moves, a sweep repeats the
// mark of a feed that has caught up since the last move. Other servers do not say where a collection
// ends, so there a sweep repeats a feed's mark while no row follows it.
type markKeeper struct {
	// settings are part of each mark, so that every origin is read once after they change.
	settings string
	// longestIdle is how long a collection goes unread while it has no new rows. Only a feed notices a restore.
	longestIdle time.Duration

	mu         sync.Mutex
	replicated map[string]*copyCounters // by origin; empty unless the server is a cluster
	numbered   map[string]caughtUpFeed  // by origin; empty on CouchDB
	// awaitedAt says when somebody last began to wait for all the acknowledged writes of a collection.
	awaitedAt map[string]time.Time
	// routine has the collections whose next feed nobody waits for. That feed need not wait for Sync
	// Gateway's cache, which can take seconds, since a later sweep finds the rows that it has missed.
	routine map[string]bool
}

// A caughtUpFeed is where and when a feed caught up.
type caughtUpFeed struct {
	since string
	at    time.Time
}

// copyCounters are what the sweeps have seen of the copies of one database.
type copyCounters struct {
	history string // as of the last look, without the copies
	shards  couchseq.Vector
	// moves counts the looks that found a copy elsewhere than before, and writes those that suggest a write.
	moves, writes int64
	movedAt       time.Time
	// caughtUp is the mark of a feed that was opened after movedAt. It stands in for others until expiresAt.
	caughtUp  couchflow.OriginMark
	expiresAt time.Time
}

// lagAllowance is how long a copy of a shard usually needs, at most, to get a write that another copy has.
const lagAllowance = 3 * time.Second

// markLifetimeFactor multiplies the age of the last move, to give the time for which a feed's mark stands
// in for others. The feed's copies may have been behind, so they are read again, at ever longer intervals.
const markLifetimeFactor = 8

func newMarkKeeper(cfg *Config, f *filter) *markKeeper {
	settings := fmt.Sprint(f.identity, cfg.AllLeaves, cfg.IncludePasswordHashes, cfg.IncludeHashSettings)
	return &markKeeper{
		settings:    settings,
		longestIdle: 6 * cfg.Heartbeat,
		replicated:  map[string]*copyCounters{},
		numbered:    map[string]caughtUpFeed{},
		awaitedAt:   map[string]time.Time{},
		routine:     map[string]bool{},
	}
}

// markOfNumber returns the mark of a sequence, on a server with one counter for each database.
func (k *markKeeper) markOfNumber(seq string) couchflow.OriginMark {
	return couchflow.OriginMark{Updates: updatesIn(seq), History: digestOf(k.settings + " " + seq)}
}

func updatesIn(seq string) int64 { return int64(min(updateCount(seq), math.MaxInt64)) } //nolint:gosec // The count is in range.

// lastCaughtUp returns the sequence at which a feed of a collection last caught up, or the beginning.
func (k *markKeeper) lastCaughtUp(origin string) (since string, isRecent bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	last := k.numbered[origin]
	return cmp.Or(last.since, "0"), time.Since(last.at) < k.longestIdle
}

// expectFeed records why a collection is about to be read.
func (k *markKeeper) expectFeed(origin string, isAwaited bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if isAwaited {
		k.awaitedAt[origin] = time.Now()
	}
	k.routine[origin] = k.numbered[origin].at.After(k.awaitedAt[origin])
}

// takeRoutine reports whether the feed that is being opened need not wait for the cache.
func (k *markKeeper) takeRoutine(origin string) bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	isRoutine := k.routine[origin]
	delete(k.routine, origin)
	return isRoutine
}

// historyOf returns the part of a mark's history that does not depend on the copies.
func (k *markKeeper) historyOf(state databaseState) string {
	return fmt.Sprintf("%s %s %d", k.settings, state.instance, state.purges)
}

// markAt returns the mark of a sequence. Copies without an update are left out, since a sequence may not name their files.
func (k *markKeeper) markAt(seq string, state databaseState) couchflow.OriginMark {
	shards, _ := couchseq.Parse(seq)
	slices.SortFunc(shards, func(a, b couchseq.Shard) int { return cmp.Compare(a.Range[0], b.Range[0]) })
	var history strings.Builder
	history.WriteString(k.historyOf(state))
	for _, shard := range shards {
		if shard.Seq > 0 {
			fmt.Fprint(&history, shard.Copy)
		}
	}
	return couchflow.OriginMark{Updates: updatesIn(seq), History: digestOf(history.String())}
}

// describe records the state of a database of CouchDB, and returns it as a sweep reports it.
func (k *markKeeper) describe(origin string, state databaseState) description {
	mark := k.markAt(state.end, state)
	if state.copies <= 1 {
		return description{origin: origin, mark: mark, version: mark}
	}
	shards, isParsed := couchseq.Parse(state.end)
	if !isParsed { // The copies cannot be told apart, so equal counts prove nothing.
		return description{origin: origin, version: mark}
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	counters := k.replicated[origin]
	if counters == nil {
		counters = &copyCounters{}
		k.replicated[origin] = counters
	}
	counters.update(k.historyOf(state), shards)
	if time.Now().Before(counters.expiresAt) {
		mark = counters.caughtUp
	}
	return description{origin: origin, mark: mark, version: couchflow.OriginMark{Updates: counters.writes}, mayLag: true}
}

func (c *copyCounters) update(history string, shards couchseq.Vector) {
	hasMoved := history != c.history
	isWritten := hasMoved
	c.history = history
	for _, shard := range shards {
		i := slices.IndexFunc(c.shards, func(known couchseq.Shard) bool { return known.Range == shard.Range && known.Node == shard.Node })
		switch {
		case i < 0:
			isReached := func(known couchseq.Shard) bool { return known.Range == shard.Range && known.Seq >= shard.Seq }
			isWritten = isWritten || !slices.ContainsFunc(c.shards, isReached)
			hasMoved = true
			c.shards = append(c.shards, shard)
		case c.shards[i] != shard:
			isWritten = true
			hasMoved = true
			c.shards[i] = shard
		}
	}
	if isWritten {
		c.writes++
	}
	if hasMoved {
		c.moves++
		c.movedAt = time.Now()
		c.expiresAt = time.Time{}
	}
}

// keepOnly forgets the origins that a whole sweep has not found.
func (k *markKeeper) keepOnly(found map[string]knownOrigin) {
	k.mu.Lock()
	defer k.mu.Unlock()
	maps.DeleteFunc(k.replicated, func(origin string, _ *copyCounters) bool {
		_, exists := found[origin]
		return !exists
	})
}

// A marker makes the marks of one feed.
type marker struct {
	keeper *markKeeper
	db     *database
	// The rest is as of before the feed's first request. counters may be nil.
	end      string
	openedAt time.Time
	counters *copyCounters
	moves    int64
}

func (k *markKeeper) newMarker(db *database, state databaseState) *marker {
	k.mu.Lock()
	defer k.mu.Unlock()
	m := &marker{keeper: k, db: db, end: state.end, openedAt: time.Now(), counters: k.replicated[db.cfg.Origin]}
	if m.counters != nil {
		m.moves = m.counters.moves
	}
	return m
}

// markOf returns the mark of a page, which is zero if m is nil. The page has the doubts that arise from state.
func (m *marker) markOf(page *couchflow.Page, state databaseState) couchflow.OriginMark {
	if m == nil || page.Position == "" {
		return couchflow.OriginMark{}
	}
	since := parsePosition(page.Position).since
	if !page.CaughtUp { // The feed may go back or have more to do, so no sweep may give this mark.
		return couchflow.OriginMark{Updates: updatesIn(since), History: "behind"}
	}
	m.keeper.mu.Lock()
	defer m.keeper.mu.Unlock()
	if !m.db.dialect().describesDatabases {
		m.keeper.numbered[m.db.cfg.Origin] = caughtUpFeed{since: since, at: m.openedAt}
		return m.keeper.markOfNumber(since)
	}
	mark := m.keeper.markAt(furthest(since, m.end), state)
	if c := m.counters; c != nil && c.moves == m.moves {
		c.caughtUp = mark
		c.expiresAt = m.openedAt.Add(max(markLifetimeFactor*m.openedAt.Sub(c.movedAt), lagAllowance))
	}
	return mark
}

// furthest moves each copy in since on to where end has that copy. A feed that has caught up can be
// short of the end at which it was opened, since a purge takes a sequence and leaves no row.
func furthest(since, end string) string {
	shards, isParsed := couchseq.Parse(since)
	if !isParsed {
		return since
	}
	ends, _ := couchseq.Parse(end)
	for i, shard := range shards {
		if atEnd, isSameCopy := ends.Find(shard.Copy); isSameCopy {
			shards[i].Seq = max(shard.Seq, atEnd.Seq)
		}
	}
	return shards.String()
}
