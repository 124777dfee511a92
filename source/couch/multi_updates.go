package couch

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/protocol/couchseq"
)

const (
	// eventsPerRequest keeps a reply of _db_updates under maxReplyBytes, though each event has a long sequence.
	eventsPerRequest = 500
	// shortestWait is the least time that a request waits for events, and the time between two batches of second looks.
	shortestWait = 250 * time.Millisecond
	// refusalRest is the time between two requests for _db_updates, if the account may not read it.
	refusalRest = 10 * time.Minute
)

// An updateListener follows CouchDB's _db_updates, and reports each selected database that it names. The
// events are merged and out of order, so their kind means nothing.
//
// The listener is only a short cut. While it cannot listen, the sweeps are quick and find every write.
type updateListener struct {
	feed   *discovery
	server *database

	listening atomic.Bool
	since     string
	// hasEndedEarly is set if the last request gave up waiting before its time, as when _global_changes is deleted.
	hasEndedEarly bool
	// failure is why the listener is not listening, or nil.
	failure error

	mu sync.Mutex
	// secondLooks says when to look again at each database that was announced, in case its copies were behind.
	secondLooks map[string]time.Time
}

// An updatesReply is a page of _db_updates.
type updatesReply struct {
	Results []struct {
		Database string `json:"db_name"`
	} `json:"results"`
	LastSeq sequence `json:"last_seq"`
}

func newUpdateListener(d *discovery) *updateListener {
	return &updateListener{feed: d, server: d.source.server, secondLooks: map[string]time.Time{}}
}

func (l *updateListener) isListening() bool { return l.listening.Load() }

// connect starts to listen from the present moment, if the server allows that. It fails only for a bad login.
func (l *updateListener) connect(ctx context.Context) error {
	if !l.server.dialect().describesDatabases {
		return nil
	}
	reply, err := l.read(ctx, "now", time.Millisecond)
	l.since = string(reply.LastSeq)
	return l.noteResult(ctx, err)
}

// noteResult records whether the listener is listening after a request. It returns err if that is a bad login.
func (l *updateListener) noteResult(ctx context.Context, err error) error {
	if isBadLogin(err) || ctx.Err() != nil {
		return errors.Join(err, ctx.Err())
	}
	const polling = "asking the server about every database in turn, since it does not announce its writes; "
	logger := couchflow.EnvFrom(ctx).Logger
	switch isNews := (err == nil) != (l.failure == nil); {
	case !isNews:
	case err == nil:
		logger.InfoContext(ctx, "the server announces its writes now, in _db_updates")
	case hasStatus(err, http.StatusNotFound):
		logger.WarnContext(ctx, polling+"for less load and less delay, create the database _global_changes")
	case isRefusal(err):
		logger.InfoContext(ctx, polling+"a server admin could read _db_updates, for less load and less delay", "error", err)
	default:
		logger.WarnContext(ctx, polling+"_db_updates has failed, and is tried again", "error", err)
	}
	l.failure = err
	l.listening.Store(err == nil)
	return nil
}

// run reports the announced databases until ctx ends.
func (l *updateListener) run(ctx context.Context) error {
	if !l.server.dialect().describesDatabases {
		return nil
	}
	for {
		wasListening := l.isListening()
		step := l.reconnect
		if wasListening {
			step = l.listen
		}
		if err := step(ctx); err != nil {
			return err
		}
		if l.isListening() != wasListening {
			l.feed.noteGap()
		}
	}
}

func (l *updateListener) reconnect(ctx context.Context) error {
	pause := l.server.cfg.Heartbeat / 2
	if hasStatus(l.failure, http.StatusUnauthorized) || hasStatus(l.failure, http.StatusForbidden) && isRefusal(l.failure) {
		pause = refusalRest
	}
	if err := wait(ctx, pause); err != nil {
		return err
	}
	return l.connect(ctx)
}

// listen waits for the next events and reports them.
func (l *updateListener) listen(ctx context.Context) error {
	timeout := l.server.cfg.Heartbeat
	if l.hasEndedEarly {
		timeout = shortestWait
	}
	beganAt := time.Now()
	reply, err := l.read(ctx, l.since, timeout)
	if err != nil {
		return l.noteResult(ctx, err)
	}
	if isOfAnotherDatabase(string(reply.LastSeq), l.since) {
		l.feed.noteGap()
	}
	l.since = string(reply.LastSeq)
	l.hasEndedEarly = len(reply.Results) == 0 && time.Since(beganAt) < timeout
	l.announce(ctx, reply)
	if !l.hasEndedEarly {
		return nil
	}
	return wait(ctx, shortestWait) // This avoids a busy loop if every request ends at once.
}

func (l *updateListener) read(ctx context.Context, since string, timeout time.Duration) (reply updatesReply, err error) {
	r := getRequest("/_db_updates")
	r.noCache = true
	r.skipsQueue = true
	r.query.Set("feed", "longpoll")
	r.query.Set("since", since)
	r.query.Set("limit", strconv.Itoa(eventsPerRequest))
	r.query.Set("timeout", strconv.FormatInt(timeout.Milliseconds(), 10))
	if since == "now" {
		r.query.Set("feed", "normal")
	}
	err = l.server.client.readJSON(ctx, r, &reply)
	if err == nil && reply.LastSeq == "" {
		err = l.server.client.wrap(r, errors.New("the response has no last_seq"))
	}
	return reply, err
}

func (l *updateListener) announce(ctx context.Context, reply updatesReply) {
	var notices []couchflow.OriginNotice
	isNoticed := map[string]bool{}
	for _, event := range reply.Results {
		if !isNoticed[event.Database] && l.feed.source.selection.has(event.Database) {
			isNoticed[event.Database] = true
			notices = append(notices, couchflow.OriginNotice{Origin: event.Database, IsLive: true})
			l.planSecondLook(event.Database)
		}
	}
	if len(notices) > 0 {
		l.feed.send(ctx, report{origins: notices})
	}
}

func (l *updateListener) planSecondLook(origin string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.secondLooks[origin] = time.Now().Add(lagAllowance)
}

// takeSecondLooks runs until ctx ends. It is apart from run, so that a database that hangs holds up no announcement.
func (l *updateListener) takeSecondLooks(ctx context.Context) error {
	for {
		if err := wait(ctx, shortestWait); err != nil {
			return err
		}
		if err := l.lookAgain(ctx, l.takeDue()); err != nil {
			return err
		}
	}
}

// takeDue returns one batch of the databases whose second look is due, and forgets them.
func (l *updateListener) takeDue() (due []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	now := time.Now()
	for origin, dueAt := range l.secondLooks {
		if len(due) < originsPerBatch && !now.Before(dueAt) {
			due = append(due, origin)
			delete(l.secondLooks, origin)
		}
	}
	return due
}

// lookAgain reports the marks of some databases.
func (l *updateListener) lookAgain(ctx context.Context, origins []string) error {
	descriptions, err := l.feed.describer.describe(ctx, origins)
	if len(descriptions) == 0 {
		return err
	}
	notices := make([]couchflow.OriginNotice, len(descriptions))
	for i, d := range descriptions {
		notices[i] = couchflow.OriginNotice{Origin: d.origin, Mark: d.mark, IsLive: true}
	}
	l.feed.send(ctx, report{origins: notices})
	return nil
}

// isOfAnotherDatabase reports whether seq cannot follow earlier in one database, as after
// _global_changes was deleted and created again.
func isOfAnotherDatabase(seq, earlier string) bool {
	shards, _ := couchseq.Parse(seq)
	earlierShards, _ := couchseq.Parse(earlier)
	hasNewFile := slices.ContainsFunc(earlierShards, func(shard couchseq.Shard) bool { return shard.UUID != "" && !shards.Has(shard.Copy) })
	return hasNewFile || leadingNumber(seq) < leadingNumber(earlier)
}

// wait returns after the given time, or with the error of ctx once that has ended.
func wait(ctx context.Context, pause time.Duration) error {
	select {
	case <-time.After(pause):
	case <-ctx.Done():
	}
	return ctx.Err()
}
