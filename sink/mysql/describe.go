package mysql

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"math"
	"regexp"
	"strings"
	"sync/atomic"
	"time"
	"unicode"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/coltype"
	"github.com/couchflow/couchflow/internal/tables/sqlerr"
	"github.com/couchflow/couchflow/internal/tables/sqlsink"
)

const sessionQuery = `SELECT DATABASE(), @@sql_mode, CONCAT_WS(' ', @@character_set_client, @@character_set_connection, @@character_set_results),
	@@innodb_flush_log_at_trx_commit`

// readOnlyQuery names the settings that forbid writes. Not every server has them all.
const readOnlyQuery = `SHOW VARIABLES WHERE Variable_name IN ('read_only', 'innodb_read_only', 'transaction_read_only', 'tx_read_only') AND Value <> 'OFF'`

const tableQuery = `SELECT t.ENGINE, e.TRANSACTIONS = 'NO', @@max_allowed_packet,
	EXISTS (SELECT 1 FROM information_schema.TRIGGERS WHERE EVENT_OBJECT_SCHEMA = DATABASE() AND EVENT_OBJECT_TABLE = ?),
	IF(@@time_zone = 'SYSTEM', @@system_time_zone, @@time_zone) IN ('+00:00', 'UTC', 'Etc/UTC')
FROM information_schema.TABLES t LEFT JOIN information_schema.ENGINES e ON e.ENGINE = t.ENGINE WHERE TABLE_SCHEMA = DATABASE() AND TABLE_NAME = ?`

// On MariaDB, a JSON column is text with a check.
const columnsQuery = `SELECT COLUMN_NAME, DATA_TYPE, COLUMN_TYPE, CHARACTER_MAXIMUM_LENGTH, CHARACTER_OCTET_LENGTH,
	NUMERIC_PRECISION, COALESCE(NUMERIC_SCALE, DATETIME_PRECISION), CHARACTER_SET_NAME, COLLATION_NAME,
	IS_NULLABLE = 'NO', COLUMN_DEFAULT IS NOT NULL OR EXTRA LIKE '%auto_increment%', EXTRA LIKE '% GENERATED%' AND EXTRA NOT LIKE '%DEFAULT_GENERATED%',
	FALSE /*M! OR EXISTS (SELECT 1 FROM information_schema.CHECK_CONSTRAINTS k
		WHERE CONSTRAINT_SCHEMA = DATABASE() AND k.TABLE_NAME = c.TABLE_NAME AND CONSTRAINT_NAME = COLUMN_NAME AND CHECK_CLAUSE LIKE 'json_valid(%') */,
	EXTRA LIKE '%auto_increment%'
FROM information_schema.COLUMNS c WHERE TABLE_SCHEMA = DATABASE() AND TABLE_NAME = ? ORDER BY ORDINAL_POSITION`

const indexesQuery = `SELECT INDEX_NAME, COLUMN_NAME, NON_UNIQUE = 0 AND SUB_PART IS NULL FROM information_schema.STATISTICS
WHERE TABLE_SCHEMA = DATABASE() AND TABLE_NAME = ? AND INDEX_TYPE = 'BTREE' /*!80000 AND IS_VISIBLE = 'YES' */ /*M!100600 AND IGNORED = 'NO' */
ORDER BY NON_UNIQUE, INDEX_NAME, SEQ_IN_INDEX`

type database struct {
	sqlsink.Handle
	// logsClearText is set if a connection without TLS is to be logged.
	logsClearText bool
	// skipsFlush is set if Vet last found a server that commits without flushing its log.
	skipsFlush *atomic.Bool
}

const flushWarning = "mysql: a crash of the server can lose changes that the checkpoint has passed; set innodb_flush_log_at_trx_commit to 1"

func newDatabase(db *sql.DB, logsClearText bool) database {
	return database{logsClearText: logsClearText, skipsFlush: &atomic.Bool{}, Handle: sqlsink.Handle{
		DB: db, Spell: spell, EndIfSilent: endIfSilent,
		// The default level locks the gaps between rows, on which batches would deadlock.
		Options: &sql.TxOptions{Isolation: sql.LevelReadCommitted},
		// After a failover, new connections find the new primary.
		NeedsReconnect: isReadOnly,
	}}
}

// endIfSilent covers a client that falls silent between statements, within one, and within a reply.
func endIfSilent(d time.Duration) (set, undo string) {
	var saves, sets, undos []string
	for _, name := range []string{"wait_timeout", "net_read_timeout", "net_write_timeout"} {
		saves = append(saves, fmt.Sprintf("@couchflow_%s = @@session.%[1]s", name))
		sets = append(sets, fmt.Sprintf("@@session.%s = %.0f", name, math.Ceil(d.Seconds())))
		undos = append(undos, fmt.Sprintf("@@session.%s = @couchflow_%[1]s", name))
	}
	return "SET " + strings.Join(append(saves, sets...), ", "), "SET " + strings.Join(undos, ", ")
}

func (d database) Vet(ctx context.Context) error {
	if _, err := d.QueryAndCheck(ctx, requireWritable, readOnlyQuery); err != nil {
		return err
	}
	rows, err := d.Query(ctx, sessionQuery)
	if err != nil {
		return err
	}
	name, mode, charsets, flush := rows[0][0], rows[0][1].String, rows[0][2].String, rows[0][3].String
	switch {
	case !name.Valid:
		return couchflow.Fatal(errors.New("the connection has no database; name one in its DSN"))
	case !strings.Contains(mode, "STRICT_") || strings.Contains(mode, "EMPTY_STRING_IS_NULL"):
		return couchflow.Fatal(fmt.Errorf("the connection's sql_mode is %q, which changes values in silence; add sql_mode=STRICT_ALL_TABLES to its DSN", mode))
	case charsets != "utf8mb4 utf8mb4 utf8mb4":
		return couchflow.Fatal(errors.New("the connection's character set would garble text; add charset=utf8mb4 to its DSN"))
	}
	skipsFlush := flush == "0" || flush == "2" // No connection can choose otherwise.
	d.skipsFlush.Store(skipsFlush)
	if env := couchflow.EnvFrom(ctx); skipsFlush && env.DryRun { // A check does not ask for the sink's warnings.
		env.Logger.WarnContext(ctx, flushWarning)
	}
	return d.warnIfUnencrypted(ctx)
}

// warnIfUnencrypted logs a connection that is in clear text.
func (d database) warnIfUnencrypted(ctx context.Context) error {
	if !d.logsClearText {
		return nil
	}
	cipher, err := d.Query(ctx, "SHOW SESSION STATUS WHERE Variable_name = 'Ssl_cipher' AND Value <> ''")
	if err == nil && len(cipher) == 0 {
		couchflow.EnvFrom(ctx).Logger.WarnContext(ctx, "the connection to MySQL is not encrypted, since the server offers no TLS or the URL turns it off; ssl-mode=REQUIRED would refuse that")
	}
	return err
}

// requireWritable checks the result of readOnlyQuery.
func requireWritable(settings sqlsink.Rows) error {
	if len(settings) == 0 {
		return nil
	}
	return fmt.Errorf("%w: its %s is %s", sqlerr.ErrReadOnly, settings[0][0].String, settings[0][1].String)
}

// Probe prepares the statement, for which the server checks names and rights.
func (d database) Probe(ctx context.Context, s *sqlsink.Statement) error {
	prepared, err := d.DB.PrepareContext(ctx, spell(s, sqlsink.Rows{make(sqlsink.Row, len(s.Columns))})[0].SQL)
	if err != nil {
		return err
	}
	return prepared.Close()
}

func (d database) Describe(ctx context.Context, _, table string) (*sqlsink.Shape, error) {
	tables, err := d.Query(ctx, tableQuery, table, table)
	if len(tables) == 0 {
		return nil, err
	}
	about := tables[0]
	// 64 MiB is the driver's own limit on a handle of the caller's.
	shape := &sqlsink.Shape{Triggers: sqlsink.True(about[3]), MaxBytes: min(sqlsink.Number(about[2]), 64<<20) - 1024}
	if sqlsink.True(about[1]) {
		shape.Unfit = "its engine, " + about[0].String + ", has no transactions; alter it to ENGINE = InnoDB"
	}
	columns, err := d.Query(ctx, columnsQuery, table)
	if err != nil {
		return nil, err
	}
	for _, c := range columns {
		column := columnOf(c)
		if c[1].String == "timestamp" && !sqlsink.True(about[4]) {
			column.Type = coltype.Type{Name: "timestamp on a connection whose time_zone is not '+00:00'"}
		}
		// MySQL gives out the last number again, and then reports a duplicate key. No BIGINT gets that far.
		if sqlsink.True(c[13]) && column.Type.Kind == coltype.Integer && column.Type.Max <= math.MaxUint32 {
			column.UsedUpQuery = fmt.Sprintf("SELECT 1 FROM %s WHERE %s = %d LIMIT 1", dialect().Quoted(table), dialect().Quoted(column.Name), column.Type.Max)
		}
		shape.Columns = append(shape.Columns, column)
	}
	indexed, err := d.Query(ctx, indexesQuery, table)
	for _, c := range indexed {
		shape.AddIndexed(c[0].String, c[1].String, sqlsink.True(c[2]))
	}
	return shape, err
}

func columnOf(c sqlsink.Row) sqlsink.Column {
	t, collation := typeOf(c), c[8].String
	if t.Name = c[2].String; collation != "" {
		t.Name += " COLLATE " + collation
	}
	if sqlsink.True(c[12]) {
		t.Kind = coltype.JSON
	}
	// For other character sets, strict mode refuses what they lack.
	t.MaxRune = map[string]rune{"ascii": unicode.MaxASCII, "utf8": 0xffff, "utf8mb3": 0xffff, "ucs2": 0xffff}[c[7].String]
	isExact := collation == "" || collation == "utf8mb4_0900_bin" || collation == "utf8mb4_nopad_bin"
	return sqlsink.Column{
		Name: c[0].String, Type: t, NotNull: sqlsink.True(c[9]), HasDefault: sqlsink.True(c[10]), Generated: sqlsink.True(c[11]), Inexact: !isExact || t.Padded,
	}
}

var quotedChoice = regexp.MustCompile(`'((?:[^']|'')*)'`)

func typeOf(c sqlsink.Row) coltype.Type {
	name, full, precision, scale := c[1].String, c[2].String, sqlsink.Number(c[5]), sqlsink.Number(c[6])
	if bits, isInteger := map[string]int{"tinyint": 8, "smallint": 16, "mediumint": 24, "int": 32, "bigint": 64, "bit": precision}[name]; isInteger {
		if name == "bit" || strings.Contains(full, "unsigned") {
			return coltype.Type{Kind: coltype.Integer, Max: math.MaxUint64 >> (64 - bits)}
		}
		return coltype.Type{Kind: coltype.Integer, Min: -1 << (bits - 1), Max: 1<<(bits-1) - 1}
	}
	switch name {
	case "char", "varchar", "varbinary", "tinytext", "text", "mediumtext", "longtext", "tinyblob", "blob", "mediumblob", "longblob":
		t := coltype.Type{Kind: coltype.Text, MaxChars: sqlsink.Number(c[3]), Padded: name == "char"}
		if !c[7].Valid || strings.HasPrefix(c[7].String, "utf8") {
			t.MaxBytes = sqlsink.Number(c[4])
		}
		return t
	case "enum": // The server would take another case, or a number, for a choice.
		t := coltype.Type{Kind: coltype.Text}
		for _, match := range quotedChoice.FindAllStringSubmatch(full, -1) {
			t.Choices = append(t.Choices, strings.NewReplacer(`''`, `'`, `\\`, `\`).Replace(match[1]))
		}
		return t
	case "decimal":
		return coltype.Type{Kind: coltype.Decimal, Precision: precision, Scale: scale}
	case "float", "double":
		if !c[6].Valid {
			precision = 0
		}
		return coltype.Type{Kind: coltype.Float, Single: name == "float", Precision: precision, Scale: scale}
	case "date":
		return coltype.Type{Kind: coltype.Date}
	case "time":
		return coltype.Type{Kind: coltype.Time, Scale: scale}
	case "datetime", "timestamp":
		return coltype.Type{Kind: coltype.Timestamp, Scale: scale, Layout: "2006-01-02 15:04:05.999999"}
	case "json":
		return coltype.Type{Kind: coltype.JSON, BinaryNumbers: true}
	case "uuid":
		return coltype.Type{Kind: coltype.UUID}
	}
	return coltype.Type{} // BINARY pads, SET reorders, YEAR reads 24 as 2024.
}
