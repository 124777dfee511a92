package mysql_test

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testserver"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/process/mapping"
	"github.com/couchflow/couchflow/sink/mysql"
)

// The conformance suite runs in internal/tables/sqlsink, once for all the SQL sinks.

func eachServer(t *testing.T, test func(t *testing.T, address string)) {
	t.Parallel()
	for _, kind := range []testserver.Kind{testserver.MySQL, testserver.MariaDB} {
		t.Run(kind.Name, func(t *testing.T) { test(t, testsql.EmptyDatabase(t, testenv.Shared(t, kind))) })
	}
}

func newSink(t *testing.T, cfg mysql.Config) *mysql.Sink {
	t.Helper()
	sink, err := mysql.New(cfg)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, sink.Close()) })
	return sink
}

// onTable returns a sink on a new table t, with the columns id and v.
func onTable(t *testing.T, cfg mysql.Config, definition string) *mysql.Sink {
	cfg.Mapping = testsql.Mapping(t, `{"tables": [{"name": "t", "primary_key": "id", "columns": {"id": "$._id", "v": "$.v"}}]}`)
	sink := newSink(t, cfg)
	testsql.Exec(t, sink.DB(), "DROP TABLE IF EXISTS t", "CREATE TABLE t "+definition)
	return sink
}

func withValue(typeName string) string { return "(id VARBINARY(50) PRIMARY KEY, v " + typeName + ")" }

func TestTypesOfMySQL(t *testing.T) {
	eachServer(t, func(t *testing.T, address string) {
		cases := [][4]string{ // type, a value, how it is stored, a value that is refused
			{"TINYINT", "-128", "-128", "128"},
			{"BIGINT UNSIGNED", "18446744073709551615", "18446744073709551615", "-1"},
			{"DECIMAL(4,2) UNSIGNED", "1.5", "1.5", "-1"},
			{"FLOAT(5,2)", "1.25", "1.25", "1.255"},
			{"BIT(7)", "65", "A", "128"},
			{"VARCHAR(2)", `"a "`, "a ", `"ab "`},
			{"CHAR(3)", `"ab"`, "ab", `"ab "`},
			{"TINYTEXT CHARACTER SET utf8mb4", `"é"`, "é", `"` + strings.Repeat("é", 128) + `"`},
			{"VARCHAR(20) CHARACTER SET utf8mb3", `"é"`, "é", `"😀private"`},
			{"VARCHAR(20) CHARACTER SET latin1", `"é"`, "é", `"Ωpriv"`},
			{"ENUM('it''s', 'new')", `"it's"`, "it's", `"NEW"`},
			{"DATETIME", `"2026-03-01T10:15:00+02:00"`, "2026-03-01 08:15:00", `"2026-03-01T10:15:00.5Z"`},
			{"TIMESTAMP(3) NULL", `"2026-03-01T10:15:00.125Z"`, "2026-03-01 10:15:00.125", `"2140-01-01T00:00:00Z"`},
			{"JSON", `"a\u0000"`, `"a\u0000"`, strings.Repeat("[", 101) + strings.Repeat("]", 101)},
		}
		if strings.HasSuffix(t.Name(), "/MySQL") { // MariaDB keeps JSON as text.
			cases = append(cases, [4]string{"JSON", "[9007199254740993]", "[9007199254740993]", "[123456789012345678901234567890]"}, [4]string{"JSON", "1", "1", `"\ud800"`})
		}
		for _, tt := range cases {
			// The URL asks for the loose settings, and must not get them.
			sink := onTable(t, mysql.Config{URL: address + "?sql_mode=''&time_zone='%2B09:00'&interpolateParams=true"}, withValue(tt[0]))
			require.NoError(t, sink.Start(t.Context(), couchflow.Env{}), tt)
			require.NoError(t, sink.Write(t.Context(), testsql.Batch(`{"_id":"a","v":`+tt[1]+`}`)), tt)
			require.NotContains(t, testsql.Rejection(t, sink, `{"_id":"a","v":`+tt[3]+`}`), "priv")
			utc := testsql.OpenMySQL(t, address, map[string]string{"time_zone": "'+00:00'"})
			require.Equal(t, []string{tt[2]}, testsql.Table(t, utc, "SELECT v FROM t"), tt)
			testsql.RequireTellsApart(t, sink, tt[1], tt[3])
		}
	})
}

func TestValuesThatTheServerRewritesAreComparedExactly(t *testing.T) {
	eachServer(t, func(t *testing.T, address string) {
		for _, tt := range [][3]string{ // type, a value, another value
			{"FLOAT", "1.2345678", "1.2345679"},
			{"DOUBLE(12,3)", "1234.567", "1234.568"},
			{"INT(6) ZEROFILL", "42", "43"},
			{"DECIMAL(6,2) ZEROFILL", "4.2", "4.3"},
			{"BIT(64)", "18446744073709551615", "18446744073709551614"},
			{"TIME(3)", `"10:15"`, `"10:15:00.001"`},
			{"BLOB", `"é\u0000"`, `"é"`},
			{"JSON", `{"b":0.10000000000000001,"a":[1e2,"0.10000000000000001"]}`, `{"b":0.10000000000000001,"a":[1e2,"0.1"]}`},
		} {
			testsql.RequireTellsApart(t, onTable(t, mysql.Config{URL: address}, withValue(tt[0])), tt[1], tt[2])
		}
	})
}

func TestARestartShowsOnlyIfTheServerDoesNotFlush(t *testing.T) {
	testenv.FullOnly(t)
	t.Parallel()
	for _, kind := range []testserver.Kind{testserver.MySQL, testserver.MariaDB} {
		t.Run(kind.Name, func(t *testing.T) {
			server := testenv.Private(t, kind)
			address := testsql.EmptyDatabase(t, server.URL)
			instanceWith := func(flush string) string {
				sink := newSink(t, mysql.Config{URL: address})
				testsql.Exec(t, sink.DB(), "SET GLOBAL innodb_flush_log_at_trx_commit = "+flush)
				instance, err := sink.ServerInstance(t.Context())
				require.NoError(t, err)
				return instance
			}
			flushing, unflushed := instanceWith("1"), instanceWith("2")
			admin := testsql.OpenMySQL(t, address, nil)
			uptime := func() string { return testsql.Table(t, admin, "SHOW GLOBAL STATUS LIKE 'Uptime'")[0] }
			before := uptime()
			testenv.Eventually(t, "a second has passed", func() bool { return uptime() != before })
			require.Equal(t, unflushed, instanceWith("2"))

			server.Crash()
			require.NoError(t, server.Resume(t.Context()))
			require.Equal(t, flushing, instanceWith("1"))
			require.NotEqual(t, unflushed, instanceWith("2"))
		})
	}
}

func TestUnsafeTablesAreRefused(t *testing.T) {
	eachServer(t, func(t *testing.T, address string) {
		for definition, reason := range map[string]string{
			withValue("TEXT") + " ENGINE = MyISAM":                     "its engine, MyISAM, has no transactions",
			withValue("SET('a')"):                                      "cannot be written exactly",
			"(id VARCHAR(50) PRIMARY KEY, v TEXT)":                     "could give two documents one row",
			"(id BINARY(50) PRIMARY KEY, v TEXT)":                      "cannot be written exactly",
			"(id VARBINARY(50), v TEXT, PRIMARY KEY (id(5)))":          "no unique key on exactly (id)",
			"(id VARBINARY(50) PRIMARY KEY, v TEXT, n INT NOT NULL)":   "the column n is NOT NULL",
			"(id VARBINARY(50) PRIMARY KEY, v INT AS (1 + 1) VIRTUAL)": "is filled by the database",
		} {
			require.ErrorContains(t, onTable(t, mysql.Config{URL: address}, definition).Start(t.Context(), couchflow.Env{}), reason)
		}
	})
}

func TestCallersHandleMustBeStrict(t *testing.T) {
	eachServer(t, func(t *testing.T, address string) {
		for reason, variables := range map[string]map[string]string{
			"add sql_mode=STRICT_ALL_TABLES": {"sql_mode": "''"}, "add charset=utf8mb4": {"character_set_client": "latin1"}, "time_zone is not": {"time_zone": "'+09:00'"},
		} {
			err := onTable(t, mysql.Config{DB: testsql.OpenMySQL(t, address, variables)}, withValue("TIMESTAMP NULL")).Start(t.Context(), couchflow.Env{})
			require.ErrorContains(t, err, reason)
			require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))
		}
		db := testsql.OpenMySQL(t, address, nil)
		sink := onTable(t, mysql.Config{DB: db}, withValue("TEXT"))
		require.NoError(t, sink.Start(t.Context(), couchflow.Env{}))
		require.NoError(t, sink.Close())
		require.NoError(t, db.PingContext(t.Context()), "it stays open")
		require.ErrorContains(t, checkpoint.NewSQL(db).Check(t.Context()), "only in PostgreSQL or SQLite")
	})
}

func TestStatementsAreSplitOnlyAtTheLimits(t *testing.T) {
	eachServer(t, func(t *testing.T, address string) {
		sink := onTable(t, mysql.Config{URL: address}, withValue("LONGTEXT"))
		sink.DB().SetMaxOpenConns(1)
		require.NoError(t, sink.Start(t.Context(), couchflow.Env{}))
		require.NoError(t, sink.Write(t.Context(), testsql.Batch("gone")), "the first write also records the owner")
		executed := func() int {
			n, _ := strconv.Atoi(strings.TrimPrefix(testsql.Table(t, sink.DB(), "SHOW SESSION STATUS LIKE 'Com_stmt_execute'")[0], "Com_stmt_execute|"))
			return n
		}
		for _, tt := range [][2]int{{2, 3}, {2000, 4}, {40_000, 5}} { // Lookup, delete, insert; update; an insert beyond 65,535 values.
			docs := []string{"gone"}
			for i := range tt[0] {
				docs = append(docs, fmt.Sprintf(`{"_id":"%d"}`, i))
			}
			before := executed()
			require.NoError(t, sink.Write(t.Context(), testsql.Batch(docs...)))
			require.Equal(t, tt[1], executed()-before)
		}
	})
}

func TestSettingsOfTheServer(t *testing.T) {
	testenv.FullOnly(t)
	address := testsql.EmptyDatabase(t, testenv.Private(t, testserver.MySQL).URL)
	admin := testsql.OpenMySQL(t, address, nil)
	testsql.Exec(t, admin, "SET GLOBAL max_allowed_packet = 1048576", "SET GLOBAL innodb_flush_log_at_trx_commit = 2")
	sink := onTable(t, mysql.Config{URL: address}, withValue("LONGTEXT"))
	require.NoError(t, sink.Start(t.Context(), couchflow.Env{}))
	require.Len(t, sink.Warnings(), 1)
	require.Contains(t, sink.Warnings()[0], "set innodb_flush_log_at_trx_commit to 1")

	doc := func(id string, size int) string {
		return `{"_id":"` + id + `","v":"` + strings.Repeat("x", size) + `"}`
	}
	require.NoError(t, sink.Write(t.Context(), testsql.Batch(doc("a", 600_000), doc("b", 600_000), doc("c", 1_040_000))))
	require.Contains(t, testsql.Rejection(t, sink, doc("d", 1<<20)), "the server takes 1047552")

	testsql.Exec(t, admin, "SET GLOBAL super_read_only = ON")
	for _, attempt := range []func() error{
		func() error { return sink.Write(t.Context(), testsql.Batch(doc("e", 1))) },
		func() error { return sink.Check(t.Context()) },
	} {
		err := attempt()
		assert.ErrorContains(t, err, "the server is a standby or is read-only")
		assert.Equal(t, couchflow.ClassTransient, couchflow.ClassOf(err), "a primary that was demoted may come back")
		assert.Zero(t, sink.DB().Stats().OpenConnections, "new connections could reach another server")
	}
	testsql.Exec(t, admin, "SET GLOBAL read_only = OFF")
	require.NoError(t, sink.Write(t.Context(), testsql.Batch(doc("e", 1))))
}

func TestSetUpErrorsAreFatal(t *testing.T) {
	eachServer(t, func(t *testing.T, address string) {
		for address, want := range map[string]string{address + "x": "Unknown database", strings.Replace(address, "root@", "nobody:hunter2@", 1): "Access denied"} {
			err := newSink(t, mysql.Config{URL: address}).Start(t.Context(), couchflow.Env{})
			require.ErrorContains(t, err, want)
			require.NotContains(t, err.Error(), "hunter2")
			require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))
		}
	})
}

func TestBadConfigIsNamedWithoutItsPassword(t *testing.T) {
	for address, want := range map[string]string{
		"": "set either URL or DB", "mysql://u:hunter2@host": "names no database", "mysql://u:12/hunter2@host/db": "percent-encoded",
		"mysql://u:12?hunter2@host/db": "percent-encoded", "mysql://u:hunter2@host/db?tls=nope": "unknown config name", "u:hunter2@host/db": "neither like",
		"postgres://u:hunter2@host/db": "neither like", "u:hunter2/x": "neither like",
	} {
		_, err := mysql.New(mysql.Config{URL: address, Table: strings.Repeat("t", 65)})
		require.ErrorContains(t, err, want, address)
		require.ErrorContains(t, err, "longer than 64 bytes")
		require.NotContains(t, err.Error(), "hunter2")
	}
	newSink(t, mysql.Config{URL: "u:p@ss@tcp(127.0.0.1:1)/db?parseTime=true"})
}

func TestOldRowsAreFoundByIndexWhileStatisticsAreStale(t *testing.T) {
	eachServer(t, func(t *testing.T, address string) {
		set, err := mapping.Load("../../examples/tables/orders.json")
		require.NoError(t, err)
		sink := newSink(t, mysql.Config{URL: address, Mapping: set, CreateTables: true})
		require.NoError(t, sink.Start(t.Context(), couchflow.Env{}))
		testsql.Exec(t, sink.DB(), "ALTER TABLE order_items STATS_AUTO_RECALC = 0")
		orders := testenv.Orders(4010)
		for batch := range slices.Chunk(orders[:4000], 1000) {
			require.NoError(t, sink.Write(t.Context(), testsql.Batch(batch...)))
		}

		// A new connection opens the table anew, and so takes its rows for those of one order.
		sink = newSink(t, mysql.Config{URL: address, Mapping: set})
		sink.DB().SetMaxOpenConns(1) // The count of rows scanned is the connection's.
		scanned := func() (rows int) {
			require.NoError(t, sink.DB().QueryRowContext(t.Context(), "SHOW SESSION STATUS LIKE 'Handler_read_rnd_next'").Scan(new(string), &rows))
			return rows
		}
		before := scanned()
		require.NoError(t, sink.Write(t.Context(), testsql.Batch(orders[3990:]...)))
		require.Less(t, scanned()-before, 1000)
	})
}

func TestAUsedUpAutoIncrementIsFatalWhileATakenValueIsRejected(t *testing.T) {
	eachServer(t, func(t *testing.T, address string) {
		for typeName, last := range map[string]string{"TINYINT": "127", "INT": "2147483647", "INT UNSIGNED": "4294967295"} {
			sink := onTable(t, mysql.Config{URL: address}, "(id VARBINARY(50) UNIQUE, v INT UNIQUE, n "+typeName+" AUTO_INCREMENT PRIMARY KEY)")
			require.NoError(t, sink.Write(t.Context(), testsql.Batch(`{"_id":"a","v":1}`)))
			testsql.Rejection(t, sink, `{"_id":"b","v":1}`)

			testsql.Exec(t, sink.DB(), "ALTER TABLE t AUTO_INCREMENT = "+last)
			require.NoError(t, sink.Write(t.Context(), testsql.Batch(`{"_id":"last","v":2}`)))
			err := sink.Write(t.Context(), testsql.Batch(`{"_id":"c","v":3}`))
			require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err), "%s: %v", typeName, err)
		}
	})
}

func TestAnAccountThatCannotRecordOwnersGoesOnWithAWarning(t *testing.T) {
	testenv.FullOnly(t)
	address := testsql.EmptyDatabase(t, testenv.Private(t, testserver.MySQL).URL)
	admin := onTable(t, mysql.Config{URL: address}, withValue("TEXT")).DB()
	testsql.Exec(t, admin, "CREATE USER writer", "GRANT SELECT, INSERT, UPDATE, DELETE ON t TO writer")
	set := testsql.Mapping(t, `{"tables": [{"name": "t", "primary_key": "id", "columns": {"id": "$._id"}}]}`)
	sink := newSink(t, mysql.Config{URL: strings.Replace(address, "root", "writer", 1), Mapping: set})
	require.NoError(t, sink.Start(t.Context(), couchflow.Env{}))
	require.NoError(t, sink.Write(t.Context(), testsql.Batch(`{"_id":"a"}`)))
	require.Contains(t, strings.Join(sink.Warnings(), "\n"), "in: CREATE TABLE `couchflow_owners`")
}
