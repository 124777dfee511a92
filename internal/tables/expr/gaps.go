package expr

import (
	"strings"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// A Gap is a value of a document that no column took, apart from an overflow column.
type Gap struct {
	// Table is the index of the table whose column refused the value, or whose row or overflow column
	// is nearest around it.
	Table int
	// Path leads from the document to the value. It has [rawjson.EachElement] for an index, and
	// [rawjson.EachChild] for the name of a member that has a row. The next Gap reuses its memory.
	Path rawjson.Path
	// Type is string, number, boolean, object or array.
	Type string
	// IsMisfit is set if the value has a column or table, which could not take it.
	IsMisfit bool
	// IsLost is set for a misfit that no overflow column holds.
	IsLost bool
}

// Gaps calls visit for the outermost values of a document that have no mark of a column, and
// for its misfits. It skips nulls, and empty arrays and objects. table is the index of the document's table.
func (s *Scope) Gaps(table int, visit func(Gap)) {
	if s.value.marks&storedAnywhere != 0 {
		return
	}
	s.exceptIdentity()
	finder := gapFinder{visit: visit, path: make(rawjson.Path, 0, 8)}
	finder.search(s.value, table, false)
}

type gapFinder struct {
	visit func(Gap)
	path  rawjson.Path
}

// search visits the gaps of a value that is not stored. onlyMisfits is set within a value that is left out on purpose.
func (f *gapFinder) search(n *node, table int, onlyMisfits bool) {
	if n.table > 0 {
		table = int(n.table) - 1
	}
	if n.claims != [2]uint8{} {
		onlyMisfits = n.marks&Transformed != 0
	} else if n.marks&(Transformed|Excepted) != 0 {
		onlyMisfits = true
	}
	// Columns for the members of an object make up for a column or table that could not take it whole.
	isMisfit := n.marks&Misfit != 0 && !n.hasMarkBelow(storedAnywhere)
	isEntered := len(n.children) > 0 && (!n.isArray() || n.hasMarkBelow(^Mark(0)))
	switch {
	case isEmpty(n.text):
	case isMisfit:
		f.visit(Gap{Table: table, Path: f.path, Type: typeName(n.text), IsMisfit: true, IsLost: n.marks&overflowed == 0})
	case isEntered:
		f.searchChildren(n, table, onlyMisfits)
	case !onlyMisfits && n.marks&Expected == 0:
		f.visit(Gap{Table: table, Path: f.path, Type: typeName(n.text)})
	}
}

func (f *gapFinder) searchChildren(n *node, table int, onlyMisfits bool) {
	names := newNameIndex(n)
	for i := range n.children {
		child := &n.children[i]
		if child.marks&storedAnywhere != 0 || names.isShadowed(i) {
			continue
		}
		step := rawjson.Step{Name: child.name}
		if n.isArray() {
			step = rawjson.Step{Kind: rawjson.EachElement}
		} else if child.marks&hasRow != 0 {
			step = rawjson.Step{Kind: rawjson.EachChild}
		}
		f.path = append(f.path, step)
		f.search(child, table, onlyMisfits)
		f.path = f.path[:len(f.path)-1]
	}
}

// isEmpty reports whether a value is null, or an array or object without children.
func isEmpty(value string) bool {
	return rawjson.IsNull(value) || rawjson.IsContainer(value) && strings.TrimSpace(value[1:len(value)-1]) == ""
}

func typeName(value string) string {
	_, name, _ := strings.Cut(rawjson.Describe(value), " ")
	return name
}
