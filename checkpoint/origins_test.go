package checkpoint_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/sink/sqlite"
)

var users = couchflow.Checkpoint{Job: "users", Position: "origins parts=1", Epoch: 1}

// originsAt returns the checkpoints of the first count origins of the job users.
func originsAt(position string, count int) []couchflow.OriginCheckpoint {
	origins := make([]couchflow.OriginCheckpoint, count)
	for i := range origins {
		origins[i] = couchflow.OriginCheckpoint{
			Origin: fmt.Sprintf("user-%05d", i), Checkpoint: couchflow.Checkpoint{Job: "users", Position: position}, State: couchflow.OriginCurrent,
		}
	}
	return origins
}

func saveOrigins(t testing.TB, store couchflow.OriginStore, origins []couchflow.OriginCheckpoint) {
	t.Helper()
	require.NoError(t, store.SaveWithOrigins(t.Context(), users, origins))
}

func listOrigins(t testing.TB, store couchflow.OriginStore) []couchflow.OriginCheckpoint {
	t.Helper()
	origins, err := store.ListOrigins(t.Context(), couchflow.OriginQuery{Job: "users"})
	require.NoError(t, err)
	return append([]couchflow.OriginCheckpoint{}, origins...)
}

func TestOriginsOfVersion1Open(t *testing.T) {
	t.Parallel()
	want := []couchflow.OriginCheckpoint{
		{Origin: "user-a", Checkpoint: couchflow.Checkpoint{Job: "users", Position: "12-g1AAAA", SavedAt: sample.SavedAt}, State: couchflow.OriginCurrent},
		{
			Origin: "user-b", State: couchflow.OriginFailing, Backlog: 2, Mark: couchflow.OriginMark{Updates: 7, History: "h"},
			Problem: "forbidden", ProblemSince: sample.SavedAt,
			Checkpoint: couchflow.Checkpoint{
				Job: "users", Position: "7-g1AAAA", Fingerprint: "{}", Feed: "user-b", Instance: "1798171022",
				Lineage: 5, ResetID: 4, Notes: "{}", SavedAt: sample.SavedAt,
			},
		},
	}
	require.Equal(t, want, listOrigins(t, checkpoint.NewFile("testdata/v1.json")))
	for name, open := range testsql.Databases() {
		t.Run(name, func(t *testing.T) {
			db := open(t)
			testsql.Exec(t, db, strings.Split(strings.TrimSpace(readFile(t, "testdata/v1-origins.sql")), "\n")...)
			require.Equal(t, want, listOrigins(t, checkpoint.NewSQL(db)))
		})
	}
}

func TestAnOriginThatIsNotTextIsRefused(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"", "a\x00", "\xff", strings.Repeat("a", 1025)} {
		store := checkpoint.NewMemory()
		origins := originsAt("1", 2)
		origins[1].Origin = name
		err := store.SaveWithOrigins(t.Context(), users, origins)
		require.ErrorContains(t, err, "UTF-8 text without NUL")
		require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))
		require.Empty(t, listOrigins(t, store))
	}
}

func TestOnlyAJobOfManyOriginsGetsTheirTable(t *testing.T) {
	t.Parallel()
	for name, open := range testsql.Databases() {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			db := open(t)
			store := checkpoint.NewSQL(db)
			require.NoError(t, store.Start(t.Context(), couchflow.Env{Job: "orders"}))
			require.NoError(t, store.Save(t.Context(), sample))
			require.Empty(t, listOrigins(t, store))
			for _, table := range []string{"couchflow_origins", "couchflow_origin_migrations"} {
				testsql.Exec(t, db, "CREATE TABLE "+table+" (x INTEGER)", "DROP TABLE "+table) // It would fail if there were one.
			}

			saveOrigins(t, store, originsAt("1", 2))
			require.Equal(t, 1, testsql.Value[int](t, db, "SELECT max(version_id) FROM couchflow_checkpoint_migrations"))
			for _, table := range []string{"couchflow_origins", "couchflow_checkpoints"} {
				testsql.Exec(t, db, "DROP TABLE "+table)
				saveOrigins(t, store, originsAt(table, 2))
				require.Equal(t, originsAt(table, 2), listOrigins(t, store))
			}
		})
	}
}

func TestAnAccountThatMayNotCreateTheTableOfOriginsIsToldHow(t *testing.T) {
	t.Parallel()
	address := testsql.Postgres(t)
	admin := testsql.OpenPostgres(t, address)
	const grant = "GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO pg_monitor"
	script, err := checkpoint.NewSQL(nil).DDL()
	require.NoError(t, err)
	testsql.Exec(t, admin, script, "REVOKE CREATE ON SCHEMA public FROM PUBLIC", grant)
	store := checkpoint.NewSQL(testsql.OpenPostgres(t, address+"&role=pg_monitor"))
	many := couchflow.Env{Job: "users", ManyOrigins: true}
	require.NoError(t, store.Check(t.Context()))
	require.ErrorContains(t, store.Check(couchflow.ContextWithEnv(t.Context(), many)), "CREATE TABLE IF NOT EXISTS couchflow_origins")
	require.ErrorContains(t, store.Start(t.Context(), many), "CREATE TABLE IF NOT EXISTS couchflow_origins")

	script, err = checkpoint.NewSQL(nil).OriginDDL()
	require.NoError(t, err)
	testsql.Exec(t, admin, script, script, grant)
	require.NoError(t, store.Start(t.Context(), many))
	saveOrigins(t, store, originsAt("1", 2))
	require.NoError(t, store.DeleteOrigins(t.Context(), users))
}

func TestTheTableOfOriginsLiesBesideThatOfCheckpoints(t *testing.T) {
	t.Parallel()
	address := testsql.Postgres(t)
	admin := testsql.OpenPostgres(t, address)
	require.NoError(t, checkpoint.NewSQL(admin).Save(t.Context(), users))
	testsql.Exec(t, admin, "CREATE SCHEMA app")
	saveOrigins(t, checkpoint.NewSQL(testsql.OpenPostgres(t, address+"&search_path=app,public")), originsAt("1", 2))
	require.Equal(t, 2, testsql.Value[int](t, admin, "SELECT count(*) FROM public.couchflow_origins"))
}

func TestInSchemaHidesNeitherOriginsNorParts(t *testing.T) {
	t.Parallel()
	db := testsql.OpenPostgres(t, testsql.Postgres(t))
	second := users
	second.Job = couchflow.PartName("users", 1)
	saveOrigins(t, checkpoint.NewSQL(db), originsAt("1", 2))
	require.NoError(t, checkpoint.NewSQL(db).Save(t.Context(), second))
	testsql.Exec(t, db, "CREATE SCHEMA sync")

	store := checkpoint.NewSQL(db, checkpoint.InSchema("sync"))
	env := couchflow.Env{Job: "users", ManyOrigins: true}
	for range 2 {
		err := store.Start(t.Context(), env)
		require.ErrorContains(t, err, "would no longer see")
		_, statement, _ := strings.Cut(err.Error(), "run: ")
		testsql.Exec(t, db, statement)
	}
	require.NoError(t, store.Start(t.Context(), env))
	require.Equal(t, originsAt("1", 2), listOrigins(t, store))
	requireHolds(t, store, second)
}

func TestASaveInPostgreSQLWritesOnlyItsOrigins(t *testing.T) {
	t.Parallel()
	db := testsql.OpenPostgres(t, testsql.Postgres(t))
	store := checkpoint.NewSQL(db)
	saveOrigins(t, store, originsAt("1", 4000))
	require.Equal(t, 2, testsql.Value[int](t, db, "SELECT count(DISTINCT xmin::text) FROM couchflow_origins"), "statements")
	saveOrigins(t, store, originsAt("2", 3))
	require.Equal(t, 3, testsql.Value[int](t, db, "SELECT count(*) FROM couchflow_origins o JOIN couchflow_checkpoints c ON o.xmin = c.xmin"))
}

func TestASaveInAFileCostsTheSameBesideThousandsOfOrigins(t *testing.T) {
	cost := func(others int) (bytes int, allocations float64) {
		path := filepath.Join(t.TempDir(), "state.json")
		store := newFile(t, path)
		saveOrigins(t, store, originsAt("1", others))
		before := readFile(t, path+".origins")
		moved := originsAt("2", 3)
		allocations = testing.AllocsPerRun(5, func() { saveOrigins(t, store, moved) })
		appended, isKept := strings.CutPrefix(readFile(t, path+".origins"), before)
		require.True(t, isKept)
		return len(appended), allocations
	}
	fewBytes, fewAllocations := cost(3)
	manyBytes, manyAllocations := cost(5000)
	require.Equal(t, fewBytes, manyBytes)
	require.Less(t, manyAllocations, 2*fewAllocations)
}

func TestTheFileOfOriginsDoesNotGrowForEver(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "state.json")
	store, reader := newFile(t, path), checkpoint.NewFile(path)
	saveOrigins(t, store, originsAt("idle", 20))
	for i := range 30 {
		moved := originsAt(strings.Repeat("g", 10_000)+fmt.Sprint(i), 10)
		saveOrigins(t, store, moved)
		require.Equal(t, append(moved, originsAt("idle", 20)[10:]...), listOrigins(t, reader))
		require.Less(t, len(readFile(t, path+".origins")), 1300_000)
	}
}

func TestACrashAtAnyByteOfTheFileOfOriginsLosesOnlyTheLastSave(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "state.json")
	store := newFile(t, path)
	saveOrigins(t, store, originsAt("1", 1))
	firstEnd := len(readFile(t, path+".origins"))
	saveOrigins(t, store, originsAt("2", 2))
	whole := readFile(t, path+".origins")

	for cut := range len(whole) {
		want, lineEnd := originsAt("1", 1), len(whole)
		if cut < firstEnd {
			want, lineEnd = originsAt("", 0), firstEnd
		}
		zeroed := whole[:cut] + strings.Repeat("\x00", lineEnd-cut)
		withHole := whole[:cut] + "\x00" + whole[cut+1:lineEnd]
		for _, content := range []string{zeroed, withHole, whole[:cut]} {
			require.NoError(t, os.WriteFile(path+".origins", []byte(content), 0o600))
			require.Equal(t, want, listOrigins(t, checkpoint.NewFile(path)), content)
			if cut%40 == 0 { // Saving syncs, and so is slow.
				require.NoError(t, store.Close())
				saveOrigins(t, store, originsAt("3", 1))
				require.Equal(t, originsAt("3", 1), listOrigins(t, checkpoint.NewFile(path)), content)
			}
		}
	}
}

func TestADamagedFileOfOriginsIsNamedAndLeftAlone(t *testing.T) {
	t.Parallel()
	whole := readFile(t, "testdata/v1.json.origins")
	path := filepath.Join(t.TempDir(), "state.json")
	store := newFile(t, path)
	for _, content := range []string{"someone's notes", whole[:30] + "\x00" + whole[31:], whole + whole[:30] + "\n", `[{"version":1,"job_id":"users"}]` + "\n"} {
		require.NoError(t, os.WriteFile(path+".origins", []byte(content), 0o600))
		_, listErr := store.ListOrigins(t.Context(), couchflow.OriginQuery{Job: "users"})
		checkErr := store.Check(couchflow.ContextWithEnv(t.Context(), couchflow.Env{ManyOrigins: true}))
		for _, err := range []error{listErr, checkErr, store.SaveWithOrigins(t.Context(), users, originsAt("1", 1)), store.DeleteOrigins(t.Context(), users)} {
			require.ErrorIs(t, err, couchflow.ErrStateDamaged, content)
			require.ErrorContains(t, err, path+".origins")
		}
		require.Equal(t, content, readFile(t, path+".origins"))
	}
}

// BenchmarkSaveWithOrigins saves ten origins, beside few and beside many others.
func BenchmarkSaveWithOrigins(b *testing.B) {
	stores := map[string]func(*testing.B) couchflow.OriginStore{
		"File": func(b *testing.B) couchflow.OriginStore {
			store := checkpoint.NewFile(filepath.Join(b.TempDir(), "state.json"))
			b.Cleanup(func() { require.NoError(b, store.Close()) })
			return store
		},
		"SQLite": func(b *testing.B) couchflow.OriginStore {
			sink, err := sqlite.New(sqlite.Config{Path: filepath.Join(b.TempDir(), "state.db")})
			require.NoError(b, err)
			b.Cleanup(func() { require.NoError(b, sink.Close()) })
			return checkpoint.NewSQL(sink.DB())
		},
		"PostgreSQL": func(b *testing.B) couchflow.OriginStore {
			return checkpoint.NewSQL(testsql.OpenPostgres(b, testsql.Postgres(b)))
		},
	}
	position := strings.Repeat("g", 200)
	for name, newStore := range stores {
		for _, total := range []int{100, 50_000} {
			b.Run(fmt.Sprintf("%s/origins=%d", name, total), func(b *testing.B) {
				store := newStore(b)
				saveOrigins(b, store, originsAt(position, total))
				moved := originsAt(position+"2", 10)
				for b.Loop() {
					saveOrigins(b, store, moved)
				}
			})
		}
	}
}

// The store of a job of many databases can say which of them are failing, also in another process.
func ExampleMemory_ListOrigins() {
	ctx := context.Background()
	store := checkpoint.NewMemory()
	job := couchflow.Checkpoint{Job: "users"}
	err := store.SaveWithOrigins(ctx, job, []couchflow.OriginCheckpoint{ // The pipeline does this.
		{Origin: "userdb-ann", Checkpoint: job, State: couchflow.OriginCurrent},
		{Origin: "userdb-bob", Checkpoint: job, State: couchflow.OriginFailing, Problem: "forbidden"},
	})
	if err != nil {
		panic(err)
	}

	failing, err := store.ListOrigins(ctx, couchflow.OriginQuery{Job: "users", State: couchflow.OriginFailing})
	if err != nil {
		panic(err)
	}
	for _, origin := range failing {
		fmt.Println(origin.Origin, origin.Problem)
	}
	// Output: userdb-bob forbidden
}
