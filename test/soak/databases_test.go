package testsoak_test

import (
	"database/sql"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/http"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testserver"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
)

// databasesConfig has one job of many databases, in a number of parts.
const databasesConfig = `{
	"state": {"url": %[2]q, "lease_seconds": 4},
	"changes_feed": {"heartbeat_ms": 300, "limit": 10},
	"checkpoint": {"interval": 0.2},
	"retry": {"max_retries": -1, "backoff_base_seconds": 0.05, "backoff_max_seconds": 0.5},
	"pipelines": [{"name": "users",
		"gateway": {"url": %[1]q, "databases": ["userdb-*"], "parts": %[3]d, "on_database_deleted": "remove"},
		"output": {"mode": "postgres", "url": %[2]q, "key_by_origin": true}}]
}`

func TestSoakOfManyDatabases(t *testing.T) {
	testenv.FullOnly(t)
	if runtime.GOOS != "linux" {
		t.Skip("needs Linux, to end processes with signals")
	}
	t.Parallel()
	couch, postgres := startServer(t, testserver.CouchDB), startServer(t, testserver.PostgreSQL)
	servers := []*server{couch, postgres}
	address := testsql.EmptyDatabase(t, postgres.URL)
	table := testsql.OpenPostgres(t, address)
	table.SetMaxIdleConns(0)
	users := newUsers(t, couch.URL, rand.New(rand.NewPCG(*seed, 2)))
	config := func(parts int) []byte {
		return fmt.Appendf(nil, databasesConfig, couch.via(couch.URL), postgres.via(address), parts)
	}
	first := startWorker(t, config(3), 1)
	second := startProgram(t, first.program, config(3), 1)
	c := &chaos{t: t, worker: first, random: rand.New(rand.NewPCG(*seed, 1)), done: map[string]int{}}
	faults := slices.Concat(c.serverFaults(servers), c.workerFaults(first, servers), c.workerFaults(second, nil))
	phase := func(least int) {
		began, stop := time.Now(), repeat(t, users.act)
		for n := 0; n < max(least, *faultCount/2) || time.Since(began) < *duration/2; n++ {
			c.inject(faults, n)
		}
		stop()
		t.Logf("after %d faults and the actions %v: %s", c.total, users.done, users.awaitEqual(first, table))
	}

	phase(len(faults))
	// The second phase has _db_updates, and other parts, which the replicas learn of one after the other.
	require.True(t, users.call(http.MethodPut, "_global_changes", "").Get("ok").Bool())
	for _, w := range []*worker{first, second} {
		users.write(users.anyName())
		w.stop()
		w.writeConfig(config(4))
		w.start()
	}
	phase(6)
	for min(users.done["create"], users.done["delete"], users.done["recreate"]) == 0 { // A slow machine makes few actions.
		require.Less(t, c.total, 100+*faultCount, "the server refuses one of the actions: %v", users.done)
		phase(2)
	}
	first.requireCleanVerifications()
	first.stop()
	second.stop()
	t.Logf("faults: %v", c.done)
}

// users is an application with a database for each user. All the databases use the same few ids.
type users struct {
	t      *testing.T
	server *testenv.Couch
	random *rand.Rand
	// created counts the names that were used. Not all of those databases exist.
	created int
	// dropped has the databases that may have been deleted, whether or not they exist again.
	dropped map[string]bool
	done    map[string]int
}

func newUsers(t *testing.T, url string, random *rand.Rand) *users {
	u := &users{t: t, server: &testenv.Couch{AdminURL: url + "/"}, random: random, dropped: map[string]bool{}, done: map[string]int{}}
	for range 20 {
		u.createNext()
	}
	clear(u.done)
	return u
}

// call returns the reply, which is empty while the server is down.
func (u *users) call(method, path, body string) gjson.Result {
	_, reply, _ := u.server.Do(method, path, body)
	return gjson.ParseBytes(reply)
}

func (u *users) count(action string, reply gjson.Result) {
	if reply.Get("ok").Bool() {
		u.done[action]++
	}
}

func (u *users) anyName() string { return fmt.Sprint("userdb-", 1+u.random.IntN(u.created)) }

func (u *users) act() {
	switch choice, name := u.random.IntN(100), u.anyName(); {
	case choice < 4:
		u.createNext()
	case choice < 6:
		u.drop(name)
	case choice < 7: // The job may never see that the database was gone.
		u.drop(name)
		u.create("recreate", name)
	case choice < 15 && u.dropped[name]:
		u.create("recreate", name)
	default:
		u.write(name)
	}
}

func (u *users) createNext() {
	u.created++
	u.create("create", fmt.Sprint("userdb-", u.created))
}

func (u *users) create(action, name string) {
	u.count(action, u.call(http.MethodPut, name, ""))
	u.write(name)
}

func (u *users) drop(name string) {
	u.dropped[name] = true
	u.count("delete", u.call(http.MethodDelete, name, ""))
}

// write adds, changes or deletes a document.
func (u *users) write(name string) {
	path := fmt.Sprint(name, "/note-", u.random.IntN(40))
	members := fmt.Sprintf(`"owner":%q,"value":%d`, name, u.random.Uint64())
	if rev := u.call(http.MethodGet, path, "").Get("_rev"); rev.Exists() {
		members += fmt.Sprintf(`,"_rev":%s,"_deleted":%t`, rev.Raw, u.random.IntN(3) == 0)
	}
	u.count("write", u.call(http.MethodPut, path, "{"+members+"}"))
}

// awaitEqual waits until the table equals the databases, and meanwhile does what the manual asks of
// an operator. Nothing is repaired until only the rows of dropped databases differ, so no repair can hide a loss.
func (u *users) awaitEqual(w *worker, table *sql.DB) string {
	want := u.documents()
	leftOver := map[string]bool{}
	w.awaitNoDifference(func() (string, []string) {
		u.resetRecreated(w)
		rows := rowsByOrigin(u.t, table)
		clear(leftOver)
		maps.DeleteFunc(rows, func(key, _ string) bool {
			origin, _, _ := strings.Cut(key, "/")
			isLeftOver := u.dropped[origin] && want[key] == ""
			if isLeftOver {
				leftOver[origin] = true
			}
			return isLeftOver
		})
		return "", diff("PostgreSQL", want, rows)
	})
	for origin := range leftOver {
		w.operate("users", "verify", fmt.Sprintf(`{"origin":%q,"repair":true,"remove_extra":true,"force":true}`, origin))
	}
	return w.awaitNoDifference(func() (string, []string) {
		differences := append(u.resetRecreated(w), diff("PostgreSQL", want, rowsByOrigin(u.t, table))...)
		return fmt.Sprintf("%d documents are as in the source; %d databases had left rows behind", len(want), len(leftOver)), differences
	})
}

// resetRecreated resets each failing database that may have been recreated, and returns the problems of all that fail.
func (u *users) resetRecreated(w *worker) (problems []string) {
	for _, origin := range gjson.Get(w.get("/api/jobs/users/origins?state=failing"), "origins").Array() {
		name, problem := origin.Get("origin").Str, origin.Get("problem").Str
		problems = append(problems, name+": "+problem)
		if strings.Contains(problem, "was reset") {
			require.True(u.t, u.dropped[name], "%s was never deleted: %s", name, problem)
			w.call(http.MethodDelete, "/api/jobs/users/checkpoint?origin="+name, "")
		}
	}
	return problems
}

// documents returns the documents of all the databases, by "database/id".
func (u *users) documents() snapshot {
	docs := snapshot{}
	for _, name := range u.call(http.MethodGet, "_all_dbs", "").Array() {
		if !strings.HasPrefix(name.Str, "userdb-") {
			continue
		}
		reply := u.call(http.MethodGet, name.Str+"/_all_docs?include_docs=true", "")
		require.True(u.t, reply.Get("rows").Exists(), "%s: %s", name, reply)
		for _, row := range reply.Get("rows").Array() {
			docs[name.Str+"/"+row.Get("id").Str] = without(row.Get("doc").Raw)
		}
	}
	require.NotEmpty(u.t, docs)
	return docs
}

func rowsByOrigin(t *testing.T, table *sql.DB) snapshot {
	rows := snapshot{}
	for _, line := range testsql.Table(t, table, "SELECT origin || '/' || id, doc::text FROM documents") {
		key, doc, _ := strings.Cut(line, "|")
		rows[key] = without(doc)
	}
	return rows
}
