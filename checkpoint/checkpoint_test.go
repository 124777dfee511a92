package checkpoint_test

import (
	"context"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/source/couch"
)

func TestMain(m *testing.M) {
	if args := testenv.ChildArgs(); args != nil {
		saveForever(args[0])
	}
	m.Run()
}

var sample = couchflow.Checkpoint{
	Job: "orders", Position: "12-g1AAAA", Feed: "orders", Instance: "1798171022",
	Lineage: 5, Epoch: 1798171030000000, SavedAt: time.Date(2026, 12, 25, 4, 0, 0, 0, time.UTC),
}

func newFile(t *testing.T, path string) *checkpoint.File {
	store := checkpoint.NewFile(path)
	t.Cleanup(func() { require.NoError(t, store.Close()) })
	return store
}

func newLocal(t *testing.T, db *testenv.Couch) *checkpoint.Local {
	source, err := couch.New(couch.Config{URL: db.URL})
	require.NoError(t, err)
	return checkpoint.NewLocal(source)
}

func requireHolds(t *testing.T, store couchflow.CheckpointStore, want couchflow.Checkpoint) {
	t.Helper()
	got, err := store.Load(t.Context(), want.Job)
	require.NoError(t, err)
	require.Equal(t, want, got)
}

func TestAPositionThatIsNotTextIsRefused(t *testing.T) {
	t.Parallel()
	sqlite := checkpoint.NewSQL(testsql.Databases()["SQLite"](t))
	for _, store := range []couchflow.CheckpointStore{checkpoint.NewMemory(), newFile(t, filepath.Join(t.TempDir(), "state.json")), sqlite} {
		require.ErrorContains(t, store.Save(t.Context(), couchflow.Checkpoint{Job: "orders", Position: "\xff"}), "not UTF-8")
	}
}

func TestOnlyPostgreSQLGrantsLeases(t *testing.T) {
	t.Parallel()
	for name, open := range testsql.Databases() {
		t.Run(name, func(t *testing.T) {
			_, err := checkpoint.NewSQL(open(t)).Acquire(t.Context(), couchflow.Lease{Job: "orders", Duration: time.Minute})
			if name != "SQLite" {
				require.NoError(t, err)
				return
			}
			require.ErrorContains(t, err, "needs PostgreSQL")
			require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))
		})
	}
}

func readFile(t *testing.T, path string) string {
	data, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(data)
}

func TestVersion1Opens(t *testing.T) {
	t.Parallel()
	t.Run("File", func(t *testing.T) {
		store := checkpoint.NewFile("testdata/v1.json")
		requireHolds(t, store, sample)
		requireHolds(t, store, couchflow.Checkpoint{Job: "restarted", FromBeginning: true, Epoch: 2, SavedAt: sample.SavedAt})
	})
	for name, open := range testsql.Databases() {
		t.Run(name, func(t *testing.T) {
			db := open(t)
			testsql.Exec(t, db, strings.Split(strings.TrimSpace(readFile(t, "testdata/v1.sql")), "\n")...)
			requireHolds(t, checkpoint.NewSQL(db), sample)
		})
	}
	testenv.EachCouch(t, func(t *testing.T, db *testenv.Couch) {
		db.Must(http.MethodPut, "/_local/couchflow-orders", readFile(t, "testdata/v1-local.json"))
		requireHolds(t, newLocal(t, db), sample)
	})
}

func TestTablesOfTheFirstReleaseOpen(t *testing.T) {
	t.Parallel()
	for name, open := range testsql.Databases() {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			dump := "testdata/release1.postgres.sql"
			if name == "SQLite" {
				dump = "testdata/release1.sqlite.sql"
			}
			db := open(t)
			testsql.Exec(t, db, readFile(t, dump))
			store := checkpoint.NewSQL(db)
			requireHolds(t, store, sample)

			require.NoError(t, store.Start(t.Context(), couchflow.Env{}))
			require.Equal(t, 1, testsql.Value[int](t, db, "SELECT max(version_id) FROM couchflow_checkpoint_migrations"))
			requireHolds(t, store, sample)
			requireHolds(t, store, couchflow.Checkpoint{Job: "restarted", FromBeginning: true, Epoch: 2, SavedAt: sample.SavedAt})
			require.ErrorIs(t, store.Save(t.Context(), couchflow.Checkpoint{Job: "orders", Epoch: 1}), couchflow.ErrFenced)
			if name == "SQLite" {
				return
			}
			testsql.Exec(t, db, "UPDATE couchflow_leases SET ends_at = least(ends_at, now())") // This machine's clock may be earlier.
			epoch, err := store.Acquire(t.Context(), couchflow.Lease{Job: "orders", Duration: time.Minute})
			require.NoError(t, err)
			require.Equal(t, sample.Epoch+1, epoch)
		})
	}
}

func TestAnAccountThatMayNotCreateTablesNeedsOnlyThoseItUses(t *testing.T) {
	t.Parallel()
	address := testsql.Postgres(t)
	admin := testsql.OpenPostgres(t, address)
	testsql.Exec(t, admin, readFile(t, "testdata/v1.sql"),
		"REVOKE CREATE ON SCHEMA public FROM PUBLIC", "GRANT SELECT, INSERT, UPDATE ON couchflow_checkpoints TO pg_monitor")
	store := checkpoint.NewSQL(testsql.OpenPostgres(t, address+"&role=pg_monitor"))
	require.NoError(t, store.Start(t.Context(), couchflow.Env{}))
	require.NoError(t, store.Save(t.Context(), sample))
	_, err := store.Acquire(t.Context(), couchflow.Lease{Job: "orders", Duration: time.Minute})
	require.ErrorContains(t, err, "CREATE TABLE IF NOT EXISTS couchflow_leases")
	require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))
}

func TestDamagedFileIsNamedAndLeftAlone(t *testing.T) {
	t.Parallel()
	whole := strings.TrimSpace(readFile(t, "testdata/v1.json"))
	contents := []string{"null", "[]", `{"SGs_Seq":"1500"}`, `{"orders":null}`, `{"orders":{"version":1,"job_id":"orders"}}`, "\x00\x00\x00"}
	for cut := range len(whole) {
		contents = append(contents, whole[:cut])
	}
	path := filepath.Join(t.TempDir(), "state.json")
	store := newFile(t, path)
	for _, content := range contents {
		require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
		_, loadErr := store.Load(t.Context(), "orders")
		for _, err := range []error{loadErr, store.Save(t.Context(), sample), store.Check(t.Context())} {
			require.ErrorIs(t, err, couchflow.ErrStateDamaged, content)
			require.ErrorContains(t, err, path)
		}
		require.Equal(t, content, readFile(t, path))
	}

	require.NoError(t, os.WriteFile(path, []byte(`{"orders":{"version":2,"position":{}}}`), 0o600))
	_, err := store.Load(t.Context(), "orders")
	require.ErrorContains(t, err, "format version 2")
	require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))
}

func TestLocalTellsAMissingDatabaseFromAMissingCheckpoint(t *testing.T) {
	t.Parallel()
	testenv.EachCouch(t, func(t *testing.T, db *testenv.Couch) {
		db.URL += "_missing"
		_, err := newLocal(t, db).Load(t.Context(), "orders")
		require.ErrorContains(t, err, "Database does not exist")
		require.NotErrorIs(t, err, couchflow.ErrNoCheckpoint)
	})
}

func TestDryRunAndCheckCreateNothing(t *testing.T) {
	t.Parallel()
	dir, dry := t.TempDir(), couchflow.Env{DryRun: true}
	store := newFile(t, filepath.Join(dir, "state.json"))
	require.NoError(t, store.Start(t.Context(), dry))
	require.NoError(t, store.Check(t.Context()))
	entries, _ := os.ReadDir(dir)
	require.Empty(t, entries)

	for name, open := range testsql.Databases() {
		t.Run(name, func(t *testing.T) {
			db := open(t)
			store := checkpoint.NewSQL(db)
			require.NoError(t, store.Start(t.Context(), dry))
			require.NoError(t, store.Check(t.Context()))
			_, err := store.Load(couchflow.ContextWithEnv(t.Context(), dry), "orders")
			require.ErrorIs(t, err, couchflow.ErrNoCheckpoint)
			testsql.Exec(t, db, "CREATE TABLE couchflow_checkpoints (x INTEGER)") // It would fail if there were one.
		})
	}
}

func numbered(n int64) couchflow.Checkpoint {
	return couchflow.Checkpoint{Job: "orders", Epoch: n, Position: strings.Repeat(strconv.FormatInt(n, 10)+",", 2000)}
}

func saveForever(path string) {
	store := checkpoint.NewFile(path)
	last, _ := store.Load(context.Background(), "orders")
	for n := last.Epoch + 1; ; n++ {
		if err := store.Save(context.Background(), numbered(n)); err != nil {
			testenv.ChildFailed(err)
		}
		if n == last.Epoch+1 {
			testenv.ChildReady()
		}
	}
}

func TestKilledWhileSaving(t *testing.T) {
	testenv.FullOnly(t)
	dir := t.TempDir()
	path, alias := filepath.Join(dir, "state.json"), filepath.Join(dir, "alias.json")
	require.NoError(t, os.Symlink(path, alias))
	random, seen := rand.New(rand.NewPCG(1, 2)), int64(0)
	whole := func() bool {
		c, err := checkpoint.NewFile(path).Load(t.Context(), "orders")
		require.NoError(t, err)
		require.GreaterOrEqual(t, c.Epoch, seen)
		require.Equal(t, numbered(c.Epoch).Position, c.Position)
		seen = c.Epoch
		return random.IntN(3) == 0
	}
	for range 15 {
		kill := testenv.StartChild(t, path)
		for _, name := range []string{path, alias} {
			require.ErrorIs(t, checkpoint.NewFile(name).Start(t.Context(), couchflow.Env{}), couchflow.ErrStateLocked)
		}
		testenv.Eventually(t, "a moment to kill it", whole)
		kill()
		whole()
	}
}
