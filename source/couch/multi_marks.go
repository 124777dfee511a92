package couch

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/protocol/couchseq"
)

// A markKeeper makes the marks of a [MultiSource], for its sweeps and for the feeds of its origins.
// Only CouchDB has marks, since no other server says reliably where one collection ends.
//
// In a cluster each copy of a shard has its own counter, and a sweep may hear from other copies than
// a feed reads. Their marks would then never be equal. So while no copy moves, a sweep repeats the
// mark of a feed that has caught up since the last move.
type markKeeper struct {
	// settings are part of each mark, so that every origin is read once after they change.
	settings string

	mu         sync.Mutex
	replicated map[string]*copyCounters // by origin; empty unless the server is a cluster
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
	return &markKeeper{settings: settings, replicated: map[string]*copyCounters{}}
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
	return couchflow.OriginMark{Updates: int64(leadingNumber(seq)), History: digestOf(history.String())} //nolint:gosec // No database has had 2^63 updates.
}

// observe returns the mark for a sweep to report, and a version that changes when the database is written.
func (k *markKeeper) observe(origin string, state databaseState) (mark, version couchflow.OriginMark) {
	mark = k.markAt(state.end, state)
	shards, isParsed := couchseq.Parse(state.end)
	if state.copies <= 1 || !isParsed {
		return mark, mark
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
	return mark, couchflow.OriginMark{Updates: counters.writes}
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
func (k *markKeeper) keepOnly(found map[string]couchflow.OriginMark) {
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
	// The rest is as of before the feed's first request. counters may be nil.
	end      string
	openedAt time.Time
	counters *copyCounters
	moves    int64
}

func (k *markKeeper) newMarker(origin string, state databaseState) *marker {
	k.mu.Lock()
	defer k.mu.Unlock()
	m := &marker{keeper: k, end: state.end, openedAt: time.Now(), counters: k.replicated[origin]}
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
		return couchflow.OriginMark{Updates: m.keeper.markAt(since, state).Updates, History: "behind"}
	}
	mark := m.keeper.markAt(furthest(since, m.end), state)
	m.keeper.mu.Lock()
	defer m.keeper.mu.Unlock()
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
