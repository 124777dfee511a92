package couchflow_test

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"maps"
	"slices"
	"strconv"
	"strings"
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

// A database is a source that can list and re-read its documents. Like CouchDB, it has only the
// latest change of each document in its feed. A position is a sequence number.
type database struct {
	origin string
	mu     sync.Mutex
	// Change these with edit.
	hidden       string // the filter hides the ids with this prefix, unless it is empty
	instance     string
	filterCode   string
	startsAtEnd  bool
	tombstoneTTL time.Duration
	feedDelay    time.Duration // until a change shows in the feed
	listFault    func(position string) error
	doubts       []couchflow.Doubt // for the next page

	docs    map[string]dbEntry
	seq     int
	changed chan struct{}
	rereads int
}

type dbEntry struct {
	change    couchflow.Change
	seq       int
	visibleAt time.Time
}

func newDatabase() *database {
	return &database{origin: "db", docs: map[string]dbEntry{}, changed: make(chan struct{}), instance: "first"}
}

func (db *database) edit(change func()) {
	db.mu.Lock()
	defer db.mu.Unlock()
	change()
	close(db.changed)
	db.changed = make(chan struct{})
}

func (db *database) write(op couchflow.Op, ids ...string) {
	db.edit(func() {
		for _, id := range ids {
			db.seq++
			rev := strconv.Itoa(db.seq)
			change := couchflow.Change{ID: id, Origin: db.origin, Rev: rev, Op: op, Doc: fmt.Appendf(nil, `{"n":%s}`, rev)}
			db.docs[id] = dbEntry{change, db.seq, time.Now().Add(db.feedDelay)}
		}
	})
}

func (db *database) put(ids ...string) { db.write(couchflow.Upsert, ids...) }

func (db *database) purge(ids ...string) {
	db.edit(func() {
		for _, id := range ids {
			delete(db.docs, id)
		}
	})
}

// docs returns the ids from doc<from> up to, but not including, doc<to>.
func docs(from, to int) (ids []string) {
	for i := from; i < to; i++ {
		ids = append(ids, "doc"+strconv.Itoa(i))
	}
	return ids
}

func (db *database) Origin() (string, couchflow.Keyspace) { return db.origin, couchflow.Keyspace{} }

func (db *database) Identify(context.Context) (couchflow.Identity, error) {
	db.mu.Lock()
	defer db.mu.Unlock()
	return couchflow.Identity{
		Feed: "db?" + db.hidden, Instance: db.instance, FilterVersion: db.filterCode,
		SkipsHistory: db.startsAtEnd, TombstoneLifetime: db.tombstoneTTL,
	}, nil
}

func (db *database) DiffersOnlyInFilter(feed string) bool { return strings.HasPrefix(feed, "db?") }

// filtered returns the change as the filter shows it.
func (db *database) filtered(c couchflow.Change) couchflow.Change {
	if c.Op == couchflow.Upsert && db.hidden != "" && strings.HasPrefix(c.ID, db.hidden) {
		return couchflow.Change{ID: c.ID, Origin: c.Origin, Rev: c.Rev, Op: couchflow.Remove, Unmatched: true, Doc: []byte(`{}`)}
	}
	return c
}

// pageAfter returns up to 50 entries, and when the next one shows if that is still to come.
func (db *database) pageAfter(seq int, isWanted func(couchflow.Change) bool) (page couchflow.Page, nextAt time.Time) {
	var entries []dbEntry
	for _, entry := range db.docs {
		if entry.seq > seq {
			entries = append(entries, entry)
		}
	}
	slices.SortFunc(entries, func(a, b dbEntry) int { return a.seq - b.seq })
	page = couchflow.Page{CaughtUp: true, BacklogKnown: true}
	for i, entry := range entries {
		if entry.visibleAt.After(time.Now()) {
			nextAt = entry.visibleAt
			break
		}
		if i == 50 {
			page.CaughtUp, page.Backlog = false, int64(len(entries)-i)
			break
		}
		seq = entry.seq
		if c := db.filtered(entry.change); isWanted(c) {
			page.Changes = append(page.Changes, c)
		}
	}
	page.Position = strconv.Itoa(seq)
	return page, nextAt
}

type feedFunc func(context.Context) (couchflow.Page, error)

func (f feedFunc) Next(ctx context.Context) (couchflow.Page, error) { return f(ctx) }
func (feedFunc) Close() error                                       { return nil }

func (db *database) Open(_ context.Context, req couchflow.OpenRequest) (couchflow.Feed, error) {
	position := req.Position
	var wasCaughtUp bool
	return feedFunc(func(ctx context.Context) (couchflow.Page, error) {
		heartbeat := time.After(time.Hour)
		for {
			db.mu.Lock()
			if position == "" && db.startsAtEnd && !req.FromBeginning {
				position = strconv.Itoa(db.seq)
			}
			seq, _ := strconv.Atoi(position)
			page, nextAt := db.pageAfter(seq, func(c couchflow.Change) bool { return !c.Unmatched || req.Unmatched })
			page.Doubts, db.doubts = db.doubts, nil
			changed := db.changed
			db.mu.Unlock()
			if !wasCaughtUp || page.Position != position || len(page.Doubts) > 0 {
				position, wasCaughtUp = page.Position, page.CaughtUp
				return page, nil
			}
			var shown <-chan time.Time
			if !nextAt.IsZero() {
				shown = time.After(time.Until(nextAt))
			}
			select {
			case <-changed:
			case <-shown:
			case <-heartbeat:
				wasCaughtUp = false
			case <-ctx.Done():
				return couchflow.Page{}, ctx.Err()
			}
		}
	}), nil
}

func (db *database) List(_ context.Context, req couchflow.ListRequest) (couchflow.Feed, error) {
	position := req.Position
	if position == "" {
		position = req.Since
	}
	return feedFunc(func(context.Context) (couchflow.Page, error) {
		db.mu.Lock()
		defer db.mu.Unlock()
		if db.listFault != nil {
			if err := db.listFault(position); err != nil {
				return couchflow.Page{}, err
			}
		}
		seq, _ := strconv.Atoi(position)
		page, _ := db.pageAfter(seq, func(c couchflow.Change) bool { return c.Op == couchflow.Upsert || c.Unmatched && req.Unmatched })
		for i := range page.Changes {
			page.Changes[i].Doc = nil
		}
		position = page.Position
		return page, nil
	}), nil
}

func (db *database) Reread(_ context.Context, seen couchflow.Change) (couchflow.Change, error) {
	db.mu.Lock()
	defer db.mu.Unlock()
	db.rereads++
	if entry, ok := db.docs[seen.ID]; ok {
		return db.filtered(entry.change), nil
	}
	return couchflow.Change{ID: seen.ID, Origin: db.origin, Op: couchflow.Remove, Doc: []byte(`{}`)}, nil
}

// RereadAll returns at most 30 documents, as if they were large.
func (db *database) RereadAll(ctx context.Context, asked []couchflow.Reread, _ int) (changes []couchflow.Change, err error) {
	for _, doc := range asked[:min(len(asked), 30)] {
		c, _ := db.Reread(ctx, doc.Seen)
		changes = append(changes, c)
	}
	return changes, nil
}

// selected returns the rows that a right copy has, if nothing transforms them.
func (db *database) selected() map[string]row {
	db.mu.Lock()
	defer db.mu.Unlock()
	rows := map[string]row{}
	for id, entry := range db.docs {
		if c := db.filtered(entry.change); c.Op == couchflow.Upsert {
			rows[id] = row{c.Rev, string(c.Doc)}
		}
	}
	return rows
}

// A table is a sink that holds state, and can be verified.
type table struct {
	t      *testing.T
	origin string
	mu     sync.Mutex
	// Change these with edit.
	rows      map[string]row
	version   string
	server    string
	omitsRevs bool
	listFault error // after the first document
	fault     func(context.Context, couchflow.Batch) error

	writing map[string]bool
	written int
}

type row struct{ rev, body string }

func newTable(t *testing.T) *table {
	return &table{t: t, origin: "db", rows: map[string]row{}, writing: map[string]bool{}, server: "first"}
}

func (s *table) edit(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
}

func (s *table) drop(ids ...string) {
	s.edit(func() {
		for _, id := range ids {
			delete(s.rows, id)
		}
	})
}

func (s *table) all() (rows map[string]row) {
	s.edit(func() { rows = maps.Clone(s.rows) })
	return rows
}

func (s *table) writes() (n int) {
	s.edit(func() { n = s.written })
	return n
}

func (s *table) Write(ctx context.Context, b couchflow.Batch) (err error) {
	var fault func(context.Context, couchflow.Batch) error
	s.edit(func() {
		fault = s.fault
		for _, c := range b.Changes {
			if s.writing[c.ID] {
				s.t.Errorf("%s is in two writes at once", c.ID)
			}
			s.writing[c.ID] = true
		}
	})
	if fault != nil {
		err = fault(ctx, b)
	}
	partial, isPartial := err.(*couchflow.BatchError) //nolint:errorlint // The fakes do not wrap it.
	s.edit(func() {
		for i, c := range b.Changes {
			delete(s.writing, c.ID)
			if err != nil && (!isPartial || partial.Failed[i] != nil) {
				continue
			}
			s.written++
			delete(s.rows, c.ID)
			if c.Op == couchflow.Upsert {
				s.rows[c.ID] = row{c.Rev, string(c.Doc)}
			}
		}
	})
	return err
}

func (*table) Mirrors() bool          { return true }
func (*table) CheckVerifiable() error { return nil }

func (s *table) Version() (version string) {
	s.edit(func() { version = s.version })
	return version
}

func (s *table) ServerInstance(context.Context) (server string, _ error) {
	s.edit(func() { server = s.server })
	return server, nil
}

func (s *table) List(context.Context, couchflow.Depth) iter.Seq2[couchflow.StoredDoc, error] {
	return func(yield func(couchflow.StoredDoc, error) bool) {
		for id, r := range s.all() {
			if s.omitsRevs {
				r.rev = ""
			}
			if !yield(couchflow.StoredDoc{Key: couchflow.DocKey{Origin: s.origin, ID: id}, Rev: r.rev}, nil) {
				return
			}
			if s.listFault != nil {
				yield(couchflow.StoredDoc{}, s.listFault)
				return
			}
		}
	}
}

func (s *table) Compare(_ context.Context, changes []couchflow.Change, depth couchflow.Depth) (verdicts []couchflow.Verdict, _ error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range changes {
		if s.writing[c.ID] {
			s.t.Errorf("%s is compared during a write", c.ID)
		}
		r, isStored := s.rows[c.ID]
		verdict := couchflow.VerdictSame
		switch {
		case !isStored && c.Op == couchflow.Upsert:
			verdict = couchflow.VerdictMissing
		case !isStored:
		case c.Op != couchflow.Upsert, r.rev != c.Rev && !s.omitsRevs, depth == couchflow.DepthContents && r.body != string(c.Doc):
			verdict = couchflow.VerdictStale
		}
		verdicts = append(verdicts, verdict)
	}
	return verdicts, nil
}

// A copyRig is a database with 200 documents and a table, on a fake clock.
type copyRig struct {
	t           *testing.T
	db          *database
	table       *table
	sink        couchflow.Sink
	checkpoints couchflow.CheckpointStore
	queue       *dlq.Memory
}

func withCopy(t *testing.T, test func(*testing.T, *copyRig)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		r := &copyRig{t: t, db: newDatabase(), table: newTable(t), checkpoints: checkpoint.NewMemory(), queue: dlq.NewMemory()}
		r.sink = r.table
		r.db.put(docs(0, 200)...)
		test(t, r)
	})
}

func (r *copyRig) build(opts ...couchflow.Option) *couchflow.Pipeline {
	r.t.Helper()
	p, err := couchflow.New(job, append(opts, couchflow.WithSource(r.db), couchflow.WithSink(r.sink), couchflow.WithCheckpoints(r.checkpoints))...)
	require.NoError(r.t, err)
	return p
}

// load returns a pipeline that has caught up, and is not running.
func (r *copyRig) load(opts ...couchflow.Option) *couchflow.Pipeline {
	r.t.Helper()
	p := r.build(opts...)
	require.NoError(r.t, p.CatchUp(r.t.Context()))
	return p
}

func (r *copyRig) start(opts ...couchflow.Option) (*couchflow.Pipeline, *testenv.Running) {
	r.t.Helper()
	p := r.build(opts...)
	running := testenv.Run(r.t, p)
	synctest.Wait()
	return p, running
}

func (r *copyRig) verify(p *couchflow.Pipeline, opts couchflow.VerifyOptions) couchflow.Verification {
	r.t.Helper()
	result, err := p.Verify(r.t.Context(), opts)
	require.NoError(r.t, err)
	return result
}

func (r *copyRig) saved() couchflow.Checkpoint {
	saved, err := r.checkpoints.Load(r.t.Context(), job)
	require.NoError(r.t, err)
	return saved
}

func (r *copyRig) requireRightCopy() {
	r.t.Helper()
	require.Equal(r.t, r.db.selected(), r.table.all())
}

// runningOrNot runs a test with a pipeline that has caught up: once while it follows the feed, and once stopped.
func runningOrNot(t *testing.T, test func(t *testing.T, r *copyRig, load func(...couchflow.Option) *couchflow.Pipeline)) {
	t.Helper()
	t.Run("stopped", func(t *testing.T) {
		withCopy(t, func(t *testing.T, r *copyRig) { test(t, r, r.load) })
	})
	t.Run("running", func(t *testing.T) {
		withCopy(t, func(t *testing.T, r *copyRig) {
			test(t, r, func(opts ...couchflow.Option) *couchflow.Pipeline {
				p, _ := r.start(opts...)
				return p
			})
		})
	})
}

// differences describes the counts of a verification that are about differences.
func differences(v couchflow.Verification) string {
	return fmt.Sprintf("%d missing, %d stale, %d extra, %d repaired", v.Missing, v.Stale, v.Extra, v.Repaired)
}

const noDifferences = "0 missing, 0 stale, 0 extra, 0 repaired"

func delayed(d time.Duration) func(context.Context, couchflow.Batch) error {
	return func(ctx context.Context, _ couchflow.Batch) error { return waitFor(ctx, time.After(d)) }
}

// stamp returns the options of a program whose transformer stores nothing but its version.
func stamp(v string) []couchflow.Option {
	return []couchflow.Option{couchflow.WithVersion(v), transformer(func(c couchflow.Change) (couchflow.Change, error) {
		c.Doc = fmt.Appendf(nil, `{"v":%q}`, v)
		return c, nil
	})}
}

// A refusingDB rejects each attempt to read one document again.
type refusingDB struct {
	*database
	id string
}

func (d refusingDB) Reread(ctx context.Context, c couchflow.Change) (couchflow.Change, error) {
	if c.ID == d.id {
		return couchflow.Change{}, couchflow.Reject(errors.New("refused"))
	}
	return d.database.Reread(ctx, c)
}

func (d refusingDB) RereadAll(ctx context.Context, asked []couchflow.Reread, _ int) ([]couchflow.Change, error) {
	c, err := d.Reread(ctx, asked[0].Seen)
	return []couchflow.Change{c}, err
}
