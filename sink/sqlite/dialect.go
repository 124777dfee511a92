package sqlite

import (
	"cmp"
	"fmt"
	"math"
	"strconv"

	"github.com/couchflow/couchflow/internal/jsonpath"
	"github.com/couchflow/couchflow/internal/sqlerr"
	"github.com/couchflow/couchflow/internal/sqlsink"
	"github.com/couchflow/couchflow/internal/sqltype"
)

const maxVariables = 32766

func dialect() *sqlsink.Dialect {
	return &sqlsink.Dialect{
		Name: "sqlite", Quote: `"`, MaxName: math.MaxInt16,
		TypeName: typeName, StampType: "TEXT", SerialKey: "INTEGER PRIMARY KEY",
		MustWriteFirst: true, FirstRowOnly: " LIMIT 1", Placeholder: "?",
		Stamps: sqlsink.StampSyntax{
			NowQuery: "SELECT strftime('%Y-%m-%d %H:%M:%f')", Layout: "2006-01-02T15:04:05.000Z", Greatest: "max(%s, CAST(? AS INTEGER))",
		},
		MaxRows:  func(s *sqlsink.Statement) int { return maxVariables / len(s.Columns) },
		Classify: sqlerr.Classify, Disconnected: func(error) bool { return false },
	}
}

func typeName(t sqltype.Declared, _ int) string {
	switch {
	case t.Kind == sqltype.Text && t.Size > 0:
		return fmt.Sprintf("VARCHAR(%d)", t.Size)
	case t.Kind == sqltype.Decimal:
		return "" // Any numeric type would round a number that has to be kept as text.
	}
	return cmp.Or(map[sqltype.Kind]string{
		sqltype.Integer: "INTEGER", sqltype.Float: "REAL", sqltype.Boolean: "BOOLEAN", sqltype.Date: "DATE", sqltype.Timestamp: "TIMESTAMP",
	}[t.Kind], "TEXT")
}

func spell(s *sqlsink.Statement, rows sqlsink.Rows) []sqlsink.Call {
	syntax := sqlsink.Syntax{
		Now: "strftime('%Y-%m-%dT%H:%M:%fZ')", Old: "d.%s", New: "excluded.%s",
		Differs: func(_ *sqlsink.Column, stored, bound string) string { return stored + " IS NOT " + bound },
	}
	// The catalogue does not show the collation of a column that has no index.
	exact := sqlsink.List(s.Columns, func(i int, _ *sqlsink.Column) string { return fmt.Sprintf("column%d COLLATE BINARY", i+1) })
	returns := sqlsink.List(s.Returns, func(_ int, c *sqlsink.Column) string {
		if c.Type.Kind == sqltype.Dynamic {
			return fmt.Sprintf("iif(typeof(%s) = 'text', json_quote(%[1]s), %[1]s)", c.Quoted)
		}
		return "+" + c.Quoted // The driver would parse a bare column that is declared as a time.
	})
	values := "SELECT " + exact + " FROM (VALUES " + sqlsink.Repeat("("+sqlsink.Repeat("?", len(s.Columns))+")", len(rows)) + ")"
	return []sqlsink.Call{{SQL: syntax.Standard(s, values, returns), Args: sqlsink.Flatten(s, rows, bind)}}
}

// bind gives SQLite a number wherever that is exact.
func bind(c *sqlsink.Column, text string) any {
	switch c.Type.Kind {
	case sqltype.Integer, sqltype.Decimal, sqltype.Boolean:
	case sqltype.Float:
		f, _ := strconv.ParseFloat(text, 64) // It was checked when it was converted.
		return f
	case sqltype.Dynamic:
		if text == "true" || text == "false" {
			return text == "true"
		} else if !jsonpath.IsNumber(text) {
			text, _ = jsonpath.Text(text)
			return text
		}
	default:
		return text
	}
	if number := sqltype.Binary(text); number != nil {
		return number
	}
	return text
}
