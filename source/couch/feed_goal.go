package couch

import "context"

// A catchUpGoal is where the database ended when a feed or a listing was opened. If the server does
// not count pending rows, only the goal tells when a feed that is never empty has caught up.
type catchUpGoal struct {
	end string
	// isConfirmed is set once end is known not to come from a node that lags.
	isConfirmed bool
	// hasAwaitedCache is set once the server's cache has had time to reach end.
	hasAwaitedCache bool
}

func newCatchUpGoal(d *dialect, state databaseState) catchUpGoal {
	return catchUpGoal{end: state.end, isConfirmed: !d.endMayLag}
}

// isReached reports whether every row up to the goal has been read, once a page has stopped at page.
func (g *catchUpGoal) isReached(ctx context.Context, db *database, page pageEnd) (bool, error) {
	d := db.dialect()
	hasPassed := d.hasPassed(page.resumeAt, g.end)
	switch {
	case page.rows == 0 && !hasPassed && d.hasCache && !g.hasAwaitedCache:
		g.hasAwaitedCache = true
		return false, db.awaitCache(ctx, g.end)
	case page.rows == 0:
		return true, nil
	case !hasPassed:
		return false, nil // A short page proves nothing, since Sync Gateway also cuts a page short after an error.
	case !page.isFull || g.isConfirmed:
		return true, nil
	}

	// The feed has passed its goal, and has more rows. A node of Sync Gateway gives the last
	// sequence that it handed out itself as the end, which may be far behind the other nodes.
	// An end that is not behind the feed can be trusted.
	state, err := db.state(ctx)
	if err != nil || updateCount(state.end) < updateCount(page.resumeAt) {
		return false, err
	}
	*g = catchUpGoal{end: state.end, isConfirmed: true}
	return d.hasPassed(page.resumeAt, g.end), nil
}
