package sqlsink

import (
	"fmt"
	"hash/crc32"
	"slices"
	"strings"

	"github.com/couchflow/couchflow/internal/tables/coltype"
	"github.com/couchflow/couchflow/internal/tables/rowmap"
)

// DDL returns a script that creates the tables in an empty database.
func DDL(d *Dialect, opts Options) (string, error) {
	s, err := newSchema(d, opts)
	if err != nil {
		return "", fmt.Errorf("%s: %w", d.Name, err)
	}
	var all []string
	for _, t := range s.tables {
		all = append(all, s.create(t, nil)...)
	}
	if s.set == nil {
		stamps := s.stampRowOf(&target{Table: s.tables[0]})
		all = append(all, s.createCounterTable(stamps.counterTable))
	}
	return script(all), nil
}

func script(statements []string) (text string) {
	for _, statement := range statements {
		text += statement + ";\n"
	}
	return text
}

func oneLine(ddl string) string {
	return strings.TrimSpace(strings.NewReplacer("(\n  ", "(", "\n)", ")", "\n  ", " ", "\n", " ").Replace(ddl))
}

func (s *schema) newName(name string) string { return s.Quoted(s.spellings(name)[0]) }

func (s *schema) newNames(names []string) string {
	quoted := make([]string, len(names))
	for i, name := range names {
		quoted[i] = s.newName(name)
	}
	return strings.Join(quoted, ", ")
}

// create returns the statements for a table and its indexes. parent is that of
// its foreign key, if that exists already.
func (s *schema) create(t *rowmap.Table, parent *target) []string {
	var lines []string
	if t.Serial != "" {
		lines = append(lines, s.newName(t.Serial)+" "+s.SerialKey)
	}
	for i, c := range t.Columns {
		typeName := s.typeName(t, i)
		if parent != nil && slices.Contains(t.ForeignKey.Columns, i) {
			referenced := parent.columns[parent.Key[slices.Index(t.ForeignKey.Columns, i)]]
			if typeName = referenced.Type.Name; s.Referring != nil {
				typeName = s.Referring(referenced, s.widestIndex(t, i))
			}
		}
		if slices.Contains(t.Key, i) || slices.Contains(t.Owner, i) || s.set == nil && !s.EmptyIsNull {
			typeName += " NOT NULL"
		}
		lines = append(lines, strings.TrimSpace(s.newName(c.Name)+" "+typeName))
	}
	for _, name := range s.stamps(t) {
		if lines = append(lines, s.newName(name)+" "+s.StampType); name == updatedAt {
			lines[len(lines)-1] += " NOT NULL"
		}
	}
	if len(t.Key) > 0 {
		lines = append(lines, "PRIMARY KEY ("+s.newNames(t.Names(t.Key))+")")
	}
	if key := t.ForeignKey; key != nil {
		referenced := s.qualified(s.spellings(key.Parent.Name)[0]) + " (" + s.newNames(key.Parent.Names(key.Parent.Key)) + ")"
		if parent != nil {
			referenced = parent.quoted + " (" + Names(parent.pick(parent.Key)) + ")"
		}
		lines = append(lines, "FOREIGN KEY ("+s.newNames(t.Names(key.Columns))+") REFERENCES "+referenced)
	}
	name := s.qualified(s.spellings(t.Name)[0])
	statements := []string{"CREATE TABLE " + name + " (\n  " + strings.Join(lines, ",\n  ") + "\n)" + s.TableOptions}
	for _, columns := range lookups(t) {
		statements = append(statements, s.createIndex("", t, name, columns, s.newNames(t.Names(columns))))
	}
	return statements
}

// lookups returns the indexes that a table needs beside its key: to find the rows
// of a document, and those that refer to a parent which is deleted.
func lookups(t *rowmap.Table) (indexes [][]int) {
	if !leadsWithID(t.Names(t.Key), t.Names(t.Owner)) {
		indexes = append(indexes, t.Owner)
	}
	if key := t.ForeignKey; key != nil && !slices.Contains(key.Columns, t.Owner[0]) && (len(t.Key) == 0 || !slices.Contains(key.Columns, t.Key[0])) {
		indexes = append(indexes, key.Columns)
	}
	return indexes
}

// leadsWithID reports whether an index finds the rows of an owner: an id, and perhaps an origin.
func leadsWithID(index, owner []string) bool {
	at := slices.Index(index, owner[0])
	return at == 0 || at == 1 && slices.Contains(owner, index[0])
}

func (s *schema) typeName(t *rowmap.Table, column int) string {
	return s.TypeName(t.Columns[column].Type, s.widestIndex(t, column))
}

func (s *schema) widestIndex(t *rowmap.Table, column int) (widest int) {
	isShort := func(i int) bool {
		return !slices.Contains([]coltype.Kind{coltype.Unstated, coltype.Text, coltype.JSON}, t.Columns[i].Type.Kind)
	}
	indexes := [][]int{t.Key, t.Owner}
	if t.ForeignKey != nil {
		indexes = append(indexes, t.ForeignKey.Columns)
	}
	for _, index := range indexes {
		if slices.Contains(index, column) {
			widest = max(widest, len(slices.DeleteFunc(slices.Clone(index), isShort)), 1)
		}
	}
	if s.set == nil && t.Columns[column].Name == "rev" {
		widest = 1 // It is short, and should not be a LOB.
	}
	return widest
}

func (s *schema) createIndex(unique string, t *rowmap.Table, table string, columns []int, list string) string {
	// The sum keeps names apart that are cut short, or that join to the same text.
	parts := append([]string{t.Name}, t.Names(columns)...)
	name, sum := strings.Join(parts, "_"), crc32.ChecksumIEEE(fmt.Appendf(nil, "%s%q", unique, parts))
	name = fmt.Sprintf("%s_%08x", strings.ToValidUTF8(name[:min(len(name), s.MaxName-9)], ""), sum)
	return "CREATE " + unique + "INDEX " + s.newName(name) + " ON " + table + " (" + list + ")"
}
