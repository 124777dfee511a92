package sqlite

import (
	"database/sql"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/tables/sqlsink"
)

func TestDeletesUseTheIndex(t *testing.T) {
	db, err := sql.Open("sqlite", ":memory:")
	require.NoError(t, err)
	defer func() { require.NoError(t, db.Close()) }()
	db.SetMaxOpenConns(1)
	handle := sqlsink.Handle{DB: db}
	require.NoError(t, handle.ExecDDL(t.Context(), "CREATE TABLE t (origin TEXT, id TEXT, n INTEGER, PRIMARY KEY (origin, id, n)); CREATE TABLE u (id TEXT PRIMARY KEY)"))
	id, origin := &sqlsink.Column{Quoted: "id"}, &sqlsink.Column{Quoted: "origin"}
	for want, s := range map[string]*sqlsink.Statement{
		"(origin=? AND id=?)": {Verb: sqlsink.Delete, Table: "t", Columns: []*sqlsink.Column{id, origin}},
		"(id=?)":              {Verb: sqlsink.Delete, Table: "u", Columns: []*sqlsink.Column{id}},
	} {
		row := make(sqlsink.Row, len(s.Columns))
		call := render(s, sqlsink.Rows{row, row, row})[0]
		plan, err := handle.Query(t.Context(), "EXPLAIN QUERY PLAN "+call.SQL, call.Args...)
		require.NoError(t, err)
		require.Contains(t, fmt.Sprint(plan), want)
	}
}
