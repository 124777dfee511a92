package couch

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strconv"

	"github.com/couchflow/couchflow/internal/protocol/couchseq"
)

// A CouchDB sequence names one copy of each shard, and the server reads from those copies
// while they are available. The requests in this file use that to ask particular copies.

// beyondTheEnd is a sequence from which a copy has no rows.
const beyondTheEnd = 1 << 50

var errNodeIsAway = errors.New("a node does not answer")

// startAt returns a sequence that reads the given copies from the given updates on, and
// nothing of the other shards.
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

// readCopies returns a request for the unfiltered feed.
func (s *Source) readCopies(since couchseq.Vector, limit int) request {
	r := get(s.path("_changes"))
	r.query = url.Values{"since": {since.String()}, "limit": {strconv.Itoa(limit)}}
	r.isProbe = true
	return r
}

// A copyProbe is what some copies have at or after given sequences.
type copyProbe struct {
	// rows has the first row of each copy that answered. One with no such row has a
	// landmark without an ID.
	rows map[couchseq.Copy]landmark
	// answered names the copies that the server used.
	answered couchseq.Vector
}

// hasNewFile reports whether the copy's node answered from another file of that shard.
func (p copyProbe) hasNewFile(old couchseq.Copy) bool {
	return slices.ContainsFunc(p.answered, func(shard couchseq.Shard) bool {
		return shard.Range == old.Range && shard.Node == old.Node && shard.UUID != "" && shard.UUID != old.UUID
	})
}

// probeCopies reads the first row of each wanted copy, at or after the sequence that it maps to.
func (s *Source) probeCopies(ctx context.Context, position couchseq.Vector, wanted map[couchseq.Copy]uint64) (copyProbe, error) {
	probe := copyProbe{rows: map[couchseq.Copy]landmark{}, answered: position}
	wanted = maps.Clone(wanted)
	// A copy that is quick to answer can fill the page, so the others are asked again.
	for round := 0; len(wanted) > 0 && round < 2*len(position); round++ {
		limit := 4 * len(wanted)
		r := s.readCopies(startAt(probe.answered, wanted), limit)
		rows := 0
		end, err := s.eachRow(ctx, r, func(row *row) error {
			rows++
			probe.take(row, wanted)
			return nil
		})
		if err != nil {
			return probe, err
		}
		probe.answered, _ = couchseq.Parse(string(end.LastSeq))
		for file, seq := range wanted {
			_, answered := probe.answered.Find(file)
			if answered && rows < limit {
				probe.rows[file] = landmark{Copy: file, Seq: seq}
			}
			if !answered || rows < limit {
				delete(wanted, file)
			}
		}
	}
	return probe, nil
}

// take keeps a row if it is the first of a wanted copy. Without a filter, only a copy's
// own row moves its counter.
func (p copyProbe) take(row *row, wanted map[couchseq.Copy]uint64) {
	if len(wanted) == 0 {
		return
	}
	seen := row.seen()
	after, _ := couchseq.Parse(seen.seq)
	for _, shard := range after {
		if first, isWanted := wanted[shard.Copy]; isWanted && shard.Seq >= first {
			p.rows[shard.Copy] = landmark{Copy: shard.Copy, Seq: shard.Seq, ID: seen.id, Rev: seen.rev}
			delete(wanted, shard.Copy)
		}
	}
}

// laterRows are the rows that the documents of some landmarks have now, at or after them.
type laterRows struct {
	revs map[string][]string // the leaves, by id
	ends couchseq.Vector
}

func (s *Source) findLaterRows(ctx context.Context, position couchseq.Vector, landmarks []landmark) (laterRows, error) {
	first := map[couchseq.Copy]uint64{}
	var ids []string
	for _, l := range landmarks {
		first[l.Copy] = l.Seq
		ids = append(ids, l.ID)
	}
	r := s.rowsOf(ids...)
	r.query.Set("since", startAt(position, first).String())
	r.query.Set("style", "all_docs")
	found := laterRows{revs: map[string][]string{}}
	end, err := s.eachRow(ctx, r, func(row *row) error {
		found.revs[row.seen().id] = row.revs()
		return nil
	})
	found.ends, _ = couchseq.Parse(string(end.LastSeq))
	return found, err
}

// rowsOf returns a request for the feed's rows of some documents.
func (s *Source) rowsOf(ids ...string) request {
	return request{
		method: http.MethodPost,
		path:   s.path("_changes"),
		query:  url.Values{"filter": {"_doc_ids"}},
		body:   map[string][]string{"doc_ids": ids},
	}
}

// listCopies returns sequences that have no rows, and between them name every copy. It
// returns none for a server that does not list its copies, as a hosted one may not.
func (s *Source) listCopies(ctx context.Context) ([]couchseq.Vector, error) {
	var listing struct{ Shards map[string][]string }
	_, err := s.tryOptional(ctx, func() error { return s.client.call(ctx, get(s.path("_shards")), &listing) })
	return ringsOf(listing.Shards), err
}

// requireAllCopies returns an error unless every copy that the server lists answers.
func (s *Source) requireAllCopies(ctx context.Context) error {
	rings, err := s.listCopies(ctx)
	if err != nil {
		return err
	}
	for _, copies := range rings {
		end, err := s.eachRow(ctx, s.readCopies(copies, 1), func(*row) error { return nil })
		if err != nil {
			return err
		}
		answered, _ := couchseq.Parse(string(end.LastSeq))
		for _, asked := range copies {
			// While a shard is being split, another range can answer for it.
			replaces := func(shard couchseq.Shard) bool { return shard.Range == asked.Range && shard.Node != asked.Node }
			if slices.ContainsFunc(answered, replaces) {
				return fmt.Errorf("%w: %s", errNodeIsAway, asked.Node)
			}
		}
	}
	return nil
}

// ringsOf returns the first copy of each range, then the second of each, and so on.
func ringsOf(nodesByRange map[string][]string) []couchseq.Vector {
	mostCopies := 0
	for _, nodes := range nodesByRange {
		mostCopies = max(mostCopies, len(nodes))
	}
	rings := make([]couchseq.Vector, mostCopies)
	for _, text := range slices.Sorted(maps.Keys(nodesByRange)) {
		nodes := nodesByRange[text]
		var hashes couchseq.Range
		if _, err := fmt.Sscanf(text, "%x-%x", &hashes[0], &hashes[1]); err != nil || len(nodes) == 0 {
			continue
		}
		for i := range rings {
			file := couchseq.Copy{Range: hashes, Node: nodes[i%len(nodes)]}
			rings[i] = append(rings[i], couchseq.Shard{Copy: file, Seq: beyondTheEnd})
		}
	}
	return rings
}
