package mysql

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"
	"unicode"

	"github.com/couchflow/couchflow/internal/tables/coltype"
	"github.com/couchflow/couchflow/internal/tables/sqlsink"
)

const (
	maxPlaceholders = 65535
	maxNameBytes    = 64
	// maxKeyChars is the 3,072 bytes of an index in utf8mb4, less room for some numbers.
	maxKeyChars = 750
	// exactCollation keeps apart case, accents and trailing spaces. Each server reads only
	// the comment that is meant for it.
	exactCollation = " CHARACTER SET utf8mb4 /*!80017 COLLATE utf8mb4_0900_bin */ /*M! COLLATE utf8mb4_nopad_bin */"
)

// instanceQuery names the server. It adds the time of the server's start if a crash can lose commits.
// Uptime and UNIX_TIMESTAMP are both taken at the start of the statement, so their difference is constant.
const instanceQuery = `SELECT CONCAT_WS(' ', /*!80000 @@server_uuid, */ /*M! @@hostname, @@port, */ @@server_id,
	IF(@@innodb_flush_log_at_trx_commit IN (0, 2), UNIX_TIMESTAMP() - CAST(VARIABLE_VALUE AS SIGNED), NULL))
FROM /*!80000 performance_schema.global_status */ /*M! information_schema.GLOBAL_STATUS */ WHERE VARIABLE_NAME = 'Uptime'`

func dialect() *sqlsink.Dialect {
	return &sqlsink.Dialect{
		Name: "mysql", Quote: "`", MaxNameBytes: maxNameBytes, MaxNameRune: 0xFFFF, ForeignKeyNeedsName: foreignKeyNeedsName,
		TypeName: typeName, ForeignKeyType: foreignKeyType, TimeType: "DATETIME(6)", SerialKey: "BIGINT AUTO_INCREMENT PRIMARY KEY",
		TableOptions: " ENGINE = InnoDB ROW_FORMAT = DYNAMIC", UpsertMatchesAnyKey: true,
		LocationQuery: "SELECT DATABASE(), NULL", InstanceQuery: instanceQuery,
		NowQuery: "SELECT CAST(UTC_TIMESTAMP(6) AS CHAR)", StampLayout: "2006-01-02 15:04:05.000000", Greatest: "GREATEST(%s, CAST(? AS SIGNED))",
		RowLock: " LOCK IN SHARE MODE", SharedRowLock: " LOCK IN SHARE MODE", FirstRowOnly: " LIMIT 1", Placeholder: "?",
		MaxRows:  func(s *sqlsink.Statement) int { return maxPlaceholders / len(s.Columns) },
		Classify: Classify, ClassifyDDL: classifyDDL, IsDisconnect: isDisconnect, Remedy: remedy,
		ErasureNote: "MySQL keeps deleted rows in its data files until they are overwritten, " +
			"and in its logs, backups and delayed replicas until those expire",
	}
}

// foreignKeyNeedsName reports whether the server's name for a foreign key, the table's name and _ibfk_1, could fail. It
// must be unique in the database regardless of accents, and MariaDB takes one character less than for other names.
func foreignKeyNeedsName(table string) bool {
	return len(table+"_ibfk_1") >= maxNameBytes || strings.ContainsFunc(table, func(r rune) bool { return r > unicode.MaxASCII })
}

var typeNames = map[coltype.Kind]string{
	coltype.Integer: "BIGINT", coltype.Decimal: "DECIMAL(65,30)", coltype.Float: "DOUBLE", coltype.Boolean: "BOOLEAN",
	coltype.Date: "DATE", coltype.Timestamp: "DATETIME(6)",
}

func typeName(t coltype.Declared, indexWidth int) string {
	switch {
	case t.Kind == coltype.Decimal && t.Size > 0:
		return fmt.Sprintf("DECIMAL(%d,%d)", t.Size, t.Scale)
	case typeNames[t.Kind] != "":
		return typeNames[t.Kind]
	case indexWidth > 0:
		return fmt.Sprintf("VARCHAR(%d)", cmp.Or(t.Size, maxKeyChars/indexWidth)) + exactCollation
	case t.Size > 0 && t.Size <= 500: // Longer VARCHARs soon outgrow a row.
		return fmt.Sprintf("VARCHAR(%d) CHARACTER SET utf8mb4", t.Size)
	}
	return "LONGTEXT CHARACTER SET utf8mb4" // Also for JSON, whose own type rounds long numbers.
}

// foreignKeyType keeps the parent's collation, as it must, and shortens text to fit an index.
func foreignKeyType(parent *sqlsink.Column, indexWidth int) string {
	size := parent.Type.MaxChars
	shortened := min(size, maxKeyChars/indexWidth)
	return strings.Replace(parent.Type.Name, fmt.Sprintf("(%d)", size), fmt.Sprintf("(%d)", shortened), 1)
}

func render(s *sqlsink.Statement, rows sqlsink.Rows) []sqlsink.Call {
	// VALUES() is the form that both servers have.
	syntax := sqlsink.Syntax{
		Now: "UTC_TIMESTAMP(6)", Old: "%s", New: "VALUES(%s)",
		Differs: func(_ *sqlsink.Column, stored, bound string) string {
			return "NOT (CAST(" + stored + " AS BINARY) <=> CAST(" + bound + " AS BINARY))"
		},
	}
	var text string
	switch s.Verb {
	case sqlsink.Insert, sqlsink.Upsert:
		text = renderInsert(syntax, s, len(rows))
	case sqlsink.Page:
		text = sqlsink.PageSyntax{Placeholder: placeholder, Return: asText}.Render(s)
	default:
		text = renderWhere(syntax, s, len(rows))
	}
	return []sqlsink.Call{{SQL: text, Args: sqlsink.Flatten(s, rows, bind)}}
}

func renderInsert(syntax sqlsink.Syntax, s *sqlsink.Statement, rows int) string {
	names, times := syntax.InsertColumns(s)
	tuple := "(" + sqlsink.Repeat("?", len(s.Columns)) + times + ")"
	insert := "INSERT INTO " + s.Table + " (" + names + ") VALUES " + sqlsink.Repeat(tuple, rows)
	if s.Verb == sqlsink.Insert {
		return insert
	}
	var assignments []string
	if s.UpdatedAt != nil { // This goes first, since each assignment sees the results of earlier assignments.
		assignments = append(assignments, fmt.Sprintf("%s = IF(%s, VALUES(%[1]s), %[1]s)", s.UpdatedAt.Quoted, syntax.ChangeCondition(s)))
	}
	// The sink upserts only rows that exist and that it has locked. If another
	// unique index leads to a different row, assigning the key to that row makes the statement fail.
	for _, c := range s.Key {
		assignments = append(assignments, c.Quoted+" = VALUES("+c.Quoted+")")
	}
	return insert + " ON DUPLICATE KEY UPDATE " + strings.Join(append(assignments, syntax.Assignments(s)...), ", ")
}

// placeholder stands for a value that a column is compared with.
func placeholder(_ int, c *sqlsink.Column) string {
	if c.Type.Kind == coltype.Decimal { // The server would compare a decimal with text as doubles.
		return fmt.Sprintf("CAST(? AS DECIMAL(%d,%d))", c.Type.Precision, c.Type.Scale)
	}
	return "?"
}

func renderWhere(syntax sqlsink.Syntax, s *sqlsink.Statement, rows int) string {
	placeholders := sqlsink.List(s.Columns, placeholder)
	condition := "(" + sqlsink.Names(s.Columns) + ") IN (" + sqlsink.Repeat("("+placeholders+")", rows) + ")"
	// The server would rather scan a small table, and so wait for the rows that
	// other batches have locked, while they wait for ours.
	hinted := *s
	if s.Index != "" {
		hinted.Table += " FORCE INDEX (" + s.Index + ")"
	}
	switch {
	case s.Verb == sqlsink.Delete:
		return deleteFrom(s) + " WHERE " + condition
	case s.Verb == sqlsink.Select && !s.IsGrouped:
		condition += " FOR UPDATE"
	}
	return syntax.Where(&hinted, condition, sqlsink.List(s.Returns, asText))
}

// asText selects a column in a form that its type can convert again.
func asText(_ int, c *sqlsink.Column) string {
	switch c.Type.Kind {
	case coltype.Text:
		return c.Quoted
	case coltype.Integer, coltype.Boolean:
		return c.Quoted + " + 0" // A BIT would come as bytes.
	case coltype.Float:
		if c.Type.Precision == 0 {
			return "CAST(" + c.Quoted + " + 0e0 AS CHAR)" // A FLOAT would show only six digits.
		}
	}
	return "CAST(" + c.Quoted + " AS CHAR)"
}

// deleteFrom forces the index in each server's way. MariaDB takes FORCE INDEX only in
// the form for several tables, in which MySQL scans all the same while its statistics
// are stale, as they are during a first load.
func deleteFrom(s *sqlsink.Statement) string {
	if s.Index == "" || strings.Contains(s.Table+s.Index, "*/") {
		return "DELETE FROM " + s.Table
	}
	return fmt.Sprintf("DELETE /*+ INDEX(%[1]s %[2]s) */ /*M! %[1]s */ FROM %[1]s /*M! FORCE INDEX (%[2]s) */", s.Table, s.Index)
}

func bind(c *sqlsink.Column, text string) any {
	if c.Type.Kind != coltype.Integer && c.Type.Kind != coltype.Boolean {
		return text
	}
	if n, err := strconv.ParseInt(text, 10, 64); err == nil {
		return n
	}
	n, _ := strconv.ParseUint(text, 10, 64) // Its range was checked when it was converted.
	return n
}
