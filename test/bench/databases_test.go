package testbench_test

import (
	"bytes"
	"context"
	"database/sql"
	"fmt"
	"net/http"
	"os/exec"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"
	"golang.org/x/sync/errgroup"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testserver"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/internal/testutil/testworker"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

const (
	ordersPerDatabase = 5
	// liveWrites databases get a write each while the job runs, and newDatabases are created.
	liveWrites, newDatabases = 20, 5
	maxConnections           = 20
)

// databasesConfig leaves every setting at its default, and keeps the state on the sink's server.
const databasesConfig = `{
	"state": {"url": %[2]q},
	"pipelines": [{"name": "users", "gateway": {"url": %[1]q, "databases": ["userdb-*"]},
		"output": {"mode": "postgres", "url": %[2]q, "key_by_origin": true}}]
}`

// databaseSizes are the sizes of the workloads of many databases.
type databaseSizes struct {
	forConnections, real, fake int
	// idle is how long the requests of an idle job are counted.
	idle time.Duration
}

// databaseConnections fails, unlike the other workloads, if its goal is missed: a count does not depend on the machine.
func (s *suite) databaseConnections(t testing.TB) {
	server := newUserDatabases(t, testenv.Private(t, testserver.CouchDB).URL, s.databases.forConnections)
	server.announceWrites()
	job := newDatabasesJob(t, server)
	job.load()
	job.liveDelays()
	job.stop()
	for name, link := range map[string]*testenv.Link{"CouchDB": job.couch, "PostgreSQL": job.postgres} {
		s.report.atMost(fmt.Sprintf("%d databases: most connections to %s", s.databases.forConnections, name), float64(link.Peak()), maxConnections)
		require.LessOrEqual(t, link.Peak(), maxConnections, name)
	}
}

func (s *suite) databasesOnCouchDB(t testing.TB) {
	server := newUserDatabases(t, testenv.Private(t, testserver.CouchDB).URL, s.databases.real)
	s.measureDatabases(t, "CouchDB without `_global_changes`", server)
	server.announceWrites()
	s.measureDatabases(t, "CouchDB", server)
}

// databasesOnFake runs the server in this process, so that its memory is not the worker's.
func (s *suite) databasesOnFake(t testing.TB) {
	fake := couchtest.NewServer(couchtest.Config{})
	t.Cleanup(fake.Close)
	server := newUserDatabases(t, fake.URL(), s.databases.fake)
	server.announceWrites()
	s.measureDatabases(t, "`couchtest`", server)
}

func (s *suite) measureDatabases(t testing.TB, kind string, server *userDatabases) {
	count, docs := len(server.names), server.docs
	job := newDatabasesJob(t, server)
	load := job.load().Seconds()
	newestBefore := testsql.Value[int64](t, job.db, "SELECT max(xmin::text::bigint) FROM couchflow_origins")
	toOld, toNew := job.liveDelays()
	idle := job.idleRequests(s.databases.idle)
	rewritten := testsql.Value[int](t, job.db, "SELECT count(*) FROM couchflow_origins WHERE xmin::text::bigint > $1", newestBefore)
	peakMiB := job.stop()
	restart := job.restart().Seconds()
	peakMiB = max(peakMiB, job.stop())
	job.requireEqual()

	s.report.databases = append(s.report.databases, fmt.Sprintf(
		"| %d on %s | %.1f s, %.0f databases and %.0f documents a second | %.2f, %.2f | %.2f, %.2f | %.1f | %.1f | %.1f | %d, %d | %.0f |\n",
		count, kind, load, float64(count)/load, float64(docs)/load, median(toOld), slices.Max(toOld), median(toNew), slices.Max(toNew),
		idle, job.checkpointMilliseconds(), restart, job.couch.Peak(), job.postgres.Peak(), peakMiB))
	name := fmt.Sprintf("%d databases on %s: ", count, kind)
	s.report.atMost(name+"peak MiB", peakMiB, 256)
	s.report.atMost(name+"positions rewritten for each database that moved", float64(rewritten)/float64(len(toOld)+len(toNew)), 1)
}

// userDatabases is a server with a database for each user.
type userDatabases struct {
	t      testing.TB
	url    string
	client *http.Client
	orders []string
	names  []string
	// loaded counts the databases that have the orders, and docs the documents of all the databases.
	loaded, docs int
}

func newUserDatabases(t testing.TB, url string, count int) *userDatabases {
	u := &userDatabases{t: t, url: url, orders: testenv.Orders(ordersPerDatabase)}
	u.client = &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 8}}
	t.Cleanup(u.client.CloseIdleConnections)
	group, ctx := errgroup.WithContext(t.Context())
	group.SetLimit(8)
	for range count {
		name := u.nextName()
		group.Go(func() error { return u.create(ctx, name, u.orders...) })
	}
	require.NoError(t, group.Wait())
	u.loaded, u.docs = count, count*ordersPerDatabase
	return u
}

func (u *userDatabases) nextName() string {
	name := fmt.Sprintf("userdb-%x", fmt.Sprintf("user%06d", len(u.names)))
	u.names = append(u.names, name)
	return name
}

func (u *userDatabases) create(ctx context.Context, name string, docs ...string) error {
	if err := call(ctx, u.client, http.MethodPut, u.url+"/"+name, "", new(any)); err != nil || len(docs) == 0 {
		return err
	}
	return call(ctx, u.client, http.MethodPost, u.url+"/"+name+"/_bulk_docs", `{"docs":[`+strings.Join(docs, ",")+"]}", new(any))
}

// announceWrites turns on _db_updates.
func (u *userDatabases) announceWrites() {
	require.NoError(u.t, u.create(u.t.Context(), "_global_changes"))
}

// write adds a document to a database, and returns its id.
func (u *userDatabases) write(name string) (id string) {
	u.docs++
	id = fmt.Sprint("live-", u.docs)
	require.NoError(u.t, call(u.t.Context(), u.client, http.MethodPut, u.url+"/"+name+"/"+id, "{}", new(any)))
	return id
}

// A databasesJob is a process of "couchflow run" that copies userDatabases, through links that count its connections.
type databasesJob struct {
	t               testing.TB
	server          *userDatabases
	program, dir    string
	db              *sql.DB
	couch, postgres *testenv.Link
	requests        atomic.Int64
	cmd             *exec.Cmd
	worker          *testworker.Process
}

func newDatabasesJob(t testing.TB, server *userDatabases) *databasesJob {
	address := testsql.Postgres(t)
	j := &databasesJob{t: t, server: server, program: testenv.Build(t, "../../cmd/couchflow"), dir: t.TempDir(), db: testsql.OpenPostgres(t, address)}
	flushPostgres(t, j.db)
	var source, sink string
	j.couch, source = testenv.Through(t, server.url)
	j.postgres, sink = testenv.Through(t, address)
	countRequests := func(chunk []byte) {
		if bytes.HasPrefix(chunk, []byte("HTTP/1.1 ")) {
			j.requests.Add(1)
		}
	}
	j.couch.StallAt.Store(&countRequests)
	testworker.WriteConfig(t, j.dir, fmt.Sprintf(databasesConfig, source, sink))
	return j
}

func (j *databasesJob) start() {
	j.cmd = exec.CommandContext(j.t.Context(), j.program, "run", "--config", "config.json", "--listen", "127.0.0.1:0")
	j.worker = testworker.Start(j.t, j.dir, j.cmd)
}

func (j *databasesJob) stop() (peakMiB float64) {
	peakMiB = testenv.PeakMiB(j.t, j.cmd.Process.Pid)
	j.worker.Signal(syscall.SIGTERM)
	require.Zero(j.t, j.worker.Wait())
	return peakMiB
}

// await is more patient than testenv.Eventually.
func (j *databasesJob) await(what string, interval time.Duration, condition func() bool) {
	deadline := time.Now().Add(10 * time.Minute)
	for tick := time.Tick(interval); !condition(); <-tick {
		require.True(j.t, time.Now().Before(deadline), "timed out waiting until %s", what)
	}
}

// awaitCurrent waits until the job's status says that every database is done.
func (j *databasesJob) awaitCurrent() {
	api := j.worker.API()
	interval := max(200*time.Millisecond, time.Duration(len(j.server.names))*20*time.Microsecond) // Each answer counts all the positions.
	j.await("every database is current", interval, func() bool {
		state := api.OK("GET /api/jobs/users/state")
		require.NotEqual(j.t, "error", state.Get("status").Str, "%s", state)
		return state.Get("phase").Str == "following" && state.Get("origins.current").Int() == int64(len(j.server.names))
	})
}

// load starts the worker, and returns the time until it has copied everything.
func (j *databasesJob) load() time.Duration {
	began := time.Now()
	j.start()
	j.awaitCurrent()
	elapsed := time.Since(began)
	require.Equal(j.t, j.server.docs, testsql.Value[int](j.t, j.db, "SELECT count(*) FROM documents"))
	j.await("every position is saved", 200*time.Millisecond, func() bool {
		return testsql.Value[int](j.t, j.db, "SELECT count(*) FROM couchflow_origins WHERE state = 'current'") == len(j.server.names)
	})
	return elapsed
}

func (j *databasesJob) hasRow(origin, id string) bool {
	return testsql.Value[bool](j.t, j.db, "SELECT EXISTS (SELECT FROM documents WHERE origin = $1 AND id = $2)", origin, id)
}

// liveDelays makes a write every 200 ms. It returns the seconds from each until its row exists, for
// databases that are spread over the job's, and for new ones.
func (j *databasesJob) liveDelays() (toOld, toNew []float64) {
	type write struct {
		origin, id string
		began      time.Time
		delays     *[]float64
	}
	var waiting []write
	poll := func() bool {
		waiting = slices.DeleteFunc(waiting, func(w write) bool {
			hasArrived := j.hasRow(w.origin, w.id)
			if hasArrived {
				*w.delays = append(*w.delays, time.Since(w.began).Seconds())
			}
			return hasArrived
		})
		return len(waiting) == 0
	}
	old := slices.Clone(j.server.names)
	for i := range liveWrites + newDatabases {
		w := write{began: time.Now(), delays: &toOld}
		if i < liveWrites {
			w.origin = old[i*len(old)/liveWrites]
		} else {
			w.origin, w.delays = j.server.nextName(), &toNew
			require.NoError(j.t, j.server.create(j.t.Context(), w.origin))
		}
		w.id = j.server.write(w.origin)
		waiting = append(waiting, w)
		j.await("the next write is due", 20*time.Millisecond, func() bool {
			poll()
			return time.Since(w.began) > 200*time.Millisecond
		})
	}
	j.await("every live write has arrived", 20*time.Millisecond, poll)
	return toOld, toNew
}

// idleRequests returns the requests a second that the source answers while nobody writes.
func (j *databasesJob) idleRequests(window time.Duration) float64 {
	j.awaitCurrent()
	before := j.requests.Load()
	<-time.After(window)
	return float64(j.requests.Load()-before) / window.Seconds()
}

// restart starts the stopped worker, and returns the time until it has a write that it missed, to the last database.
func (j *databasesJob) restart() time.Duration {
	last := j.server.names[len(j.server.names)-1]
	id := j.server.write(last)
	began := time.Now()
	j.start()
	j.await("the missed write has arrived", 20*time.Millisecond, func() bool { return j.hasRow(last, id) })
	j.awaitCurrent()
	return time.Since(began)
}

// checkpointMilliseconds returns the median time of saving ten of the stopped job's positions again.
func (j *databasesJob) checkpointMilliseconds() float64 {
	ctx, store := j.t.Context(), checkpoint.NewSQL(j.db)
	own, err := store.Load(ctx, "users")
	require.NoError(j.t, err)
	moved, err := store.ListOrigins(ctx, couchflow.OriginQuery{Job: "users", Limit: 10})
	require.NoError(j.t, err)
	require.Len(j.t, moved, 10)
	var milliseconds []float64
	for range 21 {
		began := time.Now()
		require.NoError(j.t, store.SaveWithOrigins(ctx, own, moved))
		milliseconds = append(milliseconds, time.Since(began).Seconds()*1000)
	}
	return median(milliseconds)
}

// requireEqual requires each order, unchanged, once for each database that was loaded, and a row for each other write.
func (j *databasesJob) requireEqual() {
	require.Equal(j.t, j.server.docs, testsql.Value[int](j.t, j.db, "SELECT count(*) FROM documents"))
	for _, order := range j.server.orders {
		const query = "SELECT count(DISTINCT origin) FROM documents WHERE id = $1 AND doc - '_rev' = $2::text::jsonb"
		require.Equal(j.t, j.server.loaded, testsql.Value[int](j.t, j.db, query, gjson.Get(order, "_id").Str, order))
	}
}
