package postgres

import (
	"context"
	"fmt"
	"math"
	"time"

	"github.com/couchflow/couchflow/internal/tables/coltype"
	"github.com/couchflow/couchflow/internal/tables/sqlsink"
)

// columnsQuery returns two values about the table, and then the values that columnOf reads. It resolves
// domains to their base types. exhausted_query finds a sequence that has outgrown its column,
// as a sequence from before PostgreSQL 10 can.
const columnsQuery = `WITH RECURSIVE base (num, type, modifier, defaulted) AS (
	SELECT attnum, atttypid, atttypmod, atthasdef OR attidentity <> '' FROM pg_attribute
	WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped
	UNION ALL
	SELECT num, typbasetype, typtypmod, defaulted OR typdefault IS NOT NULL FROM base JOIN pg_type ON oid = type AND typtype = 'd')
SELECT (SELECT nspname FROM pg_class r JOIN pg_namespace n ON n.oid = r.relnamespace WHERE r.oid = attrelid) AS table_schema,
	(SELECT 1 FROM pg_trigger WHERE tgrelid = attrelid AND NOT tgisinternal LIMIT 1) AS has_triggers,
	attname, format_type(atttypid, atttypmod), format_type(t.oid, -1), t.typname,
	CASE e.typtype WHEN 'd' THEN 'domain' ELSE e.typname END, modifier,
	attnotnull::int, defaulted::int, (attgenerated <> '' OR attidentity = 'a')::int, (NOT c.collisdeterministic OR t.typname = 'citext')::int,
	(SELECT format('SELECT 1 FROM %s WHERE last_value > %s', s, CASE t.typname WHEN 'int2' THEN 32767 ELSE 2147483647 END)
		FROM pg_get_serial_sequence($1, attname) AS s WHERE s IS NOT NULL AND t.typname IN ('int2', 'int4')) AS exhausted_query
FROM base JOIN pg_attribute ON attrelid = to_regclass($1) AND attnum = num JOIN pg_type t ON t.oid = type AND t.typtype <> 'd'
LEFT JOIN pg_type e ON e.oid = t.typelem AND t.typcategory = 'A' LEFT JOIN pg_collation c ON c.oid = attcollation ORDER BY num`

const indexesQuery = `SELECT indexrelid::regclass, attname, (indisunique AND indimmediate)::int, (indisunique AND NOT collisdeterministic)::int
FROM pg_index CROSS JOIN generate_series(0, indnkeyatts - 1) AS n
LEFT JOIN pg_attribute ON attrelid = indrelid AND attnum = indkey[n] LEFT JOIN pg_collation c ON c.oid = indcollation[n]
WHERE indrelid = to_regclass($1) AND indisvalid AND indpred IS NULL ORDER BY indexrelid, n`

func (d *database) Describe(ctx context.Context, schema, table string) (*sqlsink.TableInfo, error) {
	name := dialect().Qualified(schema, table)
	columns, err := d.Query(ctx, columnsQuery, name)
	if len(columns) == 0 {
		return nil, err
	}
	info := &sqlsink.TableInfo{MaxBytes: 512 << 20} // A message must stay under 1 GiB.
	sqlsink.Scan(columns[0], &info.Schema, &info.HasTriggers)
	for _, row := range columns {
		info.Columns = append(info.Columns, columnOf(row[2:], name))
	}
	indexes, err := d.Query(ctx, indexesQuery, name)
	info.AddIndexes(indexes)
	return info, err
}

func columnOf(row sqlsink.Row, quotedTable string) (c sqlsink.Column) {
	var fullType, castType, baseType, elementType string
	var modifier int
	sqlsink.Scan(row, &c.Name, &fullType, &castType, &baseType, &elementType, &modifier,
		&c.NotNull, &c.HasDefault, &c.Generated, &c.Inexact, &c.ExhaustedQuery)
	c.Type = typeOf(baseType, modifier)
	if elementType != "" {
		c.Type = arrayOf(elementType, modifier)
	}
	c.Type.Name = fullType
	c.Type.Variant = castType
	c.Type.NoNUL = baseType != "bytea"
	c.Inexact = c.Inexact || c.Type.Padded
	// A time without a zone may be the server's local time, which east of Greenwich is ahead of UTC.
	if baseType == "timestamp" {
		c.LatestTimeQuery = fmt.Sprintf("SELECT round(extract(epoch FROM max(%s)) * 1000000)::bigint FROM %s WHERE isfinite(%[1]s)",
			dialect().Quoted(c.Name), quotedTable)
	}
	return c
}

// typeOf returns the type for a name and a type modifier, which is negative if the column has none.
func typeOf(name string, modifier int) coltype.Type {
	size := max(modifier-4, 0)
	fraction := 6
	if modifier >= 0 {
		fraction = modifier
	}
	switch name {
	case "text", "varchar", "bpchar", "citext", "bytea":
		return coltype.Type{Kind: coltype.Text, MaxChars: size, Padded: name == "bpchar"}
	case "int2":
		return coltype.Type{Kind: coltype.Integer, Min: math.MinInt16, Max: math.MaxInt16}
	case "int4":
		return coltype.Type{Kind: coltype.Integer, Min: math.MinInt32, Max: math.MaxInt32}
	case "int8":
		return coltype.Type{Kind: coltype.Integer, Min: math.MinInt64, Max: math.MaxInt64}
	case "numeric": // The scale has 11 bits, with a sign.
		return coltype.Type{Kind: coltype.Decimal, Precision: size >> 16, Scale: (size&0x7ff ^ 1024) - 1024}
	case "float4", "float8":
		return coltype.Type{Kind: coltype.Float, Single: name == "float4"}
	case "bool":
		return coltype.Type{Kind: coltype.Boolean}
	case "date":
		return coltype.Type{Kind: coltype.Date}
	case "time":
		return coltype.Type{Kind: coltype.Time, Scale: fraction}
	case "timestamp", "timestamptz":
		return coltype.Type{Kind: coltype.Timestamp, Scale: fraction, Layout: time.RFC3339Nano}
	case "json":
		return coltype.Type{Kind: coltype.JSON, ValidatesJSON: true}
	case "jsonb":
		return coltype.Type{Kind: coltype.JSON, ValidatesJSON: true, ParsesJSON: true}
	case "uuid":
		return coltype.Type{Kind: coltype.UUID}
	case "money", "name", "char", "domain": // These types could silently round or truncate a value.
		return coltype.Type{}
	case "interval", "timetz":
		if modifier >= 0 {
			return coltype.Type{}
		}
	}
	return coltype.Type{Kind: coltype.Opaque}
}

func arrayOf(name string, modifier int) coltype.Type {
	element := typeOf(name, modifier)
	if element.Kind == coltype.Unstated || name == "bytea" {
		return coltype.Type{}
	}
	return coltype.Type{Kind: coltype.Array, Element: &element}
}
