package jobs_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"net/http"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/engine/layout"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/jobs"
	"github.com/couchflow/couchflow/source/couch"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

// tenants is enough databases to give some to each of two or three parts.
const tenants = 12

// A fleet is the processes of a job named "job", which copies many databases to one table.
type fleet struct {
	t           *testing.T
	state       string
	server      *couchtest.Server
	destination string
	rows        *sql.DB
	processes   []*rig
	written     atomic.Int64
}

// newFleet has two documents in each database, and no process yet.
func newFleet(t *testing.T) *fleet {
	f := &fleet{t: t, state: testsql.Postgres(t), server: couchtest.NewServer(couchtest.Config{}), destination: testsql.Postgres(t)}
	t.Cleanup(f.server.Close)
	f.server.DB("_global_changes")
	f.rows = testsql.OpenPostgres(t, f.destination)
	f.putEverywhere("first")
	f.putEverywhere("second")
	return f
}

func tenant(i int) string { return fmt.Sprint("tenant-", i%tenants) }

// tenantIn returns a database of one part.
func tenantIn(index, count int) string {
	for i := range tenants {
		if couchflow.PartOf(tenant(i), count) == index {
			return tenant(i)
		}
	}
	panic("the part has no database")
}

func (f *fleet) put(database, id string) {
	if _, err := f.server.DB(database).Put(id, `{"n":1}`); err != nil {
		f.t.Error(err)
	}
	f.written.Add(1)
}

func (f *fleet) putEverywhere(id string) {
	for i := range tenants {
		f.put(tenant(i), id)
	}
}

func (f *fleet) gateway(parts int) string {
	return fmt.Sprintf(`{"url":%q,"databases":["tenant-*"],"parts":%d}`, f.server.URL(), parts)
}

func (f *fleet) output() string {
	return fmt.Sprintf(`{"mode":"postgres","url":%q,"create_tables":true,"key_by_origin":true,"data_error_action":"dlq"}`, f.destination)
}

func (f *fleet) config(parts int) string {
	return fmt.Sprintf(`{"name":"job","gateway":%s,"output":%s}`, f.gateway(parts), f.output())
}

// process returns a process with no job, which reaches the state at the given address.
func (f *fleet) process(state string) *rig {
	r := newRig(f.t)
	r.state = state
	r.cfg.Lease = 8 * time.Second // A part that loses its lease on a busy machine would read changes again.
	r.open()
	f.processes = append(f.processes, r)
	f.t.Cleanup(func() {
		if f.t.Failed() {
			f.t.Log(r.logs.String())
		}
	})
	return r
}

func (f *fleet) configured(parts int) *rig {
	r := f.process(f.state)
	r.apply(f.config(parts))
	return r
}

// awaitParts waits until the job follows its feeds in that many parts, on that many replicas.
func (f *fleet) awaitParts(r *rig, parts, replicas int) {
	f.t.Helper()
	r.api.Await("job", "phase", "following")
	testenv.Eventually(f.t, fmt.Sprint("the job has changed over to ", parts, " parts"), func() bool {
		return r.api.OK("GET /api/jobs/job/checkpoint").Get("position").Str == layout.Position(parts) && f.leases() == parts
	})
	r.api.Await("job", "[phase,replicas.#,warnings]", fmt.Sprintf(`["following",%d,[]]`, replicas))
}

func (f *fleet) leases() int {
	db := f.processes[len(f.processes)-1].cfg.DB
	return testsql.Value[int](f.t, db, "SELECT count(*) FROM couchflow_leases WHERE ends_at > now()")
}

func (f *fleet) awaitRows() {
	f.t.Helper()
	want := f.written.Load()
	testenv.Eventually(f.t, fmt.Sprint("the table has ", want, " rows"), func() bool {
		var count int64
		return f.rows.QueryRowContext(f.t.Context(), "SELECT count(*) FROM documents").Scan(&count) == nil && count >= want
	})
}

var changesRead = regexp.MustCompile(`(?m)^changes_worker_source_changes_total\{.*\} (\d+)$`)

// read returns the number of changes that all the processes have ever read.
func (f *fleet) read() (sum int64) {
	for _, r := range f.processes {
		for _, match := range changesRead.FindAllStringSubmatch(r.scrape(), -1) {
			count, err := strconv.ParseInt(match[1], 10, 64)
			require.NoError(f.t, err)
			sum += count
		}
	}
	return sum
}

func (f *fleet) requireEachChangeReadOnce() {
	f.t.Helper()
	f.awaitRows()
	require.Equal(f.t, f.written.Load(), f.read())
}

// keepWriting writes new documents to all the databases until stop is called.
func (f *fleet) keepWriting() (stop func()) {
	ctx, cancel := context.WithCancel(f.t.Context())
	var writer sync.WaitGroup
	writer.Go(func() {
		ticks := time.Tick(10 * time.Millisecond)
		for i := 0; ctx.Err() == nil; i++ {
			f.put(tenant(i), fmt.Sprint("live", f.written.Load()))
			<-ticks
		}
	})
	stop = func() {
		cancel()
		writer.Wait()
	}
	f.t.Cleanup(stop)
	return stop
}

func TestThePartsOfAJobSpreadAndFailOver(t *testing.T) {
	t.Parallel()
	testenv.FullOnly(t)
	f := newFleet(t)
	link, linkedState := testenv.Through(t, f.state)
	doomed := f.process(linkedState)
	doomed.apply(f.config(3))
	f.awaitParts(doomed.run(), 3, 1)
	for index := range 3 {
		require.Contains(t, doomed.scrape(), fmt.Sprintf(`changes_worker_pipeline_up{job_id="job",part="%d",pipeline="job"} 1`, index))
		require.Contains(t, doomed.scrape(), fmt.Sprintf(`changes_worker_job_failed{job_id="job",part="%d",pipeline="job"} 0`, index))
	}
	doomed.api.Await("job", "[counts.written,backlog,origins.current]", "[24,0,12]")

	b := f.configured(3).run()
	c := f.configured(3).run()
	f.awaitParts(c, 3, 3)
	require.Len(t, c.Statuses(), 1)
	testenv.Eventually(t, "the status has the databases of all parts", func() bool {
		status := b.Statuses()[0].Pipeline
		return status.Ready() && *status.Origins == couchflow.OriginSummary{Current: tenants}
	})
	f.requireEachChangeReadOnce()

	restore := link.CutOff()
	defer restore()
	f.putEverywhere("after the death")
	f.awaitParts(b, 3, 2)
	f.awaitRows()

	c.api.OK("POST /api/jobs/job/stop")
	require.Zero(t, f.leases(), "every part has drained by the reply")
	b.api.Await("job", "[status,replicas]", `["stopped",[]]`)
}

func TestAJobSaysWhenAPartRunsNowhere(t *testing.T) {
	t.Parallel()
	f := newFleet(t)
	r := f.configured(3).run()
	f.awaitParts(r, 3, 1)
	r.api.OK("POST /api/jobs/job/stop")
	testsql.Exec(t, r.cfg.DB, "UPDATE couchflow_leases SET ends_at = now() + interval '1 hour' WHERE job_id = 'job@1'")
	r.api.OK("POST /api/jobs/job/start")
	f.put(tenantIn(2, 3), "not held up")
	f.awaitRows()
	state := r.api.Await("job", "[phase,backlog]", `["standby",null]`)
	require.Contains(t, state.Get("warnings").Raw, "no replica runs 1 of the job's 3 parts")

	testsql.Exec(t, r.cfg.DB, "UPDATE couchflow_leases SET ends_at = now() WHERE job_id = 'job@1'")
	f.awaitParts(r, 3, 1)
}

func TestAnEditOfThePartsLosesAndRereadsNothing(t *testing.T) {
	t.Parallel()
	f := newFleet(t)
	a := f.process(f.state).run()
	b := f.process(f.state).run()
	a.api.Call(http.StatusCreated, "POST /api/jobs", fmt.Sprintf(`{"name":"job","inputs":[%s],"outputs":[%s]}`, f.gateway(1), f.output()))
	a.api.OK("POST /api/jobs/job/start")
	stopWriting := f.keepWriting()
	for _, parts := range []int{1, 3, 2, 1, 2} {
		b.api.OK("PUT /api/jobs/job", `{"inputs":[`+f.gateway(parts)+`]}`)
		f.awaitParts(a, parts, min(parts, 2))
		f.awaitRows()
	}
	stopWriting()
	f.requireEachChangeReadOnce()
	require.Empty(t, a.api.OK("GET /api/operations").Get("operations").Array(), "nothing is backfilled or verified")

	a.api.OK("DELETE /api/jobs/job")
	require.Zero(t, f.leases())
	testenv.Eventually(t, "both have forgotten it", func() bool { return len(a.Statuses())+len(b.Statuses()) == 0 })
	require.NotContains(t, a.scrape(), "job_failed")
}

func TestReplicasThatDifferInTheirPartsUseTheLowestNumber(t *testing.T) {
	t.Parallel()
	testenv.FullOnly(t)
	f := newFleet(t)
	a := f.configured(1).run()
	b := f.configured(1).run()
	f.awaitParts(a, 1, 1)
	stopWriting := f.keepWriting()

	// A reload, on one replica after the other.
	a.apply(f.config(3))
	f.awaitParts(a, 1, 1)
	f.awaitRows()
	b.apply(f.config(3))
	f.awaitParts(a, 3, 2)
	f.awaitRows()

	// A rolling deploy.
	c := f.configured(2).run()
	f.awaitParts(c, 2, 2)
	f.awaitRows()
	require.NoError(t, a.stop())
	f.configured(2).run()
	require.NoError(t, b.stop())
	f.awaitParts(c, 2, 2)
	stopWriting()
	f.requireEachChangeReadOnce()
}

func TestCatchUpRunsEveryPartWhateverTheLastCountWas(t *testing.T) {
	t.Parallel()
	f := newFleet(t)
	for round, parts := range []int{3, 1, 2, 4} {
		f.putEverywhere(fmt.Sprint("round", round))
		r := f.configured(parts)
		require.NoError(t, r.Check(t.Context()))
		before := f.read()
		require.NoError(t, r.CatchUp(t.Context()))
		require.Equal(t, f.written.Load(), testsql.Value[int64](t, f.rows, "SELECT count(*) FROM documents"))
		require.Equal(t, f.written.Load(), f.read())
		status := r.Statuses()[0]
		require.Equal(t, jobs.StateStopped, status.State)
		require.Equal(t, f.read()-before, status.Pipeline.Counts.Read)
	}
}

func TestASQLiteStateRunsOnePartAndSaysSo(t *testing.T) {
	t.Parallel()
	f := newFleet(t)
	f.state = filepath.Join(t.TempDir(), "state.db")
	r := f.configured(3)
	results, err := r.CheckEach(t.Context())
	require.NoError(t, err)
	require.Contains(t, strings.Join(results[0].Warnings, "\n"), "runs as one part")
	require.NoError(t, r.CatchUp(t.Context()))
	require.Contains(t, r.logs.String(), "runs as one part")
	f.requireEachChangeReadOnce()
}

func TestAJobFromCodeRunsInParts(t *testing.T) {
	t.Parallel()
	f := newFleet(t)
	source, err := couch.NewMulti(couch.MultiConfig{Config: couch.Config{URL: f.server.URL()}, Databases: []string{"tenant-*"}})
	require.NoError(t, err)
	var delivered atomic.Int64
	var isRefusing atomic.Bool
	sink := couchflow.WithSink(couchflow.SinkFunc(func(_ context.Context, b couchflow.Batch) error {
		if isRefusing.Load() && couchflow.PartOf(b.Changes[0].Origin, 3) == 2 {
			return couchflow.Fatal(errors.New("no room"))
		}
		delivered.Add(int64(len(b.Changes)))
		return nil
	}))
	job := jobs.Job{ID: "job", Parts: 3, Options: []couchflow.Option{couchflow.WithSource(source), sink}}
	r := f.process(f.state)
	require.NoError(t, r.Add(job))
	f.awaitParts(r.run(), 3, 1)

	isRefusing.Store(true)
	f.put(tenantIn(2, 3), "refused")
	require.Contains(t, r.api.Await("job", "status", "error").Get("error.message").Str, "no room")
	f.put(tenantIn(0, 3), "not held up")
	testenv.Eventually(t, "the other parts go on", func() bool { return delivered.Load() == 25 })
	require.NoError(t, r.stop())

	guest := f.process(f.state)
	require.NoError(t, guest.Add(job))
	require.NoError(t, guest.Attend(t.Context(), func(ctx context.Context) error {
		require.Contains(t, guest.serve(ctx, "GET /api/jobs/job/state", "").Body.String(), "no room")
		return nil
	}))

	single, err := couch.New(couch.Config{URL: f.server.DB(tenant(0)).URL()})
	require.NoError(t, err)
	require.ErrorContains(t, r.Add(jobs.Job{ID: "single", Parts: 2, Options: []couchflow.Option{couchflow.WithSource(single), sink}}), "many databases")
	require.ErrorContains(t, r.Add(jobs.Job{ID: "negative", Parts: -1, Options: job.Options}), "number of parts")
}
