package couch

import (
	"context"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"

	"github.com/couchflow/couchflow"
)

// markUnmatched takes rows of the account's whole feed, and marks those whose documents are in
// none of the filter's channels. It drops such a row if its document has changed meanwhile.
func (k *channelChecker) markUnmatched(ctx context.Context, changes []couchflow.Change) ([]couchflow.Change, error) {
	if len(changes) == 0 {
		return nil, nil
	}
	unmatched := map[string]bool{}
	bounds := seqBounds{first: math.MaxUint64}
	for _, c := range changes {
		unmatched[c.ID] = true
		seq := parseGatewaySequence(c.Seq).seq
		bounds = seqBounds{first: min(bounds.first, seq), last: max(bounds.last, seq)}
	}
	if err := k.db.awaitCache(ctx, strconv.FormatUint(bounds.last, 10)); err != nil {
		return nil, err
	}
	for _, name := range k.names {
		if err := k.eachInChannel(ctx, name, bounds, func(id string) { delete(unmatched, id) }); err != nil {
			return nil, err
		}
	}

	presentRevs := map[string]string{}
	if len(unmatched) > 0 {
		_, err := k.db.client.eachRow(ctx, k.db.docIDsRequest(slices.Collect(maps.Keys(unmatched))...), func(r *row) error {
			presentRevs[r.id] = r.rev()
			return nil
		})
		if err != nil {
			return nil, err
		}
	}
	for i := range changes {
		changes[i].Unmatched = unmatched[changes[i].ID]
	}
	return slices.DeleteFunc(changes, func(c couchflow.Change) bool { return c.Unmatched && presentRevs[c.ID] != c.Rev }), nil
}

// eachInChannel calls yield for every document of a channel whose sequence is within bounds, and may
// call it for others. Only the feed of a single channel is in the order of its documents' sequences.
func (k *channelChecker) eachInChannel(ctx context.Context, name string, bounds seqBounds, yield func(id string)) error {
	before := max(bounds.first, 1) - 1
	since := strconv.FormatUint(before, 10)
	// An error inside the server also gives an empty page, so the end takes two in a row.
	for emptyPages := 0; emptyPages < 2; {
		r := k.request([]string{name}, since, k.db.cfg.PageSize)
		r.query.Set("active_only", "true")
		rows, _, err := k.search.readRows(ctx, r)
		if err != nil {
			return err
		}
		if len(rows) == 0 {
			emptyPages++
			continue
		}
		emptyPages = 0
		var reached gatewaySequence
		for i := range rows {
			if !rows[i].isPrincipal() {
				yield(rows[i].id)
				reached = parseGatewaySequence(rows[i].sequence())
			}
		}
		switch {
		case reached.seq >= bounds.last:
			return nil
		case reached.trigger > 0 && reached.seq < before: // A channel that was granted later comes from its beginning.
			since = fmt.Sprintf("%d:%d", reached.trigger, before)
		default:
			since = rows[len(rows)-1].sequence()
		}
	}
	return nil
}
