package couch

// An answerShape is what a finished response says about the rest of the feed.
type answerShape struct {
	waited  bool // the request waited for changes
	isEmpty bool
	isFull  bool   // it has as many rows as were asked for
	pending *int64 // nil unless the server counts what is left
	// mayHaveOvershot is set if last_seq and pending cannot be trusted.
	mayHaveOvershot bool
}

// A catchUpGoal is where the database ended when the feed was opened. Without a count of
// pending rows, only that tells when a feed that is never empty has caught up.
type catchUpGoal struct {
	end string
	// isConfirmed is set once end is known not to come from a node that lags.
	isConfirmed bool
	// hasAwaitedCache is set once the server's cache has had time to reach end.
	hasAwaitedCache bool
}

func (f *feed) hasCaughtUp(answer answerShape) (bool, error) {
	hasPassedGoal := f.dialect.hasPassed(f.read.since, f.goal.end)
	switch {
	case answer.isEmpty && !hasPassedGoal && f.dialect.hasCache && !f.goal.hasAwaitedCache:
		f.goal.hasAwaitedCache = true
		return false, f.src.awaitCache(f.ctx, f.goal.end)
	case answer.isEmpty:
		return true, nil
	case answer.mayHaveOvershot:
		return false, nil
	case answer.pending != nil: // With an id list, the count can stay above zero at the end.
		return *answer.pending == 0 || !answer.isFull, nil
	case answer.waited:
		return true, nil
	case !hasPassedGoal:
		return false, nil // A short page proves nothing, since Sync Gateway ends one so after an error.
	case !answer.isFull || f.goal.isConfirmed:
		return true, nil
	}
	return f.confirmGoal()
}

// confirmGoal is for a feed that has passed its goal with rows to spare. A node of Sync
// Gateway gives the last sequence that it handed out itself as the end, which may be far
// behind the other nodes. An end that is not behind the feed can be trusted.
func (f *feed) confirmGoal() (hasCaughtUp bool, _ error) {
	state, err := f.src.state(f.ctx)
	if err != nil || f.dialect.updates(state.end) < f.dialect.updates(f.read.since) {
		return false, err
	}
	f.goal = catchUpGoal{end: state.end, isConfirmed: true}
	return f.dialect.hasPassed(f.read.since, f.goal.end), nil
}
