package couch

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/couchflow/couchflow"
)

// minRestoreTime is less time than any restore of a server needs.
const minRestoreTime = time.Second

// A feedGuard checks that a feed still reads the database that its position came from.
// Servers accept any position, and end the feed of a deleted database without an error, so
// a reset shows only if the feed asks.
type feedGuard struct {
	db       *database
	search   *searcher
	history  *history
	channels channelWatch
	state    databaseState // as of the last check

	// verifiedAt is when the landmarks were last verified.
	verifiedAt time.Time
	// pausedFor is how long the feed has not been listening to the server since verifiedAt.
	pausedFor time.Duration
	// wasIncomplete is set if a copy of a shard did not answer at verifiedAt.
	wasIncomplete bool
	// purgesBeforeRequest is the count of purges from before the server sent any row of the open response.
	purgesBeforeRequest uint64
	// blocked is the error with which the server, or a proxy, has refused a request for landmarks.
	blocked error
	// doubts have not been given to the pipeline yet.
	doubts         []couchflow.Doubt
	censusSchedule censusSchedule
}

// newFeedGuard checks the position at which a feed is to start. It returns where the feed
// must really start, which is earlier if a copy was rolled back.
func newFeedGuard(ctx context.Context, src *Source, state databaseState, h *history, from position) (*feedGuard, position, error) {
	g := &feedGuard{
		db:                  src.db,
		search:              src.search,
		history:             h,
		channels:            channelWatch{checker: src.channels},
		purgesBeforeRequest: state.purges,
		censusSchedule:      censusSchedule{takenAt: time.Now()},
	}
	if err := g.checkState(ctx, state, from); err != nil {
		return nil, from, err
	}
	resumeAt, err := g.verifyHistory(ctx, from, from)
	if err != nil {
		return nil, from, err
	}
	return g, resumeAt, g.record(ctx, &pageBuilder{}, resumeAt.since)
}

func (g *feedGuard) warnings() []string {
	warnings := g.channels.warnings()
	if g.blocked != nil {
		warnings = append(warnings, "a restore of the database may go unnoticed, since a request that checks for one is refused: "+g.blocked.Error())
	}
	return warnings
}

func (g *feedGuard) addDoubt(doubt couchflow.Doubt) {
	if !slices.Contains(g.doubts, doubt) {
		g.doubts = append(g.doubts, doubt)
	}
}

// takeDoubts returns the doubts that have arisen since the last call. They belong on the same
// page as the next fingerprint, from which they would not arise again.
func (g *feedGuard) takeDoubts() []couchflow.Doubt {
	doubts := g.doubts
	g.doubts = nil
	return doubts
}

func (g *feedGuard) noteRequest() { g.purgesBeforeRequest = g.state.purges }

// checkProgress is called after each read, before its rows are returned. The read has moved the
// feed to the position to, and isIdle is set if it found no row or has just caught up. The result
// is where the feed must resume, which is earlier than to if a copy was rolled back.
func (g *feedGuard) checkProgress(ctx context.Context, rows *pageBuilder, to position, isIdle bool) (resumeAt position, err error) {
	if rows.hasPrincipal {
		g.channels.noteAccessChange()
	}
	resumeAt = to
	isHistoryDue := g.isHistoryDue(rows.from, to)
	if isHistoryDue || isIdle {
		err = g.checkDatabase(ctx, rows.from)
	}
	if err == nil && isHistoryDue {
		resumeAt, err = g.verifyHistory(ctx, rows.from, to)
	}
	if err == nil && resumeAt != rows.from {
		err = g.record(ctx, rows, resumeAt.since)
	}
	if err != nil {
		return resumeAt, err
	}
	return resumeAt, g.renewCensus(ctx, resumeAt.since, isIdle)
}

// renewCensus takes a census at the sequence since, if one is due. Like the landmarks, the old
// census stays while it cannot be verified.
func (g *feedGuard) renewCensus(ctx context.Context, since string, isIdle bool) error {
	if g.state.copies <= 1 || g.blocked != nil || !g.censusSchedule.isDue(g.history.Census, since, isIdle) {
		return nil //nolint:nilerr // The feed goes on, and reports the refusal as a warning.
	}
	taken, err := g.db.takeCensus(ctx, since)
	if err != nil {
		return err
	}
	g.history.Census = taken
	g.censusSchedule.takenAt = time.Now()
	return nil
}

// isHistoryDue reports whether the landmarks must be verified before new ones replace them.
// A restore during an open request fails that request, and a new feed always verifies them.
func (g *feedGuard) isHistoryDue(from, to position) bool {
	if g.wasIncomplete || g.pausedFor > minRestoreTime || time.Since(g.verifiedAt) > g.db.cfg.Heartbeat {
		return true
	}
	// A new database answers from its beginning, and from other copies.
	return updateCount(to.since) < updateCount(from.since) || g.history.hasChangedCopy(to.since)
}

// checkDatabase reads the database's state and checks it. It fails if the database was created again.
func (g *feedGuard) checkDatabase(ctx context.Context, from position) error {
	state, err := g.db.state(ctx)
	switch {
	case err != nil:
		return err
	case state.instance == g.state.instance, state.instance == "", g.state.instance == "":
		return g.checkState(ctx, state, from)
	case from.since == "0": // Nothing of the old database was read, so a new feed is enough.
		return fmt.Errorf("couch: %s was created anew while its feed was being opened", g.db.keyspace)
	}
	return g.db.resetError(ctx, "was created anew")
}

// checkState keeps state as the latest, checks the position and the count of purges against it,
// and refreshes the warnings about channels.
func (g *feedGuard) checkState(ctx context.Context, state databaseState, at position) error {
	g.state = state
	if g.db.dialect().countsPurges && g.history.notePurges(state.purges) {
		g.addDoubt(couchflow.DoubtPurge)
	}
	if err := g.checkNotBeyondEnd(ctx, at); err != nil {
		return err
	}
	return g.channels.refresh(ctx)
}

// checkNotBeyondEnd refuses a position beyond the end of the database. The server would
// accept the position, and withhold new writes until they had passed it.
func (g *feedGuard) checkNotBeyondEnd(ctx context.Context, at position) error {
	end := g.state.end
	updatesAtEnd := updateCount(end)
	updatesRead := updateCount(at.since)
	// In a cluster each copy of a shard has its own counter, so the end proves nothing.
	if end == "" || updatesAtEnd >= updatesRead || g.state.copies > 1 {
		return nil
	}
	if g.db.dialect().endMayLag { // Without a later row this can be a false alarm, which is better than a silent loss.
		if err := g.db.awaitCache(ctx, end); err != nil {
			return err
		}
		laterRows, _, err := g.db.client.readRows(ctx, g.db.changesRequest(end, 1))
		if err != nil || len(laterRows) > 0 {
			return err
		}
	}
	return g.db.resetError(ctx, fmt.Sprintf("has had %d updates, and the position is at %d", updatesAtEnd, updatesRead))
}

// verifyHistory verifies the landmarks of the position from. It returns the position to,
// with each shard rewound whose copy was rolled back.
func (g *feedGuard) verifyHistory(ctx context.Context, from, to position) (position, error) {
	g.verifiedAt = time.Now()
	g.pausedFor = 0
	var result historyResult
	err := g.unlessBlocked(ctx, func() (err error) {
		if !g.db.dialect().hasShards {
			return g.verifyNumbered(ctx)
		}
		result, err = g.verifyShards(ctx, from.since)
		return err
	})
	g.wasIncomplete = result.incomplete && g.blocked == nil
	if err != nil || g.blocked != nil {
		return to, err
	}
	if !result.incomplete {
		// The rows that were just read become landmarks too, and may have been purged since they were sent.
		g.history.Purges = g.purgesBeforeRequest
	}
	if len(result.rolledBack) == 0 {
		return to, nil
	}
	g.addDoubt(couchflow.DoubtRollback)
	g.history.Census = census{}
	for _, shardCopy := range result.rolledBack {
		couchflow.EnvFrom(ctx).Logger.WarnContext(ctx, "a copy of a shard was rolled back; reading that shard again from its beginning",
			"node", shardCopy.Node, "range", fmt.Sprintf("%08x-%08x", shardCopy.Range[0], shardCopy.Range[1]))
	}
	g.history.Landmarks = slices.DeleteFunc(g.history.Landmarks, func(l landmark) bool { return slices.Contains(result.rolledBack, l.Copy) })
	to.since, err = g.db.rewind(ctx, to.since, result.rolledBack)
	return to, err
}

// record moves the landmarks past rows, to the sequence since. It leaves the old landmarks in
// place while they cannot be verified, so that a later check can still find a restore.
func (g *feedGuard) record(ctx context.Context, rows *pageBuilder, since string) error {
	if g.blocked != nil {
		return nil //nolint:nilerr // The feed goes on, and reports the refusal as a warning.
	}
	if !g.db.dialect().hasShards {
		g.history.recordNumbered(rows.page.Changes[:rows.sequenced])
		return nil
	}
	return g.unlessBlocked(ctx, func() error { return g.recordShards(ctx, rows, since) })
}

// unlessBlocked calls try. If its requests are not allowed, the feed goes on with a warning.
func (g *feedGuard) unlessBlocked(ctx context.Context, try func() error) (err error) {
	g.blocked, err = g.db.tryOptional(ctx, try)
	return err
}
