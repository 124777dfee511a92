package oracle

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/tables/rowmap"
)

func TestHistoryTable(t *testing.T) {
	server := &fake{
		tables: map[string][]string{
			"LOG": {
				"DOC_ID VARCHAR2 3000 3000 - - key", "DOC_REV VARCHAR2 1020 255", "OP VARCHAR2 24 6", "CHANGE_ID VARCHAR2 128 32",
				"MAPPING_ID VARCHAR2 64 16", "CHANGE_NUMBER NUMBER 22 0 19 0 key", "WRITTEN_AT TIMESTAMP(6) 11 0 - 6",
			},
			"COUCHFLOW_STAMPS": {"TABLE_KEY VARCHAR2 256 64 - - key", "LAST_STAMP NUMBER 22 0 19 0"},
		},
		// The driver may give a number as a float.
		answers:   [][][]any{{{"a", 2e6}}, {{"a", 2e6, "upsert", "1-a", "digest"}}, nil},
		lastStamp: "1772360100000009",
	}
	set := parse(t, `{"tables": [{"name": "log", "history": true}]}`)
	require.NoError(t, server.write(t, Config{Mapping: set}, tombstone("a")))

	const id = "12dd8f838c195aa043dfd9307de9217c"
	stamp := []string{"2026-03-01 10:15:00.000001000"}
	require.Equal(t, []call{
		{`SELECT "DOC_ID", MAX("CHANGE_NUMBER") FROM "LOG" WHERE ("DOC_ID") IN ((:1)) GROUP BY "DOC_ID"`, []any{"a"}},
		{`SELECT "DOC_ID", "CHANGE_NUMBER", "OP", "DOC_REV", "CHANGE_ID" FROM "LOG" WHERE ("DOC_ID", "CHANGE_NUMBER") IN ((:1, TO_NUMBER(:2)))`, []any{"a", "2000000"}},
		{`SELECT "DOC_ID", "CHANGE_ID" FROM "LOG" WHERE ("DOC_ID", "CHANGE_ID") IN ((:1, :2)) GROUP BY "DOC_ID", "CHANGE_ID"`, []any{"a", id}},
		{
			`INSERT INTO "LOG" ("WRITTEN_AT", "DOC_ID", "DOC_REV", "OP", "CHANGE_ID", "MAPPING_ID", "CHANGE_NUMBER") VALUES (` + fmt.Sprintf(timestamp, 1) + `, :2, :3, :4, :5, :6, TO_NUMBER(:7))`,
			[]any{stamp, []string{"a"}, []string{"2-a"}, []string{"delete"}, []string{id}, []string{(*rowmap.Set)(set).ID()}, []string{"2000001"}},
		},
	}, server.calls[:4])
	require.Equal(t, call{
		`UPDATE "LOG" SET "WRITTEN_AT" = ` + fmt.Sprintf(timestamp, 1) + ` WHERE "WRITTEN_AT" = ` + fmt.Sprintf(timestamp, 2) + ` AND "DOC_ID" = :3 AND "CHANGE_NUMBER" = TO_NUMBER(:4)`,
		[]any{[]string{"2026-03-01 10:15:00.000009000"}, stamp, []string{"a"}, []string{"2000001"}},
	}, server.calls[5])
}
