package jobs_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testapi"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/jobs"
)

// A site is a state with one job from a config file, named "job", which sends two documents to a hook.
type site struct {
	t      *testing.T
	state  string
	source *rig
	hook   *hook
	config string
}

func eachSite(t *testing.T, test func(t *testing.T, s *site)) {
	eachState(t, func(t *testing.T, state string) { test(t, newSite(t, state)) })
}

func newSite(t *testing.T, state string) *site {
	s := &site{t: t, state: state, source: newRig(t), hook: newHook(t)}
	s.source.db.Fill("doc", 2)
	s.configure("", "")
	return s
}

// configure adds members to the output and to the job, for the processes that start from now on.
func (s *site) configure(output, job string) {
	s.config = fmt.Sprintf(`{"name":"job","gateway":{"url":"SOURCE"},"shutdown":{"drain_timeout_seconds":0.1},"output":%s%s}`,
		s.hook.output(`,"data_error_action":"dlq","request_timeout_seconds":3600,"dlq":{"replay_at_start":false}`, output), job)
}

func (s *site) process() *rig {
	r := newProcess(s.t, s.state, s.source)
	r.apply(s.config)
	return r
}

func (s *site) daemon() *rig {
	r := s.process().run()
	r.api.Await("job", "phase", "following")
	return r
}

func (s *site) catchUp() error { return s.process().CatchUp(s.t.Context()) }

// guest returns a process that attends until its stop is called.
func (s *site) guest() *rig {
	r := s.process()
	joined, leave, ended := make(chan struct{}), make(chan struct{}), make(chan error, 1)
	go func() {
		ended <- r.Attend(s.t.Context(), func(context.Context) error {
			close(joined)
			<-leave
			return nil
		})
	}()
	select {
	case <-joined:
	case err := <-ended:
		require.NoError(s.t, err)
	}
	server := httptest.NewServer(r.Handler(jobs.HandlerConfig{Token: "token"}))
	r.api = testapi.New(s.t, server.URL, "token")
	r.stop = sync.OnceValue(func() error { close(leave); defer server.Close(); return <-ended })
	s.t.Cleanup(func() { require.NoError(s.t, r.stop()) })
	return r
}

// report returns members of the job's state, as a guest that only looks sees them.
func (s *site) report(path string) string {
	guest := s.guest()
	defer func() { require.NoError(s.t, guest.stop()) }()
	return guest.api.OK("GET /api/jobs/job/state").Get(path).Raw
}

func (s *site) awaitReport(path, want string) {
	s.t.Helper()
	testenv.Eventually(s.t, path+" is "+want, func() bool { return s.report(path) == want })
}

// hold makes the hook keep its callers waiting until release is called. The channel tells of the first.
func (s *site) hold() (arrived <-chan struct{}, release func()) {
	first, released := make(chan struct{}), make(chan struct{})
	noteArrival := sync.OnceFunc(func() { close(first) })
	s.hook.answers(func(req *http.Request) int {
		noteArrival()
		select {
		case <-released:
		case <-req.Context().Done():
		case <-s.t.Context().Done():
		}
		return http.StatusOK
	})
	return first, func() { close(released) }
}

func (r *rig) startBackfill() (route string) {
	return " /api/operations/" + r.api.Call(http.StatusAccepted, "POST /api/jobs/job/backfill").Get("operation_id").Str
}

// hasBackfilled reports whether the process has logged the end of a backfill.
func (r *rig) hasBackfilled() bool { return strings.Contains(r.logs.String(), "backfill finished") }

func (r *rig) table(query string) []string { return testsql.Table(r.t, r.cfg.DB, query) }

// plant stores an operation of a process that has died.
func (r *rig) plant(id, kind, process, request string) {
	testsql.Exec(r.t, r.cfg.DB, fmt.Sprintf(`
		INSERT INTO couchflow_operations (id, job_id, kind, state, process_id, request, created_at, updated_at)
		VALUES ('%s', 'job', '%s', 'running', '%s', '%s', 1, 9e12)`, id, kind, process, request))
}

func TestAGuestReportsOnAMissingStateAndCreatesNothing(t *testing.T) {
	eachSite(t, func(t *testing.T, s *site) {
		guest := s.guest()
		require.Equal(t, `["idle",2,0,null,null,[],[]]`,
			guest.api.OK("GET /api/jobs/job/state").Get("[status,backlog,dead_letters,last_error,last_verification,warnings,operations]").Raw)
		require.Equal(t, "[]", guest.api.OK("GET /api/operations").Get("operations").Raw)
		require.Equal(t, "[]", guest.api.OK("GET /api/dlq").Get("entries").Raw)
		require.NoError(t, guest.stop())

		require.Empty(t, s.hook.seen())
		if filepath.IsAbs(s.state) {
			files, err := os.ReadDir(filepath.Dir(s.state))
			require.NoError(t, err)
			require.Empty(t, files)
		} else {
			require.Empty(t, guest.table("SELECT tablename FROM pg_tables WHERE tablename LIKE 'couchflow%' AND schemaname = current_schema()"))
		}
	})
}

func TestAGuestShowsTheLastErrorUntilARunWorks(t *testing.T) {
	eachSite(t, func(t *testing.T, s *site) {
		s.hook.always(http.StatusUnauthorized)
		require.Error(t, s.catchUp())
		require.Equal(t, `["stopped",2,"sink"]`, s.report("[status,backlog,last_error.stage]"))
		require.Contains(t, s.report("last_error.message"), "401")

		s.hook.always(http.StatusOK)
		require.NoError(t, s.catchUp())
		s.source.db.Fill("later", 3)
		require.Equal(t, `["stopped",3,null]`, s.report("[status,backlog,last_error]"))
	})
}

func TestARunWithNothingToDoClearsTheLastError(t *testing.T) {
	eachSite(t, func(t *testing.T, s *site) {
		first := s.process()
		require.NoError(t, first.CatchUp(t.Context()))
		testsql.Exec(t, first.cfg.DB, `INSERT INTO couchflow_failures VALUES ('job', '{"message":"down","class":"fatal"}', 1)`)
		require.Equal(t, `"down"`, s.report("last_error.message"))
		require.NoError(t, s.catchUp())
		require.Equal(t, "null", s.report("last_error"))
	})
}

func TestErasingADocumentErasesTheLastErrorAboutIt(t *testing.T) {
	eachSite(t, func(t *testing.T, s *site) {
		s.hook.always(http.StatusUnauthorized)
		require.Error(t, s.catchUp())
		s.hook.always(http.StatusOK)
		docID := s.report("last_error.doc_id")
		guest := s.guest()
		guest.api.OK("POST /api/jobs/job/erase", `{"doc_ids":["other"]}`)
		require.Equal(t, docID, s.report("last_error.doc_id"))
		guest.api.OK("POST /api/jobs/job/erase", `{"doc_ids":[`+docID+`]}`)
		require.Equal(t, "null", s.report("last_error"))
	})
}

func TestAGuestSeesADaemonsFiguresLongBeforeItsReportIsDue(t *testing.T) {
	eachSite(t, func(t *testing.T, s *site) {
		daemon := newRig(t)
		daemon.state, daemon.db = s.state, s.source.db
		daemon.cfg.Lease = time.Hour
		daemon.open().apply(s.config)
		daemon.run()
		s.awaitReport("[status,phase,counts.written]", `["running","following",2]`)
		s.source.db.Fill("later", 1)
		s.awaitReport("counts.written", "3")
		require.Len(t, daemon.table("SELECT id FROM couchflow_processes"), 1, "a guest that only looks does not announce itself")

		require.NoError(t, daemon.stop())
		require.Equal(t, `"stopped"`, s.report("status"))
	})
}

func TestAGuestDoesNotShowAKilledDaemonsJobAsRunning(t *testing.T) {
	eachSite(t, func(t *testing.T, s *site) {
		daemon := s.daemon()
		s.awaitReport("phase", `"following"`)
		report := daemon.table("SELECT report FROM couchflow_processes")[0]
		require.NoError(t, daemon.stop())
		expiry := 1.0
		if filepath.IsAbs(s.state) {
			expiry = 9e12 // The free lock shows that the process is dead.
		}
		_, err := daemon.cfg.DB.ExecContext(t.Context(), "INSERT INTO couchflow_processes VALUES ('dead', $1, $2)", expiry, report)
		require.NoError(t, err)
		require.Equal(t, `"stopped"`, s.report("status"))
	})
}

func TestAGuestRunsItsOperationsAndNothingElse(t *testing.T) {
	eachSite(t, func(t *testing.T, s *site) {
		s.hook.always(http.StatusUnprocessableEntity)
		require.NoError(t, s.catchUp())
		s.hook.always(http.StatusOK)
		s.source.db.Fill("later", 1)

		guest := s.guest()
		guest.create("draft", s.hook.output())
		require.EqualValues(t, 2, guest.api.OK("POST /api/dlq/replay?job_id=job").Get("resolved").Int())
		require.Len(t, s.hook.seen(), 4, "the feed was not read")
		require.Equal(t, `["stopped",1,0]`, s.report("[status,backlog,dead_letters]"))

		// The guest is no peer, so the daemon is the first process, and has all jobs.
		daemon := s.daemon()
		daemon.api.Await("draft", "phase", "following")
		daemon.api.OK("POST /api/_offline")
	})
}

func TestAGuestsOperationGoesToTheDaemon(t *testing.T) {
	eachSite(t, func(t *testing.T, s *site) {
		daemon, guest := s.daemon(), s.guest()
		guest.awaitOperation(guest.startBackfill(), "succeeded")
		daemon.api.OK("POST /api/jobs/job/stop")
		guest.awaitOperation(guest.startBackfill(), "succeeded")
		require.True(t, daemon.hasBackfilled())
		require.False(t, guest.hasBackfilled())
		require.Len(t, s.hook.seen(), 6)
	})
}

func TestAGuestReplaysTheDeadLettersOfADaemonsStoppedJob(t *testing.T) {
	eachSite(t, func(t *testing.T, s *site) {
		s.hook.always(http.StatusUnprocessableEntity)
		daemon := s.daemon()
		daemon.api.Await("job", "dead_letters", "2")
		daemon.api.OK("POST /api/jobs/job/stop")
		s.hook.always(http.StatusOK)
		require.Equal(t, "not_running", daemon.api.Call(http.StatusConflict, "POST /api/dlq/replay?job_id=job").Get("status").Str)
		require.EqualValues(t, 2, s.guest().api.OK("POST /api/dlq/replay?job_id=job").Get("resolved").Int())
		require.Equal(t, jobs.StateStopped, daemon.status("job"))
	})
}

func TestAGuestHandsItsOperationToADaemonThatStarts(t *testing.T) {
	eachSite(t, func(t *testing.T, s *site) {
		if filepath.IsAbs(s.state) { // The daemon needs this file too.
			s.configure("", fmt.Sprintf(`,"checkpoint":{"file":%q}`, filepath.Join(t.TempDir(), "checkpoint.json")))
		}
		require.NoError(t, s.catchUp())
		arrived, release := s.hold()
		guest := s.guest()
		route := guest.startBackfill()
		<-arrived
		require.Equal(t, `["stopped","backfill"]`, s.report("[status,operations.0.kind]"))

		daemon := s.daemon()
		release()
		guest.awaitOperation(route, "succeeded")
		require.True(t, daemon.hasBackfilled())
	})
}

func TestAGuestTakesItsOperationBackFromADaemonThatEnds(t *testing.T) {
	eachSite(t, func(t *testing.T, s *site) {
		require.NoError(t, s.catchUp())
		daemon, guest := s.daemon(), s.guest()
		arrived, release := s.hold()
		route := guest.startBackfill()
		<-arrived
		require.NoError(t, daemon.stop())
		release()
		guest.awaitOperation(route, "succeeded")
		require.True(t, guest.hasBackfilled())
	})
}

func TestCatchUpWaitsForAGuest(t *testing.T) {
	eachSite(t, func(t *testing.T, s *site) {
		require.NoError(t, s.catchUp())
		arrived, release := s.hold()
		guest := s.guest()
		route := guest.startBackfill()
		<-arrived
		s.hook.always(http.StatusOK)
		require.NoError(t, s.catchUp())
		release()
		guest.awaitOperation(route, "succeeded")
	})
}

func TestAGuestsOperationShowsWhatItIsRetrying(t *testing.T) {
	eachSite(t, func(t *testing.T, s *site) {
		require.NoError(t, s.catchUp())
		s.hook.always(http.StatusServiceUnavailable)
		guest := s.guest()
		route := guest.startBackfill()
		testenv.Eventually(t, "the operation names the failure", func() bool {
			return strings.Contains(guest.api.OK("GET"+route).Get("error.message").Str, "503")
		})
		s.hook.always(http.StatusOK)
		require.Equal(t, "null", guest.awaitOperation(route, "succeeded").Get("error").Raw)
	})
}

func TestAGuestsOperationEndsWithIt(t *testing.T) {
	eachSite(t, func(t *testing.T, s *site) {
		require.NoError(t, s.catchUp())
		arrived, _ := s.hold()
		guest := s.guest()
		guest.startBackfill()
		<-arrived
		require.NoError(t, guest.stop())
		require.Equal(t, []string{"canceled"}, guest.table("SELECT state FROM couchflow_operations"))
		require.Empty(t, guest.table("SELECT id FROM couchflow_processes"))
	})
}

func TestTheOperationsOfDeadProcessesNeitherRunInAGuestNorHoldItUp(t *testing.T) {
	eachSite(t, func(t *testing.T, s *site) {
		first := s.process()
		require.NoError(t, first.CatchUp(t.Context()))
		first.plant("1", "checkpoint", "killed", `{"guest":"killed"}`)
		first.plant("2", "erase", "daemon", `{"keys":[{"ID":"doc0"}]}`)
		const states = "SELECT state FROM couchflow_operations WHERE id IN ('1', '2') ORDER BY id"

		require.Equal(t, `["stopped",0,[]]`, s.report("[status,backlog,operations]"))
		require.Equal(t, []string{"running", "running"}, first.table(states))

		guest := s.guest()
		guest.awaitOperation(guest.startBackfill(), "succeeded")
		require.Equal(t, []string{"canceled", "running"}, first.table(states), "a daemon's operation waits for the next daemon")
		require.Equal(t, "0", s.report("backlog"))
	})
}

func TestARunDropsTheResetOfAKilledGuest(t *testing.T) {
	eachSite(t, func(t *testing.T, s *site) {
		first := s.process()
		require.NoError(t, first.CatchUp(t.Context()))
		first.plant("1", "checkpoint", "killed", `{"guest":"killed"}`)
		s.source.db.Fill("later", 1)
		require.NoError(t, s.catchUp())
		require.Len(t, s.hook.seen(), 3)
		require.Equal(t, []string{"canceled"}, first.table("SELECT state FROM couchflow_operations"))
	})
}

func TestTwoGuestsTakeTurns(t *testing.T) {
	eachSite(t, func(t *testing.T, s *site) {
		require.NoError(t, s.catchUp())
		a, b := s.guest(), s.guest()
		arrived, release := s.hold()
		first := a.startBackfill()
		<-arrived
		second := b.startBackfill()
		require.Equal(t, `["running","queued"]`, s.report("operations.#.state"))
		release()
		a.awaitOperation(first, "succeeded")
		b.awaitOperation(second, "succeeded")
		require.Len(t, s.hook.seen(), 6)

		var calls sync.WaitGroup
		for _, guest := range []*rig{a, b} {
			for request, body := range map[string]string{"DELETE /api/jobs/job/checkpoint": "", "POST /api/jobs/job/erase": `{"doc_ids":["doc0"]}`} {
				calls.Go(func() {
					reply := guest.serve(t.Context(), request, body)
					assert.Equal(t, http.StatusOK, reply.Code, reply.Body)
				})
			}
		}
		calls.Wait()
		require.Equal(t, "2", s.report("backlog"))
	})
}

func TestAGuestWithOtherSettingsThanTheDaemonChangesNothing(t *testing.T) {
	eachSite(t, func(t *testing.T, s *site) {
		daemon := s.daemon()
		s.configure(`,"write_method":"POST"`, "")
		require.Contains(t, s.report("warnings"), "has loaded other settings")
		guest := s.guest()
		for _, request := range []string{"POST /api/jobs/job/backfill", "DELETE /api/jobs/job/checkpoint"} {
			require.Equal(t, "changed", guest.api.Call(http.StatusConflict, request).Get("status").Str)
		}

		daemon.apply(s.config)
		testenv.Eventually(t, "the warning is gone", func() bool { return !strings.Contains(s.report("warnings"), "other settings") })
	})
}

func TestADaemonWithOtherSettingsDoesNotGoOnWithAGuestsOperation(t *testing.T) {
	eachSite(t, func(t *testing.T, s *site) {
		require.NoError(t, s.catchUp())
		arrived, _ := s.hold()
		guest := s.guest()
		route := guest.startBackfill()
		<-arrived
		s.configure(`,"write_method":"POST"`, "")
		s.daemon()
		require.Contains(t, guest.awaitOperation(route, "failed").Get("error.message").Str, "has loaded other settings")
	})
}

func TestAGuestResetsAJobAndLeavesItAsItWas(t *testing.T) {
	eachSite(t, func(t *testing.T, s *site) {
		daemon := s.daemon()
		awaitDeliveries := func(n int) {
			testenv.Eventually(t, fmt.Sprint(n, " deliveries"), func() bool { return len(s.hook.seen()) == n })
			s.awaitReport("[phase,pending]", `["following",0]`)
		}
		awaitDeliveries(2)
		require.True(t, s.guest().api.OK("DELETE /api/jobs/job/checkpoint").Get("from_beginning").Bool())
		awaitDeliveries(4)

		interrupted := s.guest()
		ctx, interrupt := context.WithCancel(t.Context())
		interrupt()
		reply := interrupted.serve(ctx, "DELETE /api/jobs/job/checkpoint", "")
		require.Contains(t, gjson.Get(reply.Body.String(), "error").Str, "goes on")
		require.NoError(t, interrupted.stop())
		awaitDeliveries(6)

		daemon.api.OK("POST /api/jobs/job/stop")
		s.guest().api.OK("DELETE /api/jobs/job/checkpoint")
		s.awaitReport("[status,backlog]", `["stopped",2]`)
	})
}

func TestACatchUpThatFindsTheJobTakenStoresNoError(t *testing.T) {
	s := newSite(t, filepath.Join(t.TempDir(), "state.db"))
	daemon := s.daemon()
	require.ErrorIs(t, s.catchUp(), couchflow.ErrLeaseHeld)
	require.Empty(t, daemon.table("SELECT error FROM couchflow_failures"))
}

func TestADaemonWaitsForAGuestThatIsReadingItsDeadLetterFile(t *testing.T) {
	s := newSite(t, filepath.Join(t.TempDir(), "state.db"))
	s.configure(fmt.Sprintf(`,"dead_letter_path":%q`, filepath.Join(t.TempDir(), "letters.jsonl")), "")
	guest := s.guest()
	guest.api.OK("GET /api/dlq")
	daemon := s.process().run()
	daemon.api.Await("job", "status", "error")
	require.False(t, daemon.api.OK("GET /api/jobs/job/state").Get("restart_at").Time().IsZero(), "the job has halted")
	require.NoError(t, guest.stop())
	daemon.api.Await("job", "phase", "following")
}

func TestAGuestsResetStartsAJobThatHasHalted(t *testing.T) {
	eachSite(t, func(_ *testing.T, s *site) {
		s.hook.always(http.StatusUnauthorized)
		daemon := s.process().run()
		s.awaitReport("status", `"error"`)
		s.hook.always(http.StatusOK)
		s.guest().api.OK("DELETE /api/jobs/job/checkpoint")
		daemon.api.Await("job", "phase", "following")
	})
}

func TestAGuestListsAndReplaysTheDeadLettersInADaemonsFile(t *testing.T) {
	s := newSite(t, filepath.Join(t.TempDir(), "state.db"))
	s.configure(fmt.Sprintf(`,"dead_letter_path":%q`, filepath.Join(t.TempDir(), "letters.jsonl")), "")
	s.hook.always(http.StatusUnprocessableEntity)
	s.daemon().api.Await("job", "dead_letters", "2")
	s.hook.always(http.StatusOK)
	guest := s.guest()
	list := guest.api.OK("GET /api/dlq")
	require.Equal(t, `[2,{}]`, list.Get("[entries.#,unreadable]").Raw)
	id := list.Get("entries.0.id")
	require.True(t, guest.api.OK("GET /api/dlq/"+id.Str).Get("doc").IsObject())
	require.EqualValues(t, 1, guest.api.OK("POST /api/dlq/replay?job_id=job", `{"ids":[`+id.Raw+`]}`).Get("resolved").Int())
	require.EqualValues(t, 1, guest.api.OK("GET /api/dlq").Get("entries.#").Int())
}
