package sqlite

import (
	"context"
	"errors"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/couchflow/couchflow/internal/tables/coltype"
	"github.com/couchflow/couchflow/internal/tables/sqlerr"
	"github.com/couchflow/couchflow/internal/tables/sqlsink"
)

// In columnsQuery, is_rowid marks a key that has no index, being the row's number.
const columnsQuery = `SELECT name, type, "notnull", dflt_value IS NOT NULL, hidden > 1,
	pk > 0 AND NOT EXISTS (SELECT 1 FROM pragma_index_list(?1) WHERE origin = 'pk') AS is_rowid,
	EXISTS (SELECT 1 FROM sqlite_schema WHERE type = 'trigger' AND tbl_name = ?1 COLLATE NOCASE),
	(SELECT sql FROM sqlite_schema WHERE name = ?1 COLLATE NOCASE), (SELECT strict FROM pragma_table_list(?1))
FROM pragma_table_xinfo(?1)`

const indexesQuery = `SELECT i.name, c.name, i."unique", i."unique" AND upper(c.coll) <> 'BINARY'
FROM pragma_index_list(?) AS i, pragma_index_xinfo(i.name) AS c WHERE c.key AND NOT i.partial ORDER BY i.name, c.seqno`

var lenientConflict = regexp.MustCompile(`(?i)\bON\s+CONFLICT\s+(REPLACE|IGNORE)\b`)

type database struct{ sqlsink.Handle }

func (database) Vet(context.Context) error { return nil }

func (d database) Probe(ctx context.Context, s *sqlsink.Statement) error {
	call := spell(s, sqlsink.Rows{make(sqlsink.Row, len(s.Columns))})[0]
	_, err := d.Query(ctx, "EXPLAIN "+call.SQL, call.Args...)
	return err
}

func (d database) Describe(ctx context.Context, _, table string) (*sqlsink.Shape, error) {
	columns, err := d.Query(ctx, columnsQuery, table)
	if errors.Is(err, sqlerr.ErrNoFile) {
		return nil, nil
	} else if len(columns) == 0 {
		return nil, err
	}
	shape := &sqlsink.Shape{Triggers: sqlsink.True(columns[0][6])}
	if lenientConflict.MatchString(columns[0][7].String) {
		shape.Unfit = "its ON CONFLICT clause would drop a document, or overwrite another, in silence; create it without one"
	}
	for _, c := range columns {
		t, isRowID := typeOf(strings.ToUpper(c[1].String)), sqlsink.True(c[5])
		if strings.EqualFold(c[1].String, "ANY") && sqlsink.True(c[8]) { // In other tables it is numeric.
			t.Kind = coltype.Dynamic
		}
		t.Name = c[1].String
		shape.Columns = append(shape.Columns, sqlsink.Column{
			Name: c[0].String, Type: t, NotNull: sqlsink.True(c[2]) || isRowID, HasDefault: sqlsink.True(c[3]) || isRowID, Generated: sqlsink.True(c[4]),
		})
		if isRowID {
			shape.AddIndexed("", c[0].String, true)
		}
	}
	indexed, err := d.Query(ctx, indexesQuery, table)
	for _, c := range indexed {
		if shape.AddIndexed(c[0].String, c[1].String, sqlsink.True(c[2])); sqlsink.True(c[3]) {
			shape.MarkInexact(c[1].String)
		}
	}
	return shape, err
}

// typeOf follows SQLite's rules of affinity, and holds a column to the sizes that
// it declares, which SQLite itself ignores.
func typeOf(declared string) coltype.Type {
	has := func(parts ...string) bool {
		return slices.ContainsFunc(parts, func(part string) bool { return strings.Contains(declared, part) })
	}
	var size, scale int
	_, sizes, _ := strings.Cut(strings.ReplaceAll(declared, " ", ""), "(")
	_, _ = fmt.Sscanf(sizes, "%d,%d", &size, &scale) // Those that are absent stay 0.
	switch {
	case has("INT"):
		return coltype.Type{Kind: coltype.Integer, Min: math.MinInt64, Max: math.MaxInt64}
	case has("CHAR", "CLOB", "TEXT"):
		return coltype.Type{Kind: coltype.Text, MaxChars: size}
	case has("BLOB") || declared == "":
		return coltype.Type{Kind: coltype.Dynamic}
	case has("REAL", "FLOA", "DOUB"): //nolint:misspell // These are SQLite's own stems.
		return coltype.Type{Kind: coltype.Float}
	case has("BOOL"):
		return coltype.Type{Kind: coltype.Boolean}
	case has("DATETIME", "TIMESTAMP"):
		return coltype.Type{Kind: coltype.Timestamp, Scale: 9, Layout: time.RFC3339Nano}
	case has("DATE"):
		return coltype.Type{Kind: coltype.Date}
	case has("TIME"):
		return coltype.Type{Kind: coltype.Time, Scale: 9}
	case has("UUID"):
		return coltype.Type{Kind: coltype.UUID}
	case has("JSON"):
		return coltype.Type{Kind: coltype.JSON, NumericAffinity: true}
	case has("NUM", "DEC", "MONEY"):
		return coltype.Type{Kind: coltype.Decimal, Precision: size, Scale: scale, BinaryNumbers: true}
	}
	return coltype.Type{} // It would store the text "01" as 1.
}
