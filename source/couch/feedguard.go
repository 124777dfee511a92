package couch

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/couchflow/couchflow"
)

// restoreTakes is less time than any restore of a server needs.
const restoreTakes = time.Second

// A feedGuard checks that a feed still reads the database that its position came from.
// Servers accept any position, and end the feed of a deleted database in good order, so
// nothing shows unless we ask.
type feedGuard struct {
	src      *Source
	keeper   historyKeeper
	history  *history
	channels channelWatch
	state    databaseState // as of the last check

	// verifiedAt is when the landmarks were last verified, and absence how long the feed has
	// not been listening to the server since then.
	verifiedAt time.Time
	absence    time.Duration
	// isUnsure is set if a copy did not answer at that time.
	isUnsure bool
}

// newFeedGuard checks the position at which a feed is to start. It returns where the feed
// must really start, which is earlier if a copy was rolled back.
func newFeedGuard(ctx context.Context, src *Source, state databaseState, h *history, from position) (*feedGuard, position, error) {
	g := &feedGuard{src: src, keeper: src.dialect.Load().newKeeper(src), history: h, state: state}
	resumeAt, err := g.check(ctx, state, from, from, true)
	if err != nil {
		return nil, from, err
	}
	err = g.keeper.record(ctx, h, feedStep{to: resumeAt.since}, state)
	return g, resumeAt, err
}

func (g *feedGuard) noteAbsence(d time.Duration) { g.absence += d }

// feedProgress is what one read has done.
type feedProgress struct {
	from, to    position
	rows        *pageBuilder
	hasEnded    bool // the response gave its last_seq
	isEmpty     bool // the whole response had no rows
	hasCaughtUp bool // and had not before
}

// follow is called after each read, before its rows are handed on. It returns where the feed
// must go on, which is earlier than progress.to if a copy was rolled back.
func (g *feedGuard) follow(ctx context.Context, progress feedProgress) (resumeAt position, err error) {
	if progress.rows.hasPrincipal {
		g.channels.accessChanged()
	}
	resumeAt = progress.to
	isHistoryDue := g.isHistoryDue(progress)
	if isHistoryDue || progress.isEmpty || progress.hasCaughtUp {
		state, err := g.sameDatabase(ctx, progress.from)
		if err != nil {
			return resumeAt, err
		}
		resumeAt, err = g.check(ctx, state, progress.from, progress.to, isHistoryDue)
		if err != nil {
			return resumeAt, err
		}
	}
	if resumeAt == progress.from {
		return resumeAt, nil
	}
	return resumeAt, g.keeper.record(ctx, g.history, progress.rows.step(resumeAt.since, progress.hasEnded), g.state)
}

// isHistoryDue reports whether the landmarks must be verified before new ones replace them.
// A restore under an open request fails that request, and a new feed verifies them anyway.
func (g *feedGuard) isHistoryDue(progress feedProgress) bool {
	if g.isUnsure || g.absence > restoreTakes || time.Since(g.verifiedAt) > g.src.cfg.Heartbeat {
		return true
	}
	// A new database answers from its beginning, and from other files.
	updates := g.src.dialect.Load().updates
	return updates(progress.to.since) < updates(progress.from.since) || g.keeper.hasLeft(g.history, progress.to.since)
}

// sameDatabase returns the database's state, or an error if it was created anew.
func (g *feedGuard) sameDatabase(ctx context.Context, from position) (databaseState, error) {
	state, err := g.src.state(ctx)
	switch {
	case err != nil, state.instance == g.state.instance, state.instance == "", g.state.instance == "":
		return state, err
	case from.since == "0": // Nothing of the old database was read, so a new feed will do.
		return state, fmt.Errorf("couch: %s was created anew while its feed was being opened", g.src.keyspace)
	}
	return state, g.src.resetError(ctx, "was created anew")
}

// check tests the position from, and returns the position to, rewound if need be.
func (g *feedGuard) check(ctx context.Context, state databaseState, from, to position, withHistory bool) (position, error) {
	g.state = state
	if err := g.src.checkPosition(ctx, state, from); err != nil {
		return to, err
	}
	if err := g.channels.refresh(ctx, g.src, state); err != nil || !withHistory {
		return to, err
	}
	g.verifiedAt, g.absence = time.Now(), 0
	verdict, err := g.keeper.verify(ctx, g.history, from.since, state)
	if err != nil {
		return to, err
	}
	g.isUnsure = verdict.incomplete
	for _, file := range verdict.rolledBack {
		couchflow.EnvFrom(ctx).Logger.WarnContext(ctx, "a copy of a shard was rolled back; reading that shard again from its beginning",
			"node", file.Node, "range", fmt.Sprintf("%08x-%08x", file.Range[0], file.Range[1]))
	}
	if len(verdict.rolledBack) > 0 {
		to.since = rewind(to.since, verdict.rolledBack)
		g.history.Landmarks = slices.DeleteFunc(g.history.Landmarks, func(l landmark) bool { return slices.Contains(verdict.rolledBack, l.Copy) })
	}
	return to, nil
}
