package couchflow_test

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
)

// A logServer is a MultiSource whose databases are feedLogs.
type logServer struct {
	pageSize   int
	sweepEvery time.Duration
	// These must be set before a pipeline runs.
	hasNoEvents, hasNoMarks, hasNoInstances bool
	// wrap, if it is set, gives the source of each origin further methods.
	wrap func(logDatabase) couchflow.Source

	mu       sync.Mutex
	logs     map[string]*feedLog
	births   map[string]int // how often each database was created
	events   []string
	written  chan struct{}
	prefix   string // of the databases that are selected
	unlisted string // a database that sweeps leave out
	requests map[string]int
	// fault may delay or fail a request for a database, or with an empty name one for the list of them.
	fault func(ctx context.Context, database string) error
}

// withOrigins is like inBubble, for a rig that reads a logServer.
func withOrigins(t *testing.T, test func(*testing.T, *rig, *logServer)) {
	t.Helper()
	inBubble(t, func(t *testing.T, r *rig) {
		server := newLogServer(10)
		r.source = server
		test(t, r, server)
	})
}

func newLogServer(pageSize int) *logServer {
	return &logServer{
		pageSize: pageSize, sweepEvery: time.Minute, written: make(chan struct{}),
		logs: map[string]*feedLog{}, births: map[string]int{}, requests: map[string]int{},
	}
}

// edit calls change with the server locked.
func (s *logServer) edit(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
}

func (s *logServer) setFault(fault func(ctx context.Context, database string) error) {
	s.edit(func() { s.fault = fault })
}

// add creates the database if it does not exist, and writes the changes.
func (s *logServer) add(database string, changes ...couchflow.Change) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.logs[database] == nil {
		s.logs[database] = newFeedLog(s.pageSize)
		s.logs[database].origin = database
		s.births[database]++
	}
	for _, c := range changes {
		s.logs[database].add(c)
	}
	s.announceLocked(database)
}

func (s *logServer) put(database string, ids ...string) {
	changes := make([]couchflow.Change, len(ids))
	for i, id := range ids {
		changes[i] = couchflow.Change{ID: id, Doc: fmt.Appendf(nil, `{"_id":%q}`, id)}
	}
	s.add(database, changes...)
}

func (s *logServer) fill(database string, n int) {
	ids := make([]string, n)
	for i := range ids {
		ids[i] = "doc" + strconv.Itoa(i+1)
	}
	s.put(database, ids...)
}

func (s *logServer) remove(database string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.logs, database)
	s.announceLocked(database)
}

func (s *logServer) announceLocked(database string) {
	if !s.hasNoEvents {
		s.events = append(s.events, database)
		close(s.written)
		s.written = make(chan struct{})
	}
}

func (s *logServer) log(database string) (log *feedLog) {
	s.edit(func() { log = s.logs[database] })
	return log
}

// takeRequests returns the number of requests for each database since it was last called.
func (s *logServer) takeRequests() (requests map[string]int) {
	s.edit(func() { requests, s.requests = s.requests, map[string]int{} })
	delete(requests, "")
	return requests
}

func (s *logServer) request(ctx context.Context, database string) error {
	s.mu.Lock()
	s.requests[database]++
	fault := s.fault
	s.mu.Unlock()
	if fault == nil {
		return nil
	}
	return fault(ctx, database)
}

func (s *logServer) markLocked(database string, updates int) couchflow.OriginMark {
	if s.hasNoMarks {
		return couchflow.OriginMark{}
	}
	return couchflow.OriginMark{Updates: int64(updates), History: strconv.Itoa(s.births[database])}
}

func (s *logServer) SourceOf(origin string) (couchflow.Source, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !strings.HasPrefix(origin, s.prefix) {
		return nil, fmt.Errorf("%q does not match %s*", origin, s.prefix)
	}
	return s.sourceOf(origin), nil
}

func (s *logServer) Prototype() couchflow.Source { return s.sourceOf("") }

func (s *logServer) sourceOf(origin string) couchflow.Source {
	if s.wrap != nil {
		return s.wrap(logDatabase{s, origin})
	}
	return logDatabase{s, origin}
}

func (s *logServer) Open(ctx context.Context, _ couchflow.OpenRequest) (couchflow.Feed, error) {
	feed := &noticeFeed{server: s, sweepAt: time.Now()}
	s.edit(func() { feed.seen = len(s.events) })
	return feed, s.request(ctx, "")
}

// A noticeFeed is the feed of a logServer itself.
type noticeFeed struct {
	server  *logServer
	seen    int // of the server's events
	sweepAt time.Time
}

func (f *noticeFeed) Next(ctx context.Context) (page couchflow.Page, err error) {
	s := f.server
	s.mu.Lock()
	written, hasEvents := s.written, f.seen < len(s.events)
	s.mu.Unlock()
	if !hasEvents {
		select {
		case <-written:
		case <-time.After(time.Until(f.sweepAt)):
		case <-ctx.Done():
			return page, ctx.Err()
		}
	}
	if err := s.request(ctx, ""); err != nil {
		return page, err
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	page.CaughtUp = true
	for _, database := range s.events[f.seen:] {
		page.Origins = append(page.Origins, couchflow.OriginNotice{Origin: database, IsLive: true})
	}
	f.seen = len(s.events)
	if !f.sweepAt.After(time.Now()) {
		f.sweepAt = time.Now().Add(s.sweepEvery)
		page.EndsSweep = true
		for _, database := range slices.Sorted(maps.Keys(s.logs)) {
			if database != s.unlisted {
				page.Origins = append(page.Origins, couchflow.OriginNotice{Origin: database, Mark: s.markLocked(database, len(s.logs[database].all()))})
			}
		}
	}
	page.Origins = slices.DeleteFunc(page.Origins, func(n couchflow.OriginNotice) bool { return !strings.HasPrefix(n.Origin, s.prefix) })
	return page, nil
}

func (*noticeFeed) Close() error { return nil }

// A logDatabase is the source of one origin of a logServer.
type logDatabase struct {
	server *logServer
	name   string
}

func (d logDatabase) Origin() (string, couchflow.Keyspace) {
	return d.name, couchflow.Keyspace{Database: d.name}
}

// find makes a request for the database, and returns it with the number of its creation.
func (d logDatabase) find(ctx context.Context) (log *feedLog, birth int, err error) {
	if err := d.server.request(ctx, d.name); err != nil {
		return nil, 0, err
	}
	d.server.edit(func() { log, birth = d.server.logs[d.name], d.server.births[d.name] })
	if log == nil {
		return nil, 0, couchflow.ErrOriginDeleted
	}
	return log, birth, nil
}

func (d logDatabase) Identify(ctx context.Context) (couchflow.Identity, error) {
	_, birth, err := d.find(ctx)
	identity := couchflow.Identity{Feed: d.name, Database: d.name}
	if !d.server.hasNoInstances {
		identity.Instance = strconv.Itoa(birth)
	}
	return identity, err
}

func (d logDatabase) Open(ctx context.Context, req couchflow.OpenRequest) (couchflow.Feed, error) {
	log := d.server.log(d.name)
	if log == nil {
		return nil, couchflow.ErrOriginDeleted
	}
	feed, err := log.Open(ctx, req)
	return databaseFeed{feed, d, log}, err
}

type databaseFeed struct {
	couchflow.Feed
	database logDatabase
	log      *feedLog
}

func (f databaseFeed) Next(ctx context.Context) (couchflow.Page, error) {
	d := f.database
	log, _, err := d.find(ctx)
	switch {
	case err != nil:
		return couchflow.Page{}, err
	case log != f.log:
		return couchflow.Page{}, couchflow.ErrSourceReset
	}
	page, err := f.Feed.Next(ctx)
	updates, _ := strconv.Atoi(page.Position)
	d.server.edit(func() {
		if d.server.logs[d.name] == log {
			page.Mark = d.server.markLocked(d.name, updates)
		}
	})
	return page, err
}

// origin returns the stored checkpoint of an origin, which is zero if there is none.
func (r *rig) origin(name string) couchflow.OriginCheckpoint {
	r.t.Helper()
	stored, err := r.checkpoints.(couchflow.OriginStore).ListOrigins(r.t.Context(), couchflow.OriginQuery{Job: job, Origin: name})
	require.NoError(r.t, err)
	if len(stored) == 0 {
		return couchflow.OriginCheckpoint{}
	}
	return stored[0]
}
