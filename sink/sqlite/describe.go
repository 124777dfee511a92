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

// columnsQuery returns three values about the table, and then the column's values.
// is_rowid marks a key that has no index, because it is the row's number.
const columnsQuery = `SELECT EXISTS (SELECT 1 FROM sqlite_schema WHERE type = 'trigger' AND tbl_name = ?1 COLLATE NOCASE),
	(SELECT sql FROM sqlite_schema WHERE name = ?1 COLLATE NOCASE), (SELECT strict FROM pragma_table_list(?1)),
	name, type, "notnull", dflt_value IS NOT NULL, hidden > 1,
	pk > 0 AND NOT EXISTS (SELECT 1 FROM pragma_index_list(?1) WHERE origin = 'pk') AS is_rowid
FROM pragma_table_xinfo(?1)`

const indexesQuery = `SELECT i.name, c.name, i."unique", i."unique" AND upper(c.coll) <> 'BINARY'
FROM pragma_index_list(?) AS i, pragma_index_xinfo(i.name) AS c WHERE c.key AND NOT i.partial ORDER BY i.name, c.seqno`

var lenientConflict = regexp.MustCompile(`(?i)\bON\s+CONFLICT\s+(REPLACE|IGNORE)\b`)

func (d database) Describe(ctx context.Context, _, table string) (*sqlsink.TableInfo, error) {
	columns, err := d.Query(ctx, columnsQuery, table)
	if errors.Is(err, sqlerr.ErrNoFile) {
		return nil, nil
	}
	if len(columns) == 0 {
		return nil, err
	}
	info := &sqlsink.TableInfo{}
	var definition string
	var isStrict bool
	sqlsink.Scan(columns[0], &info.HasTriggers, &definition, &isStrict)
	if lenientConflict.MatchString(definition) {
		info.Problem = "its ON CONFLICT clause would silently drop a document, or overwrite another; create the table without that clause"
	}
	for _, row := range columns {
		var c sqlsink.Column
		var declared string
		var isRowID bool
		sqlsink.Scan(row[3:], &c.Name, &declared, &c.NotNull, &c.HasDefault, &c.Generated, &isRowID)
		c.Type = typeOf(strings.ToUpper(declared))
		c.Type.Name = declared
		if isStrict && strings.EqualFold(declared, "ANY") { // In other tables, ANY is numeric.
			c.Type.Kind = coltype.Dynamic
			c.Type.PrefersBinary = true
		}
		if isRowID {
			c.NotNull, c.HasDefault = true, true
			info.Indexes = append(info.Indexes, sqlsink.Index{Columns: []string{c.Name}, Unique: true})
		}
		info.Columns = append(info.Columns, c)
	}
	indexes, err := d.Query(ctx, indexesQuery, table)
	info.AddIndexes(indexes)
	return info, err
}

// typeOf follows SQLite's rules of affinity, and holds a column to the sizes that
// it declares, which SQLite itself ignores.
func typeOf(declared string) coltype.Type {
	has := func(parts ...string) bool {
		return slices.ContainsFunc(parts, func(part string) bool { return strings.Contains(declared, part) })
	}
	var size, scale int
	_, sizes, _ := strings.Cut(strings.ReplaceAll(declared, " ", ""), "(")
	_, _ = fmt.Sscanf(sizes, "%d,%d", &size, &scale) // A size that is absent stays 0.
	switch {
	case has("INT"):
		return coltype.Type{Kind: coltype.Integer, Min: math.MinInt64, Max: math.MaxInt64}
	case has("CHAR", "CLOB", "TEXT"):
		return coltype.Type{Kind: coltype.Text, MaxChars: size}
	case has("BLOB") || declared == "":
		return coltype.Type{Kind: coltype.Dynamic, PrefersBinary: true}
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
	return coltype.Type{} // Any other type would store the text "01" as 1.
}
