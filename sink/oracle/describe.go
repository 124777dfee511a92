package oracle

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"math"
	"strings"
	"time"
	"unicode"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/coltype"
	"github.com/couchflow/couchflow/internal/tables/sqlsink"
)

const looseSessionQuery = `SELECT 1 FROM nls_session_parameters c, nls_session_parameters s
WHERE c.parameter = 'NLS_COMP' AND c.value <> 'BINARY' AND s.parameter = 'NLS_SORT' AND s.value <> 'BINARY'`

const columnsQuery = `SELECT column_name, data_type, data_length, char_length, data_precision, data_scale, nullable,
	CASE WHEN default_length > 0 OR identity_column = 'YES' THEN 1 END, virtual_column, collation,
	(SELECT value FROM nls_database_parameters WHERE parameter = 'NLS_CHARACTERSET'),
	(SELECT COUNT(*) FROM all_triggers g WHERE g.table_owner = c.owner AND g.table_name = c.table_name)
FROM all_tab_cols c WHERE owner = NVL(:1, SYS_CONTEXT('USERENV', 'CURRENT_SCHEMA')) AND table_name = :2 AND user_generated = 'YES' ORDER BY internal_column_id`

// indexesQuery lists constraints too, since one may rest on an index that is not unique.
const indexesQuery = `WITH t AS (SELECT NVL(:1, SYS_CONTEXT('USERENV', 'CURRENT_SCHEMA')) AS owner, :2 AS name FROM DUAL)
SELECT 'index ' || i.owner || '.' || i.index_name, c.column_name, DECODE(i.uniqueness, 'UNIQUE', 1, 0), c.column_position
FROM t JOIN all_indexes i ON i.table_owner = t.owner AND i.table_name = t.name JOIN all_ind_columns c ON c.index_owner = i.owner AND c.index_name = i.index_name
UNION ALL
SELECT 'constraint ' || k.constraint_name, c.column_name, 1, c.position
FROM t JOIN all_constraints k ON k.owner = t.owner AND k.table_name = t.name JOIN all_cons_columns c ON c.owner = k.owner AND c.constraint_name = k.constraint_name
WHERE k.constraint_type IN ('P', 'U') AND k.status = 'ENABLED'
ORDER BY 1, 4`

type database struct{ sqlsink.Handle }

func newDatabase(db *sql.DB) database {
	return database{sqlsink.Handle{
		DB: db, Spell: spell, Watch: watch, NeedsReconnect: needsReconnect,
		// The driver's own commit would follow the server's COMMIT_WAIT.
		LastStatement: "COMMIT WRITE IMMEDIATE WAIT",
	}}
}

func (d database) Vet(ctx context.Context) error {
	loose, err := d.Query(ctx, looseSessionQuery)
	if len(loose) > 0 {
		return couchflow.Fatal(errors.New("the connection compares text by language, which could take two ids for one; set its NLS_COMP to BINARY"))
	}
	return err
}

// Probe has nothing to try: the driver parses a statement only by running it.
func (database) Probe(context.Context, *sqlsink.Statement) error { return nil }

func (d database) Describe(ctx context.Context, schema, table string) (*sqlsink.Shape, error) {
	columns, err := d.Query(ctx, columnsQuery, schema, table)
	if len(columns) == 0 {
		return nil, err
	}
	shape := &sqlsink.Shape{Triggers: sqlsink.Number(columns[0][11]) > 0}
	for _, c := range columns {
		t, collation := typeOf(c), c[9].String
		t.Variant, t.EmptyIsNull = cmp.Or(t.Variant, c[1].String), true
		t.Name = c[1].String + sizeOf(c[1].String, t)
		if c[10].String != "AL32UTF8" { // The server would put ? for what its character set lacks.
			t.MaxRune = unicode.MaxASCII
		}
		column := sqlsink.Column{Name: c[0].String, Type: t, NotNull: c[6].String == "N", HasDefault: sqlsink.True(c[7]), Generated: c[8].String == "YES"}
		column.Inexact = t.Padded || isLOB(&column) || collation != "" && collation != "BINARY" && collation != "USING_NLS_COMP"
		shape.Columns = append(shape.Columns, column)
	}
	indexed, err := d.Query(ctx, indexesQuery, schema, table)
	for _, c := range indexed {
		shape.AddIndexed(c[0].String, c[1].String, sqlsink.True(c[2]))
	}
	return shape, err
}

// sizeOf spells what follows the name of a type.
func sizeOf(name string, t coltype.Type) string {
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

func typeOf(c sqlsink.Row) coltype.Type {
	const maxDigits = 38
	name, precision, scale := c[1].String, sqlsink.Number(c[4]), sqlsink.Number(c[5])
	switch name {
	case "VARCHAR2", "CHAR":
		return coltype.Type{Kind: coltype.Text, MaxBytes: sqlsink.Number(c[2]), MaxChars: sqlsink.Number(c[3]), Padded: name == "CHAR"}
	case "NVARCHAR2", "NCHAR": // A longer bind would be a LONG.
		return coltype.Type{Kind: coltype.Text, MaxBytes: max(sqlsink.Number(c[2]), maxString), MaxChars: sqlsink.Number(c[3]), Padded: name == "NCHAR"}
	case "CLOB", "NCLOB":
		return coltype.Type{Kind: coltype.Text}
	case "JSON":
		return coltype.Type{Kind: coltype.JSON, BinaryNumbers: true}
	case "NUMBER":
		if c[5].Valid {
			precision = cmp.Or(precision, maxDigits)
		}
		return coltype.Type{Kind: coltype.Decimal, Precision: precision, Scale: scale, Significant: maxDigits}
	case "FLOAT": // It is a NUMBER whose precision is given in bits.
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
