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
	// purgesBeforeRequest is a count from before the server sent any row of the open response.
	purgesBeforeRequest uint64
	// refusal is the message with which the server, or a proxy, has refused a request for landmarks.
	refusal string
}

// newFeedGuard checks the position at which a feed is to start. It returns where the feed
// must really start, which is earlier if a copy was rolled back.
func newFeedGuard(ctx context.Context, src *Source, state databaseState, h *history, from position) (*feedGuard, position, error) {
	g := &feedGuard{src: src, keeper: src.dialect.Load().newKeeper(src), history: h, state: state, purgesBeforeRequest: state.purges}
	resumeAt, err := g.check(ctx, state, from, from, true)
	if err != nil {
		return nil, from, err
	}
	return g, resumeAt, g.record(ctx, feedStep{to: resumeAt.since})
}

func (g *feedGuard) warnings() []string {
	warnings := channelWarnings(g.channels.doubtful)
	if g.refusal != "" {
		warnings = append(warnings, "a restore of the database may go unnoticed, since a request that checks for one is refused: "+g.refusal)
	}
	return warnings
}

func (g *feedGuard) noteRequest() { g.purgesBeforeRequest = g.state.purges }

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
	return resumeAt, g.record(ctx, progress.rows.step(resumeAt.since, progress.hasEnded))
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
	if err := g.channels.refresh(ctx, g.src); err != nil || !withHistory {
		return to, err
	}
	g.verifiedAt, g.absence = time.Now(), 0
	var verdict historyVerdict
	err := g.unlessRefused(ctx, func() (err error) {
		verdict, err = g.keeper.verify(ctx, g.history, from.since, state)
		return err
	})
	g.isUnsure = verdict.incomplete && g.refusal == ""
	if err != nil || g.refusal != "" {
		return to, err
	}
	if !verdict.incomplete {
		// The rows in hand become landmarks too, and may have been purged since they were sent.
		g.history.Purges = g.purgesBeforeRequest
	}
	for _, file := range verdict.rolledBack {
		couchflow.EnvFrom(ctx).Logger.WarnContext(ctx, "a copy of a shard was rolled back; reading that shard again from its beginning",
			"node", file.Node, "range", fmt.Sprintf("%08x-%08x", file.Range[0], file.Range[1]))
	}
	if len(verdict.rolledBack) > 0 {
		to.since, err = g.src.rewind(ctx, to.since, verdict.rolledBack)
		g.history.Landmarks = slices.DeleteFunc(g.history.Landmarks, func(l landmark) bool { return slices.Contains(verdict.rolledBack, l.Copy) })
	}
	return to, err
}

// record leaves the old landmarks in place while they cannot be verified, so that a later
// check can still find a restore.
func (g *feedGuard) record(ctx context.Context, step feedStep) error {
	if g.refusal == "" {
		return g.unlessRefused(ctx, func() error { return g.keeper.record(ctx, g.history, step, g.state) })
	}
	return nil
}

// unlessRefused lets the feed go on, with a warning, if the requests for landmarks are not allowed.
func (g *feedGuard) unlessRefused(ctx context.Context, try func() error) error {
	blocked, err := g.src.tryOptional(ctx, try)
	g.refusal = ""
	if blocked != nil {
		g.refusal = blocked.Error()
	}
	return err
}
