package sqlsink

// The sink names every index, but a constraint only where the server's own name for it could fail.
// MySQL renames its own names with their table, so a table that was set aside does not block a new one.

import (
	"fmt"
	"hash/crc32"
	"strings"

	"github.com/couchflow/couchflow/internal/tables/rowmap"
)

// indexName returns the quoted name of a new index. kind is "UNIQUE " or "".
func (s *schema) indexName(kind string, t *rowmap.Table, columns []int) string {
	return s.objectName(kind, append([]string{t.Name}, t.Names(columns)...)...)
}

// primaryKeyLabel returns what goes before PRIMARY KEY.
func (s *schema) primaryKeyLabel(t *rowmap.Table) string {
	if !s.keyNeedsName(t) {
		return ""
	}
	return "CONSTRAINT " + s.primaryKeyName(t) + " "
}

// serialKey returns the SQL type of a table's key that the database fills in.
func (s *schema) serialKey(t *rowmap.Table) string {
	if !s.keyNeedsName(t) {
		return s.SerialKey
	}
	return fmt.Sprintf(s.NamedSerialKey, s.objectName("SEQUENCE ", t.Name, "seq"), s.primaryKeyName(t))
}

func (s *schema) primaryKeyName(t *rowmap.Table) string {
	return s.objectName("PRIMARY ", t.Name, "pk")
}

func (s *schema) keyNeedsName(t *rowmap.Table) bool {
	if s.KeyNeedsName == nil {
		return false
	}
	tables := make([]string, len(s.tables))
	for i, table := range s.tables {
		tables[i] = table.Name
	}
	return s.KeyNeedsName(t.Name, tables)
}

// foreignKeyLabel returns what goes before FOREIGN KEY.
func (s *schema) foreignKeyLabel(t *rowmap.Table) string {
	if s.ForeignKeyNeedsName == nil || !s.ForeignKeyNeedsName(t.Name) {
		return ""
	}
	return "CONSTRAINT " + s.objectName("FOREIGN ", t.Name, "fk") + " "
}

// objectName joins parts into the quoted name of an index, constraint or sequence.
func (d *Dialect) objectName(kind string, parts ...string) string {
	// The checksum keeps names apart that are truncated, whose parts join to the same text, or
	// that differ only in case or accents.
	suffix := fmt.Sprintf("_%08x", crc32.ChecksumIEEE(fmt.Appendf(nil, "%s%q", kind, parts)))
	name := strings.Join(parts, "_")
	if d.ReservedPrefix != "" && strings.HasPrefix(strings.ToLower(name), d.ReservedPrefix) {
		name = "x_" + name
	}
	name = name[:min(len(name), d.MaxNameBytes-len(suffix))]
	return d.quotedNew(strings.ToValidUTF8(name, "") + suffix)
}
