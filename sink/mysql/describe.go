package mysql

import (
	"context"
	"fmt"
	"math"
	"regexp"
	"strings"
	"unicode"

	"github.com/couchflow/couchflow/internal/tables/coltype"
	"github.com/couchflow/couchflow/internal/tables/sqlsink"
)

const tableQuery = `SELECT t.ENGINE, e.TRANSACTIONS = 'NO', @@max_allowed_packet,
	EXISTS (SELECT 1 FROM information_schema.TRIGGERS WHERE EVENT_OBJECT_SCHEMA = DATABASE() AND EVENT_OBJECT_TABLE = ?),
	IF(@@time_zone = 'SYSTEM', @@system_time_zone, @@time_zone) IN ('+00:00', 'UTC', 'Etc/UTC')
FROM information_schema.TABLES t LEFT JOIN information_schema.ENGINES e ON e.ENGINE = t.ENGINE WHERE TABLE_SCHEMA = DATABASE() AND TABLE_NAME = ?`

// columnsQuery returns the fields of a columnRow. On MariaDB, a JSON column is text with a check.
const columnsQuery = `SELECT COLUMN_NAME, DATA_TYPE, COLUMN_TYPE, CHARACTER_MAXIMUM_LENGTH, CHARACTER_OCTET_LENGTH,
	NUMERIC_PRECISION, COALESCE(NUMERIC_SCALE, DATETIME_PRECISION), CHARACTER_SET_NAME, COLLATION_NAME,
	IS_NULLABLE = 'NO', COLUMN_DEFAULT IS NOT NULL OR EXTRA LIKE '%auto_increment%', EXTRA LIKE '% GENERATED%' AND EXTRA NOT LIKE '%DEFAULT_GENERATED%',
	FALSE /*M! OR EXISTS (SELECT 1 FROM information_schema.CHECK_CONSTRAINTS k
		WHERE CONSTRAINT_SCHEMA = DATABASE() AND k.TABLE_NAME = c.TABLE_NAME AND CONSTRAINT_NAME = COLUMN_NAME AND CHECK_CLAUSE LIKE 'json_valid(%') */,
	EXTRA LIKE '%auto_increment%', NUMERIC_SCALE IS NOT NULL
FROM information_schema.COLUMNS c WHERE TABLE_SCHEMA = DATABASE() AND TABLE_NAME = ? ORDER BY ORDINAL_POSITION`

const indexesQuery = `SELECT INDEX_NAME, COLUMN_NAME, NON_UNIQUE = 0 AND SUB_PART IS NULL, FALSE FROM information_schema.STATISTICS
WHERE TABLE_SCHEMA = DATABASE() AND TABLE_NAME = ? AND INDEX_TYPE = 'BTREE' /*!80000 AND IS_VISIBLE = 'YES' */ /*M!100600 AND IGNORED = 'NO' */
ORDER BY NON_UNIQUE, INDEX_NAME, SEQ_IN_INDEX`

// A columnRow is a row of columnsQuery.
type columnRow struct {
	sqlsink.Column
	typeName, fullType, charset, collation string
	maxChars, maxBytes, precision, scale   int
	hasScale, isJSON, isAutoIncrement      bool
}

func (d *database) Describe(ctx context.Context, _, table string) (*sqlsink.TableInfo, error) {
	tables, err := d.Query(ctx, tableQuery, table, table)
	if len(tables) == 0 {
		return nil, err
	}
	info := &sqlsink.TableInfo{}
	var engine string
	var maxPacket int
	var lacksTransactions, isUTC bool
	sqlsink.Scan(tables[0], &engine, &lacksTransactions, &maxPacket, &info.HasTriggers, &isUTC)
	info.MaxBytes = min(maxPacket, 64<<20) - 1024 // 64 MiB is the driver's own limit on a handle that the caller opened.
	if lacksTransactions {
		info.Problem = "its engine, " + engine + ", has no transactions; alter it to ENGINE = InnoDB"
	}
	columns, err := d.Query(ctx, columnsQuery, table)
	if err != nil {
		return nil, err
	}
	for _, row := range columns {
		info.Columns = append(info.Columns, columnOf(row, table, isUTC))
	}
	indexes, err := d.Query(ctx, indexesQuery, table)
	info.AddIndexes(indexes)
	return info, err
}

// maxRunes has the character sets that are known to be limited. For others, strict mode refuses what they lack.
var maxRunes = map[string]rune{"ascii": unicode.MaxASCII, "utf8": 0xffff, "utf8mb3": 0xffff, "ucs2": 0xffff}

func columnOf(row sqlsink.Row, table string, isUTC bool) sqlsink.Column {
	var c columnRow
	sqlsink.Scan(row, &c.Name, &c.typeName, &c.fullType, &c.maxChars, &c.maxBytes, &c.precision, &c.scale, &c.charset, &c.collation,
		&c.NotNull, &c.HasDefault, &c.Generated, &c.isJSON, &c.isAutoIncrement, &c.hasScale)
	c.Type = typeOf(c)
	c.Type.MaxRune = maxRunes[c.charset]
	c.Type.Name = c.fullType
	if c.collation != "" {
		c.Type.Name += " COLLATE " + c.collation
	}
	if c.isJSON {
		c.Type.Kind = coltype.JSON
	}
	if c.typeName == "timestamp" && !isUTC {
		c.Type = coltype.Type{Name: "timestamp on a connection whose time_zone is not '+00:00'"}
	}
	isExact := c.collation == "" || c.collation == "utf8mb4_0900_bin" || c.collation == "utf8mb4_nopad_bin"
	c.Inexact = !isExact || c.Type.Padded
	// MySQL gives out the last number again, and then reports a duplicate key. No BIGINT gets that far.
	if c.isAutoIncrement && c.Type.Kind == coltype.Integer && c.Type.Max <= math.MaxUint32 {
		c.ExhaustedQuery = fmt.Sprintf("SELECT 1 FROM %s WHERE %s = %d LIMIT 1", dialect().Quoted(table), dialect().Quoted(c.Name), c.Type.Max)
	}
	return c.Column
}

var (
	integerBits  = map[string]int{"tinyint": 8, "smallint": 16, "mediumint": 24, "int": 32, "bigint": 64}
	quotedChoice = regexp.MustCompile(`'((?:[^']|'')*)'`)
)

func typeOf(c columnRow) coltype.Type {
	switch c.typeName {
	case "tinyint", "smallint", "mediumint", "int", "bigint":
		bits := integerBits[c.typeName]
		if strings.Contains(c.fullType, "unsigned") {
			return coltype.Type{Kind: coltype.Integer, Max: math.MaxUint64 >> (64 - bits)}
		}
		return coltype.Type{Kind: coltype.Integer, Min: -1 << (bits - 1), Max: 1<<(bits-1) - 1}
	case "bit":
		return coltype.Type{Kind: coltype.Integer, Max: math.MaxUint64 >> (64 - c.precision)}
	case "char", "varchar", "varbinary", "tinytext", "text", "mediumtext", "longtext", "tinyblob", "blob", "mediumblob", "longblob":
		t := coltype.Type{Kind: coltype.Text, MaxChars: c.maxChars, Padded: c.typeName == "char"}
		if c.charset == "" || strings.HasPrefix(c.charset, "utf8") {
			t.MaxBytes = c.maxBytes
		}
		return t
	case "enum": // The server would accept a choice in another case, or a choice's number.
		t := coltype.Type{Kind: coltype.Text}
		for _, match := range quotedChoice.FindAllStringSubmatch(c.fullType, -1) {
			t.Choices = append(t.Choices, strings.NewReplacer(`''`, `'`, `\\`, `\`).Replace(match[1]))
		}
		return t
	case "decimal":
		return coltype.Type{Kind: coltype.Decimal, Precision: c.precision, Scale: c.scale}
	case "float", "double":
		t := coltype.Type{Kind: coltype.Float, Single: c.typeName == "float"}
		if c.hasScale {
			t.Precision, t.Scale = c.precision, c.scale
		}
		return t
	case "date":
		return coltype.Type{Kind: coltype.Date}
	case "time":
		return coltype.Type{Kind: coltype.Time, Scale: c.scale}
	case "datetime", "timestamp":
		return coltype.Type{Kind: coltype.Timestamp, Scale: c.scale, Layout: "2006-01-02 15:04:05.999999"}
	case "json":
		return coltype.Type{Kind: coltype.JSON, BinaryNumbers: true}
	case "uuid":
		return coltype.Type{Kind: coltype.UUID}
	}
	return coltype.Type{} // Other types change values: BINARY pads, SET reorders, YEAR reads 24 as 2024.
}
