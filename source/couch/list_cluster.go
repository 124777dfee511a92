package couch

import (
	"context"
	"fmt"
	"slices"

	"github.com/couchflow/couchflow/internal/protocol/couchseq"
)

// startOfFullestCopies returns a sequence that reads each shard from its beginning, in the copy that
// has the most documents. Left to itself, the server reads the copy that answers first, which may
// be behind or still being filled. The result is nil if the server does not list its copies.
func (db *database) startOfFullestCopies(ctx context.Context) (couchseq.Vector, error) {
	sequences, err := db.listCopies(ctx)
	if err != nil {
		return nil, err
	}
	var start couchseq.Vector
	// counts has the number of documents and tombstones in each copy that answers, by shard and node.
	counts := map[couchseq.Range]map[string]int64{}
	for _, since := range sequences {
		_, answered, err := db.readCopies(ctx, since, 1)
		if err != nil {
			return nil, err
		}
		if start == nil {
			start = slices.Clone(answered)
		}
		for _, shard := range answered {
			if counts[shard.Range] == nil {
				counts[shard.Range] = map[string]int64{}
			}
			fromBeginning := startAt(answered, map[couchseq.Copy]uint64{shard.Copy: 1})
			counts[shard.Range][shard.Node], _, err = db.countRows(ctx, fromBeginning)
			if err != nil {
				return nil, err
			}
		}
	}
	for i, shard := range start {
		countByNode := counts[shard.Range]
		if 2*len(countByNode) < len(sequences) {
			return nil, fmt.Errorf("couch: list the documents: %w: only %d of a shard's %d copies can be read",
				errNodeUnavailable, len(countByNode), len(sequences))
		}
		fullest := shard.Node
		for node, count := range countByNode {
			if count > countByNode[fullest] {
				fullest = node
			}
		}
		start[i] = couchseq.Shard{Copy: couchseq.Copy{Range: shard.Range, Node: fullest}}
	}
	return start, nil
}

// endOfCopies returns the last sequence of the copies that since names, or "" if the server does
// not tell. A feed that is filtered by id looks its ids up, and then gives the end of each copy.
func (db *database) endOfCopies(ctx context.Context, since string) (string, error) {
	r := db.docIDsRequest("_design/")
	r.query.Set("since", since)
	_, end, err := db.client.readRows(ctx, r)
	start, _ := couchseq.Parse(since)
	ends, _ := couchseq.Parse(string(end.LastSeq))
	isPastStart := func(end couchseq.Shard) bool {
		first, isNamed := shardOnSameNode(start, end)
		return isNamed && first.Seq < end.Seq
	}
	if !slices.ContainsFunc(ends, isPastStart) { // Older servers give the requested sequence as the end.
		return "", err
	}
	return string(end.LastSeq), nil
}
