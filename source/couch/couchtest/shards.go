package couchtest

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"

	"github.com/couchflow/couchflow/internal/protocol/couchseq"
)

// The caller of each method of DB in this file holds the database's lock.

// readAhead is how many rows a shard of CouchDB sends before it waits to be asked for more.
const readAhead = 5

func nodeName(index int) string { return fmt.Sprintf("node%d@127.0.0.1", index+1) }

func (d *database) shardOf(id string) (index int) {
	for !d.rangeOf(index).Holds(id, false) {
		index++
	}
	return index
}

func (d *database) rangeOf(index int) couchseq.Range {
	count := uint64(d.shardCount)
	return couchseq.Range{uint64(index) << 32 / count, uint64(index+1)<<32/count - 1}
}

// shardAt returns a place in one node's copy of a shard. All copies have the same sequences.
func (d *database) shardAt(index int, node string, seq int) couchseq.Shard {
	shardCopy := couchseq.Copy{Range: d.rangeOf(index), Node: node, UUID: fmt.Sprintf("%x", d.instance)}
	return couchseq.Shard{Copy: shardCopy, Seq: uint64(seq), Owner: node}
}

// ends returns the place after the last update of each shard.
func (db *DB) ends() couchseq.Vector {
	ends := make(couchseq.Vector, db.shardCount)
	for i, log := range db.logs {
		ends[i] = db.shardAt(i, cmp.Or(db.onlyNode, nodeName(0)), len(log))
	}
	return ends
}

// resumeAt returns where each shard resumes for a client's sequence. Like CouchDB, it
// accepts a place beyond the end, and replays for the sequence of another database.
func (db *DB) resumeAt(since couchseq.Vector) couchseq.Vector {
	start := db.ends()
	for i, end := range start {
		start[i].Seq = 0
		if len(since) != len(start) || since[i].UUID != "" && since[i].UUID != end.UUID {
			continue
		}
		node := cmp.Or(db.onlyNode, since[i].Node)
		start[i] = db.shardAt(i, node, int(since[i].Seq))
		if node != since[i].Node {
			start[i].Seq = min(start[i].Seq, end.Seq)
		}
	}
	return start
}

// scanShards takes rows from the shards in turn.
func (db *DB) scanShards(q changesQuery) scan {
	found := scan{changed: db.changed}
	at := db.resumeAt(q.since.shards)
	for moved := true; moved && len(found.entries) < q.limit; {
		moved = false
		for i, log := range db.logs {
			rest := log[min(at[i].Seq, uint64(len(log))):]
			next := slices.IndexFunc(rest, func(doc *document) bool { return doc != nil })
			if next < 0 || len(found.entries) == q.limit {
				continue
			}
			doc := rest[next]
			at[i].Seq = uint64(doc.seq)
			moved = true
			if q.matches(doc) {
				found.entries = append(found.entries, entryOf(doc, position{shards: slices.Clone(at)}))
			}
		}
	}
	for i, log := range db.logs {
		rest := log[min(at[i].Seq, uint64(len(log))):]
		found.pending += countDocuments(rest)
		if db.shardCount > 1 {
			at[i].Seq += overshoot(rest, q)
		}
		if q.docIDs != nil && len(found.entries) < q.limit {
			at[i].Seq = uint64(len(log)) // This filter looks its ids up, and then gives the shard's end.
		}
	}
	found.last = position{shards: at}
	return found
}

// overshoot returns how far last_seq moves into the rows that follow a full page.
// CouchDB drops the matches among them, but still counts the rows that a filter hides.
func overshoot(rest []*document, q changesQuery) (distance uint64) {
	for i, doc := range rest[:min(len(rest), readAhead)] {
		if doc != nil && !q.matches(doc) {
			distance = uint64(i + 1)
		}
	}
	return distance
}

func countDocuments(log []*document) (count int) {
	for _, doc := range log {
		if doc != nil {
			count++
		}
	}
	return count
}

// serveShards lists the nodes that have a copy of each shard.
func serveShards(c *call) error {
	nodes := make([]string, c.server.cfg.Nodes)
	for i := range nodes {
		nodes[i] = nodeName(i)
	}
	shards := object{}
	for i := range c.db.shardCount {
		hashes := c.db.rangeOf(i)
		shards[fmt.Sprintf("%08x-%08x", hashes[0], hashes[1])] = nodes
	}
	return c.reply(http.StatusOK, object{"shards": shards})
}
