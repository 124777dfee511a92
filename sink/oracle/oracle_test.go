package oracle

// No Oracle server is at hand, so these tests hold the sink's calls to the rules
// of go-ora and Oracle. The conformance suite in internal/tables/sqlsink runs on one if
// COUCHFLOW_TEST_ORACLE_URL names it.

import (
	"crypto/sha256"
	"database/sql"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	ora "github.com/sijms/go-ora/v2"
	"github.com/sijms/go-ora/v2/network"
	"github.com/stretchr/testify/require"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/process/mapping"
)

func parse(t *testing.T, text string) *mapping.Set {
	set, err := mapping.Parse("test.json", []byte(text))
	require.NoError(t, err)
	return set
}

func change(id, members string) couchflow.Change {
	return couchflow.Change{ID: id, Rev: "1-a", Origin: "db", Doc: []byte("{" + members + "}")}
}

func tombstone(id string) couchflow.Change {
	return couchflow.Change{ID: id, Rev: "2-a", Origin: "db", Op: couchflow.Delete, Doc: []byte("{}")}
}

const (
	now       = "(SYSTIMESTAMP AT TIME ZONE 'UTC')"
	commit    = "COMMIT WRITE IMMEDIATE WAIT"
	timestamp = "TO_TIMESTAMP(:%d, 'YYYY-MM-DD HH24:MI:SS.FF9', 'NLS_CALENDAR=GREGORIAN')"
)

func documentsServer() *fake {
	return &fake{tables: map[string][]string{
		"DOCUMENTS": {
			"ID VARCHAR2 4000 4000 - - key", "REV VARCHAR2 4000 4000", "DOC CLOB 4000 0", "UPDATED_AT TIMESTAMP(6) 11 0 - 6", "DELETED_AT TIMESTAMP(6) 11 0 - 6",
		},
		"COUCHFLOW_STAMPS": {"TABLE_KEY VARCHAR2 256 64 - - key", "LAST_STAMP NUMBER 22 0 19 0"},
	}}
}

func TestDocumentTable(t *testing.T) {
	server := documentsServer()
	require.NoError(t, server.write(t, Config{SoftDelete: true, Schema: "app"}, change("a", `"n":1`), tombstone("b")))
	merge := `MERGE INTO "APP"."DOCUMENTS" d USING (SELECT ` + fmt.Sprintf(timestamp, 1) + ` AS "UPDATED_AT", :2 AS "ID", :3 AS "REV", TO_CLOB(:4) AS "DOC" FROM DUAL) s` +
		` ON (d."ID" = s."ID") WHEN MATCHED THEN UPDATE SET "REV" = s."REV", `
	stamp := []string{"2026-03-01 10:15:00.000001000"}
	require.Equal(t, []call{
		{merge + `"DELETED_AT" = COALESCE(d."DELETED_AT", ` + now + `), "UPDATED_AT" = s."UPDATED_AT" WHERE DECODE(d."REV", s."REV", 0, 1) = 1 OR d."DELETED_AT" IS NULL OR d."UPDATED_AT" IS NULL` +
			` WHEN NOT MATCHED THEN INSERT ("UPDATED_AT", "ID", "REV", "DOC", "DELETED_AT") VALUES (s."UPDATED_AT", s."ID", s."REV", s."DOC", ` + now + `)`,
			[]any{stamp, []string{"b"}, []string{"2-a"}, []string{"{}"}}},
		{merge + `"DOC" = s."DOC", "DELETED_AT" = NULL, "UPDATED_AT" = s."UPDATED_AT"` +
			` WHERE DECODE(d."REV", s."REV", 0, 1) = 1 OR ((d."DOC" IS NOT NULL OR s."DOC" IS NOT NULL) AND NVL(DBMS_LOB.COMPARE(d."DOC", s."DOC"), 1) <> 0)` +
			` OR d."DELETED_AT" IS NOT NULL OR d."UPDATED_AT" IS NULL` +
			` WHEN NOT MATCHED THEN INSERT ("UPDATED_AT", "ID", "REV", "DOC") VALUES (s."UPDATED_AT", s."ID", s."REV", s."DOC")`,
			[]any{stamp, []string{"a"}, []string{"1-a"}, []string{`{"n":1}`}}},
		{fmt.Sprintf(`UPDATE "APP"."COUCHFLOW_STAMPS" SET "LAST_STAMP" = GREATEST("LAST_STAMP" + 1, TO_NUMBER(:1)) WHERE "TABLE_KEY" = '%x'`, sha256.Sum256([]byte("documents"))),
			[]any{"1772360100000001"}},
		{commit, nil},
	}, server.calls)
}

func TestAWriteThatWasOvertakenStampsItsRowsAgain(t *testing.T) {
	server := documentsServer()
	server.lastStamp = "1772360100000007"
	require.NoError(t, server.write(t, Config{}, change("a", "")))
	require.Equal(t, []call{
		{`UPDATE "DOCUMENTS" SET "UPDATED_AT" = ` + fmt.Sprintf(timestamp, 1) + ` WHERE "UPDATED_AT" = ` + fmt.Sprintf(timestamp, 2) + ` AND "ID" = :3`,
			[]any{[]string{"2026-03-01 10:15:00.000007000"}, []string{"2026-03-01 10:15:00.000001000"}, []string{"a"}}},
		{commit, nil},
	}, server.calls[2:])
}

const orders = `{"tables": [
	{"name": "orders", "primary_key": "code", "columns": {"note": "$.note", "code": "$.code", "_id": "$._id",
	 "total": {"path": "$.total", "type": "decimal"}, "seen": {"path": "$.seen", "type": "timestamp"}, "paid": {"path": "$.paid", "type": "boolean"}}},
	{"name": "items", "parent": "orders", "source_array": "$.items", "foreign_key": {"column": "code"}, "columns": {"_id": "$._id", "sku": {"path": "$", "type": "text(3)"}}}]}`

func ordersServer() *fake {
	return &fake{tables: map[string][]string{
		"ORDERS": {"NOTE CLOB 4000 0", "CODE VARCHAR2 40 40 - - key", "_id VARCHAR2 40 40", "TOTAL NUMBER 22 0", "SEEN TIMESTAMP(3) 11 0 - 3", "PAID NUMBER 22 0 1 0"},
		"ITEMS":  {"_id VARCHAR2 40 40", "SKU VARCHAR2 3 3", "CODE VARCHAR2 40 40"},
	}}
}

func TestMappedTables(t *testing.T) {
	server := ordersServer()
	server.stored = [][]any{{"a", "A"}, {"b", "old"}}
	require.NoError(t, server.write(t, Config{Mapping: parse(t, orders)},
		change("a", `"code":"A","total":12345678901234567.89,"seen":"2026-03-01T10:15:00.5+02:00","paid":true,"items":["x",""]`),
		change("b", `"code":"B","total":9007199254740993,"note":""`), tombstone("c")))
	require.Equal(t, []call{
		{`SELECT "_id", "CODE" FROM "ORDERS" WHERE ("_id") IN ((:1), (:2))`, []any{"a", "b"}},
		{`DELETE FROM "ITEMS" WHERE "_id" = :1`, []any{[]string{"a", "b", "c"}}},
		{`DELETE FROM "ORDERS" WHERE "_id" = :1`, []any{[]string{"c"}}},
		{`DELETE FROM "ORDERS" WHERE "_id" = :1 AND "CODE" = :2`, []any{[]string{"b"}, []string{"old"}}},
		{`MERGE INTO "ORDERS" d USING (SELECT :1 AS "CODE", :2 AS "_id", TO_NUMBER(:3) AS "TOTAL", ` + fmt.Sprintf(timestamp, 4) + ` AS "SEEN", TO_NUMBER(:5) AS "PAID", TO_CLOB(:6) AS "NOTE" FROM DUAL) s` +
			` ON (d."CODE" = s."CODE") WHEN MATCHED THEN UPDATE SET "NOTE" = s."NOTE", "_id" = s."_id", "TOTAL" = s."TOTAL", "SEEN" = s."SEEN", "PAID" = s."PAID"` +
			` WHEN NOT MATCHED THEN INSERT ("CODE", "_id", "TOTAL", "SEEN", "PAID", "NOTE") VALUES (s."CODE", s."_id", s."TOTAL", s."SEEN", s."PAID", s."NOTE")`,
			[]any{[]string{"A"}, []string{"a"}, []string{"1234567890123456789E-2"}, []string{"2026-03-01 08:15:00.500000000"}, []string{"1"}, []string{""}}},
		{`INSERT INTO "ORDERS" ("CODE", "_id", "TOTAL", "SEEN", "PAID", "NOTE") VALUES (:1, :2, TO_NUMBER(:3), ` + fmt.Sprintf(timestamp, 4) + `, TO_NUMBER(:5), TO_CLOB(:6))`,
			[]any{[]string{"B"}, []string{"b"}, []string{"9007199254740993"}, []string{""}, []string{""}, []string{""}}},
		{`INSERT INTO "ITEMS" ("_id", "SKU", "CODE") VALUES (:1, :2, :3)`, []any{[]string{"a", "a"}, []string{"x", ""}, []string{"A", "A"}}},
		{commit, nil},
	}, server.calls)
}

func TestLongTextIsBoundWholeAndApartFromShort(t *testing.T) {
	server, changes := ordersServer(), []couchflow.Change{}
	for _, size := range []int{4001, 3999, 32_768, 4000, 200_000} {
		changes = append(changes, change(fmt.Sprint(size), fmt.Sprintf(`"code":"%d","note":%q`, size, strings.Repeat("x", size))))
	}
	require.NoError(t, server.write(t, Config{Mapping: parse(t, orders)}, changes...))
	short, long := server.calls[2].args, server.calls[3].args
	require.Equal(t, []string{strings.Repeat("x", 3999), strings.Repeat("x", 4000)}, short[len(short)-1])
	require.Equal(t, []string{"4001", "32768", "200000"}, long[0])
	require.Equal(t, []ora.Clob{{String: strings.Repeat("x", 4001), Valid: true}, {String: strings.Repeat("x", 32_768), Valid: true}, {String: strings.Repeat("x", 200_000), Valid: true}}, long[len(long)-1])
}

func TestPaddedColumnIsCastToItsOwnLength(t *testing.T) {
	server := &fake{tables: map[string][]string{"T": {"ID VARCHAR2 40 40 - - key", "A CHAR 1 1", "B CHAR 8 2"}}}
	require.NoError(t, server.write(t, Config{Mapping: parse(t, `{"tables": [{"name": "t", "primary_key": "id", "columns": {"id": "$._id", "a": "$.a", "b": "$.b"}}]}`)}, change("a", "")))
	require.Contains(t, server.calls[0].sql, `CAST(:2 AS CHAR(1 BYTE)) AS "A", CAST(:3 AS CHAR(2 CHAR)) AS "B"`)
}

func TestListsStayWithinAThousand(t *testing.T) {
	server, changes := ordersServer(), make([]couchflow.Change, 2500)
	for i := range changes {
		changes[i] = change(fmt.Sprint(i), fmt.Sprintf(`"code":%d`, i))
	}
	require.NoError(t, server.write(t, Config{Mapping: parse(t, orders)}, changes...))
	require.Len(t, server.calls, 6, "three lookups, a delete, an insert and the commit")
	require.Len(t, server.calls[0].args, 1000)
}

func TestValuesThatOracleWouldChangeAreRejected(t *testing.T) {
	for members, reason := range map[string]string{
		`"code":""`:                                     "column code: the text is empty, which the database stores as NULL",
		`"code":"A","items":["éé"]`:                     "column sku: the text has 4 bytes",
		`"code":"A","paid":1.5`:                         "column paid: the value is a number, and not true",
		`"code":"A","total":` + strings.Repeat("1", 39): "column total: the number has 39 digits",
		`"code":"A","seen":"2026-03-01T10:15:00.1234Z"`: "column seen: the column keeps 3 digits",
	} {
		server := ordersServer()
		require.ErrorContains(t, server.write(t, Config{Mapping: parse(t, orders)}, change("a", members)), reason)
		require.Empty(t, server.calls)
	}
	server := ordersServer()
	server.charset = "WE8MSWIN1252"
	require.ErrorContains(t, server.write(t, Config{Mapping: parse(t, orders)}, change("a", `"code":"Ω"`)), "character set")
}

func TestEmptyTextThatBecomesNullIsCounted(t *testing.T) {
	server, reader := ordersServer(), sdkmetric.NewManualReader()
	server.env.MeterProvider = sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))
	require.NoError(t, server.write(t, Config{Mapping: parse(t, orders)}, change("a", `"code":"A","note":""`), change("b", `"code":"B","note":"some"`)))
	var collected metricdata.ResourceMetrics
	require.NoError(t, reader.Collect(t.Context(), &collected))
	all := collected.ScopeMetrics[0].Metrics
	i := slices.IndexFunc(all, func(m metricdata.Metrics) bool { return m.Name == "changes_worker_db_empty_as_null_total" })
	require.GreaterOrEqual(t, i, 0)
	require.EqualValues(t, 1, all[i].Data.(metricdata.Sum[int64]).DataPoints[0].Value)
}

func TestKeysThatCouldMergeIDsAreRefused(t *testing.T) {
	for _, id := range []string{"ID CHAR 20 20 - - key", "ID VARCHAR2 20 20 - - key BINARY_CI"} {
		server := &fake{tables: map[string][]string{"DOCUMENTS": {id, "REV VARCHAR2 99 99", "DOC CLOB 4000 0", "UPDATED_AT DATE 7 0"}}}
		require.ErrorContains(t, server.write(t, Config{}, tombstone("a")), "could give two documents one row")
	}
	require.ErrorContains(t, (&fake{linguistic: true}).write(t, Config{}), "set its NLS_COMP to BINARY")
}

func TestDDL(t *testing.T) {
	script, err := DDL(Config{Mapping: parse(t, orders)})
	require.NoError(t, err)
	require.Equal(t, `CREATE TABLE "ORDERS" (
  "NOTE" CLOB,
  "CODE" VARCHAR2(4000 BYTE) NOT NULL,
  "_id" VARCHAR2(4000 BYTE) NOT NULL,
  "TOTAL" NUMBER,
  "SEEN" TIMESTAMP(9),
  "PAID" NUMBER(1),
  PRIMARY KEY ("CODE")
);
CREATE INDEX "ORDERS__ID_x" ON "ORDERS" ("_id");
CREATE TABLE "ITEMS" (
  "_id" VARCHAR2(4000 BYTE) NOT NULL,
  "SKU" VARCHAR2(3 CHAR),
  "CODE" VARCHAR2(4000 BYTE),
  FOREIGN KEY ("CODE") REFERENCES "ORDERS" ("CODE")
);
CREATE INDEX "ITEMS__ID_x" ON "ITEMS" ("_id");
CREATE INDEX "ITEMS_CODE_x" ON "ITEMS" ("CODE");
`, regexp.MustCompile(`_[0-9A-F]{8}"`).ReplaceAllString(script, `_x"`))
}

func TestCreatedKeysFitAnIndex(t *testing.T) {
	textColumn := regexp.MustCompile(`"(\w+)" VARCHAR2\((\d+) (BYTE|CHAR)\)`)
	for _, types := range [][]string{{"text(1000)"}, {"text(1000)", "text(1000)"}, {"text(600)", "text(600)"}, {"text", "text(10)"}, {"json", "text"}} {
		key, columns := `"id"`, `"id": "$._id"`
		for i, typeName := range types {
			key += fmt.Sprintf(`, "c%d"`, i)
			columns += fmt.Sprintf(`, "c%d": {"path": "$.c", "type": %q}`, i, typeName)
		}
		script, err := DDL(Config{Mapping: parse(t, `{"tables": [{"name": "t", "primary_key": [`+key+`], "columns": {`+columns+`}}]}`)})
		require.NoError(t, err)
		matches := textColumn.FindAllStringSubmatch(script, -1)
		require.Len(t, matches, len(types)+1, script)
		keyBytes := 0
		for _, match := range matches {
			size, _ := strconv.Atoi(match[2])
			keyBytes += size * map[string]int{"BYTE": 1, "CHAR": 4}[match[3]]
		}
		require.Less(t, keyBytes, 6300, script)
	}
}

func TestAnIDThatIsTooLongForItsColumnIsRejectedAndNotCut(t *testing.T) {
	server := documentsServer()
	require.ErrorContains(t, server.write(t, Config{}, change(strings.Repeat("x", 4001), "")), "column id: the text has 4001")
	require.Empty(t, server.calls)
}

func TestAStandbyIsNamedAndItsConnectionIsClosed(t *testing.T) {
	server := ordersServer()
	server.t, server.failure = t, &network.OracleError{ErrCode: 16000, ErrMsg: "ORA-16000"}
	db := sql.OpenDB(server)
	defer func() { require.NoError(t, db.Close()) }()
	sink, err := New(Config{DB: db, Mapping: parse(t, orders)})
	require.NoError(t, err)
	err = sink.Write(t.Context(), couchflow.Batch{Changes: []couchflow.Change{tombstone("a")}})
	require.ErrorContains(t, err, "the server is a standby or is read-only")
	require.Equal(t, couchflow.ClassTransient, couchflow.ClassOf(err))
	require.Zero(t, db.Stats().OpenConnections)
}

func TestErrorClasses(t *testing.T) {
	for want, codes := range map[couchflow.Class][]int{
		couchflow.ClassTransient: {60, 54, 8177, 18, 20, 12514, 12516, 12519, 12520, 12541, 12170, 28, 1012, 1033, 1034, 1089, 3113, 3114, 3135, 12528, 12537, 257, 1653, 30036},
		couchflow.ClassFatal:     {1017, 28000, 28001, 1031, 942, 904, 1502, 8004},
		couchflow.ClassRejected:  {1, 1400, 1407, 1438, 1461, 1722, 1858, 2091, 2290, 2291, 12899, 20001},
	} {
		for _, code := range codes {
			server := ordersServer()
			server.failure = &network.OracleError{ErrCode: code, ErrMsg: "ORA: refused\nORA-03301: row with column values (CODE:'private')"}
			err := server.write(t, Config{Mapping: parse(t, orders)}, tombstone("a"))
			require.Equal(t, want, couchflow.ClassOf(err), code)
			require.ErrorIs(t, err, server.failure)
			require.ErrorContains(t, err, "oracle: table items: ORA: refused")
			require.NotContains(t, err.Error(), "private")
			require.Len(t, server.calls, 1, "there is no commit")
		}
	}
	require.True(t, isDisconnect(io.EOF) && isDisconnect(network.NewOracleError(3113)) && !isDisconnect(network.NewOracleError(60)))
}

func TestRefusedDDLIsFatalAndAnOutageIsNot(t *testing.T) {
	for want, codes := range map[couchflow.Class][]int{
		couchflow.ClassTransient: {54, 60, 4021, 14411, 604, 1653, 1658, 257, 1089, 3113, 12514, 16000},
		couchflow.ClassFatal:     {955, 957, 1450, 1727, 1754, 1792, 2264, 3001},
	} {
		for _, code := range codes {
			server := ordersServer()
			server.tables["ORDERS"] = server.tables["ORDERS"][1:]
			server.failure = &network.OracleError{ErrCode: code, ErrMsg: "ORA: failed"}
			err := server.write(t, Config{Mapping: parse(t, orders), CreateTables: true})
			require.Equal(t, want, couchflow.ClassOf(err), code)
			require.ErrorContains(t, err, "table orders: column note ($.note): ")
		}
	}
}

func TestBadConfigIsNamedWithoutItsPassword(t *testing.T) {
	for address, want := range map[string]string{
		"": "set either URL or DB", "oracle://u:hunter2%@host/x": "percent-encoded", "oracle://u:1/hunter2@host/x": "percent-encoded",
		"mysql://u:hunter2@host/x": "must be like oracle://", "oracle://u:hunter2@host/x?timeout=soon": "must be an integer",
	} {
		_, err := New(Config{URL: address})
		require.ErrorContains(t, err, want)
		require.NotContains(t, err.Error(), "hunter2")
	}
}
