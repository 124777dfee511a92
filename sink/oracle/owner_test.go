package oracle

import (
	"crypto/sha256"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
)

func TestOwnerIsRecordedAndAnotherRefused(t *testing.T) {
	server := documentsServer()
	server.env.Job = "job"
	require.NoError(t, server.write(t, Config{}, change("a", "")))
	key := fmt.Sprintf("'%x'", sha256.Sum256([]byte("documents")))
	read := call{sql: `SELECT "OWNER_KEY", "OWNER" FROM "COUCHFLOW_OWNERS" WHERE "OWNER_KEY" IN (` + key + `) ORDER BY "OWNER_KEY"`}
	const touch = `UPDATE "COUCHFLOW_OWNERS" SET "TABLE_NAME" = "TABLE_NAME" WHERE `
	const insert = `INSERT INTO "COUCHFLOW_OWNERS" ("OWNER_KEY", "TABLE_NAME", "OWNER") `
	require.Equal(t, []call{
		{`CREATE TABLE "COUCHFLOW_OWNERS" ("OWNER_KEY" VARCHAR2(64 CHAR) NOT NULL PRIMARY KEY, "TABLE_NAME" VARCHAR2(255 CHAR) NOT NULL, "OWNER" CLOB NOT NULL)`, nil},
		{insert + `SELECT "OWNER_KEY", "TABLE_NAME", "OWNER" FROM "COUCHFLOW_OWNERS" WHERE 1 = 0`, nil},
		{touch + `1 = 0`, nil},
		{commit, nil},
		read,
		read,
		{insert + `VALUES (` + key + `, :1, '{}')`, []any{"documents"}},
		{commit, nil},
		{touch + `"OWNER_KEY" = ` + key, nil},
		read,
		{`UPDATE "COUCHFLOW_OWNERS" SET "OWNER" = :1 WHERE "OWNER_KEY" = ` + key, []any{`{"origin":"db","jobs":["job"]}`}},
	}, server.ownerCalls)

	server.hasRows = true
	foreign := change("a", "")
	foreign.Origin = "other"
	require.ErrorContains(t, server.write(t, Config{}, foreign), `it holds the documents of "db"`)
}

func TestRemoveOnlyMarksARow(t *testing.T) {
	server := documentsServer()
	removal := tombstone("a")
	removal.Op = couchflow.Remove
	require.NoError(t, server.write(t, Config{SoftDelete: true}, removal))
	require.Equal(t, call{
		`UPDATE "DOCUMENTS" SET "DELETED_AT" = ` + now + `, "UPDATED_AT" = ` + fmt.Sprintf(timestamp, 1) + ` WHERE "DELETED_AT" IS NULL AND "ID" = :2`,
		[]any{[]string{"2026-03-01 10:15:00.000001000"}, []string{"a"}},
	}, server.calls[0])
}

func TestEraseCountsAndThenDeletesChildrenFirst(t *testing.T) {
	server := ordersServer()
	server.stored = [][]any{{"a"}}
	erasure, err := server.sink(t, Config{Mapping: parse(t, orders)}).Erase(t.Context(), []couchflow.Change{tombstone("a")})
	require.NoError(t, err)
	require.Equal(t, 2, erasure.Rows)
	require.Equal(t, []call{
		{`SELECT "_id" FROM "ORDERS" WHERE ("_id") IN ((:1))`, []any{"a"}},
		{`SELECT "_id" FROM "ITEMS" WHERE ("_id") IN ((:1))`, []any{"a"}},
		{`DELETE FROM "ITEMS" WHERE "_id" = :1`, []any{[]string{"a"}}},
		{`DELETE FROM "ORDERS" WHERE "_id" = :1`, []any{[]string{"a"}}},
		{commit, nil},
	}, server.calls)
}
