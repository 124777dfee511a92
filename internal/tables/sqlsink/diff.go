package sqlsink

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/tables/coltype"
	"github.com/couchflow/couchflow/internal/tables/rowmap"
)

// A tableDiff says how a real table differs from the wanted table.
type tableDiff struct {
	*target
	schema *schema
	// missing describes what the statements of ddl would add, and problems what a person must fix.
	missing, problems []string
	// ddl may also create an index that finds a document's rows, without which writes are only slow.
	ddl []string
	// subjects has, for each statement of ddl that changes an existing table, the columns that it adds or indexes.
	subjects map[string][]string
}

// newTableDiff compares a table that exists with the wanted table, and completes the target.
func newTableDiff(s *schema, t *target) *tableDiff {
	d := &tableDiff{target: t, schema: s, subjects: map[string][]string{}}
	if t.info.Problem != "" {
		d.problems = append(d.problems, t.info.Problem)
	}
	for i, wanted := range t.Columns {
		identifiesRows := slices.Contains(t.DocKey, i) || slices.Contains(t.Key, i)
		if identifiesRows && t.info.columnIndex(wanted.Name) < 0 {
			d.addProblem("rows are found by the column %s, so existing rows would be stranded if it were added empty; "+
				"add and fill it yourself, or drop the table", wanted.Name)
		}
		t.columns = append(t.columns, d.matchColumn(wanted.Name, s.typeName(t.Table, i)))
		d.checkType(i)
	}
	filled := slices.Clone(t.columns)
	for _, name := range s.timeColumns(t.Table) {
		filled = append(filled, d.matchTimeColumn(name))
	}
	for _, c := range t.info.Columns {
		if c.NotNull && !c.HasDefault && !c.Generated && !hasColumn(filled, c.Name) && !t.info.HasTriggers {
			d.addProblem("the column %s is NOT NULL, and nothing fills it; map it, or give it a default", c.Name)
		}
	}
	d.checkIndexes()
	d.checkOriginIndex()
	if t.History != nil {
		d.checkHistory()
	}
	t.buildStatements(s)
	return d
}

func (d *tableDiff) addProblem(format string, args ...any) {
	d.problems = append(d.problems, fmt.Sprintf(format, args...))
}

func (d *tableDiff) addDDL(statement string, columns ...string) {
	d.ddl = append(d.ddl, statement)
	d.subjects[statement] = columns
}

func hasColumn(columns []*Column, name string) bool {
	return slices.ContainsFunc(columns, func(c *Column) bool { return c.Name == name })
}

// columnIndex returns the position of a column, or -1. It ignores case if no name matches exactly.
func (t *TableInfo) columnIndex(name string) int {
	if i := slices.IndexFunc(t.Columns, func(c Column) bool { return c.Name == name }); i >= 0 {
		return i
	}
	return slices.IndexFunc(t.Columns, func(c Column) bool { return strings.EqualFold(c.Name, name) })
}

// matchColumn returns the real column for a name. If the column is missing, it records that
// and returns a placeholder.
func (d *tableDiff) matchColumn(name, typeName string) *Column {
	i := d.info.columnIndex(name)
	if i < 0 {
		c := &Column{Name: d.schema.newName(name), Quoted: d.schema.quotedNew(name), Type: coltype.Type{Kind: coltype.Text}}
		d.missing = append(d.missing, "it has no column "+name)
		d.addDDL(strings.TrimSpace("ALTER TABLE "+d.quoted+" ADD "+c.Quoted+" "+typeName), name)
		return c
	}
	c := d.info.Columns[i]
	c.Quoted = d.schema.Quoted(c.Name)
	return &c
}

// matchTimeColumn is matchColumn for the stamp and deleted_at.
func (d *tableDiff) matchTimeColumn(name string) *Column {
	c := d.matchColumn(name, d.schema.TimeType)
	if name == d.Stamp {
		d.updatedAt = c
		d.stampRow = newStampRow(d.schema, d.target)
	} else {
		d.deletedAt = c.Quoted
	}
	if name != d.Stamp && c.NotNull {
		d.addProblem("the column %s is NULL for a live document, so drop its NOT NULL", c.Name)
	} else if !c.Type.Kind.In(coltype.Timestamp, coltype.Text, coltype.Dynamic) {
		d.addProblem("the column %s is given the time; make it %s", c.Name, d.schema.TimeType)
	}
	return c
}

// checkType checks the real type of a wanted column. Where the real type is more general than
// the type that the mapping declares, it narrows the column to the declared type.
func (d *tableDiff) checkType(column int) {
	c := d.columns[column]
	kind := c.Type.Kind
	declared := d.Columns[column].Type
	refuse := func(reason string) { d.addProblem("the column %s, of type %s, %s", c.Name, c.Type.Name, reason) }
	canHoldIDs := kind.In(coltype.Text, coltype.Dynamic) ||
		!d.schema.isDocumentTable() && kind.In(coltype.Integer, coltype.Decimal, coltype.UUID)
	switch {
	case c.Generated:
		refuse("is filled by the database; leave it out of the mapping")
	case kind == coltype.Unstated:
		refuse("cannot be written exactly; give it another type, or leave it out of the mapping")
	case slices.Contains(d.DocKey, column) && (c.Inexact || !canHoldIDs):
		refuse("could give two documents one row, by its type or collation; make it " + d.schema.typeName(d.Table, column))
	case d.InPlace && slices.Contains(d.Key, column) && kind.In(coltype.Float, coltype.JSON, coltype.Array):
		refuse("cannot be in a key, since its values do not compare exactly; choose another primary_key")
	case declared.Kind == coltype.JSON && kind.In(coltype.Text, coltype.Dynamic):
		c.Type.Kind = coltype.JSON
	case declared.Kind == coltype.Boolean && kind.In(coltype.Integer, coltype.Decimal):
		c.Type.Kind = coltype.Boolean
	case declared.Kind == coltype.Decimal && kind == coltype.Dynamic:
		c.Type.Kind = coltype.Decimal
		c.Type.Precision, c.Type.Scale = declared.Size, declared.Scale
	}
}

// checkIndexes looks for a unique key to upsert by, and for an index that finds a document's rows.
func (d *tableDiff) checkIndexes() {
	key := d.realNames(d.Key)
	isKey := func(index Index) bool {
		return index.Unique && slices.Equal(slices.Sorted(slices.Values(index.Columns)), slices.Sorted(slices.Values(key)))
	}
	indexes := slices.Clone(d.info.Indexes)
	if (d.InPlace || d.History != nil) && !slices.ContainsFunc(indexes, isKey) {
		purpose := "by which to update its rows"
		if d.History != nil {
			purpose = "which keeps two writers from recording one change"
		}
		d.missing = append(d.missing, "it has no unique key on exactly ("+strings.Join(key, ", ")+"), "+purpose)
		d.addIndex("UNIQUE ", d.Key)
		indexes = append(indexes, Index{Columns: key})
	}
	wanted := d.DocKey
	if d.History != nil {
		wanted = numberKey(d.Table)
		number := d.realNames(d.History.Number)[0]
		indexes = slices.DeleteFunc(indexes, func(index Index) bool { return !slices.Contains(index.Columns, number) })
	}
	i := slices.IndexFunc(indexes, func(index Index) bool { return findsDocument(index.Columns, d.realNames(d.DocKey)) })
	if i < 0 {
		d.addIndex("", wanted)
	} else if indexes[i].Name != "" {
		d.docKeyIndex = d.schema.Quoted(indexes[i].Name)
	}
}

// checkOriginIndex looks for an index that finds an origin's rows. It adds nothing to ddl, since
// only a job with many origins needs that index.
func (d *tableDiff) checkOriginIndex() {
	if !d.HasOrigin() || d.schema.opts.Couch2pg {
		return
	}
	wanted := originKey(d.Table)
	if !slices.ContainsFunc(d.info.Indexes, func(index Index) bool { return startsWith(index.Columns, d.realNames(wanted)) }) {
		d.originIndexDDL = d.indexDDL("", wanted)
	}
}

// requireOriginIndex adds originIndexDDL to ddl. That index also finds a document's rows, so
// it takes the place of a missing index on DocKey.
func (d *tableDiff) requireOriginIndex() {
	if d.originIndexDDL == "" {
		return
	}
	d.ddl = without(d.ddl, []string{d.indexDDL("", d.DocKey)})
	d.addDDL(d.originIndexDDL, d.Names(originKey(d.Table))...)
}

func (d *tableDiff) realNames(columns []int) []string {
	return renderEach(d.columnsAt(columns), func(_ int, c *Column) string { return c.Name })
}

// addIndex adds the statement that creates an index. kind is "UNIQUE " or "".
func (d *tableDiff) addIndex(kind string, columns []int) {
	d.addDDL(d.indexDDL(kind, columns), d.Names(columns)...)
}

func (d *tableDiff) indexDDL(kind string, columns []int) string {
	return "CREATE " + kind + "INDEX " + d.schema.indexName(kind, d.Table, columns) + " ON " + d.quoted + " (" + Names(d.columnsAt(columns)) + ")"
}

// checkHistory checks the columns by which a history table knows a change, and those that the row of a delete leaves NULL.
func (d *tableDiff) checkHistory() {
	h := d.History
	for i, c := range d.columns {
		isDigest := slices.Contains(slices.Concat(h.ChangeID, h.MappingID), i)
		isText := isDigest || slices.Contains(slices.Concat(d.Rev, d.Op), i)
		isNumber := slices.Contains(slices.Concat(h.Number, h.Position), i)
		isAlwaysFilled := isText || isNumber || slices.ContainsFunc(h.BareCells, func(cell rowmap.Cell) bool { return cell.Column == i })
		isTooShort := isDigest && c.Type.MaxChars > 0 && c.Type.MaxChars < d.Columns[i].Type.Size
		switch {
		case !d.has(c.Name):
		case isTooShort, isText && !c.Type.Kind.In(coltype.Text, coltype.Dynamic), isNumber && !c.Type.Kind.In(coltype.Integer, coltype.Decimal):
			d.addProblem("the column %s, of type %s, cannot hold the history's values; make it %s", c.Name, c.Type.Name, d.schema.typeName(d.Table, i))
		case c.NotNull && !isAlwaysFilled && d.RecordsChanges():
			d.addProblem("the column %s is NULL in the row of a delete, so drop its NOT NULL", c.Name)
		}
	}
	if !d.RecordsChanges() {
		return
	}
	wanted := slices.Sorted(slices.Values(d.realNames(changeKey(d.Table))))
	i := slices.IndexFunc(d.info.Indexes, func(index Index) bool { return slices.Equal(slices.Sorted(slices.Values(index.Columns)), wanted) })
	if i < 0 {
		d.addIndex("", changeKey(d.Table))
	} else if name := d.info.Indexes[i].Name; name != "" {
		d.changeIndex = d.schema.Quoted(name)
	}
}

// err returns a fatal error if the table cannot be written. What is missing counts only if
// the sink may not create it.
func (d *tableDiff) err(ctx context.Context, mayCreate bool) error {
	reasons := d.problems
	if !mayCreate {
		reasons = slices.Concat(d.missing, d.problems)
	}
	if len(reasons) == 0 {
		return nil
	}
	text := strings.Join(reasons, "; ")
	if d.schema.isDocumentTable() {
		text += "; these options need a table like: " + oneLine(script(d.schema.createTable(d.Table, nil)))
	} else if !mayCreate && len(d.missing) > 0 {
		text += "; set " + errs.SettingName(ctx, "CreateTables") + ", or run: " + oneLine(script(d.ddl))
	}
	return couchflow.Fatal(tableError(d.Name, errors.New(text)))
}
