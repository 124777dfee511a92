package sqlsink

import (
	"fmt"
	"slices"
	"strings"

	"github.com/couchflow/couchflow/internal/tables/coltype"
	"github.com/couchflow/couchflow/internal/tables/rowmap"
)

// BookkeepingDDL returns a script that creates the tables in which all the sinks of a schema record their owners and epochs.
func BookkeepingDDL(d *Dialect, opts Options) (string, error) {
	s, err := newSchema(d, opts)
	if err != nil {
		return "", fmt.Errorf("%s: %w", d.Name, err)
	}
	return script([]string{newOwnerTable(client{}, s, &target{}).scriptSQL, newFence(client{}, s).epochs.scriptSQL}), nil
}

// DDL returns a script that creates the tables in an empty database.
func DDL(d *Dialect, opts Options) (string, error) {
	s, err := newSchema(d, opts)
	if err != nil {
		return "", fmt.Errorf("%s: %w", d.Name, err)
	}
	var statements []string
	for _, t := range s.tables {
		statements = append(statements, s.createTable(t, nil)...)
	}
	if i := slices.IndexFunc(s.tables, func(t *rowmap.Table) bool { return t.Stamp != "" }); i >= 0 {
		statements = append(statements, newStampRow(s, &target{Table: s.tables[i]}).scriptSQL)
	}
	if opts.Hook != nil {
		statements = append(statements, newEffectTable(s, &target{}).scriptSQL)
	}
	if s.opts.Couch2pg {
		statements = s.couch2pgDDL(statements)
	}
	return script(statements), nil
}

func script(statements []string) (text string) {
	for _, statement := range statements {
		text += statement + ";\n"
	}
	return text
}

// oneLine returns DDL in a form that suits an error or a log line.
func oneLine(ddl string) string {
	return strings.TrimSpace(strings.NewReplacer("(\n  ", "(", "\n)", ")", "\n  ", " ", "\n", " ").Replace(ddl))
}

// createTable returns the statements that create a table and its indexes. parent is the
// table that its foreign key refers to, or nil if that table does not exist yet.
func (s *schema) createTable(t *rowmap.Table, parent *target) []string {
	if s.opts.Couch2pg {
		return []string{s.createCouch2pgTable()}
	}
	var lines []string
	if t.Serial != "" {
		lines = append(lines, s.quotedNew(t.Serial)+" "+s.serialKey(t))
	}
	for i := range t.Columns {
		lines = append(lines, s.columnDefinition(t, i, parent))
	}
	for _, name := range s.timeColumns(t) {
		line := s.quotedNew(name) + " " + s.TimeType
		if name == t.Stamp {
			line += " NOT NULL"
		}
		lines = append(lines, line)
	}
	if len(t.Key) > 0 {
		lines = append(lines, s.primaryKeyLabel(t)+"PRIMARY KEY ("+s.quotedNew(t.Names(t.Key)...)+")")
	}
	if key := t.ForeignKey; key != nil {
		parentKey := s.quotedNew(key.Parent.Names(key.Parent.Key)...)
		referenced := s.Qualified(s.name(), s.newName(key.Parent.Name)) + " (" + parentKey + ")"
		if parent != nil {
			referenced = parent.quoted + " (" + Names(parent.columnsAt(parent.Key)) + ")"
		}
		lines = append(lines, s.foreignKeyLabel(t)+"FOREIGN KEY ("+s.quotedNew(t.Names(key.Columns)...)+") REFERENCES "+referenced)
	}
	table := s.Qualified(s.name(), s.newName(t.Name))
	statements := []string{"CREATE TABLE " + table + " (\n  " + strings.Join(lines, ",\n  ") + "\n)" + s.TableOptions}
	for _, columns := range secondaryIndexes(t) {
		names := s.quotedNew(t.Names(columns)...)
		statements = append(statements, "CREATE INDEX "+s.indexName("", t, columns)+" ON "+table+" ("+names+")")
	}
	return statements
}

func (s *schema) columnDefinition(t *rowmap.Table, column int, parent *target) string {
	typeName := s.typeName(t, column)
	if parent != nil && slices.Contains(t.ForeignKey.Columns, column) {
		referenced := parent.columns[parent.Key[slices.Index(t.ForeignKey.Columns, column)]]
		typeName = referenced.Type.Name
		if s.ForeignKeyType != nil {
			typeName = s.ForeignKeyType(referenced, s.indexWidth(t, column))
		}
	}
	if slices.Contains(t.Key, column) || slices.Contains(t.DocKey, column) || s.isDocumentTable() && !s.EmptyIsNull {
		typeName += " NOT NULL"
	}
	return strings.TrimSpace(s.quotedNew(t.Columns[column].Name) + " " + typeName)
}

// secondaryIndexes returns the indexes that a table needs beside its key: to find the rows
// of an origin, a document or a change, and to find the rows that refer to a parent row which is being deleted.
func secondaryIndexes(t *rowmap.Table) (indexes [][]int) {
	switch {
	case t.HasOrigin() && !startsWith(t.Key, originKey(t)):
		indexes = append(indexes, originKey(t))
	case !findsDocument(t.Names(t.Key), t.Names(t.DocKey)):
		indexes = append(indexes, t.DocKey)
	}
	if t.RecordsChanges() {
		indexes = append(indexes, changeKey(t))
	}
	if key := t.ForeignKey; key != nil {
		isIndexed := slices.Contains(key.Columns, t.DocKey[0]) || len(t.Key) > 0 && slices.Contains(key.Columns, t.Key[0])
		if !isIndexed {
			indexes = append(indexes, key.Columns)
		}
	}
	return indexes
}

// findsDocument reports whether an index starts with the id's column, or with the origin's
// and then the id's.
func findsDocument(index, docKey []string) bool {
	idPosition := slices.Index(index, docKey[0])
	return idPosition == 0 || idPosition == 1 && slices.Contains(docKey, index[0])
}

func (s *schema) typeName(t *rowmap.Table, column int) string {
	return s.TypeName(t.Columns[column].Type, s.indexWidth(t, column))
}

// indexWidth returns the argument of [Dialect.TypeName] for a column.
func (s *schema) indexWidth(t *rowmap.Table, column int) (width int) {
	if s.isDocumentTable() && t.Columns[column].Name == "rev" {
		return 1 // A revision is short, and should not be a LOB.
	}
	isNotText := func(i int) bool { return !t.Columns[i].Type.Kind.In(coltype.Unstated, coltype.Text, coltype.JSON) }
	indexes := [][]int{t.Key, t.DocKey}
	if t.ForeignKey != nil {
		indexes = append(indexes, t.ForeignKey.Columns)
	}
	if t.RecordsChanges() {
		indexes = append(indexes, changeKey(t))
	}
	for _, index := range indexes {
		if slices.Contains(index, column) {
			textColumns := slices.DeleteFunc(slices.Clone(index), isNotText)
			width = max(width, len(textColumns), 1)
		}
	}
	return width
}
