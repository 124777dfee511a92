package postgres_test

import (
	"crypto/rand"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/sink/postgres"
)

// oneColumn returns a sink on a new table t, whose column v has the given type.
func oneColumn(t *testing.T, address, typeName string) *postgres.Sink {
	sink := newSink(t, postgres.Config{URL: address, Mapping: testsql.Mapping(t, `{"tables": [{"name": "t", "primary_key": "id", "columns": {"id": "$._id", "v": "$.v"}}]}`)})
	testsql.Exec(t, sink.DB(), "DROP TABLE IF EXISTS t", "CREATE TABLE t (id text PRIMARY KEY, v "+typeName+")")
	return sink
}

func TestTypesOfPostgreSQL(t *testing.T) {
	t.Parallel()
	address := testsql.Postgres(t) + "&timezone=Asia/Tokyo&datestyle=SQL,DMY"
	testsql.Exec(t, testsql.OpenPostgres(t, address), `CREATE TYPE "Mood" AS ENUM ('calm')`, "CREATE DOMAIN cents AS numeric(4,2)", "CREATE DOMAIN price AS cents")
	for _, tt := range [][4]string{ // type, a value, how it is stored, a value that is refused
		{"smallint", "32767", "32767", "32768"},
		{"integer", "2.0", "2", "1.7"},
		{"numeric(2,-2)", "1200", "1200", "1250"},
		{"price", "1.5", "1.5", "1.555"},
		{"real", "3.14", "3.14", "3.14159265"},
		{"char(3)", `"ab"`, "ab", `"ab "`},
		{"varchar(2)[]", `["a\"",null,"\\"]`, `{"a\"",NULL,"\\"}`, `["abc"]`},
		{"int[]", "[1,2]", "{1,2}", "[1.5]"},
		{"timestamp(0)", `"2026-03-01T10:15:00+02:00"`, "01/03/2026 08:15:00", `"2026-03-01T10:15:00.5Z"`},
		{"timestamptz", `"2026-03-01 10:15"`, "01/03/2026 19:15:00 JST", `"now"`},
		{"time(0)", `"10:15"`, "10:15:00", `"10:15:00.5"`},
		{"bytea", `"\\x\u0000"`, `\x5c7800`, `"\ud800"`},
		{"json", `{"b":1.10, "a":"\u0000"}`, `{"b":1.10, "a":"\ufffd"}`, "\"\xff\""},
		{"jsonb", `"text"`, `"text"`, "1e200000"},
		{`"Mood"`, `"calm"`, "calm", `"private"`},
		{"tsvector", `"a"`, "'a'", `"private 'x"`},
		{"inet", `"192.0.2.1"`, "192.0.2.1/32", `"private"`},
		{"uuid", `"A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11"`, "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11", `"private"`},
	} {
		sink := oneColumn(t, address, tt[0])
		require.NoError(t, sink.Start(t.Context(), couchflow.Env{}), tt)
		require.NoError(t, sink.Write(t.Context(), testsql.Batch(`{"_id":"a","v":`+tt[1]+`}`)), tt)
		require.NotContains(t, testsql.Rejection(t, sink, `{"_id":"a","v":`+tt[3]+`}`), "private")
		require.Equal(t, []string{tt[2]}, testsql.Table(t, sink.DB(), "SELECT v::text FROM t"), tt)
		testsql.RequireTellsApart(t, sink, tt[1], tt[3])
	}
	for _, name := range []string{"money", "cents[]", "interval(0)"} {
		require.ErrorContains(t, oneColumn(t, address, name).Start(t.Context(), couchflow.Env{}), "of type "+name+", cannot be written exactly")
	}
}

func TestValuesThatTheServerRewritesAreComparedExactly(t *testing.T) {
	t.Parallel()
	address := testsql.Postgres(t) + "&timezone=Asia/Tokyo&extra_float_digits=0"
	for _, tt := range [][3]string{ // type, a value, another value
		{"float8", "0.30000000000000004", "0.3"},
		{"real", "1.0000001", "1"},
		{"float8[]", "[0.30000000000000004]", "[0.3]"},
		{"numeric(5,2)[]", "[1,null]", "[1.01,null]"},
		{"char(3)[]", `["a"]`, `["b"]`},
		{"boolean[]", "[true]", "[false]"},
		{"jsonb[]", `[{"b":1,"a":2}]`, `[{"b":1}]`},
		{"timestamptz[]", `["2026-03-01T10:15:00Z"]`, `["2026-03-01T10:15:01Z"]`},
		{"timestamptz", `"0001-01-01T00:00:00Z"`, `"0001-01-01T00:00:01Z"`},
		{"interval", `"P1DT90M"`, `"P1D"`},
		{"int4range", `"[1,5]"`, `"[1,5)"`},
	} {
		testsql.RequireTellsApart(t, oneColumn(t, address, tt[0]), tt[1], tt[2])
	}

	sink := oneColumn(t, address, "inet")
	require.NoError(t, sink.Write(t.Context(), testsql.Batch(`{"_id":"a","v":"192.0.2.1"}`, `{"_id":"c","v":"2001:DB8::0:1"}`)))
	b := testsql.Batch(`{"_id":"a","v":"192.0.2.1"}`, `{"_id":"b","v":"no address"}`, `{"_id":"c","v":"2001:DB8::0:1"}`)
	verdicts, err := sink.Compare(t.Context(), b.Changes, couchflow.DepthContents)
	require.NoError(t, err)
	require.Equal(t, []couchflow.Verdict{couchflow.VerdictSame, couchflow.VerdictMissing, couchflow.VerdictSame}, verdicts)
}

func TestColumnThatIsNarrowedMeanwhileDoesNotCutText(t *testing.T) {
	t.Parallel()
	sink := oneColumn(t, testsql.Postgres(t), "varchar(10)")
	require.NoError(t, sink.Start(t.Context(), couchflow.Env{}))
	testsql.Exec(t, sink.DB(), "ALTER TABLE t ALTER v TYPE varchar(2)")
	require.Contains(t, testsql.Rejection(t, sink, `{"_id":"a","v":"abc"}`), "22001")
}

func TestKeyTooLongForItsIndexIsRejected(t *testing.T) {
	t.Parallel()
	var id strings.Builder
	for range 200 {
		id.WriteString(rand.Text())
	}
	require.Contains(t, testsql.Rejection(t, oneColumn(t, testsql.Postgres(t), "text"), `{"_id":"`+id.String()+`"}`), "54000")
}

func TestKeysThatAnUpsertCannotUseAreRefused(t *testing.T) {
	t.Parallel()
	sink := oneColumn(t, testsql.Postgres(t), "text")
	testsql.Exec(t, sink.DB(), "ALTER TABLE t DROP CONSTRAINT t_pkey, ADD UNIQUE (id) DEFERRABLE, ADD UNIQUE (id, v)",
		"CREATE UNIQUE INDEX ON t (id) WHERE v IS NULL", "CREATE UNIQUE INDEX ON t (lower(id))")
	require.ErrorContains(t, sink.Start(t.Context(), couchflow.Env{}), "no unique key on exactly (id)")
}

func TestStatementsDoNotGrowWithTheBatch(t *testing.T) {
	t.Parallel()
	sink := startSink(t, postgres.Config{URL: testsql.Postgres(t), CreateTables: true, Mapping: testsql.Mapping(t, `{"tables": [
		{"name": "t", "primary_key": "id", "columns": {"id": "$._id"}},
		{"name": "c", "parent": "t", "source_array": "$.list", "foreign_key": {"column": "id"}, "columns": {"v": "$"}}]}`)})
	testsql.Exec(t, sink.DB(), "CREATE TABLE log (tx xid8)", "CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO log VALUES (pg_current_xact_id()); RETURN NULL; END'",
		"CREATE TRIGGER n AFTER INSERT OR DELETE ON t EXECUTE FUNCTION note()", "CREATE TRIGGER n AFTER INSERT OR DELETE ON c EXECUTE FUNCTION note()")
	docs := []string{"gone"}
	for i := range 5000 { // More values than a statement has parameters.
		docs = append(docs, fmt.Sprintf(`{"_id":"%d","list":[1,2,3,4,5,6,7]}`, i))
	}
	require.NoError(t, sink.Write(t.Context(), testsql.Batch(docs...)))
	require.Equal(t, []string{"4|1|35000"}, testsql.Table(t, sink.DB(), "SELECT count(*), count(DISTINCT tx), (SELECT count(*) FROM c) FROM log"))
}

func TestMappingMustSuitTheSink(t *testing.T) {
	long := strings.Repeat("c", 64)
	_, err := postgres.New(postgres.Config{URL: "postgres://127.0.0.1/db", SoftDelete: true,
		Mapping: testsql.Mapping(t, `{"tables": [{"name": "t", "primary_key": "id", "columns": {"id": "$._id", "`+long+`": "$.v"}}]}`)})
	require.ErrorContains(t, err, `table t: the name "`+long+`" is longer than 63 bytes`)
	require.ErrorContains(t, err, "set on_delete")
	_, err = postgres.DDL(postgres.Config{Mapping: testsql.Mapping(t, `{"mapping": {"a": "$.a"}}`)})
	require.ErrorContains(t, err, "is a transformer")
}
