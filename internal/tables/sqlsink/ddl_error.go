package sqlsink

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/rowmap"
	"github.com/couchflow/couchflow/internal/tables/sqlerr"
)

// execDDL runs a DDL statement. Its error is fatal if the server has refused the statement, and otherwise transient.
func (c client) execDDL(ctx context.Context, statement string) error {
	err := c.classify(c.ExecDDL(ctx, statement))
	if err != nil && c.dialect.ClassifyDDL != nil {
		err = c.dialect.ClassifyDDL(err)
	}
	if c.isPermanent(err) {
		return couchflow.Fatal(err) // Even a rejection is no document's fault.
	}
	return err
}

// ddlError adds to the error of one of the diff's statements the table, the columns that may be
// at fault, and the paths that fill them.
func ddlError(d *tableDiff, statement string, cause error) error {
	parts := d.schema.partsOf(d.Table)
	var suspects []string
	for _, name := range suspectColumns(d, statement, cause) {
		suspects = append(suspects, withPaths(name, columnPaths(parts, name)))
	}
	err := fmt.Errorf("%w, in: %s", cause, oneLine(statement))
	if len(suspects) > 0 {
		err = fmt.Errorf("column %s: %w", strings.Join(suspects, ", column "), err)
	}
	return tableError(withPaths(d.Name, arrayPaths(parts)), err)
}

// suspectColumns returns the columns that a statement adds or indexes. For a statement that
// creates a table, it returns the columns that the server's error names or points at.
func suspectColumns(d *tableDiff, statement string, cause error) (names []string) {
	if subjects, isKnown := d.subjects[statement]; isKnown {
		return subjects
	}
	line := lineAt(statement, sqlerr.Position(cause))
	for _, c := range d.Columns {
		// SQLite puts no quotes around a name, and ends its message with a code.
		mention := regexp.MustCompile(fmt.Sprintf(`(?i)['"]%s['"]|column name: %[1]s( \(|$)`, regexp.QuoteMeta(c.Name)))
		if mention.MatchString(cause.Error()) || strings.HasPrefix(line, d.schema.quotedNew(c.Name)+" ") {
			names = append(names, c.Name)
		}
	}
	return names
}

// lineAt returns the line of text that has the nth character, without its indent, or "".
func lineAt(text string, n int) string {
	for line := range strings.Lines(text) {
		size := utf8.RuneCountInString(line)
		if n > 0 && n <= size {
			return strings.TrimSpace(line)
		}
		n -= size
	}
	return ""
}

// partsOf returns the parts of the mappings that fill a table.
func (s *schema) partsOf(t *rowmap.Table) (found []*rowmap.Part) {
	var visit func(parts []*rowmap.Part)
	visit = func(parts []*rowmap.Part) {
		for _, p := range parts {
			if p.Table == t {
				found = append(found, p)
			}
			visit(p.Children)
		}
	}
	for _, m := range s.allMappings() {
		visit(m.Roots)
	}
	return found
}

func arrayPaths(parts []*rowmap.Part) (paths []string) {
	for _, p := range parts {
		if p.Array != nil {
			paths = append(paths, p.Array.String())
		}
	}
	return paths
}

func columnPaths(parts []*rowmap.Part, column string) (paths []string) {
	for _, p := range parts {
		for _, cell := range p.Cells {
			if p.Table.Columns[cell.Column].Name == column && cell.Expr != nil && cell.Expr.Path() != nil {
				paths = append(paths, cell.Expr.Path().String()) // A transform may have a secret among its arguments.
			}
		}
	}
	return paths
}

// withPaths returns the name of a table or column, followed by the paths that fill it.
func withPaths(name string, paths []string) string {
	if len(paths) == 0 {
		return name
	}
	slices.Sort(paths)
	return name + " (" + strings.Join(slices.Compact(paths), ", ") + ")"
}
