package mapping_test

import (
	"database/sql"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"strings"
	"testing"
	"unicode"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testserver"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/process/mapping"
	"github.com/couchflow/couchflow/sink/mysql"
	"github.com/couchflow/couchflow/sink/oracle"
	"github.com/couchflow/couchflow/sink/postgres"
	"github.com/couchflow/couchflow/sink/sqlite"
)

type tableSink interface {
	couchflow.Sink
	couchflow.Starter
	DB() *sql.DB
	Close() error
}

func emptyDatabase(t *testing.T, kind testserver.Kind) string {
	return testsql.EmptyDatabase(t, testenv.Shared(t, kind))
}

// onEachServer runs test with a sink that has created the tables in an empty database.
func onEachServer(t *testing.T, tables []mapping.Table, test func(*testing.T, tableSink)) {
	set, err := mapping.Compile([]mapping.Mapping{{Tables: tables}})
	require.NoError(t, err)
	for name, open := range map[string]func(*testing.T) (tableSink, error){
		"SQLite": func(t *testing.T) (tableSink, error) {
			return sqlite.New(sqlite.Config{Path: filepath.Join(t.TempDir(), "names.db"), Mapping: set, CreateTables: true})
		},
		"PostgreSQL": func(t *testing.T) (tableSink, error) {
			return postgres.New(postgres.Config{URL: emptyDatabase(t, testserver.PostgreSQL), Mapping: set, CreateTables: true})
		},
		"MySQL": func(t *testing.T) (tableSink, error) {
			return mysql.New(mysql.Config{URL: emptyDatabase(t, testserver.MySQL), Mapping: set, CreateTables: true})
		},
		"MariaDB": func(t *testing.T) (tableSink, error) {
			return mysql.New(mysql.Config{URL: emptyDatabase(t, testserver.MariaDB), Mapping: set, CreateTables: true})
		},
		"Oracle": func(t *testing.T) (tableSink, error) {
			return oracle.New(oracle.Config{URL: emptyDatabase(t, testserver.Oracle), Mapping: set, CreateTables: true})
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			sink, err := open(t)
			require.NoError(t, err)
			t.Cleanup(func() { require.NoError(t, sink.Close()) })
			require.NoError(t, sink.Start(t.Context(), couchflow.Env{}))
			test(t, sink)
		})
	}
}

// The row also shows that a table of 120 columns holds the longest id with the values that take most room in MySQL.
func TestServersTakeTheNamesWithoutQuotes(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 0))
	id := mapping.Column{Name: "doc_id", Path: "$._id"}
	tables := []mapping.Table{{Name: "root", PrimaryKey: []string{"doc_id"}, Columns: []mapping.Column{id}}}
	columns := mapping.NameColumns([]string{"doc_id"}, mapping.AwkwardPaths(random, 119))
	for _, name := range columns {
		tables[0].Columns = append(tables[0].Columns, mapping.Column{Name: name, Path: "$.text"})
	}
	children := mapping.NameTables([]string{"root"}, append(mapping.AwkwardPaths(random, 30), []string{"root", "pkey"}))
	for _, name := range children {
		tables = append(tables, mapping.Table{
			Name: name, Parent: "root", SourceArray: "$.list", ForeignKey: []string{"doc_id"}, PrimaryKey: []string{"doc_id", "n"},
			Columns: []mapping.Column{id, {Name: "n", Path: "$", Type: "integer"}},
		})
	}
	onEachServer(t, tables, func(t *testing.T, sink tableSink) {
		var longID strings.Builder
		for i := range rune(650) { // PostgreSQL's index takes about 2,700 bytes.
			longID.WriteRune('𠀀' + i)
		}
		text := strings.Repeat("x", 40)
		require.NoError(t, sink.Write(t.Context(), testsql.Batch(fmt.Sprintf(`{"_id":"%s","text":%q,"list":[7]}`, &longID, text))))

		spell := func(name string) string { return name }
		if _, isOracle := sink.(*oracle.Sink); isOracle {
			spell = func(name string) string {
				if strings.ContainsFunc(name, func(r rune) bool { return r > unicode.MaxASCII }) {
					return `"` + name + `"` // The sink puts only ASCII names in upper case.
				}
				return name
			}
		}
		for _, name := range columns {
			require.Equal(t, text, testsql.Value[string](t, sink.DB(), "SELECT "+spell(name)+" FROM root"), name)
		}
		for _, name := range children {
			require.Equal(t, 7, testsql.Value[int](t, sink.DB(), "SELECT n FROM "+spell(name)), name)
		}
	})
}

func TestReservedWordsCoverThoseOfTheServers(t *testing.T) {
	for query, open := range map[string]func() *sql.DB{
		"SELECT word FROM pg_get_keywords() WHERE catcode IN ('R', 'T')": func() *sql.DB { return testsql.OpenPostgres(t, testsql.Postgres(t)) },
		"SELECT LOWER(WORD) FROM information_schema.KEYWORDS WHERE RESERVED": func() *sql.DB {
			return testsql.OpenMySQL(t, emptyDatabase(t, testserver.MySQL), nil)
		},
	} {
		words := testsql.Table(t, open(), query)
		require.NotEmpty(t, words)
		for _, word := range words {
			require.True(t, mapping.ReservedWords[word], word)
		}
	}
}

func TestNamesThatMySQLConfusesAreFoldedAlike(t *testing.T) {
	var letters []rune
	for r := range rune(0x10000) {
		if !mapping.IsSeparator(r) {
			letters = append(letters, r)
		}
	}
	db := testsql.OpenMySQL(t, emptyDatabase(t, testserver.MySQL), nil)
	weights := testsql.Value[string](t, db, "SELECT WEIGHT_STRING(CONVERT(? USING utf8mb3) COLLATE utf8mb3_general_ci)", string(letters))
	require.Len(t, weights, 2*len(letters))
	first := map[string]string{}
	for i, letter := range letters {
		weight := weights[2*i : 2*i+2]
		if first[weight] == "" {
			first[weight] = string(letter)
		}
		require.Equal(t, mapping.FoldName(first[weight]), mapping.FoldName(string(letter)), "%s and %c", first[weight], letter)
	}
}
