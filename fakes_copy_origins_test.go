package couchflow_test

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"maps"
	"slices"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

var errForbidden = couchflow.Fatal(errors.New("forbidden"))

// A dbServer is a MultiSource of databases. It sweeps every second, and gives no marks.
type dbServer struct {
	mu         sync.Mutex
	dbs        map[string]*database
	births     int
	deselected string
	faults     map[string]func(context.Context) error // of every request for a database
	listings   map[string]int
}

func (s *dbServer) edit(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
}

// create replaces any database of that name.
func (s *dbServer) create(name string, ids ...string) {
	db := newDatabase()
	db.origin = name
	db.put(ids...)
	s.edit(func() {
		s.births++
		db.instance = strconv.Itoa(s.births)
		s.dbs[name] = db
	})
}

func (s *dbServer) remove(names ...string) {
	for _, name := range names {
		s.edit(func() { delete(s.dbs, name) })
	}
}

func (s *dbServer) db(name string) (db *database) {
	s.edit(func() { db = s.dbs[name] })
	return db
}

func (s *dbServer) names() (names []string) {
	s.edit(func() { names = slices.Sorted(maps.Keys(s.dbs)) })
	return names
}

// fail makes each request for a database return err. nil ends that.
func (s *dbServer) fail(name string, err error) {
	s.edit(func() { s.faults[name] = func(context.Context) error { return err } })
}

func (s *dbServer) hang(name string) {
	s.edit(func() { s.faults[name] = func(ctx context.Context) error { return waitFor[any](ctx, nil) } })
}

// takeListed returns the databases that were listed since it was last called.
func (s *dbServer) takeListed() (names []string) {
	s.edit(func() {
		names = slices.Sorted(maps.Keys(s.listings))
		clear(s.listings)
	})
	return names
}

func (s *dbServer) SourceOf(origin string) (source couchflow.Source, err error) {
	s.edit(func() {
		if origin == s.deselected {
			err = errors.New("it matches no pattern")
		}
	})
	return servedDB{s, origin}, err
}

func (s *dbServer) Prototype() couchflow.Source { return servedDB{s, ""} }

func (s *dbServer) Open(context.Context, couchflow.OpenRequest) (couchflow.Feed, error) {
	var wait time.Duration
	return feedFunc(func(ctx context.Context) (couchflow.Page, error) {
		err := waitFor(ctx, time.After(wait))
		wait = time.Second
		page := couchflow.Page{CaughtUp: true, EndsSweep: true}
		for _, name := range s.names() {
			if _, err := s.SourceOf(name); err == nil {
				page.Origins = append(page.Origins, couchflow.OriginNotice{Origin: name})
			}
		}
		return page, err
	}), nil
}

// A servedDB is the source of one origin of a dbServer.
type servedDB struct {
	server *dbServer
	name   string
}

func (d servedDB) find(ctx context.Context) (*database, error) {
	var fault func(context.Context) error
	d.server.edit(func() { fault = d.server.faults[d.name] })
	if fault != nil {
		if err := fault(ctx); err != nil {
			return nil, err
		}
	}
	if db := d.server.db(d.name); db != nil {
		return db, nil
	}
	return nil, couchflow.ErrOriginDeleted
}

func (d servedDB) Origin() (string, couchflow.Keyspace) { return d.name, couchflow.Keyspace{} }

func (d servedDB) Identify(ctx context.Context) (couchflow.Identity, error) {
	db, err := d.find(ctx)
	if err != nil {
		return couchflow.Identity{}, err
	}
	return db.Identify(ctx)
}

func (d servedDB) Open(ctx context.Context, req couchflow.OpenRequest) (couchflow.Feed, error) {
	db, err := d.find(ctx)
	if err != nil {
		return nil, err
	}
	return db.Open(ctx, req)
}

func (d servedDB) List(ctx context.Context, req couchflow.ListRequest) (couchflow.Feed, error) {
	db, err := d.find(ctx)
	if err != nil {
		return nil, err
	}
	d.server.edit(func() { d.server.listings[d.name]++ })
	return db.List(ctx, req)
}

func (d servedDB) Reread(ctx context.Context, seen couchflow.Change) (couchflow.Change, error) {
	db, err := d.find(ctx)
	if err != nil {
		return couchflow.Change{}, couchflow.Fatal(errors.New(err.Error())) // As in package couch, a read does not say that the database was deleted.
	}
	return db.Reread(ctx, seen)
}

func (d servedDB) RereadAll(ctx context.Context, asked []couchflow.Reread, maxBytes int) ([]couchflow.Change, error) {
	db, err := d.find(ctx)
	if err != nil {
		return nil, err
	}
	return db.RereadAll(ctx, asked, maxBytes)
}

// A tableSet is a sink with a table for each origin.
type tableSet struct {
	t        *testing.T
	isEvents bool // the sink claims not to hold state

	mu     sync.Mutex
	tables map[string]*table
	server string
}

func (s *tableSet) of(origin string) *table {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.tables[origin] == nil {
		s.tables[origin] = newTable(s.t)
		s.tables[origin].origin = origin
	}
	return s.tables[origin]
}

func (s *tableSet) Write(ctx context.Context, b couchflow.Batch) error {
	var failed couchflow.BatchError
	for i, c := range b.Changes {
		err := s.of(c.Origin).Write(ctx, couchflow.Batch{Changes: []couchflow.Change{c}})
		if partial, ok := errors.AsType[*couchflow.BatchError](err); ok {
			err = partial.Failed[0]
		}
		if err != nil {
			failed.Add(i, err)
		}
	}
	return failed.Err()
}

func (*tableSet) Mirrors() bool          { return true }
func (s *tableSet) HoldsState() bool     { return !s.isEvents }
func (*tableSet) CheckVerifiable() error { return nil }

func (s *tableSet) ServerInstance(context.Context) (string, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.server, nil
}

func (s *tableSet) IsEmpty(context.Context) (bool, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return !slices.ContainsFunc(slices.Collect(maps.Values(s.tables)), func(t *table) bool { return len(t.all()) > 0 }), nil
}

func (s *tableSet) List(ctx context.Context, depth couchflow.Depth) iter.Seq2[couchflow.StoredDoc, error] {
	return s.of(couchflow.EnvFrom(ctx).Origin).List(ctx, depth)
}

func (s *tableSet) Compare(ctx context.Context, changes []couchflow.Change, depth couchflow.Depth) ([]couchflow.Verdict, error) {
	return s.of(couchflow.EnvFrom(ctx).Origin).Compare(ctx, changes, depth)
}

func (s *tableSet) Erase(ctx context.Context, docs []couchflow.Change) (erasure couchflow.Erasure, _ error) {
	rows := s.of(couchflow.EnvFrom(ctx).Origin)
	erasure.Rows = len(rows.all())
	for _, doc := range docs {
		rows.drop(doc.ID)
	}
	erasure.Rows -= len(rows.all())
	return erasure, nil
}

// WatchDrift reports nothing, unless a wrapper replaces Write.
func (*tableSet) WatchDrift(ctx context.Context, report func(*couchflow.Change, couchflow.DriftPath)) context.Context {
	return context.WithValue(ctx, reportDriftKey{}, report)
}

type reportDriftKey struct{}

// A driftingTables finds the same path in every document.
type driftingTables struct{ *tableSet }

func (s driftingTables) Write(ctx context.Context, b couchflow.Batch) error {
	for i := range b.Changes {
		ctx.Value(reportDriftKey{}).(func(*couchflow.Change, couchflow.DriftPath))(&b.Changes[i], couchflow.DriftPath{Table: "t", Path: "$.n", Type: "number"})
	}
	return s.tableSet.Write(ctx, b)
}

// A fleetRig is a server with the databases a, b and c, of 20 documents each, on a fake clock.
type fleetRig struct {
	t           *testing.T
	server      *dbServer
	tables      *tableSet
	sink        couchflow.Sink
	checkpoints *checkpoint.Memory
	queue       *dlq.Memory
}

func withFleet(t *testing.T, test func(*testing.T, *fleetRig)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		r := &fleetRig{
			t: t, checkpoints: checkpoint.NewMemory(), queue: dlq.NewMemory(), tables: &tableSet{t: t, tables: map[string]*table{}, server: "first"},
			server: &dbServer{dbs: map[string]*database{}, faults: map[string]func(context.Context) error{}, listings: map[string]int{}, deselected: "none"},
		}
		r.sink = r.tables
		for _, name := range []string{"a", "b", "c"} {
			r.server.create(name, docs(0, 20)...)
		}
		test(t, r)
	})
}

// fleetRunningOrNot is like runningOrNot.
func fleetRunningOrNot(t *testing.T, test func(t *testing.T, r *fleetRig, load func(...couchflow.Option) *couchflow.Pipeline)) {
	t.Helper()
	t.Run("stopped", func(t *testing.T) { withFleet(t, func(t *testing.T, r *fleetRig) { test(t, r, r.load) }) })
	t.Run("running", func(t *testing.T) { withFleet(t, func(t *testing.T, r *fleetRig) { test(t, r, r.run) }) })
}

// createMany adds n databases, and returns their names.
func (r *fleetRig) createMany(n int, ids ...string) (names []string) {
	for i := range n {
		names = append(names, fmt.Sprintf("user%03d", i))
		r.server.create(names[i], ids...)
	}
	return names
}

func (r *fleetRig) build(opts ...couchflow.Option) *couchflow.Pipeline {
	r.t.Helper()
	p, err := couchflow.New(job, append(opts, couchflow.WithSource(r.server), couchflow.WithSink(r.sink), couchflow.WithCheckpoints(r.checkpoints))...)
	require.NoError(r.t, err)
	return p
}

func (r *fleetRig) load(opts ...couchflow.Option) *couchflow.Pipeline {
	r.t.Helper()
	p := r.build(opts...)
	require.NoError(r.t, p.CatchUp(r.t.Context()))
	return p
}

func (r *fleetRig) run(opts ...couchflow.Option) *couchflow.Pipeline {
	r.t.Helper()
	p := r.build(opts...)
	testenv.Run(r.t, p)
	pass(3 * time.Second)
	return p
}

func (r *fleetRig) verify(p *couchflow.Pipeline, opts couchflow.VerifyOptions) couchflow.Verification {
	r.t.Helper()
	result, err := p.Verify(r.t.Context(), opts)
	require.NoError(r.t, err)
	return result
}

// stored returns what the job's own checkpoint says about the copy.
func (r *fleetRig) stored() couchflow.CopyStatus {
	r.t.Helper()
	saved, err := r.checkpoints.Load(r.t.Context(), job)
	require.NoError(r.t, err)
	return saved.CopyStatus()
}

func (r *fleetRig) rows(origin string) int { return len(r.tables.of(origin).all()) }

func (r *fleetRig) requireRightCopy(origins ...string) {
	r.t.Helper()
	if len(origins) == 0 {
		origins = r.server.names()
	}
	for _, origin := range origins {
		require.Equal(r.t, r.server.db(origin).selected(), r.tables.of(origin).all(), origin)
	}
}

// setFault sets the fault of one origin's table.
func (r *fleetRig) setFault(origin string, fault func(context.Context, couchflow.Batch) error) {
	rows := r.tables.of(origin)
	rows.edit(func() { rows.fault = fault })
}

// purge loses documents of a database, which tells its next reader.
func (r *fleetRig) purge(origin string, doubt couchflow.Doubt, ids ...string) {
	db := r.server.db(origin)
	db.purge(ids...)
	db.edit(func() { db.doubts = []couchflow.Doubt{doubt} })
}

// settle lets a running pipeline notice what has happened, and has a stopped one catch up. Origins may be failing.
func (r *fleetRig) settle(p *couchflow.Pipeline) {
	if err := p.CatchUp(r.t.Context()); errors.Is(err, couchflow.ErrRunning) {
		pass(time.Minute)
	}
}
