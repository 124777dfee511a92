package couch

import (
	"context"
	"math"
	"slices"
	"time"

	"github.com/couchflow/couchflow/internal/protocol/couchseq"
)

// In a cluster, a copy that was rolled back gets the lost revisions again from the other copies.
// If a landmark's document is updated often, the copy can then look as if nothing had happened.
// But a copy only ever removes rows below a sequence that it has reached. So more rows there than
// before prove a rollback, and they are the very rows that the feed would skip.

// A census counts the rows below a position of a cluster's feed.
type census struct {
	Position string `json:"position"`
	// RowsByNode has the most rows that a node's copies can have between each two of the censusDepths.
	RowsByNode map[string][]int64 `json:"rows"`
}

// censusDepths are distances below a position, in updates of each copy. Each band between two of
// them has its own count, so that rows which leave the newest bands do not hide rows which appear in older ones.
var censusDepths = []uint64{0, 8, 64, 512, 4096, math.MaxUint64}

// censusInterval is how often a feed that moves renews its census.
const censusInterval = time.Minute

// A censusSchedule says when a feed takes a census, which costs a few small requests for each node.
type censusSchedule struct {
	takenAt     time.Time
	hasBeenIdle bool
}

// isDue reports whether a feed at the sequence since needs a census in place of last. Besides the
// interval, one is due when the feed first catches up, and whenever it has read twice as much.
func (s *censusSchedule) isDue(last census, since string, isIdle bool) bool {
	isFirstIdle := isIdle && !s.hasBeenIdle
	s.hasBeenIdle = s.hasBeenIdle || isIdle
	updatesThen := updateCount(last.Position)
	updatesNow := updateCount(since)
	return updatesNow != updatesThen && (isFirstIdle || updatesNow >= 2*updatesThen || time.Since(s.takenAt) > censusInterval)
}

// takeCensus counts the rows below the sequence since. It leaves out a node that it cannot count.
func (db *database) takeCensus(ctx context.Context, since string) (census, error) {
	taken := census{Position: since, RowsByNode: map[string][]int64{}}
	position, _ := couchseq.Parse(since)
	for node, shards := range shardsByNode(position) {
		var longest uint64
		for _, shard := range shards {
			longest = max(longest, shard.Seq)
		}
		deepest := slices.IndexFunc(censusDepths, func(depth uint64) bool { return depth >= longest })
		// With the shallow depths first, a write meanwhile can only raise the count of a band.
		counts, err := db.countAtDepths(ctx, position, shards, censusDepths[:deepest+1])
		if err != nil {
			return taken, err
		}
		for i := 1; i < len(counts); i++ {
			taken.RowsByNode[node] = append(taken.RowsByNode[node], counts[i]-counts[i-1])
		}
	}
	return taken, nil
}

// hasGainedRows reports whether a node's copies have more rows in a band than the census allows.
// available names a copy of each shard that answers at present.
func (db *database) hasGainedRows(ctx context.Context, c census, node string, available couchseq.Vector) (bool, error) {
	allowed := c.RowsByNode[node]
	position, _ := couchseq.Parse(c.Position)
	shards := shardsByNode(position)[node]
	if len(allowed) == 0 || len(allowed) >= len(censusDepths) || !hasAllCopies(available, shards) {
		return false, nil
	}
	// With the deep depths first, a write meanwhile can only lower the count of a band.
	depths := slices.Clone(censusDepths[:len(allowed)+1])
	slices.Reverse(depths)
	counts, err := db.countAtDepths(ctx, available, shards, depths)
	slices.Reverse(counts)
	for i := 1; i < len(counts); i++ {
		if counts[i]-counts[i-1] > allowed[i-1] {
			return true, nil
		}
	}
	return false, err
}

// countAtDepths returns, for each depth in turn, how many rows the copies of shards have after that
// depth. It returns nil if other copies answer than position names.
func (db *database) countAtDepths(ctx context.Context, position, shards couchseq.Vector, depths []uint64) ([]int64, error) {
	counts := make([]int64, len(depths))
	for i, depth := range depths {
		first := map[couchseq.Copy]uint64{}
		for _, shard := range shards {
			first[shard.Copy] = shard.Seq - min(depth, shard.Seq) + 1
		}
		count, isKnown, err := db.countRows(ctx, startAt(position, first))
		if err != nil || !isKnown {
			return nil, err
		}
		counts[i] = count
	}
	return counts, nil
}

// shardsByNode groups the shards of which something has been read.
func shardsByNode(position couchseq.Vector) map[string]couchseq.Vector {
	byNode := map[string]couchseq.Vector{}
	for _, shard := range position {
		if shard.Seq > 0 && shard.UUID != "" && !shard.Split {
			byNode[shard.Node] = append(byNode[shard.Node], shard)
		}
	}
	return byNode
}
