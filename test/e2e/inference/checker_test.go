package inference_test

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// A report is what a check has found.
type report struct {
	problems []string
	// inColumns and inOverflow count the values that were found again.
	inColumns, inOverflow int
}

// A checker rebuilds documents from their rows, value by value, and compares them with the
// originals. It knows only the text of the mapping file, and reads the tables with plain SQL.
type checker struct {
	report
	t    testing.TB
	db   *database
	docs map[string]*document
}

// A document is an original, and what the rows have told about it so far.
type document struct {
	id string

	leaves map[location]any
	// foundIn has the column in which each leaf was found.
	foundIn map[location]string
	// implied has what needs no cell: the kind that a table stands for, an empty array that
	// has a table, and an empty object whose members have columns.
	implied map[location][]any
	roots   int
}

// A row is a row of a table, with the element of the document that it stands for.
type row struct {
	table *table
	cells map[string]cell
	doc   *document
	at    location
}

// check compares the tables of a mapping file with the documents that were loaded into them.
func check(t testing.TB, db *database, file []byte, docs []json.RawMessage) report {
	t.Helper()
	c := &checker{t: t, db: db, docs: map[string]*document{}}
	for _, body := range docs {
		doc := newDocument(t, db.storable(body))
		c.docs[doc.id] = doc
	}
	for _, m := range readMappings(t, file) {
		c.checkChildren(m, &table{}, nil)
	}
	for _, doc := range c.docs {
		c.checkComplete(doc)
	}
	slices.Sort(c.problems)
	return c.report
}

func newDocument(t testing.TB, body []byte) *document {
	var members map[string]any
	require.NoError(t, decode(body, &members))
	doc := &document{
		id:     members["_id"].(string),
		leaves: map[location]any{}, foundIn: map[location]string{}, implied: map[location][]any{},
	}
	eachLeaf("", members, func(at location, leaf any) { doc.leaves[at] = leaf })
	return doc
}

func (c *checker) problem(format string, args ...any) {
	c.problems = append(c.problems, fmt.Sprintf(format, args...))
}

// checkChildren checks the descendants of a table. The parent of the root tables has no name.
func (c *checker) checkChildren(m fileMapping, parent *table, parentRows []*row) {
	for _, child := range m.Tables {
		if child.Parent != parent.Name {
			continue
		}
		if child.overflowColumn() == "" {
			c.problem("table %s has no overflow column", child.Name)
		}
		rows := c.db.readRows(c.t, child)
		if parent.Name == "" {
			rows = c.placeRoots(rows, m.Source.Match)
		} else {
			rows = c.placeChildren(child, rows, parent, parentRows)
		}
		for _, r := range rows {
			c.checkRow(r)
		}
		c.checkChildren(m, child, rows)
	}
}

// placeRoots finds the document of each row of a root table, and returns the rows that have one.
func (c *checker) placeRoots(rows []*row, kind match) (placed []*row) {
	for _, r := range rows {
		id := r.cells[r.table.columnFor("$._id", "")].String
		r.doc = c.docs[id]
		if r.doc == nil {
			c.problem("table %s has a row for the unknown document %q", r.table.Name, id)
			continue
		}
		r.doc.roots++
		c.implyKind(r.doc, kind)
		placed = append(placed, r)
	}
	return placed
}

// placeChildren joins rows to their parents by the foreign key, and returns those that have a parent.
func (c *checker) placeChildren(child *table, rows []*row, parent *table, parentRows []*row) (placed []*row) {
	references := child.ForeignKey.References
	if references == nil {
		references = parent.PrimaryKey
	}
	position := child.columnFor("$._key", "")
	isArray := child.Columns[position].Type == "integer"
	parents := map[string]*row{}
	for _, p := range parentRows {
		parents[p.key(references)] = p
		switch {
		case child.SourceArray == "":
		case isArray:
			c.implyEmpties(p, child.SourceArray, emptyArray)
		default:
			c.implyEmpties(p, child.SourceArray, emptyObject)
		}
	}
	for _, r := range rows {
		p := parents[r.key(child.ForeignKey.Column)]
		if p == nil {
			c.problem("table %s has a row without a parent: %s", child.Name, r.key(child.ForeignKey.Column))
			continue
		}
		r.doc = p.doc
		switch {
		case child.SourceArray == "":
			r.at = p.at
		case isArray:
			r.at = p.at.at(c.t, child.SourceArray).element(r.cells[position].String)
		default:
			r.at = p.at.at(c.t, child.SourceArray).member(r.cells[position].String)
		}
		c.implyKind(r.doc, child.Match)
		placed = append(placed, r)
	}
	return placed
}

func (r *row) key(columns []string) (key string) {
	for _, name := range columns {
		key += fmt.Sprintf("%q", r.cells[name].String)
	}
	return key
}

// implyKind notes the value that a document must have, since it has a row in a table with that match.
func (c *checker) implyKind(doc *document, kind match) {
	if _, isList := kind.Value.([]any); kind.Field != "" && !isList {
		at := location("").at(c.t, kind.Field)
		doc.implied[at] = append(doc.implied[at], kind.Value)
	}
}

// implyEmpties notes that the objects on a path need no cell if they are empty, nor does last at its end.
func (c *checker) implyEmpties(r *row, path string, last any) {
	steps := r.at.follow(c.t, path)
	for i, at := range steps {
		implied := any(emptyObject)
		if i == len(steps)-1 {
			implied = last
		}
		r.doc.implied[at] = append(r.doc.implied[at], implied)
	}
}

func (c *checker) checkRow(r *row) {
	for name, col := range r.table.Columns {
		if col.isPosition() {
			continue
		}
		at := r.at.at(c.t, col.Path)
		if col.Path == "$._id" || col.Path == "$._rev" {
			at = location("").at(c.t, col.Path)
		} else if !col.Overflow {
			c.implyEmpties(r, col.Path, nil)
		}
		if !r.cells[name].Valid {
			continue
		}
		if err := c.checkCell(r, name, at); err != nil {
			c.problem("%s.%s of %q at %s: %v", r.table.Name, name, r.doc.id, at, err)
		}
	}
}

// checkCell compares a cell that is not NULL with the document's value at a location.
func (c *checker) checkCell(r *row, name string, at location) error {
	col := r.table.Columns[name]
	if col.Transform != "" {
		return checkDerived(col, r.cells[name].String, r.doc.leaves[at])
	}
	value, err := parseCell(col, r.cells[name])
	offset := r.cells[r.table.columnFor(col.Path, "utc_offset")]
	if instant, isTime := value.(time.Time); isTime && offset.Valid && err == nil {
		value, err = withOffset(instant, offset.String)
	}
	if err == nil {
		eachLeaf(at, value, func(at location, leaf any) { c.checkLeaf(r, name, at, leaf) })
	}
	return err
}

// checkDerived checks that the cell of a column with a transform tells the truth about a leaf.
// Such a cell does not count as a copy of the leaf.
func checkDerived(col column, text string, leaf any) error {
	moment, isZoned := parseZonedTime(leaf)
	instant, err := parseInstant(text)
	var isRight bool
	switch col.transformName() {
	case "utc_offset":
		isRight = isZoned && moment.Format("-07:00") == text
	case "to_iso8601":
		isRight = isZoned && err == nil && moment.Truncate(time.Microsecond).Equal(instant)
	case "from_epoch":
		isRight = err == nil && isEpochOf(leaf, instant, col.Transform)
	default:
		return fmt.Errorf("the checker does not know the transform %s", col.Transform)
	}
	if !isRight {
		return fmt.Errorf("%s is not the %s of %s", text, col.transformName(), show(leaf))
	}
	return nil
}

func (c *checker) checkLeaf(r *row, name string, at location, stored any) {
	place, col := r.table.Name+"."+name, r.table.Columns[name]
	want := r.doc.leaves[at]
	switch earlier := r.doc.foundIn[at]; {
	case isSame(want, stored) && earlier == "":
		r.doc.foundIn[at] = place
		if col.Overflow {
			c.inOverflow++
		} else {
			c.inColumns++
		}
	case isSame(want, stored) && col.Path == "$._id":
	case isSame(want, stored):
		c.problem("%q at %s is stored twice, in %s and %s", r.doc.id, at, earlier, place)
	case r.doc.isJSONText(at, stored):
		c.problem("%q at %s is stored in %s as the text of its JSON, %s", r.doc.id, at, place, show(stored))
	default:
		c.problem("%q at %s is %s, but %s has %s", r.doc.id, at, show(want), place, show(stored))
	}
}

// isJSONText reports whether stored is a string that holds the JSON of the value at a location.
func (d *document) isJSONText(at location, stored any) bool {
	text, _ := stored.(string)
	var value any
	if decode([]byte(text), &value) != nil {
		return false
	}
	isEqual := value != nil
	eachLeaf(at, value, func(at location, leaf any) { isEqual = isEqual && isSame(d.leaves[at], leaf) })
	return isEqual
}

func (c *checker) checkComplete(doc *document) {
	if doc.roots != 1 {
		c.problem("%q has %d rows in root tables", doc.id, doc.roots)
		return
	}
	for at, leaf := range doc.leaves {
		isImplied := slices.ContainsFunc(doc.implied[at], func(implied any) bool { return isSame(leaf, implied) })
		if doc.foundIn[at] == "" && !isImplied {
			c.problem("%q at %s is lost: %s", doc.id, at, show(leaf))
		}
	}
}

func show(leaf any) string { return fmt.Sprintf("%T(%.80q)", leaf, fmt.Sprint(leaf)) }

// requireNoProblems fails the test with the first few problems.
func (r report) requireNoProblems(t testing.TB) {
	t.Helper()
	if len(r.problems) > 0 {
		t.Fatalf("%d problems:\n%s", len(r.problems), strings.Join(r.problems[:min(len(r.problems), 12)], "\n"))
	}
}
