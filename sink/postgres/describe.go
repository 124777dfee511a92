package postgres

import (
	"context"
	"math"
	"time"

	"github.com/couchflow/couchflow/internal/tables/coltype"
	"github.com/couchflow/couchflow/internal/tables/sqlsink"
)

// columnsQuery looks through domains to their base types. Its last value is a query that finds
// a sequence which has outgrown its column, as those made before PostgreSQL 10 can.
const columnsQuery = `WITH RECURSIVE base (num, type, modifier, defaulted) AS (
	SELECT attnum, atttypid, atttypmod, atthasdef OR attidentity <> '' FROM pg_attribute WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped
	UNION ALL
	SELECT num, typbasetype, typtypmod, defaulted OR typdefault IS NOT NULL FROM base JOIN pg_type ON oid = type AND typtype = 'd')
SELECT attname, format_type(atttypid, atttypmod), format_type(t.oid, -1), t.typname,
	CASE e.typtype WHEN 'd' THEN 'domain' ELSE e.typname END, modifier,
	attnotnull::int, defaulted::int, (attgenerated <> '' OR attidentity = 'a')::int, (NOT c.collisdeterministic OR t.typname = 'citext')::int,
	(SELECT 1 FROM pg_trigger WHERE tgrelid = attrelid AND NOT tgisinternal LIMIT 1),
	(SELECT nspname FROM pg_class r JOIN pg_namespace n ON n.oid = r.relnamespace WHERE r.oid = attrelid),
	(SELECT format('SELECT 1 FROM %s WHERE last_value > %s', s, CASE t.typname WHEN 'int2' THEN 32767 ELSE 2147483647 END)
		FROM pg_get_serial_sequence($1, attname) AS s WHERE s IS NOT NULL AND t.typname IN ('int2', 'int4'))
FROM base JOIN pg_attribute ON attrelid = to_regclass($1) AND attnum = num JOIN pg_type t ON t.oid = type AND t.typtype <> 'd'
LEFT JOIN pg_type e ON e.oid = t.typelem AND t.typcategory = 'A' LEFT JOIN pg_collation c ON c.oid = attcollation ORDER BY num`

const indexesQuery = `SELECT indexrelid::regclass, attname, (indisunique AND indimmediate)::int, (indisunique AND NOT collisdeterministic)::int
FROM pg_index CROSS JOIN generate_series(0, indnkeyatts - 1) AS n
LEFT JOIN pg_attribute ON attrelid = indrelid AND attnum = indkey[n] LEFT JOIN pg_collation c ON c.oid = indcollation[n]
WHERE indrelid = to_regclass($1) AND indisvalid AND indpred IS NULL ORDER BY indexrelid, n`

func (d database) Describe(ctx context.Context, schema, table string) (*sqlsink.Shape, error) {
	name := dialect().Quoted(table)
	if schema != "" {
		name = dialect().Quoted(schema) + "." + name
	}
	columns, err := d.query(ctx, columnsQuery, []byte(name))
	if len(columns) == 0 {
		return nil, err
	}
	shape := &sqlsink.Shape{
		Schema: columns[0][11].String, Triggers: sqlsink.True(columns[0][10]),
		MaxBytes: 512 << 20, // A message must stay under 1 GiB.
	}
	for _, c := range columns {
		t := typeOf(c[3].String, sqlsink.Number(c[5]))
		if c[4].Valid {
			t = arrayOf(c[4].String, sqlsink.Number(c[5]))
		}
		t.Name, t.Variant, t.NoNUL = c[1].String, c[2].String, c[3].String != "bytea"
		shape.Columns = append(shape.Columns, sqlsink.Column{
			Name: c[0].String, Type: t, NotNull: sqlsink.True(c[6]), HasDefault: sqlsink.True(c[7]), Generated: sqlsink.True(c[8]), Inexact: sqlsink.True(c[9]) || t.Padded,
			UsedUpQuery: c[12].String,
		})
	}
	indexed, err := d.query(ctx, indexesQuery, []byte(name))
	for _, c := range indexed {
		if shape.AddIndexed(c[0].String, c[1].String, sqlsink.True(c[2])); sqlsink.True(c[3]) {
			shape.MarkInexact(c[1].String)
		}
	}
	return shape, err
}

// typeOf reads a type's name and its modifier, which is negative if it has none.
func typeOf(name string, modifier int) coltype.Type {
	size, fraction := max(modifier-4, 0), 6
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
	case "json", "jsonb":
		return coltype.Type{Kind: coltype.JSON, Parses: true}
	case "uuid":
		return coltype.Type{Kind: coltype.UUID}
	case "money", "name", "char", "domain": // They could round, or cut short, in silence.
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
