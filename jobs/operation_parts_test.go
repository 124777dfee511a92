package jobs_test

import (
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
)

func TestAnOperationVisitsEveryPart(t *testing.T) {
	t.Parallel()
	for _, status := range []string{"running", "stopped"} {
		t.Run(status, func(t *testing.T) {
			t.Parallel()
			f := newFleet(t)
			a := f.configured(3).run()
			b := f.configured(3).run()
			f.awaitParts(b, 3, 2)
			f.awaitRows()
			if status == "stopped" {
				a.api.OK("POST /api/jobs/job/stop")
			}
			testsql.Exec(t, f.rows, "DELETE FROM documents WHERE id = 'first'")

			const counts = "[origins,checked,missing,repaired,unchecked]"
			route := a.begin("verify")
			require.Equal(t, "[12,24,12,0,[]]", a.awaitOperation(route, "succeeded").Get("result."+counts).Raw)
			require.Len(t, a.differences(route), tenants)
			require.Len(t, b.api.OK("GET /api/operations").Get("operations").Array(), 1)
			b.api.Await("job", "last_verification."+counts, "[12,24,12,0,[]]")
			testenv.Eventually(t, "the job has the warnings of the other parts too", func() bool {
				copyStatus, err := a.CopyStatus(t.Context(), "job")
				return err == nil && strings.Contains(strings.Join(copyStatus.Warnings(), "\n"), strconv.Quote(tenantIn(1, 3)))
			})

			origin := fmt.Sprintf(`"origin":%q`, tenantIn(2, 3))
			require.Equal(t, "[2,1]", b.complete("verify", `{"repair":true,`+origin+`}`).Get("[checked,repaired]").Raw)
			require.EqualValues(t, 1, b.complete("backfill", `{"doc_ids":["second"],`+origin+`}`).Get("delivered").Int())
			require.EqualValues(t, 24, b.complete("backfill").Get("delivered").Int())
			f.awaitRows()
			require.EqualValues(t, 1, a.api.OK("POST /api/jobs/job/erase", `{"doc_ids":["first"],`+origin+`}`).Get("rows").Int())
		})
	}
}

func TestAVerificationOutlivesAFailoverAndANewCount(t *testing.T) {
	t.Parallel()
	for name, parts := range map[string]int{"failover": 3, "new count": 2} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFleet(t)
			a := f.configured(3).run()
			f.awaitParts(a, 3, 1)
			f.awaitRows()
			a.api.OK("POST /api/jobs/job/stop")
			testsql.Exec(t, f.rows, "DELETE FROM documents WHERE id = 'first'")
			testsql.Exec(t, a.cfg.DB, "UPDATE couchflow_leases SET ends_at = now() + interval '1 hour' WHERE job_id = 'job@2'")
			a.api.OK("POST /api/jobs/job/start")

			route := a.begin("verify")
			testenv.Eventually(t, "the verification waits for the last part", func() bool {
				return testsql.Value[int](t, a.cfg.DB, `SELECT count(*) FROM couchflow_operations WHERE request LIKE '%"index":2%'`) == 1
			})
			require.NoError(t, a.stop())
			testsql.Exec(t, a.cfg.DB, "UPDATE couchflow_leases SET ends_at = now()")
			b := f.configured(parts).run()
			require.Equal(t, "[12,24,12]", b.awaitOperation(route, "succeeded").Get("result.[origins,checked,missing]").Raw)
			require.Len(t, b.differences(route), tenants)
		})
	}
}

func TestAStoppedJobIsVerifiedUnderANewCountAndRereadsNothing(t *testing.T) {
	t.Parallel()
	f := newFleet(t)
	r := f.configured(2).run()
	f.awaitParts(r, 2, 1)
	f.awaitRows()
	r.api.OK("POST /api/jobs/job/stop")
	testsql.Exec(t, f.rows, "DELETE FROM documents WHERE id = 'first'")
	r.apply(f.config(3))
	require.Equal(t, "[24,12]", r.complete("verify").Get("[checked,missing]").Raw)
	r.api.Await("job", "last_verification.[checked,missing]", "[24,12]")
	require.EqualValues(t, 12, r.complete("verify", `{"repair":true}`).Get("repaired").Int())

	r.api.OK("POST /api/jobs/job/start")
	f.awaitParts(r, 3, 1)
	f.requireEachChangeReadOnce()
	r.apply(f.config(2))
	f.awaitParts(r, 2, 1)
	r.api.Await("job", "last_verification.[checked,repaired]", "[24,12]")

	r.api.OK("POST /api/jobs/job/stop")
	r.api.OK("DELETE /api/jobs/job/checkpoint")
	r.api.Await("job", "last_verification.[checked,repaired]", "[24,12]")
}

func TestDeadLettersAreCountedAndReplayedOverAllParts(t *testing.T) {
	t.Parallel()
	f := newFleet(t)
	a := f.configured(3).run()
	b := f.configured(3).run()
	f.awaitParts(a, 3, 2)
	f.awaitRows()
	awaitDeadLetters := func(want int) {
		t.Helper()
		a.api.Await("job", "dead_letters", strconv.Itoa(want))
		testenv.Eventually(t, "the status has the count", func() bool { return b.Statuses()[0].Pipeline.DeadLetters == want })
	}
	testsql.Exec(t, f.rows, "ALTER TABLE documents ADD CONSTRAINT picky CHECK (id <> 'bad')")
	f.putEverywhere("bad")
	awaitDeadLetters(tenants)
	require.Equal(t, "[0,12]", b.api.OK("POST /api/dlq/replay").Get("[resolved,failed]").Raw)

	testsql.Exec(t, f.rows, "ALTER TABLE documents DROP CONSTRAINT picky")
	one := a.api.OK("GET /api/dlq").Get("entries.0.id").Str
	a.api.OK("POST /api/dlq/" + one + "/retry")
	awaitDeadLetters(tenants - 1)
	require.Equal(t, "[11,0]", b.api.OK("POST /api/dlq/replay").Get("[resolved,failed]").Raw)
	awaitDeadLetters(0)
	f.awaitRows()
}

func TestAGuestShowsAndResetsAJobInParts(t *testing.T) {
	t.Parallel()
	f := newFleet(t)
	a := f.configured(3).run()
	f.configured(3).run()
	f.awaitParts(a, 3, 2)
	f.requireEachChangeReadOnce()
	guest := (&site{t: t, state: f.state, source: a, config: f.config(3)}).guest()
	guest.api.Await("job", "[phase,replicas.#,parts,backlog]", `["following",2,3,0]`)
	awaitRead := func(want int64) {
		t.Helper()
		testenv.Eventually(t, fmt.Sprint(want, " changes are read"), func() bool { return f.read() >= want })
		f.awaitParts(a, 3, 2)
		f.awaitRows()
		require.Equal(t, want, f.read())
	}

	guest.api.OK("DELETE /api/jobs/job/checkpoint?origin=" + tenantIn(1, 3))
	awaitRead(24 + 2)
	testsql.Exec(t, f.rows, "DELETE FROM documents WHERE id = 'first'")
	guest.api.OK("DELETE /api/jobs/job/checkpoint")
	awaitRead(24 + 2 + 24)

	for _, r := range f.processes {
		require.NoError(t, r.stop())
	}
	f.putEverywhere("unread")
	guest.api.Await("job", "[status,backlog]", `["stopped",12]`)
	require.Equal(t, "[36,12]", guest.complete("verify", `{"repair":true}`).Get("[checked,repaired]").Raw)
}
