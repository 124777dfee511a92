package mapping

import (
	"regexp"
	"slices"

	"github.com/couchflow/couchflow/internal/tables/coltype"
	"github.com/couchflow/couchflow/internal/tables/expr"
	"github.com/couchflow/couchflow/internal/tables/rowmap"
)

// addOverflow adds an overflow column, whose path is that of e. Its cell gives no value, since
// the column is filled after all the others.
func (u *tableUse) addOverflow(here location, spec Column, e *expr.Expr) {
	column := u.appendColumn(rowmap.Column{Name: spec.Name, Type: coltype.Declared{Kind: coltype.JSON}}, &expr.Expr{})
	declared, _ := coltype.ParseDeclared(spec.Type) // An invalid type is not json.
	if spec.Type != "" && declared.Kind != coltype.JSON {
		here.errorf("the type of an overflow column is json")
	}
	switch {
	case u.compiled.Overflow != nil:
		here.errorf("the table already has the overflow column %s", u.table.Columns[u.compiled.Overflow.Column].Name)
	case spec.Transform != "":
		here.errorf("an overflow column takes no transform")
	case e.Path() == nil: // The path has an error already.
	case !e.Path().IsOwnValue():
		here.errorf("the path of an overflow column must lead to one value of the row's own document or element, such as $ or $.fields")
	default:
		u.compiled.Overflow = &rowmap.Overflow{Column: column, Path: e.Path(), Except: u.compileExcept(here, spec.Except, e.Path())}
	}
}

// joinedPaths matches text such as "$.pin, $.password", which is a valid path to a member that no document has.
var joinedPaths = regexp.MustCompile(`[,; ]\$\.`)

func (u *tableUse) compileExcept(here location, texts []string, overflow *expr.Path) (paths []*expr.Path) {
	here = here.within("except", "", 0)
	for _, text := range texts {
		e, err := expr.Compile(text, "", u.depth, nil)
		switch {
		case err != nil:
			here.addErrors(err)
		case joinedPaths.MatchString(text):
			here.errorf(`%q seems to be several paths; write them as a list, such as ["$.pin", "$.password"]`, text)
		case !e.Path().IsWithin(overflow):
			here.errorf("the path %q is not a field within %s; write it in full, as in %[2]s.password, or as %[2]s['_id'] for a special name", text, overflow)
		default:
			paths = append(paths, e.Path())
		}
	}
	return paths
}

// chooseRoles decides what each cell of a table with an overflow column does with a value that does not fit.
func (u *tableUse) chooseRoles() {
	overflow := u.compiled.Overflow
	if overflow == nil {
		return
	}
	isKey := func(column int) bool {
		return slices.Contains(u.table.Key, column) || slices.Contains(u.table.ParentColumns, column)
	}
	if isKey(overflow.Column) {
		u.errorf("the overflow column %s cannot be in a key", u.table.Columns[overflow.Column].Name)
	}
	for i := range u.cells {
		cell := &u.cells[i]
		if cell.Expr == nil || cell.Expr.Path() == nil || cell.Expr.Path().IsSpecial() || isKey(i) {
			continue
		}
		path := cell.Expr.Path()
		switch {
		case cell.Expr.IsPlain():
			cell.Role = rowmap.Spills
			cell.HasOffsetColumn = u.hasCellAt(path, (*expr.Expr).GivesOffset)
		case u.hasCellAt(path, (*expr.Expr).IsPlain):
			cell.Role = rowmap.Derived
		case path.Equal(overflow.Path) || overflow.Path.IsWithin(path):
			u.within("column", u.table.Columns[i].Name, 0).errorf("it takes all of %s through a transform, "+
				"and an overflow column holds no such value; take out one of the two columns", path)
		}
	}
}

// hasCellAt reports whether the expression of some column has a path, and passes a test.
func (u *tableUse) hasCellAt(path *expr.Path, test func(*expr.Expr) bool) bool {
	return slices.ContainsFunc(u.cells, func(cell rowmap.Cell) bool {
		return cell.Expr != nil && cell.Expr.Path() != nil && cell.Expr.Path().Equal(path) && test(cell.Expr)
	})
}

// keepReferencedValues keeps the parent's columns that the foreign key refers to from spilling.
func (u *tableUse) keepReferencedValues() {
	for _, column := range u.references {
		if overflow := u.parent.compiled.Overflow; overflow != nil && overflow.Column == u.parent.compiled.Cells[column].Column {
			u.errorf("its foreign_key cannot reference the overflow column %s", u.parent.table.Columns[column].Name)
		}
		u.parent.compiled.Cells[column].Role = rowmap.Strict
	}
}
