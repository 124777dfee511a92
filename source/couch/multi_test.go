package couch_test

import (
	"context"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach/attachsource"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/source/couch"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

func serverOf(address string) string { return address[:strings.LastIndex(address, "/")] }

// named returns a database on the server of db, without creating it.
func named(db *testenv.Couch, name string) *testenv.Couch {
	other := *db
	other.Name = name
	other.URL = serverOf(db.URL) + "/" + url.QueryEscape(name)
	other.AdminURL = serverOf(db.AdminURL) + "/" + url.QueryEscape(name)
	return &other
}

// sibling creates a database whose name is that of db and a suffix.
func sibling(t *testing.T, db *testenv.Couch, suffix string) *testenv.Couch {
	other := named(db, db.Name+suffix)
	other.Must(http.MethodPut, "", "")
	t.Cleanup(func() { _, _, _ = other.Do(http.MethodDelete, "", "") }) // The test may have dropped it.
	return other
}

// manyOf returns the config for some databases on the server of an address.
func manyOf(address string, databases ...string) couch.MultiConfig {
	return couch.MultiConfig{Config: couch.Config{URL: serverOf(address), PollInterval: 20 * time.Millisecond}, Databases: databases}
}

func newMulti(t *testing.T, cfg couch.MultiConfig) *couch.MultiSource {
	t.Helper()
	source, err := couch.NewMulti(cfg)
	require.NoError(t, err)
	return source
}

// A visitor reads a MultiSource as a pipeline would, one step at a time.
type visitor struct {
	t      *testing.T
	source *couch.MultiSource
	feed   couchflow.Feed
	// last has the last page of each origin, and warnings those of the feed's last page.
	last     map[string]couchflow.Page
	warnings []string
}

func newVisitor(t *testing.T, cfg couch.MultiConfig) *visitor {
	v := &visitor{t: t, source: newMulti(t, cfg), last: map[string]couchflow.Page{}}
	t.Cleanup(v.close)
	return v
}

func (v *visitor) close() {
	if v.feed != nil {
		require.NoError(v.t, v.feed.Close())
		v.feed = nil
	}
}

func (v *visitor) next(ctx context.Context) (page couchflow.Page, err error) {
	if v.feed == nil {
		if v.feed, err = v.source.Open(ctx, couchflow.OpenRequest{}); err != nil {
			return page, err
		}
	}
	page, err = v.feed.Next(ctx)
	v.warnings = page.Warnings
	return page, err
}

// until reads the feed until isDone returns true for a page.
func (v *visitor) until(isDone func(couchflow.Page) bool) error {
	ctx, cancel := context.WithTimeout(v.t.Context(), time.Minute)
	defer cancel()
	for {
		if page, err := v.next(ctx); err != nil || isDone(page) {
			return err
		}
	}
}

// trySweep opens a new feed, and returns the notices of its first sweep.
func (v *visitor) trySweep() (map[string]couchflow.OriginNotice, error) {
	v.close()
	notices := map[string]couchflow.OriginNotice{}
	return notices, v.until(func(page couchflow.Page) bool {
		for _, notice := range page.Origins {
			notices[notice.Origin] = notice
		}
		require.Equal(v.t, page.EndsSweep, page.CaughtUp)
		return page.EndsSweep
	})
}

func (v *visitor) sweep() map[string]couchflow.OriginNotice {
	v.t.Helper()
	notices, err := v.trySweep()
	require.NoError(v.t, err)
	return notices
}

func (v *visitor) origins() []string { return slices.Sorted(maps.Keys(v.sweep())) }

// awaitNotice reads the feed until it has a notice of the origin that isWanted.
func (v *visitor) awaitNotice(origin string, isWanted func(couchflow.OriginNotice) bool) {
	v.t.Helper()
	require.NoError(v.t, v.until(func(page couchflow.Page) bool {
		return slices.ContainsFunc(page.Origins, func(n couchflow.OriginNotice) bool { return n.Origin == origin && isWanted(n) })
	}))
}

// awaitLive waits for a notice that makes a pipeline read the origin before others.
func (v *visitor) awaitLive(origin string) {
	v.t.Helper()
	v.awaitNotice(origin, func(n couchflow.OriginNotice) bool { return n.IsLive && !v.isCurrent(n) })
}

// isCurrent reports whether a pipeline would leave the origin unread.
func (v *visitor) isCurrent(n couchflow.OriginNotice) bool {
	return n.Mark != couchflow.OriginMark{} && n.Mark == v.last[n.Origin].Mark
}

func (v *visitor) sourceOf(origin string) *couch.Source {
	source, err := v.source.SourceOf(origin)
	require.NoError(v.t, err)
	return source.(*couch.Source)
}

// tryVisit reads an origin from its last position until it has caught up.
func (v *visitor) tryVisit(origin string) (changes []couchflow.Change, err error) {
	ctx, source, last := v.t.Context(), v.sourceOf(origin), v.last[origin]
	if _, err := source.Identify(ctx); err != nil {
		return nil, err
	}
	feed, err := source.Open(ctx, couchflow.OpenRequest{Position: last.Position, Fingerprint: last.Fingerprint, Unmatched: true, FirstLoad: last.Position == ""})
	if err != nil {
		return nil, err
	}
	defer func() { require.NoError(v.t, feed.Close()) }()
	for {
		page, err := feed.Next(ctx)
		if err != nil {
			return nil, err
		}
		changes = append(changes, page.Changes...)
		v.last[origin] = page
		if page.CaughtUp {
			return changes, nil
		}
	}
}

func (v *visitor) visit(origin string) []couchflow.Change {
	v.t.Helper()
	changes, err := v.tryVisit(origin)
	require.NoError(v.t, err)
	return changes
}

// A requestLog counts the requests that pass a proxy, by their paths.
type requestLog struct {
	mu     sync.Mutex
	counts map[string]int
}

func logRequests(t *testing.T, address string) (string, *requestLog) {
	log := &requestLog{counts: map[string]int{}}
	return testenv.Proxy(t, address, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		log.mu.Lock()
		log.counts[r.Method+" "+r.URL.Path]++
		log.mu.Unlock()
		server.ServeHTTP(w, r)
	}), log
}

// take returns the counts, and starts again.
func (l *requestLog) take() map[string]int {
	l.mu.Lock()
	defer l.mu.Unlock()
	counts := l.counts
	l.counts = map[string]int{}
	return counts
}

func TestMultiConfigIsChecked(t *testing.T) {
	const server = "http://127.0.0.1:5984"
	databases := func(entries ...string) couch.MultiConfig {
		return couch.MultiConfig{Config: couch.Config{URL: server}, Databases: entries}
	}
	with := func(cfg couch.Config, collections ...string) couch.MultiConfig {
		cfg.URL = server
		return couch.MultiConfig{Config: cfg, Databases: []string{"a"}, Collections: collections}
	}
	for want, cfg := range map[string]couch.MultiConfig{
		"Databases: needs a name":                 databases(),
		`Databases: "" is neither`:                databases(""),
		`Databases: "user-[0-9" is neither`:       databases("user-[0-9"),
		`Databases: "user-.*" is neither`:         databases("user-.*"),
		`Databases: "a,b" is neither`:             databases("a,b"),
		`Collections: "a.b.c" is neither`:         with(couch.Config{}, "a.b.c"),
		"Since: cannot be set":                    with(couch.Config{Since: "now"}),
		"Origin: cannot be set":                   with(couch.Config{Origin: "o"}),
		"Database: cannot be combined":            with(couch.Config{Database: "b"}),
		"Collection: cannot be set":               with(couch.Config{Collection: "c"}),
		"Collections: CouchDB has no collections": with(couch.Config{Server: couch.CouchDB}, "*"),
		"Session: a session of Sync Gateway":      with(couch.Config{Server: couch.SyncGateway, Session: true, Username: "u"}),
		"URL: names no database":                  {Config: couch.Config{URL: server}, Collections: []string{"*"}},
	} {
		_, err := couch.NewMulti(cfg)
		require.ErrorContains(t, err, want)
	}
}

func TestPatternsAndNamesSelectDatabases(t *testing.T) {
	t.Parallel()
	testenv.EachCouch(t, func(t *testing.T, db *testenv.Couch) {
		for _, suffix := range []string{"-a", "-b/c+d$(e)", "-f/_users", "x"} {
			sibling(t, db, suffix).Put("org.couchdb.user:u", `"type":"user","name":"u","roles":[],"derived_key":"5ec4e7"`)
		}
		for _, tt := range []struct{ entries, want []string }{
			{[]string{"-*"}, []string{"-a", "-b/c+d$(e)"}},
			{[]string{"*", "-?", "x"}, []string{"", "-a", "-b/c+d$(e)", "x"}},
			{[]string{"-[b-z]*(e)", "-f/_users"}, []string{"-b/c+d$(e)", "-f/_users"}},
			{[]string{"*/_users"}, []string{"-f/_users"}},
		} {
			prefixed := func(suffixes []string) (names []string) {
				for _, suffix := range suffixes {
					names = append(names, db.Name+suffix)
				}
				return names
			}
			v := newVisitor(t, manyOf(db.URL, prefixed(tt.entries)...))
			require.Equal(t, prefixed(tt.want), v.origins())
			require.Empty(t, v.warnings)
			require.NoError(t, v.source.Check(t.Context()))
			for _, origin := range prefixed(tt.want) {
				changes := v.visit(origin)
				require.Equal(t, origin == db.Name, len(changes) == 0)
				for _, c := range changes {
					require.Equal(t, origin, c.Origin)
					require.Equal(t, !strings.HasSuffix(origin, "/_users"), strings.Contains(string(c.Doc), "5ec4e7"))
				}
			}
			for _, other := range []string{"other", "_users", db.Name + "-a.s.c", ""} {
				_, err := v.source.SourceOf(other)
				require.ErrorContains(t, err, "does not select")
			}
		}
	})
}

func TestSweepPagesThroughManyDatabases(t *testing.T) {
	t.Parallel()
	db, server := testenv.FakeCouchOf(t, couchtest.Config{})
	for i := range 2500 {
		server.DB(fmt.Sprintf("user-%d", i))
		server.DB(fmt.Sprintf("other-%d", i))
	}
	server.DB("_users")
	address, log := logRequests(t, db.URL)
	cfg := manyOf(address, "user-*")
	cfg.PollInterval = time.Hour
	require.Len(t, newVisitor(t, cfg).sweep(), 2500)
	require.Equal(t, map[string]int{"GET /": 1, "GET /_db_updates": 1, "GET /_all_dbs": 4, "POST /_dbs_info": 26}, log.take())
	require.Len(t, newVisitor(t, manyOf(db.URL, "*")).sweep(), 5001)
}

func TestWhatIsNotFoundIsAWarning(t *testing.T) {
	t.Parallel()
	testenv.EachCouch(t, func(t *testing.T, db *testenv.Couch) {
		v := newVisitor(t, manyOf(db.URL, db.Name, db.Name+"-typo", db.Name+"-user-*"))
		require.Equal(t, []string{db.Name}, v.origins())
		require.Equal(t, []string{"the server has nothing named " + db.Name + "-typo", "no database matches " + db.Name + "-user-*"}, v.warnings)
		require.ErrorContains(t, v.source.Check(t.Context()), db.Name+"-typo/: 404")

		sibling(t, db, "-typo")
		sibling(t, db, "-user-1")
		require.NoError(t, v.until(func(page couchflow.Page) bool { return len(page.Warnings) == 0 }))
		require.NoError(t, v.source.Check(t.Context()))

		withDatabase := couch.MultiConfig{Config: couch.Config{URL: db.URL}, Databases: []string{"*"}}
		require.ErrorContains(t, newMulti(t, withDatabase).Check(t.Context()), "the URL must not name a database")
	})
}

// eachMember runs a test with an account that is no admin, and may read db but not the forbidden database.
func eachMember(t *testing.T, test func(t *testing.T, address string, db, forbidden *testenv.Couch)) {
	t.Run("couchtest", func(t *testing.T) {
		db, server := testenv.FakeCouchOf(t, couchtest.Config{})
		forbidden := sibling(t, db, "-forbidden")
		server.DB(forbidden.Name).Forbid()
		server.Inject(couchtest.NotAdmin)
		test(t, db.URL, db, forbidden)
	})
	t.Run("CouchDB", func(t *testing.T) {
		db := testenv.RealCouch(t)
		test(t, db.AddMember(), db, sibling(t, db, "-forbidden"))
	})
}

func TestPlainNamesNeedNoAdmin(t *testing.T) {
	t.Parallel()
	eachMember(t, func(t *testing.T, address string, db, forbidden *testenv.Couch) {
		address, log := logRequests(t, address)
		cfg := manyOf(address, db.Name, forbidden.Name)
		cfg.Session = true
		v := newVisitor(t, cfg)
		require.Equal(t, []string{db.Name, forbidden.Name}, v.origins())
		v.visit(db.Name)
		db.Put("a", `"n":1`)
		v.awaitLive(db.Name)
		require.Len(t, v.visit(db.Name), 1)
		_, err := v.tryVisit(forbidden.Name)
		require.ErrorIs(t, err, couchflow.ErrSourceMissing)
		require.NotErrorIs(t, err, couchflow.ErrOriginDeleted)
		require.ErrorContains(t, v.source.Check(t.Context()), "let the account read that database")
		require.Equal(t, 1, log.take()["POST /_session"], "logins")

		v = newVisitor(t, manyOf(address, db.Name, db.Name+"-typo"))
		require.Equal(t, []string{db.Name}, v.origins())
		require.Equal(t, []string{"the server has nothing named " + db.Name + "-typo"}, v.warnings)

		_, err = newVisitor(t, manyOf(address, db.Name+"*")).trySweep()
		require.ErrorContains(t, err, "admin; a pattern in Databases needs a server admin")
		require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))
	})
}

func TestLoginOfManyOrigins(t *testing.T) {
	t.Parallel()
	db, server := testenv.FakeCouchOf(t, couchtest.Config{})
	address, log := logRequests(t, db.URL)
	t.Run("a wrong password is tried once", func(t *testing.T) {
		cfg := manyOf(address, "a", "b", "c")
		cfg.Password = "wrong"
		_, err := newVisitor(t, cfg).trySweep()
		require.ErrorContains(t, err, "401")
		require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))
		require.Equal(t, map[string]int{"GET /": 1, "GET /_db_updates": 1}, log.take())
	})
	t.Run("a session that has expired is renewed", func(t *testing.T) {
		cfg := manyOf(address, db.Name)
		cfg.Session = true
		v := newVisitor(t, cfg)
		v.visit(db.Name)
		server.ExpireLogins()
		v.visit(db.Name)
		require.Equal(t, 2, log.take()["POST /_session"])
	})
}

func TestMarksAreEqualOnlyWithNothingToRead(t *testing.T) {
	t.Parallel()
	for name, filter := range map[string]couch.Config{
		"no filter": {},
		"selector":  {Selector: []byte(`{"even":true}`)},
		"ids":       {DocIDs: []string{"a"}},
	} {
		t.Run(name, func(t *testing.T) {
			testenv.EachShardedCouch(t, func(t *testing.T, db *testenv.Couch) {
				filter.URL = serverOf(db.URL)
				v := newVisitor(t, couch.MultiConfig{Config: filter, Databases: []string{db.Name}})
				for _, step := range []func(){
					func() {},
					func() { db.Put("a", `"even":true`) },
					func() { fillHalfEven(db, "doc", 60) },
					func() { db.Put("b", `"even":false`) },
					func() { db.Put("_design/d", `"n":1`) },
					func() { purge(db, "b") },
					func() { db.Delete("a") },
				} {
					step()
					require.False(t, v.isCurrent(v.sweep()[db.Name]))
					v.visit(db.Name)
					require.Equal(t, v.sweep()[db.Name].Mark, v.last[db.Name].Mark)
				}
			})
		})
	}
}

func TestMarkChangesWithTheDatabaseAndTheFilter(t *testing.T) {
	t.Parallel()
	testenv.EachCouch(t, func(t *testing.T, db *testenv.Couch) {
		cfg := manyOf(db.URL, db.Name)
		markNow := func() couchflow.OriginMark { return newVisitor(t, cfg).sweep()[db.Name].Mark }
		db.Put("a", `"n":1`)
		first := markNow()
		require.Equal(t, first, markNow())
		db.Recreate()
		db.Put("a", `"n":1`)
		recreated := markNow()
		require.Equal(t, first.Updates, recreated.Updates)
		require.NotEqual(t, first, recreated)
		cfg.IncludeDesignDocs = true
		require.NotEqual(t, recreated, markNow())
	})
}

func TestVisitMakesFourRequestsAndNeverWaits(t *testing.T) {
	t.Parallel()
	testenv.EachCouch(t, func(t *testing.T, db *testenv.Couch) {
		var requests atomic.Int32
		address := testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
			requests.Add(1)
			assert.False(t, isWait(r))
			server.ServeHTTP(w, r)
		})
		v := newVisitor(t, manyOf(address, db.Name))
		db.Put("a", `"n":1`)
		v.visit(db.Name)
		db.Put("b", `"n":1`)
		requests.Store(0)
		require.Len(t, v.visit(db.Name), 1)
		require.EqualValues(t, 4, requests.Load())
	})
}

func TestOnlyTheServerSaysThatAnOriginIsDeleted(t *testing.T) {
	t.Parallel()
	testenv.EachCouch(t, func(t *testing.T, db *testenv.Couch) {
		var hasNoBackend atomic.Bool
		address := testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
			if hasNoBackend.Load() {
				server = http.NotFoundHandler()
			}
			server.ServeHTTP(w, r)
		})
		v := newVisitor(t, manyOf(address, db.Name+"*"))
		db.Put("a", `"n":1`)
		v.visit(db.Name)

		hasNoBackend.Store(true)
		_, err := v.tryVisit(db.Name)
		require.ErrorIs(t, err, couchflow.ErrNotSource)
		require.NotErrorIs(t, err, couchflow.ErrOriginDeleted)
		_, err = v.trySweep()
		require.ErrorIs(t, err, couchflow.ErrNotSource)
		hasNoBackend.Store(false)

		db.Must(http.MethodDelete, "", "")
		require.Empty(t, v.sweep())
		_, err = v.tryVisit(db.Name)
		require.ErrorIs(t, err, couchflow.ErrOriginDeleted)
		require.NotErrorIs(t, newSource(t, couch.Config{URL: db.URL}).Check(t.Context()), couchflow.ErrOriginDeleted)

		db.Must(http.MethodPut, "", "")
		db.Put("b", `"n":1`)
		_, err = v.tryVisit(db.Name)
		require.ErrorIs(t, err, couchflow.ErrSourceReset)
	})
}

func TestOneFaultHidesNoDatabase(t *testing.T) {
	t.Parallel()
	db, server := testenv.FakeCouchOf(t, couchtest.Config{})
	for _, name := range []string{"u1", "u2", "u3"} {
		server.DB(name)
	}
	hasMark := func(cfg couch.MultiConfig) map[string]bool {
		found := map[string]bool{}
		for origin, notice := range newVisitor(t, cfg).sweep() {
			found[origin] = notice.Mark != couchflow.OriginMark{}
		}
		return found
	}
	cutShort := func(path string) string {
		return testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
			if r.URL.Path != path {
				server.ServeHTTP(w, r)
				return
			}
			reply := testenv.Answer(server, r)
			_, _ = w.Write(reply[:len(reply)/2])
		})
	}
	t.Run("a broken database is named without a mark", func(t *testing.T) {
		defer server.DB("u2").Break()()
		require.Equal(t, map[string]bool{"u1": true, "u2": false, "u3": true}, hasMark(manyOf(db.URL, "u*")))
	})
	t.Run("descriptions that are cut short are asked for singly", func(t *testing.T) {
		require.Equal(t, map[string]bool{"u1": true, "u2": true, "u3": true}, hasMark(manyOf(cutShort("/_dbs_info"), "u*")))
	})
	t.Run("a list that is cut short ends no sweep", func(t *testing.T) {
		_, err := newVisitor(t, manyOf(cutShort("/_all_dbs"), "u*")).trySweep()
		require.ErrorContains(t, err, "the list is incomplete")
		require.Equal(t, couchflow.ClassTransient, couchflow.ClassOf(err))
	})
	t.Run("a server that fails is no fault of its databases", func(t *testing.T) {
		cfg := manyOf(db.URL, "u1", "u2")
		cfg.Server = couch.CouchDB
		defer server.Inject(couchtest.NodeDown)()
		_, err := newVisitor(t, cfg).trySweep()
		require.ErrorContains(t, err, "412")
	})
}

func TestRequestsThatHangHoldUpNoOrigin(t *testing.T) {
	t.Parallel()
	db := testenv.FakeCouch(t)
	var hanging atomic.Int32
	address := testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if r.URL.Path != "/stuck/" {
			server.ServeHTTP(w, r)
			return
		}
		hanging.Add(1)
		<-r.Context().Done()
	})
	cfg := manyOf(address, db.Name, "stuck")
	cfg.Heartbeat = time.Hour
	v := newVisitor(t, cfg)
	ctx, cancel := context.WithCancel(t.Context())
	var readers sync.WaitGroup
	defer readers.Wait()
	defer cancel()
	const count = 12
	for range count {
		stuck := v.sourceOf("stuck")
		readers.Go(func() { assert.Error(t, stuck.Check(ctx)) })
	}
	testenv.Eventually(t, "all requests hang", func() bool { return hanging.Load() == count })
	db.Put("a", `"n":1`)
	require.Len(t, v.visit(db.Name), 1)
}

func TestOriginsShareAFewConnections(t *testing.T) {
	t.Parallel()
	_, server := testenv.FakeCouchOf(t, couchtest.Config{})
	revs := map[string]string{}
	for i := range 300 {
		name := fmt.Sprintf("user-%d", i)
		_, err := server.DB(name).Put("a", "{}")
		require.NoError(t, err)
		revs[name], err = server.DB(name).Attach("a", "f", "image/png", strings.NewReader("file"), 4)
		require.NoError(t, err)
	}
	var accepted, closed, files atomic.Int32
	target, err := url.Parse(server.URL())
	require.NoError(t, err)
	backend := &http.Transport{MaxIdleConnsPerHost: 100}
	defer backend.CloseIdleConnections()
	front := httptest.NewUnstartedServer(&httputil.ReverseProxy{Transport: backend, Rewrite: func(r *httputil.ProxyRequest) { r.SetURL(target) }})
	front.Config.ConnState = func(_ net.Conn, state http.ConnState) {
		if state == http.StateNew {
			accepted.Add(1)
		}
		if state == http.StateClosed {
			closed.Add(1)
		}
	}
	front.Start()
	defer front.Close()
	cfg := manyOf(front.URL+"/", "user-*")
	cfg.Username = "admin"
	cfg.Password = "secret"
	v := newVisitor(t, cfg)
	defer v.close()
	var readers sync.WaitGroup
	for origin := range v.sweep() {
		source := v.sourceOf(origin)
		readers.Go(func() {
			query := attachsource.Query{ID: "a", Rev: revs[origin], Names: []string{"f"}}
			assert.NoError(t, source.ReadAttachments(t.Context(), query, func(file attachsource.Content) error {
				files.Add(1)
				_, err := io.Copy(io.Discard, file.Body)
				return err
			}))
			assert.NoError(t, source.Check(t.Context()))
		})
	}
	readers.Wait()
	require.EqualValues(t, 300, files.Load())
	require.LessOrEqual(t, accepted.Load()-closed.Load(), int32(20), "open connections")
	require.Less(t, accepted.Load(), int32(150), "connections for over 1,000 requests")
}
