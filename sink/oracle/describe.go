package oracle

import (
	"cmp"
	"context"
	"database/sql"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/couchflow/couchflow/internal/tables/coltype"
	"github.com/couchflow/couchflow/internal/tables/sqlsink"
)

// columnsQuery returns the fields of a columnRow, and then the number of triggers.
const columnsQuery = `SELECT column_name, data_type, data_length, char_length, data_precision, data_scale, nullable,
	CASE WHEN default_length > 0 OR identity_column = 'YES' THEN 1 END, virtual_column, collation,
	(SELECT value FROM nls_database_parameters WHERE parameter = 'NLS_CHARACTERSET'),
	(SELECT COUNT(*) FROM all_triggers g WHERE g.table_owner = c.owner AND g.table_name = c.table_name)
FROM all_tab_cols c WHERE owner = NVL(:1, SYS_CONTEXT('USERENV', 'CURRENT_SCHEMA')) AND table_name = :2 AND user_generated = 'YES'
ORDER BY internal_column_id`

// indexesQuery lists constraints too, since a constraint may rest on an index that is not unique.
const indexesQuery = `WITH t AS (SELECT NVL(:1, SYS_CONTEXT('USERENV', 'CURRENT_SCHEMA')) AS owner, :2 AS name FROM DUAL)
SELECT 'index ' || i.owner || '.' || i.index_name, c.column_name, DECODE(i.uniqueness, 'UNIQUE', 1, 0), 0, c.column_position
FROM t JOIN all_indexes i ON i.table_owner = t.owner AND i.table_name = t.name
JOIN all_ind_columns c ON c.index_owner = i.owner AND c.index_name = i.index_name
UNION ALL
SELECT 'constraint ' || k.constraint_name, c.column_name, 1, 0, c.position
FROM t JOIN all_constraints k ON k.owner = t.owner AND k.table_name = t.name
JOIN all_cons_columns c ON c.owner = k.owner AND c.constraint_name = k.constraint_name
WHERE k.constraint_type IN ('P', 'U') AND k.status = 'ENABLED'
ORDER BY 1, 5`

// A columnRow is a row of columnsQuery.
type columnRow struct {
	sqlsink.Column
	typeName, nullable, virtual, collation, charset string
	maxBytes, maxChars, precision                   int
	// scale is NULL for a NUMBER whose point can be anywhere.
	scale sql.NullString
}

func (d database) Describe(ctx context.Context, schema, table string) (*sqlsink.TableInfo, error) {
	columns, err := d.Query(ctx, columnsQuery, schema, table)
	if len(columns) == 0 {
		return nil, err
	}
	info := &sqlsink.TableInfo{}
	for _, row := range columns {
		var c columnRow
		var triggers int
		sqlsink.Scan(row, &c.Name, &c.typeName, &c.maxBytes, &c.maxChars, &c.precision, &c.scale,
			&c.nullable, &c.HasDefault, &c.virtual, &c.collation, &c.charset, &triggers)
		info.HasTriggers = triggers > 0
		info.Columns = append(info.Columns, columnOf(c))
	}
	indexes, err := d.Query(ctx, indexesQuery, schema, table)
	info.AddIndexes(indexes)
	return info, err
}

func columnOf(c columnRow) sqlsink.Column {
	c.Type = typeOf(c)
	c.Type.Name = c.typeName + sizeSuffix(c.typeName, c.Type)
	c.Type.Variant = cmp.Or(c.Type.Variant, c.typeName)
	c.Type.EmptyIsNull = true
	if c.charset != "AL32UTF8" { // The server would put ? for what its character set lacks.
		c.Type.MaxRune = unicode.MaxASCII
	}
	c.NotNull = c.nullable == "N"
	c.Generated = c.virtual == "YES"
	isExact := c.collation == "" || c.collation == "BINARY" || c.collation == "USING_NLS_COMP"
	c.Inexact = !isExact || c.Type.Padded || isLOB(&c.Column)
	return c.Column
}

// sizeSuffix returns the size in parentheses that follows the name of a type, or "".
func sizeSuffix(name string, t coltype.Type) string {
	switch {
	case t.Precision > 0:
		return fmt.Sprintf("(%d,%d)", t.Precision, t.Scale)
	case name == "CHAR" && t.MaxChars == t.MaxBytes:
		return fmt.Sprintf("(%d BYTE)", t.MaxBytes)
	case name == "CHAR":
		return fmt.Sprintf("(%d CHAR)", t.MaxChars)
	case t.MaxChars > 0:
		return fmt.Sprintf("(%d)", t.MaxChars)
	}
	return ""
}

func typeOf(c columnRow) coltype.Type {
	const maxDigits = 38
	name, precision := c.typeName, c.precision
	scale, _ := strconv.Atoi(c.scale.String)
	switch name {
	case "VARCHAR2", "CHAR":
		return coltype.Type{Kind: coltype.Text, MaxBytes: c.maxBytes, MaxChars: c.maxChars, Padded: name == "CHAR"}
	case "NVARCHAR2", "NCHAR": // A longer bind would be a LONG.
		return coltype.Type{Kind: coltype.Text, MaxBytes: max(c.maxBytes, maxString), MaxChars: c.maxChars, Padded: name == "NCHAR"}
	case "CLOB", "NCLOB":
		return coltype.Type{Kind: coltype.Text}
	case "JSON":
		return coltype.Type{Kind: coltype.JSON, BinaryNumbers: true}
	case "NUMBER":
		if c.scale.Valid {
			precision = cmp.Or(precision, maxDigits)
		}
		return coltype.Type{Kind: coltype.Decimal, Precision: precision, Scale: scale, Significant: maxDigits}
	case "FLOAT": // This is a NUMBER whose precision is given in bits.
		return coltype.Type{Kind: coltype.Decimal, Significant: int(math.Ceil(float64(precision) * math.Log10(2)))}
	case "BINARY_FLOAT", "BINARY_DOUBLE":
		return coltype.Type{Kind: coltype.Float, Single: name == "BINARY_FLOAT"}
	case "BOOLEAN":
		return coltype.Type{Kind: coltype.Boolean}
	case "DATE":
		return coltype.Type{Kind: coltype.Timestamp, Layout: time.DateTime}
	}
	if !strings.HasPrefix(name, "TIMESTAMP") {
		return coltype.Type{}
	}
	t := coltype.Type{Kind: coltype.Timestamp, Scale: scale, Layout: time.DateTime + ".000000000", Variant: plainTimestamp}
	if strings.HasSuffix(name, "TIME ZONE") {
		t.Variant = zonedTimestamp
	}
	return t
}
