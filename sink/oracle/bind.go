package oracle

import (
	"cmp"
	"database/sql"
	"fmt"
	"slices"
	"strings"

	ora "github.com/sijms/go-ora/v2"

	"github.com/couchflow/couchflow/internal/tables/coltype"
	"github.com/couchflow/couchflow/internal/tables/sqlsink"
)

// Every value is bound as text, and converted in the statement in a way that no
// NLS setting affects. The driver gives an array the type of its last element,
// so one type for all is the safe choice, and its own encoding of numbers is not exact.

// The variants of the types that hold a time.
const (
	plainTimestamp = "TIMESTAMP"
	zonedTimestamp = "TIMESTAMP WITH TIME ZONE"
)

func isLOB(c *sqlsink.Column) bool {
	return c.Type.Variant == "CLOB" || c.Type.Variant == "NCLOB" || c.Type.Variant == "JSON"
}

func isLong(value sql.NullString) bool { return len(value.String) > maxString }

func placeholders(columns []*sqlsink.Column, before int) string {
	return sqlsink.List(columns, func(i int, c *sqlsink.Column) string { return placeholder(c, before+i+1) })
}

// conversions has, by variant, the format that converts a bound text.
var conversions = map[string]string{
	"NUMBER": "TO_NUMBER(:%d)", "FLOAT": "TO_NUMBER(:%d)", "BOOLEAN": "TO_BOOLEAN(:%d)",
	"BINARY_FLOAT": "TO_BINARY_FLOAT(:%d)", "BINARY_DOUBLE": "TO_BINARY_DOUBLE(:%d)",
	"DATE":         "TO_DATE(:%d, 'YYYY-MM-DD HH24:MI:SS', 'NLS_CALENDAR=GREGORIAN')",
	plainTimestamp: "TO_TIMESTAMP(:%d, 'YYYY-MM-DD HH24:MI:SS.FF9', 'NLS_CALENDAR=GREGORIAN')",
	zonedTimestamp: "FROM_TZ(TO_TIMESTAMP(:%d, 'YYYY-MM-DD HH24:MI:SS.FF9', 'NLS_CALENDAR=GREGORIAN'), '+00:00')",
	"CLOB":         "TO_CLOB(:%d)", "NCLOB": "TO_NCLOB(:%d)", "JSON": "JSON(TO_CLOB(:%d))",
}

func placeholder(c *sqlsink.Column, n int) string {
	if c.Type.Padded { // Without the cast, the stored value would not equal the bound text.
		return fmt.Sprintf("CAST(:%d AS %s)", n, c.Type.Name)
	}
	return fmt.Sprintf(cmp.Or(conversions[c.Type.Variant], ":%d"), n)
}

// asText selects a column in a form that its type can convert again.
func asText(_ int, c *sqlsink.Column) string {
	switch c.Type.Variant {
	case "DATE", plainTimestamp:
		return "TO_CHAR(CAST(" + c.Quoted + " AS TIMESTAMP(9)), 'YYYY-MM-DD HH24:MI:SS.FF9', 'NLS_CALENDAR=GREGORIAN')"
	case zonedTimestamp:
		return "TO_CHAR(SYS_EXTRACT_UTC(" + c.Quoted + "), 'YYYY-MM-DD HH24:MI:SS.FF9', 'NLS_CALENDAR=GREGORIAN')"
	}
	return c.Quoted
}

// asExactText is asText for a column of any type. The server writes numbers, since the driver may make floats of them.
func asExactText(i int, c *sqlsink.Column) string {
	switch c.Type.Variant {
	case "NUMBER", "FLOAT":
		return "TO_CHAR(" + c.Quoted + ", 'TM9', 'NLS_NUMERIC_CHARACTERS=''.,''')"
	case "JSON":
		return "JSON_SERIALIZE(" + c.Quoted + " RETURNING CLOB)"
	}
	return asText(i, c)
}

// bindEach returns the arguments of a query, which has a placeholder for each value.
func bindEach(s *sqlsink.Statement, rows sqlsink.Rows) []any {
	return sqlsink.Flatten(s, rows, func(c *sqlsink.Column, text string) any { return bindText(c, text) })
}

// bindText writes 19.95 as 1995E-2, since the decimal point depends on the session.
func bindText(c *sqlsink.Column, text string) string {
	if !c.Type.Kind.In(coltype.Decimal, coltype.Float) || !strings.Contains(text, ".") {
		return text
	}
	d, _ := coltype.ParseNumber(text) // It was parsed when it was converted.
	d.Reduce(d)
	exponent := d.Exponent
	d.Exponent = 0
	return fmt.Sprintf("%sE%d", d.Text('f'), exponent)
}

// bindArray returns column i of the rows. In both types of array, empty is NULL.
func bindArray(c *sqlsink.Column, i int, rows sqlsink.Rows) any {
	if isLOB(c) && slices.ContainsFunc(rows, func(row sqlsink.Row) bool { return isLong(row[i]) }) {
		lobs := make([]ora.Clob, len(rows))
		for n, row := range rows {
			lobs[n] = ora.Clob{String: row[i].String, Valid: row[i].Valid}
		}
		return lobs
	}
	texts := make([]string, len(rows))
	for n, row := range rows {
		texts[n] = bindText(c, row[i].String)
	}
	return texts
}

// bindStamps puts the stamps of a statement before its columns, and their values before each
// row: the new stamp, and for a Restamp then the old stamp. As literals, they would make the
// server parse and cache a new statement for each batch.
func bindStamps(s *sqlsink.Statement, rows sqlsink.Rows) (*sqlsink.Statement, sqlsink.Rows) {
	var stamps []string
	switch {
	case s.Verb == sqlsink.Restamp:
		stamps = []string{s.Stamp, s.OldStamp}
	case s.UpdatedAt != nil && (s.Verb == sqlsink.Insert || s.Verb == sqlsink.Upsert || s.Verb == sqlsink.SoftDelete):
		stamps = []string{s.Stamp}
	default:
		return s, rows
	}
	var columns []*sqlsink.Column
	var values sqlsink.Row
	for _, stamp := range stamps {
		column := *s.UpdatedAt
		if column.Type.Variant == "DATE" {
			column.Type.Variant = plainTimestamp // The text has a fraction, which is zero.
		}
		columns = append(columns, &column)
		values = append(values, sql.NullString{String: stamp, Valid: true})
	}
	bound := *s
	bound.Columns = slices.Concat(columns, s.Columns)
	boundRows := make(sqlsink.Rows, len(rows))
	for i, row := range rows {
		boundRows[i] = slices.Concat(values, row)
	}
	return &bound, boundRows
}
