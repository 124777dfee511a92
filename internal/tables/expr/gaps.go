package expr

import (
	"strings"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// A Gap is a value of a document that no column took, apart from an overflow column, or that a text column took as its JSON.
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
// for its misfits. It skips nulls, blanks, and empty arrays and objects.
// table is the index of the document's table.
func (s *Scope) Gaps(table int, visit func(Gap)) {
	finder := gapFinder{visit: visit, path: make(rawjson.Path, 0, 8)}
	if s.value.marks&storedAnywhere == 0 {
		s.exceptIdentity()
		finder.search(s.value, table, false)
	}
	if s.hasStoredAsText {
		finder.searchStoredAsText(s.value)
	}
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
	if n.marks&(Transformed|Excepted) != 0 {
		onlyMisfits = true
	} else if n.claims != [2]uint8{} {
		onlyMisfits = false
	}
	// Columns for the members of an object make up for a column or table that could not take it whole.
	isMisfit := n.marks&Misfit != 0 && !n.hasMarkBelow(storedAnywhere)
	isEntered := len(n.children) > 0 && (!n.isArray() || n.hasMarkBelow(^passedNull))
	switch {
	case isEmpty(n.text), isBlank(n.text) && (!isMisfit || n.marks&overflowed != 0): // A lost blank is an error.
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
		f.path = append(f.path, n.stepTo(child))
		f.search(child, table, onlyMisfits)
		f.path = f.path[:len(f.path)-1]
	}
}

// searchStoredAsText visits the values with the mark [storedAsText], even within a value that another column holds.
func (f *gapFinder) searchStoredAsText(n *node) {
	if n.marks&storedAsText != 0 && !isEmpty(n.text) {
		f.visit(Gap{Table: int(n.table) - 1, Path: f.path, Type: typeName(n.text), IsMisfit: true})
	}
	for i := range n.children {
		child := &n.children[i]
		f.path = append(f.path, n.stepTo(child))
		f.searchStoredAsText(child)
		f.path = f.path[:len(f.path)-1]
	}
}

// stepTo returns the step of a [Gap.Path] from a container to its child.
func (n *node) stepTo(child *node) rawjson.Step {
	switch {
	case n.isArray():
		return rawjson.Step{Kind: rawjson.EachElement}
	case child.marks&(hasRow|hiddenName) != 0:
		return rawjson.Step{Kind: rawjson.EachChild}
	}
	return rawjson.Step{Name: child.name}
}

// isEmpty reports whether a value is null, or an array or object without children.
func isEmpty(value string) bool {
	return rawjson.IsNull(value) || rawjson.IsContainer(value) && strings.TrimSpace(value[1:len(value)-1]) == ""
}

// isBlank reports whether a value is text of only spaces.
func isBlank(value string) bool {
	return strings.HasPrefix(value, `"`) && strings.Trim(value[1:len(value)-1], " ") == ""
}

func typeName(value string) string {
	_, name, _ := strings.Cut(rawjson.Describe(value), " ")
	return name
}
