package couch

import (
	"cmp"
	"context"
	"fmt"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
)

// Sync Gateway sends a row when a document leaves a channel. The row has the document's new
// body if the account can read that through any channel, even one outside the filter.
// It lists the channels that were left, but not those that the document is still in.

// allChannels is the channel that every document is in.
const allChannels = "*"

// limitsChannels reports whether the filter leaves any channel out.
func (f filter) limitsChannels() bool {
	return f.channels != nil && !slices.Contains(f.channels, allChannels)
}

// withoutRemoved returns the channels that are not in a row's list of removals.
func withoutRemoved(channels []string, removed string) []string {
	left := map[string]bool{}
	for _, name := range gjson.Parse(removed).Array() {
		left[name.Str] = true
	}
	return slices.DeleteFunc(slices.Clone(channels), func(name string) bool { return left[name] })
}

// isStillInChannels reports whether a revision, which the feed has just given as a removal, is
// in another of the filter's channels. It may wrongly say no if the document has changed again,
// or if the channel was granted after the revision was written. Then a later row brings it back.
func (s *Source) isStillInChannels(ctx context.Context, c couchflow.Change) (bool, error) {
	seq, err := s.sequenceOfRevision(ctx, c)
	if err != nil || seq == 0 {
		return false, err
	}
	return s.isActiveAt(ctx, s.filter.channels, c, seq)
}

// isInChannels reports whether a revision is in one of the filter's channels. No later row
// would correct its answer, so it fails if it cannot be sure.
func (s *Source) isInChannels(ctx context.Context, c couchflow.Change) (bool, error) {
	errChanged := fmt.Errorf("couch: %q changed while its channels were being read", c.ID)
	seq, err := s.sequenceOfRevision(ctx, c)
	if err != nil || seq == 0 {
		return false, cmp.Or(err, errChanged)
	}
	isActive, err := s.isActiveAt(ctx, s.filter.channels, c, seq)
	if isActive || err != nil {
		return isActive, err
	}
	// The rows of one channel may hide the backfill of another.
	for channel := range slices.Chunk(s.filter.channels, 1) {
		isActive, err := s.isActiveAt(ctx, channel, c, seq)
		if isActive || err != nil {
			return isActive, err
		}
	}
	seq, err = s.sequenceOfRevision(ctx, c)
	if err != nil || seq == 0 {
		return false, cmp.Or(err, errChanged)
	}
	return false, nil
}

// sequenceOfRevision returns 0 if the document has another revision now. The server also
// gives no row when it fails to load a document, so that is an error.
func (s *Source) sequenceOfRevision(ctx context.Context, c couchflow.Change) (uint64, error) {
	var current seenRow
	_, err := s.eachRow(ctx, s.rowsOf(c.ID), func(r *row) error {
		if r.id == c.ID {
			current = r.seen()
		}
		return nil
	})
	switch {
	case err != nil:
		return 0, err
	case current.id == "":
		return 0, fmt.Errorf("couch: the server has a body for %q, but does not give its sequence", c.ID)
	case current.rev != c.Rev:
		return 0, nil
	}
	return parseGatewaySequence(current.seq).seq, nil
}

// isActiveAt reports whether the feed of some channels has a revision at its sequence, as
// more than a removal. It does not use active_only, which the server drops once it waits.
func (s *Source) isActiveAt(ctx context.Context, channels []string, c couchflow.Change, seq uint64) (bool, error) {
	before := strconv.FormatUint(seq-1, 10)
	first, err := s.firstRowAfter(ctx, channels, before, seq)
	// A channel that was granted later comes as a backfill, which has an order of its own.
	if grant := parseGatewaySequence(first.seq).trigger; err == nil && first.id != c.ID && grant > 0 {
		first, err = s.firstRowAfter(ctx, channels, fmt.Sprintf("%d:%s", grant, before), seq)
	}
	if err != nil || first.id != c.ID || first.rev != c.Rev {
		return false, err
	}
	// One row stands for all the channels, so those that it names are left out of the next request.
	others := withoutRemoved(channels, first.removed)
	switch len(others) {
	case len(channels):
		return true, nil
	case 0:
		return false, nil
	}
	return s.isActiveAt(ctx, others, c, seq)
}

// firstRowAfter returns the first row about a document after since, or the zero row. An
// empty page is not believed at once. An error inside the server also gives one, and so
// does a node whose cache has not reached seq.
func (s *Source) firstRowAfter(ctx context.Context, channels []string, since string, seq uint64) (seenRow, error) {
	newRequest := func() request {
		r := s.channelRows(channels)
		r.query.Set("since", since)
		return r
	}
	first, err := s.firstDocumentRow(ctx, newRequest())
	if err != nil || first.id != "" {
		return first, err
	}
	if seq <= s.cachedEverywhere.Load() {
		return s.firstDocumentRow(ctx, newRequest())
	}

	state, err := s.state(ctx)
	if err != nil {
		return first, err
	}
	waiting := newRequest()
	waiting.query.Set("limit", "1") // Its first row then ends the wait.
	isAboutUser := false
	answered, err := s.eachRowOnceCached(ctx, waiting, cacheDelay, func(r *row) error {
		first, isAboutUser = r.seen(), r.isPrincipal()
		return nil
	})
	if err != nil || answered && !isAboutUser {
		return first, err
	}
	if !answered {
		s.cachedEverywhere.Store(max(seq, largestNumber(state.end)))
	}
	return s.firstDocumentRow(ctx, newRequest())
}

// channelRows returns a request for the first rows of some channels.
func (s *Source) channelRows(channels []string) request {
	r := get(s.path("_changes"))
	r.query = channelQuery(channels)
	r.query.Set("limit", "2") // One may be about the user.
	r.isProbe = true
	return r
}

// firstDocumentRow returns the first row that is about a document, or the zero row.
func (s *Source) firstDocumentRow(ctx context.Context, r request) (first seenRow, _ error) {
	_, err := s.search(ctx, r, func(r *row) error {
		if first.id == "" && !r.isPrincipal() {
			first = r.seen()
		}
		return nil
	})
	return first, err
}

func channelQuery(channels []string) url.Values {
	return url.Values{"filter": {"sync_gateway/bychannel"}, "channels": {strings.Join(channels, ",")}}
}
