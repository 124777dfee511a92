package couch

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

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

// leftAll reports whether a row's list of removals has every channel of the filter.
func (f filter) leftAll(removed string) bool {
	left := map[string]bool{}
	for _, name := range gjson.Parse(removed).Array() {
		left[name.Str] = true
	}
	return !slices.ContainsFunc(f.channels, func(name string) bool { return !left[name] })
}

// isStillInChannels reports whether a revision, which the feed has just given as a removal, is
// in another of the filter's channels. It may wrongly say no if the document has changed again,
// or if the channel was granted after the revision was written. Then a later row brings it back.
func (s *Source) isStillInChannels(ctx context.Context, c couchflow.Change) (bool, error) {
	seq, err := s.sequenceOfRevision(ctx, c)
	if err != nil || seq == 0 {
		return false, err
	}
	return s.isActiveAt(ctx, s.filter.channels, c.ID, seq)
}

// isInChannels reports whether a revision is in one of the filter's channels. No later row
// would correct its answer, so it fails if it cannot be sure.
func (s *Source) isInChannels(ctx context.Context, c couchflow.Change) (bool, error) {
	errChanged := fmt.Errorf("couch: %q changed while its channels were being read", c.ID)
	seq, err := s.sequenceOfRevision(ctx, c)
	if err != nil || seq == 0 {
		return false, cmp.Or(err, errChanged)
	}
	isActive, err := s.isActiveAt(ctx, s.filter.channels, c.ID, seq)
	if isActive || err != nil {
		return isActive, err
	}
	// The revision may not be in the cache yet, or one channel's rows may hide another's backfill.
	if err := s.awaitCache(ctx, strconv.FormatUint(seq-1, 10)); err != nil {
		return false, err
	}
	for channel := range slices.Chunk(s.filter.channels, 1) {
		isActive, err := s.isActiveAt(ctx, channel, c.ID, seq)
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

// sequenceOfRevision returns 0 if the revision is no longer the current one.
func (s *Source) sequenceOfRevision(ctx context.Context, c couchflow.Change) (seq uint64, _ error) {
	_, err := s.eachRow(ctx, s.rowsOf(c.ID), func(r *row) error {
		if seen := r.seen(); seen.id == c.ID && seen.rev == c.Rev {
			seq = parseGatewaySequence(seen.seq).seq
		}
		return nil
	})
	return seq, err
}

// isActiveAt reports whether the feed of some channels has a document at its sequence, as
// more than a removal.
func (s *Source) isActiveAt(ctx context.Context, channels []string, id string, seq uint64) (bool, error) {
	before := strconv.FormatUint(seq-1, 10)
	first, err := s.firstActiveRow(ctx, channels, before)
	if err != nil || first.id == id {
		return err == nil, err
	}
	// A channel that was granted later comes as a backfill, which has an order of its own.
	grant := parseGatewaySequence(first.seq).trigger
	if grant == 0 {
		return false, nil
	}
	first, err = s.firstActiveRow(ctx, channels, fmt.Sprintf("%d:%s", grant, before))
	return first.id == id, err
}

// firstActiveRow asks again after an empty page, which an error inside the server also gives.
func (s *Source) firstActiveRow(ctx context.Context, channels []string, since string) (seenRow, error) {
	query := url.Values{"since": {since}, "active_only": {"true"}}
	first, err := s.firstDocumentRow(ctx, channels, query)
	if err != nil || first.id != "" {
		return first, err
	}
	return s.firstDocumentRow(ctx, channels, query)
}

// firstDocumentRow returns the first row about a document in the feed of some channels,
// or the zero row.
func (s *Source) firstDocumentRow(ctx context.Context, channels []string, query url.Values) (first seenRow, _ error) {
	r := get(s.path("_changes"))
	r.query = channelQuery(channels)
	maps.Copy(r.query, query)
	r.query.Set("limit", "2") // One may be about the user.
	r.isProbe = true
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

// doubtfulChannels returns those of the given channels that are not granted by name, and
// have never shown the account a document. The server accepts any name without a word.
func (s *Source) doubtfulChannels(ctx context.Context, channels []string) (doubtful []string, _ error) {
	if len(channels) == 0 {
		return nil, nil
	}
	granted, err := s.grantedChannels(ctx)
	if err != nil {
		return nil, err
	}
	for _, name := range channels {
		if _, isGranted := granted[name]; isGranted || name == allChannels {
			continue
		}
		first, err := s.firstDocumentRow(ctx, []string{name}, nil)
		if err != nil {
			return nil, err
		}
		if first.id == "" {
			doubtful = append(doubtful, name)
		}
	}
	return doubtful, nil
}

// grantedChannels returns those that the server lists for the account. The list leaves out
// the channels of its roles, and those of named collections.
func (s *Source) grantedChannels(ctx context.Context) (map[string]any, error) {
	if s.keyspace.Collection != "" {
		return nil, nil
	}
	var session struct {
		UserCtx struct{ Channels map[string]any }
	}
	err := s.client.call(ctx, get(s.path("_session")), &session)
	if err != nil && couchflow.ClassOf(err) == couchflow.ClassTransient {
		return nil, err
	}
	return session.UserCtx.Channels, nil // The admin port has no such list.
}

func channelWarnings(doubtful []string) (warnings []string) {
	for _, name := range doubtful {
		warnings = append(warnings, fmt.Sprintf("the channel %q shows this account no document: its name is mistyped, it was revoked or never granted, or it is empty", name))
	}
	return warnings
}

// channelRecheck is how often a feed looks at all of its channels, since a role can lose
// one without a row in the feed.
const channelRecheck = 5 * time.Minute

// A channelWatch keeps the warnings about a feed's channels up to date.
type channelWatch struct {
	doubtful []string
	lookedAt time.Time // when every channel was last looked at
}

// accessChanged notes a row about the account itself.
func (w *channelWatch) accessChanged() { w.lookedAt = time.Time{} }

// refresh looks at the doubtful channels again, and at the others if that is due.
func (w *channelWatch) refresh(ctx context.Context, s *Source) (err error) {
	channels := w.doubtful
	if time.Since(w.lookedAt) > channelRecheck {
		channels = s.filter.channels
		w.lookedAt = time.Now()
	}
	w.doubtful, err = s.doubtfulChannels(ctx, channels)
	return err
}
