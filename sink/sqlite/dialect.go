package sqlite

import (
	"cmp"
	"fmt"
	"math"
	"strconv"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/tables/coltype"
	"github.com/couchflow/couchflow/internal/tables/sqlsink"
)

const maxVariables = 32766

func dialect() *sqlsink.Dialect {
	return &sqlsink.Dialect{
		Name: "sqlite", Quote: `"`, MaxNameBytes: math.MaxInt16, ReservedPrefix: "sqlite_",
		TypeName: typeName, TimeType: "TEXT", SerialKey: "INTEGER PRIMARY KEY",
		LocationQuery: "SELECT file, NULL FROM pragma_database_list WHERE name = 'main'",
		NowQuery:      "SELECT strftime('%Y-%m-%d %H:%M:%f')", StampLayout: "2006-01-02T15:04:05.000Z", Greatest: "max(%s, CAST(? AS INTEGER))",
		MustWriteFirst: true, FirstRowOnly: " LIMIT 1", Placeholder: "?",
		MaxRows:  func(s *sqlsink.Statement) int { return maxVariables / len(s.Columns) },
		Classify: Classify, IsDisconnect: func(error) bool { return false },
	}
}

var typeNames = map[coltype.Kind]string{
	coltype.Integer: "INTEGER", coltype.Float: "REAL", coltype.Boolean: "BOOLEAN", coltype.Date: "DATE", coltype.Timestamp: "TIMESTAMP",
}

func typeName(t coltype.Declared, _ int) string {
	switch {
	case t.Kind == coltype.Text && t.Size > 0:
		return fmt.Sprintf("VARCHAR(%d)", t.Size)
	case t.Kind == coltype.Decimal:
		return "" // Any numeric type would round a number that has to be kept as text.
	}
	return cmp.Or(typeNames[t.Kind], "TEXT")
}

func render(s *sqlsink.Statement, rows sqlsink.Rows) []sqlsink.Call {
	if s.Verb == sqlsink.Page {
		placeholder := func(int, *sqlsink.Column) string { return "? COLLATE BINARY" }
		page := sqlsink.PageSyntax{Placeholder: placeholder, Return: asText, Order: "%s COLLATE BINARY"}
		return []sqlsink.Call{{SQL: page.Render(s), Args: sqlsink.Flatten(s, rows, bind)}}
	}
	syntax := sqlsink.Syntax{
		Now: "strftime('%Y-%m-%dT%H:%M:%fZ')", Old: "d.%s", New: "excluded.%s",
		Differs: func(_ *sqlsink.Column, stored, bound string) string {
			return stored + " IS NOT " + bound + " COLLATE BINARY"
		},
	}
	// The comparison names its collation, since Describe cannot see the collation of a column without an index.
	exact := sqlsink.List(s.Columns, func(i int, _ *sqlsink.Column) string { return fmt.Sprintf("column%d COLLATE BINARY", i+1) })
	values := "SELECT " + exact + " FROM (VALUES " + sqlsink.Repeat("("+sqlsink.Repeat("?", len(s.Columns))+")", len(rows)) + ")"
	return []sqlsink.Call{{SQL: syntax.Standard(s, values, sqlsink.List(s.Returns, asText)), Args: sqlsink.Flatten(s, rows, bind)}}
}

// asText selects a column in a form that its type can convert again.
func asText(_ int, c *sqlsink.Column) string {
	if c.Type.Kind == coltype.Dynamic {
		return fmt.Sprintf("iif(typeof(%s) = 'text', json_quote(%[1]s), %[1]s)", c.Quoted)
	}
	return "+" + c.Quoted // The driver would parse a bare column that is declared as a time.
}

// bind gives SQLite a number wherever that is exact.
func bind(c *sqlsink.Column, text string) any {
	switch c.Type.Kind {
	case coltype.Integer, coltype.Decimal, coltype.Boolean:
	case coltype.Float:
		f, _ := strconv.ParseFloat(text, 64) // It was checked when it was converted.
		return f
	case coltype.Dynamic:
		if text == "true" || text == "false" {
			return text == "true"
		}
		if !rawjson.IsNumber(text) {
			text, _ = rawjson.Text(text)
			return text
		}
	default:
		return text
	}
	if number := coltype.ExactNumber(text); number != nil {
		return number
	}
	return text
}
