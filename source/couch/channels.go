package couch

import (
	"context"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
)

// allChannels is the channel that every document is in.
const allChannels = "*"

// A channelChecker asks Sync Gateway about the filter's channels.
//
// Sync Gateway sends a row when a document leaves a channel. The row has the document's new
// body if the account can read the document through any channel, even one outside the filter.
// The row lists the channels that were left, but not the channels that the document is still in.
type channelChecker struct {
	db     *database
	search *searcher
	names  []string // the filter's channels
	// cachedEverywhere is a sequence that every node has had time to cache.
	cachedEverywhere atomic.Uint64
}

func channelQuery(channels []string) url.Values {
	return url.Values{"filter": {"sync_gateway/bychannel"}, "channels": {strings.Join(channels, ",")}}
}

// withoutRemoved returns the channels that are not in a row's list of removals.
func withoutRemoved(channels []string, removed string) []string {
	isRemoved := map[string]bool{}
	for _, name := range gjson.Parse(removed).Array() {
		isRemoved[name.Str] = true
	}
	return slices.DeleteFunc(slices.Clone(channels), func(name string) bool { return isRemoved[name] })
}

// isStillInChannels reports whether a revision, which the feed has just given as a removal, is
// in another of the filter's channels. It may wrongly say no if the document has changed again,
// or if the channel was granted after the revision was written. A later row then brings the
// document back.
func (k *channelChecker) isStillInChannels(ctx context.Context, c couchflow.Change) (bool, error) {
	seq, err := k.sequenceOfRevision(ctx, c)
	if err != nil || seq == 0 {
		return false, err
	}
	return k.isActiveAt(ctx, k.names, c, seq)
}

// isInChannels reports whether a revision is in one of the filter's channels. No later row
// would correct its answer, so it fails if it cannot be sure.
func (k *channelChecker) isInChannels(ctx context.Context, c couchflow.Change) (bool, error) {
	requireUnchanged := func() (uint64, error) {
		seq, err := k.sequenceOfRevision(ctx, c)
		if err == nil && seq == 0 {
			err = fmt.Errorf("couch: %q changed while its channels were being read: %w", c.ID, errOtherRevision)
		}
		return seq, err
	}
	seq, err := requireUnchanged()
	if err != nil {
		return false, err
	}
	// The rows of one channel may hide the backfill of another, so each is also asked alone.
	groups := slices.AppendSeq([][]string{k.names}, slices.Chunk(k.names, 1))
	for _, channels := range groups {
		isActive, err := k.isActiveAt(ctx, channels, c, seq)
		if isActive || err != nil {
			return isActive, err
		}
	}
	_, err = requireUnchanged()
	return false, err
}

// sequenceOfRevision returns the sequence of c's revision, or 0 if the document has moved on to
// another revision. A missing row is an error, since the server also gives no row when it fails
// to load a document.
func (k *channelChecker) sequenceOfRevision(ctx context.Context, c couchflow.Change) (uint64, error) {
	current, _, err := k.db.currentRow(ctx, c.ID)
	switch {
	case err != nil:
		return 0, err
	case current.id == "":
		return 0, fmt.Errorf("couch: the server has a body for %q, but does not give its sequence", c.ID)
	case current.rev() != c.Rev:
		return 0, nil
	}
	return parseGatewaySequence(current.sequence()).seq, nil
}

// isActiveAt reports whether the feed of the given channels has c's revision at the sequence seq,
// and not just as a removal. It does not use active_only, which the server drops once it waits.
func (k *channelChecker) isActiveAt(ctx context.Context, channels []string, c couchflow.Change, seq uint64) (bool, error) {
	before := strconv.FormatUint(seq-1, 10)
	first, err := k.firstRowAfter(ctx, channels, before, seq)
	// A channel that was granted later comes as a backfill, which has an order of its own.
	if grant := parseGatewaySequence(first.sequence()).trigger; err == nil && first.id != c.ID && grant > 0 {
		first, err = k.firstRowAfter(ctx, channels, fmt.Sprintf("%d:%s", grant, before), seq)
	}
	if err != nil || first.id != c.ID || first.rev() != c.Rev {
		return false, err
	}
	// One row stands for all the channels, so the next request leaves out the channels that it names.
	others := withoutRemoved(channels, first.removed)
	switch len(others) {
	case len(channels):
		return true, nil
	case 0:
		return false, nil
	}
	return k.isActiveAt(ctx, others, c, seq)
}

// firstRowAfter is firstDocumentRow, but asks again after an empty page. An error inside the
// server also gives an empty page, and so does a node whose cache has not reached seq.
func (k *channelChecker) firstRowAfter(ctx context.Context, channels []string, since string, seq uint64) (row, error) {
	first, err := k.firstDocumentRow(ctx, channels, since)
	if err != nil || first.id != "" {
		return first, err
	}
	if seq <= k.cachedEverywhere.Load() {
		return k.firstDocumentRow(ctx, channels, since)
	}

	state, err := k.db.state(ctx)
	if err != nil {
		return row{}, err
	}
	// With a limit of 1, the first row ends the wait.
	rows, answered, err := k.db.readOnceCached(ctx, k.request(channels, since, 1), cacheDelay)
	switch {
	case err != nil, answered && len(rows) == 0:
		return row{}, err
	case !answered:
		k.cachedEverywhere.Store(max(seq, updateCount(state.end)))
	case !rows[0].isPrincipal():
		return rows[0], nil
	}
	return k.firstDocumentRow(ctx, channels, since)
}

// request returns a request for the first rows of the given channels after since.
func (k *channelChecker) request(channels []string, since string, limit int) request {
	r := k.db.changesRequest(since, limit)
	maps.Copy(r.query, channelQuery(channels))
	return r
}

// firstDocumentRow returns the first row about a document after since, or the zero row.
func (k *channelChecker) firstDocumentRow(ctx context.Context, channels []string, since string) (row, error) {
	rows, _, err := k.search.readRows(ctx, k.request(channels, since, 2)) // One row may be about the user.
	for _, r := range rows {
		if !r.isPrincipal() {
			return r, err
		}
	}
	return row{}, err
}

// emptyChannels returns each of the given channels that is not granted by name, and has never
// shown the account a document. The server accepts any name without an error.
func (k *channelChecker) emptyChannels(ctx context.Context, channels []string) (empty []string, err error) {
	if len(channels) == 0 {
		return nil, nil
	}
	granted, err := k.grantedChannels(ctx)
	if err != nil {
		return nil, err
	}
	for _, name := range channels {
		if _, isGranted := granted[name]; isGranted || name == allChannels {
			continue
		}
		first, err := k.firstDocumentRow(ctx, []string{name}, "0")
		if err != nil {
			return nil, err
		}
		if first.id == "" {
			empty = append(empty, name)
		}
	}
	return empty, nil
}

// grantedChannels returns the channels that the server lists for the account. The list leaves
// out the channels of the account's roles, and the channels of named collections.
func (k *channelChecker) grantedChannels(ctx context.Context) (map[string]any, error) {
	if k.db.keyspace.Collection != "" {
		return nil, nil
	}
	var session struct {
		UserCtx struct{ Channels map[string]any }
	}
	err := k.db.client.readJSON(ctx, getRequest(k.db.path("_session")), &session)
	if err != nil && couchflow.ClassOf(err) == couchflow.ClassTransient {
		return nil, err
	}
	return session.UserCtx.Channels, nil // Other errors are ignored, since the admin port has no such list.
}

// channelRecheckInterval is how often a feed checks all of its channels, since a role can lose
// a channel without a row in the feed.
const channelRecheckInterval = 5 * time.Minute

// A channelWatch keeps the warnings about one feed's channels up to date.
type channelWatch struct {
	checker      *channelChecker
	empty        []string
	allCheckedAt time.Time
}

// noteAccessChange makes the next refresh check every channel.
func (w *channelWatch) noteAccessChange() { w.allCheckedAt = time.Time{} }

// refresh checks the empty channels again, and the other channels if that is due.
func (w *channelWatch) refresh(ctx context.Context) (err error) {
	channels := w.empty
	if time.Since(w.allCheckedAt) > channelRecheckInterval {
		channels = w.checker.names
		w.allCheckedAt = time.Now()
	}
	w.empty, err = w.checker.emptyChannels(ctx, channels)
	return err
}

func (w *channelWatch) warnings() (warnings []string) {
	const format = "the channel %q shows this account no document: its name is mistyped, it was revoked or never granted, or it is empty"
	for _, name := range w.empty {
		warnings = append(warnings, fmt.Sprintf(format, name))
	}
	return warnings
}
