package couch

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/couchflow/couchflow/internal/protocol/couchseq"
)

// This file reads from chosen copies of CouchDB's shards. A single server is a cluster with one
// copy of each shard.
//
// A sequence names one copy of each shard, and the server reads from the named copies while
// they are available. So a made-up sequence can address particular copies.

// beyondTheEnd is a sequence after which no copy has a row.
const beyondTheEnd = 1 << 50

var errNodeUnavailable = errors.New("a node does not answer")

// startAt returns a sequence that reads each copy in first from the update that it maps to,
// and reads nothing of the other shards.
func startAt(position couchseq.Vector, first map[couchseq.Copy]uint64) couchseq.Vector {
	since := slices.Clone(position)
	for i, shard := range since {
		since[i].Seq = beyondTheEnd
		if seq, isWanted := first[shard.Copy]; isWanted {
			since[i].Seq = seq - 1
		}
	}
	return since
}

// readCopies returns up to limit rows of the unfiltered feed, and the response's last sequence,
// which names the copies that answered.
func (db *database) readCopies(ctx context.Context, since couchseq.Vector, limit int) ([]row, couchseq.Vector, error) {
	rows, end, err := db.client.readRows(ctx, db.changesRequest(since.String(), limit))
	answered, _ := couchseq.Parse(string(end.LastSeq))
	return rows, answered, err
}

// countRows returns how many rows follow since. The count is not known if the server does not give
// it, or if another node answers in place of one that since names.
func (db *database) countRows(ctx context.Context, since couchseq.Vector) (count int64, isKnown bool, err error) {
	rows, end, err := db.client.readRows(ctx, db.changesRequest(since.String(), 1))
	if err != nil || end.Pending == nil {
		return 0, false, err
	}
	answered, _ := couchseq.Parse(string(end.LastSeq))
	for _, asked := range since {
		if _, hasAnswered := shardOnSameNode(answered, asked); !hasAnswered {
			return 0, false, nil
		}
	}
	return int64(len(rows)) + *end.Pending, true, nil
}

// shardOnSameNode finds in position the shard that has the range and the node of other, whatever its file.
func shardOnSameNode(position couchseq.Vector, other couchseq.Shard) (couchseq.Shard, bool) {
	i := slices.IndexFunc(position, func(shard couchseq.Shard) bool { return shard.Range == other.Range && shard.Node == other.Node })
	if i < 0 {
		return couchseq.Shard{}, false
	}
	return position[i], true
}

// A copyProbe holds the rows that some copies have at or after given sequences.
type copyProbe struct {
	// rows has the first row of each copy that answered. A copy with no such row has a
	// landmark without an ID.
	rows map[couchseq.Copy]landmark
	// answered names the copies that the server used.
	answered couchseq.Vector
}

// isReplaced reports whether the node of a copy answered from another file of that shard.
func (p copyProbe) isReplaced(old couchseq.Copy) bool {
	return slices.ContainsFunc(p.answered, func(shard couchseq.Shard) bool {
		return shard.Range == old.Range && shard.Node == old.Node && shard.UUID != "" && shard.UUID != old.UUID
	})
}

// probeCopies reads the first row of each wanted copy, at or after the sequence that it maps to.
func (db *database) probeCopies(ctx context.Context, position couchseq.Vector, wanted map[couchseq.Copy]uint64) (copyProbe, error) {
	probe := copyProbe{rows: map[couchseq.Copy]landmark{}, answered: position}
	wanted = maps.Clone(wanted)
	// A copy that is quick to answer can fill the page, so the others are asked again.
	for round := 0; len(wanted) > 0 && round < 2*len(position); round++ {
		limit := 4 * len(wanted)
		rows, answered, err := db.readCopies(ctx, startAt(probe.answered, wanted), limit)
		if err != nil {
			return probe, err
		}
		probe.answered = answered
		for i := 0; i < len(rows) && len(wanted) > 0; i++ {
			probe.addIfFirst(&rows[i], wanted)
		}
		for shardCopy, seq := range wanted {
			if !answered.Has(shardCopy) {
				delete(wanted, shardCopy)
			} else if len(rows) < limit {
				probe.rows[shardCopy] = landmark{Copy: shardCopy, Seq: seq}
				delete(wanted, shardCopy)
			}
		}
	}
	return probe, nil
}

// addIfFirst keeps a row if it is the first of a wanted copy, and removes that copy from wanted.
// Without a filter, only a copy's own row moves its counter.
func (p copyProbe) addIfFirst(r *row, wanted map[couchseq.Copy]uint64) {
	after, _ := couchseq.Parse(r.sequence())
	for _, shard := range after {
		if first, isWanted := wanted[shard.Copy]; isWanted && shard.Seq >= first {
			p.rows[shard.Copy] = landmark{Copy: shard.Copy, Seq: shard.Seq, ID: strings.Clone(r.id), Rev: r.rev()}
			delete(wanted, shard.Copy)
		}
	}
}

// findLaterRows returns the row that each landmark's document has at or after the landmark, with
// all its leaves. It also returns where each copy ends.
func (db *database) findLaterRows(ctx context.Context, position couchseq.Vector, landmarks []landmark) ([]row, couchseq.Vector, error) {
	first := map[couchseq.Copy]uint64{}
	var ids []string
	for _, l := range landmarks {
		first[l.Copy] = l.Seq
		ids = append(ids, l.ID)
	}
	r := db.docIDsRequest(ids...)
	r.query.Set("since", startAt(position, first).String())
	r.query.Set("style", "all_docs")
	rows, end, err := db.client.readRows(ctx, r)
	ends, _ := couchseq.Parse(string(end.LastSeq))
	return rows, ends, err
}

// listCopies returns sequences that have no rows, and together name every copy. The first names
// the first copy of each shard, the second names the second copy, and so on. listCopies returns
// none for a server that does not list its copies, as a hosted server may not.
func (db *database) listCopies(ctx context.Context) ([]couchseq.Vector, error) {
	var listing struct {
		NodesByRange map[string][]string `json:"shards"`
	}
	_, err := db.tryOptional(ctx, func() error { return db.client.readJSON(ctx, getRequest(db.path("_shards")), &listing) })
	mostCopies := 0
	for _, nodes := range listing.NodesByRange {
		mostCopies = max(mostCopies, len(nodes))
	}
	sequences := make([]couchseq.Vector, mostCopies)
	for _, text := range slices.Sorted(maps.Keys(listing.NodesByRange)) {
		nodes := listing.NodesByRange[text]
		var hashes couchseq.Range
		if _, err := fmt.Sscanf(text, "%x-%x", &hashes[0], &hashes[1]); err != nil || len(nodes) == 0 {
			continue
		}
		for i := range sequences {
			shardCopy := couchseq.Copy{Range: hashes, Node: nodes[i%len(nodes)]}
			sequences[i] = append(sequences[i], couchseq.Shard{Copy: shardCopy, Seq: beyondTheEnd})
		}
	}
	return sequences, err
}

// requireAllCopies returns an error unless every copy that the server lists answers.
func (db *database) requireAllCopies(ctx context.Context) error {
	sequences, err := db.listCopies(ctx)
	if err != nil {
		return err
	}
	for _, since := range sequences {
		_, answered, err := db.readCopies(ctx, since, 1)
		if err != nil {
			return err
		}
		for _, asked := range since {
			// While a shard is being split, another range can answer for it.
			isOtherNode := func(shard couchseq.Shard) bool { return shard.Range == asked.Range && shard.Node != asked.Node }
			if slices.ContainsFunc(answered, isOtherNode) {
				return fmt.Errorf("%w: %s", errNodeUnavailable, asked.Node)
			}
		}
	}
	return nil
}

// requireMostCopies returns an error unless at least half of each shard's copies answer. They then
// include a copy of each write that a quorum has acknowledged.
func (db *database) requireMostCopies(ctx context.Context) error {
	sequences, err := db.listCopies(ctx)
	if err != nil {
		return err
	}
	nodesByRange := map[couchseq.Range][]string{}
	for _, since := range sequences {
		_, answered, err := db.readCopies(ctx, since, 1)
		if err != nil {
			return err
		}
		for _, shard := range answered {
			if !slices.Contains(nodesByRange[shard.Range], shard.Node) {
				nodesByRange[shard.Range] = append(nodesByRange[shard.Range], shard.Node)
			}
		}
	}
	for _, nodes := range nodesByRange {
		if 2*len(nodes) < len(sequences) {
			return fmt.Errorf("%w: only %d of a shard's %d copies can be read", errNodeUnavailable, len(nodes), len(sequences))
		}
	}
	return nil
}

// rewind returns a sequence from which the shards of the given copies are read from their
// beginning. It names other copies if it can, since a copy that was rolled back would give
// old revisions until it has caught up.
func (db *database) rewind(ctx context.Context, since string, rolledBack []couchseq.Copy) (string, error) {
	position, ok := couchseq.Parse(since)
	if !ok {
		return "0", nil
	}
	sequences, err := db.listCopies(ctx)
	if err != nil {
		return "", err
	}
	hasRolledBackCopy := func(node string) bool {
		return slices.ContainsFunc(rolledBack, func(bad couchseq.Copy) bool { return bad.Node == node })
	}
	for i, shard := range position {
		// The feed may have gone on to another copy of the shard, from the same wrong place.
		if !slices.ContainsFunc(rolledBack, func(bad couchseq.Copy) bool { return bad.Range == shard.Range }) {
			continue
		}
		position[i].Seq = 0
		for _, other := range slices.Concat(sequences...) {
			if other.Range == shard.Range && !hasRolledBackCopy(other.Node) {
				position[i] = couchseq.Shard{Copy: other.Copy}
				break
			}
		}
	}
	return position.String(), nil
}
