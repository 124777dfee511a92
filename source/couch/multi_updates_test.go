package couch_test

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testserver"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

// eachPrivateCouch runs a test on servers where it may create _global_changes.
func eachPrivateCouch(t *testing.T, test func(*testing.T, *testenv.Couch)) {
	t.Run("couchtest", func(t *testing.T) { test(t, testenv.FakeCouch(t)) })
	t.Run("CouchDB", func(t *testing.T) {
		testenv.FullOnly(t)
		test(t, testenv.NewCouch(t, testenv.Private(t, testserver.CouchDB).URL))
	})
}

// isEvent reports whether a notice came from _db_updates, since those of a sweep have a mark.
func isEvent(n couchflow.OriginNotice) bool { return n.IsLive && n.Mark == couchflow.OriginMark{} }

func TestSweepAloneFindsWritesAndNewDatabases(t *testing.T) {
	t.Parallel()
	testenv.EachCouch(t, func(t *testing.T, db *testenv.Couch) {
		v := newVisitor(t, manyOf(db.URL, db.Name+"*"))
		require.False(t, v.sweep()[db.Name].IsLive)
		v.visit(db.Name)
		db.Put("a", `"n":1`)
		v.awaitLive(db.Name)
		v.visit(db.Name)
		v.awaitLive(sibling(t, db, "-new").Name)
		v.awaitNotice(db.Name, func(n couchflow.OriginNotice) bool { return !n.IsLive && v.isCurrent(n) })
	})
}

func TestLongSweepGlancesAtNewAndActiveDatabases(t *testing.T) {
	t.Parallel()
	db, server := testenv.FakeCouchOf(t, couchtest.Config{})
	for i := range 5000 {
		server.DB(fmt.Sprintf("user-%04d", i))
	}
	cfg := manyOf(db.URL, "user-*")
	cfg.PollInterval = time.Millisecond
	v := newVisitor(t, cfg)
	v.sweep()
	// Sweeps go by name, so the second has passed this one, and would find it only after its end.
	v.awaitNotice("user-0000", func(couchflow.OriginNotice) bool { return true })
	for updates := range int64(2) {
		_, err := server.DB("user-0").Put("a", "{}")
		require.NoError(t, err)
		require.NoError(t, v.until(func(page couchflow.Page) bool {
			require.False(t, page.EndsSweep)
			return slices.ContainsFunc(page.Origins, func(n couchflow.OriginNotice) bool { return n.IsLive && n.Mark.Updates == updates+1 })
		}))
	}
}

func TestAnnouncementsNeedNoSweep(t *testing.T) {
	t.Parallel()
	eachPrivateCouch(t, func(t *testing.T, db *testenv.Couch) {
		named(db, "_global_changes").Must(http.MethodPut, "", "")
		cfg := manyOf(db.URL, db.Name+"-*")
		cfg.PollInterval = time.Hour
		v := newVisitor(t, cfg)
		require.Empty(t, v.sweep())

		user := sibling(t, db, "-a/b+c")
		v.awaitNotice(user.Name, isEvent)
		v.visit(user.Name)
		db.Put("unselected", `"n":1`)
		user.Put("a", `"n":1`)
		v.awaitNotice(user.Name, isEvent)
		require.Len(t, v.visit(user.Name), 1)
		v.awaitNotice(user.Name, v.isCurrent) // This is the second look.
		user.Must(http.MethodDelete, "", "")
		require.NoError(t, v.until(func(page couchflow.Page) bool {
			require.False(t, page.EndsSweep)
			return len(page.Origins) == 1 && page.Origins[0].Origin == user.Name
		}))
	})
}

func TestGlobalChangesComesAndGoes(t *testing.T) {
	t.Parallel()
	eachPrivateCouch(t, func(t *testing.T, db *testenv.Couch) {
		var logs testenv.Buffer
		ctx := couchflow.ContextWithEnv(t.Context(), couchflow.Env{Logger: slog.New(slog.NewTextHandler(&logs, nil))})
		awaitLog := func(text string, times int) {
			testenv.Eventually(t, text, func() bool { return strings.Count(logs.String(), text) == times })
		}
		cfg := manyOf(db.URL, db.Name)
		cfg.Heartbeat = time.Second
		v := newVisitor(t, cfg)
		_, err := v.next(ctx)
		require.NoError(t, err)
		writeAndRead := func(id string, isWanted func(couchflow.OriginNotice) bool) {
			db.Put(id, `"n":1`)
			v.awaitNotice(db.Name, func(n couchflow.OriginNotice) bool { return isWanted(n) && len(v.visit(db.Name)) == 1 })
		}
		isSwept := func(n couchflow.OriginNotice) bool { return n.IsLive && !isEvent(n) }
		awaitLog("create the database _global_changes", 1)

		globalChanges := named(db, "_global_changes")
		globalChanges.Must(http.MethodPut, "", "")
		awaitLog("announces its writes now", 1)
		writeAndRead("a", isEvent)
		globalChanges.Recreate()
		// The server announces nothing that is written while the listener connects again.
		v.awaitNotice(db.Name, func(n couchflow.OriginNotice) bool {
			db.Put("b", `"n":1`)
			return isEvent(n)
		})
		v.visit(db.Name)
		globalChanges.Must(http.MethodDelete, "", "")
		writeAndRead("c", isSwept)
	})
}

func TestSweepHurriesOnlyWhereWritesWereNotAnnounced(t *testing.T) {
	t.Parallel()
	db, server := testenv.FakeCouchOf(t, couchtest.Config{})
	for i := range 1000 {
		server.DB(fmt.Sprintf("user-%03d", i))
	}
	server.DB("_global_changes")
	cfg := manyOf(db.URL, "user-*")
	cfg.Heartbeat = 200 * time.Millisecond
	v := newVisitor(t, cfg)
	beganAt := time.Now()
	v.sweep()
	require.NoError(t, v.until(func(page couchflow.Page) bool { return page.EndsSweep }))
	require.Greater(t, time.Since(beganAt), 10*cfg.Heartbeat/2, "the time of ten batches")

	cfg.Heartbeat = time.Hour
	v = newVisitor(t, cfg)
	v.sweep()
	server.Drop("_global_changes")
	_, err := server.DB("user-999").Put("a", "{}")
	require.NoError(t, err)
	server.DB("_global_changes")
	v.awaitLive("user-999")
}

func TestRefreshMakesAWholeSweep(t *testing.T) {
	t.Parallel()
	db, server := testenv.FakeCouchOf(t, couchtest.Config{})
	for i := range 250 {
		server.DB(fmt.Sprintf("user-%03d", i))
	}
	cfg := manyOf(db.URL, "user-*")
	cfg.PollInterval = time.Hour
	v := newVisitor(t, cfg)
	for round := range int64(5) {
		_, err := v.next(t.Context()) // In the first round a sweep is under way.
		require.NoError(t, err)
		_, err = server.DB("user-000").Put("a", "{}")
		require.NoError(t, err)
		v.feed.(couchflow.Refresher).Refresh()
		updates := map[string]int64{}
		require.NoError(t, v.until(func(page couchflow.Page) bool {
			for _, notice := range page.Origins {
				updates[notice.Origin] = notice.Mark.Updates
			}
			return page.CaughtUp
		}))
		require.Len(t, updates, 250)
		require.Equal(t, round+1, updates["user-000"])
		v.feed.(couchflow.Refresher).Refresh()
	}
}

func testMarksOfACluster(t *testing.T, cluster *testenv.Cluster) {
	db := cluster.NewDatabase(t)
	rewriteOften(db) // The copies then have different counters.
	v := newVisitor(t, manyOf(db.URL, db.Name))
	for round := range 3 {
		db.Put("a", fmt.Sprintf(`"n":%d`, round))
		cluster.AwaitCopies(t, db)
		require.False(t, v.isCurrent(v.sweep()[db.Name]))
		// The sweeps hear from each node in turn. Once they know all copies, they find nothing to read.
		quietSweeps, visits := 0, 0
		v.awaitNotice(db.Name, func(n couchflow.OriginNotice) bool {
			quietSweeps++
			if !v.isCurrent(n) {
				v.visit(db.Name)
				visits++
				quietSweeps = 0
			}
			return quietSweeps == 12
		})
		require.Less(t, visits, 20)
	}
}

func testDeletionInACluster(t *testing.T, cluster *testenv.Cluster) {
	db := cluster.NewDatabase(t)
	// A proxy imitates a node that has not heard of the database yet.
	address := testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		r.URL.Path = strings.Replace(r.URL.Path, "/"+db.Name+"/", "/unknown/", 1)
		server.ServeHTTP(w, r)
	})
	v := newVisitor(t, manyOf(address, db.Name))
	_, err := v.tryVisit(db.Name)
	require.ErrorContains(t, err, "has it")
	require.Equal(t, couchflow.ClassTransient, couchflow.ClassOf(err))

	cluster.Nodes[2].Crash()
	db = cluster.At(db, 0)
	v = newVisitor(t, manyOf(db.URL, db.Name+"*"))
	_, err = v.tryVisit(db.Name + "-never-seen")
	require.ErrorContains(t, err, "cannot be asked")
	db.Must(http.MethodDelete, "", "")
	testenv.Eventually(t, "the database counts as deleted", func() bool {
		_, err := v.tryVisit(db.Name)
		return errors.Is(err, couchflow.ErrOriginDeleted)
	})
}

func TestSecondLookThatHangsHoldsUpNoAnnouncement(t *testing.T) {
	t.Parallel()
	db, server := testenv.FakeCouchOf(t, couchtest.Config{})
	server.DB("_global_changes")
	var isHanging atomic.Bool
	address := testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if r.URL.Path != "/_dbs_info" {
			server.ServeHTTP(w, r)
			return
		}
		_, _ = io.Copy(io.Discard, r.Body) // Only then does the server notice that the client has left.
		isHanging.Store(true)
		<-r.Context().Done()
	})
	cfg := manyOf(address, "user-*")
	cfg.PollInterval = time.Hour
	cfg.Heartbeat = time.Hour
	v := newVisitor(t, cfg)
	defer v.close()
	require.Empty(t, v.sweep())

	server.DB("user-stuck")
	v.awaitNotice("user-stuck", isEvent)
	testenv.Eventually(t, "the second look hangs", isHanging.Load)
	server.DB("user-other")
	v.awaitNotice("user-other", isEvent)
}

func TestDeletionNeedsMostNodes(t *testing.T) {
	t.Parallel()
	db, _ := testenv.FakeCouchOf(t, couchtest.Config{})
	var isSecondNodeUp atomic.Bool
	address := testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		reply := func(status int, body string) {
			w.Header().Set("Content-Type", "application/json")
			w.Header().Set("Server", "CouchDB/3")
			w.WriteHeader(status)
			_, _ = io.WriteString(w, body)
		}
		switch path := r.URL.Path; {
		case path == "/_membership":
			reply(http.StatusOK, `{"cluster_nodes":["a","b","c"]}`)
		case strings.HasPrefix(path, "/_node/a/"), strings.HasPrefix(path, "/_node/b/") && isSecondNodeUp.Load():
			reply(http.StatusNotFound, `{"error":"not_found","reason":"deleted"}`)
		case strings.HasPrefix(path, "/_node/"):
			reply(http.StatusInternalServerError, `{"error":"nodedown","reason":"progress not possible"}`)
		default:
			server.ServeHTTP(w, r)
		}
	})
	v := newVisitor(t, manyOf(address, "user-*"))
	_, err := v.tryVisit("user-1")
	require.ErrorContains(t, err, "cannot be asked", "the other two may have created the database again")
	isSecondNodeUp.Store(true)
	_, err = v.tryVisit("user-1")
	require.ErrorIs(t, err, couchflow.ErrOriginDeleted)
}
