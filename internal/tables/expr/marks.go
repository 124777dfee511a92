package expr

import (
	"slices"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// A Mark records what a mapping did with a value of a document. A value can have several marks.
type Mark uint16

const (
	// Stored is for a value that a column of an ordinary table holds.
	Stored Mark = 1 << iota
	// StoredInHistory is for a value that a column of a history table holds.
	StoredInHistory
	// Transformed is for a value that a column takes only through a transform.
	Transformed
	// TransformedElsewhere is for a value that would be Transformed in a document that another table
	// matches. It stays out of overflow columns too, but it is a [Gap].
	TransformedElsewhere
	// Excepted is for a value that the mapping leaves out on purpose.
	Excepted
	// Misfit is for a value that its column or table could not take.
	Misfit
	// Expected is for a value that may be in no column, and is still no [Gap].
	Expected
	// overflowed is for a Misfit that an overflow column holds.
	overflowed
	// hasRow is for an element that has a row in a child table.
	hasRow
	// passedNull is for a null that a path has met on its way, and so has read as NULL.
	passedNull
	// storedAsText is for an array or object whose JSON a text column holds, although the mapping did not ask for that.
	storedAsText
	// withheld is for a value that may hold, in another shape, what the mapping hides. It is
	// in no overflow column, and unlike an Excepted value it is a [Gap].
	withheld
	// hiddenName is for a member whose name a column takes through a transform.
	hiddenName

	storedAnywhere = Stored | StoredInHistory
	// keptOut are the marks that keep a value and all its parts out of every overflow column.
	keptOut = Excepted | withheld
)

// A Selection has the values at a path.
type Selection struct {
	nodes      []*node
	isMultiple bool
	// PassesArray is set if a path without a wildcard met an array in place of an object.
	PassesArray bool
}

// Select returns the values at the path. It has none for a special name, such as _id.
func (p *Path) Select(s *Scope) Selection {
	if p.special != "" {
		return Selection{}
	}
	nodes, isMultiple := p.start(s).value.find(p.steps, nil)
	return Selection{nodes: nodes, isMultiple: isMultiple, PassesArray: isMultiple && !p.HasWildcard()}
}

// Value returns what the path gives as an expression.
func (s Selection) Value() string { return valueOf(s.nodes, s.isMultiple) }

// Mark marks the values.
func (s Selection) Mark(mark Mark) {
	for _, n := range s.nodes {
		n.mark(mark)
	}
}

// mark marks a value. Its parts inherit the marks [keptOut].
func (n *node) mark(mark Mark) {
	n.marks |= mark
	if mark&keptOut == 0 {
		return
	}
	for i := range n.children {
		n.children[i].mark(mark & keptOut)
	}
}

// MarkStoredAsText records that a text column of the table with the given index holds the JSON of
// the values by accident. document is their document.
func (s Selection) MarkStoredAsText(document *Scope, table int) {
	document.hasStoredAsText = true
	for _, n := range s.nodes {
		n.marks |= storedAsText
		n.setTable(table)
	}
}

// MarkMisfit marks the values as a [Misfit] of the table with the given index.
func (s Selection) MarkMisfit(table int) {
	for _, n := range s.nodes {
		n.marks |= Misfit
		n.setTable(table)
	}
}

// Each returns a selection for each of the values.
func (s Selection) Each() []Selection {
	each := make([]Selection, len(s.nodes))
	for i := range each {
		each[i] = Selection{nodes: s.nodes[i : i+1], PassesArray: s.PassesArray}
	}
	return each
}

// Elements returns a scope within outer for each child of the values.
func (s Selection) Elements(outer *Scope) (scopes []*Scope) {
	for _, n := range s.nodes {
		scopes = outer.appendElements(scopes, n)
	}
	return scopes
}

// PossibleRows returns a scope within outer for whatever may be a record in values that give no
// rows: each child of the values, and each value itself.
func (s Selection) PossibleRows(outer *Scope) []*Scope {
	scopes := s.Elements(outer)
	for _, scope := range scopes {
		scope.mayBeField = scope.isMember() && !rawjson.IsContainer(scope.value.text)
	}
	for _, n := range s.nodes {
		scopes = append(scopes, outer.child(n, ""))
	}
	return scopes
}

// Mark marks the values at the path. Unlike [Path.Select], it allocates nothing for most paths.
func (p *Path) Mark(s *Scope, mark Mark) {
	s = p.start(s)
	hides := mark&(Transformed|TransformedElsewhere|Excepted) != 0
	if p.special == "_key" && hides && s.isMember() {
		s.value.mark(hiddenName)
	}
	if p.special != "" {
		return
	}
	nodes, isMultiple := s.value.find(p.steps, make([]*node, 0, 8))
	Selection{nodes: nodes}.Mark(mark)
	if hides && (isMultiple || len(nodes) == 0) && !s.mayBeField {
		s.value.withhold(p.steps, false)
	}
}

// Mark marks the values that the expression reads.
func (e *Expr) Mark(s *Scope, mark Mark) {
	if e.path != nil {
		e.path.Mark(s, mark)
	}
	e.MarkArguments(s, mark)
}

// MarkArguments marks the values that the arguments of the transforms read.
func (e *Expr) MarkArguments(s *Scope, mark Mark) {
	for _, c := range e.calls {
		for _, arg := range c.args {
			arg.Mark(s, mark)
		}
	}
}

// MarkRow records that the scope's element has a row in the table with the given index. stored is
// the mark of that table's values.
func (s *Scope) MarkRow(table int, stored Mark) {
	s.value.marks |= hasRow
	s.value.setTable(table)
	if rawjson.IsNull(s.value.text) {
		s.value.marks |= stored
	}
}

func (n *node) setTable(index int) { n.table = int32(index) + 1 } //nolint:gosec // No set has that many tables.

// hasMarkBelow reports whether any value within n has one of the marks.
func (n *node) hasMarkBelow(marks Mark) bool {
	return slices.ContainsFunc(n.children, func(child node) bool { return child.marks&marks != 0 || child.hasMarkBelow(marks) })
}

// exceptIdentity leaves out a document's _id and _rev, which tables take from the change, and which
// a table may hold only as a hash.
func (s *Scope) exceptIdentity() {
	members := s.Document().value.parsedChildren()
	for i := range members {
		if members[i].name == "_id" || members[i].name == "_rev" {
			members[i].mark(Excepted)
		}
	}
}

// A nameIndex finds the members of an object that a later member of the same name hides from readers.
type nameIndex struct {
	container *node
	// last has the last index of each name, but only for a large object.
	last map[string]int
}

func newNameIndex(container *node) nameIndex {
	const maxScanned = 64
	index := nameIndex{container: container}
	if !container.isArray() && len(container.children) > maxScanned {
		index.last = make(map[string]int, len(container.children))
		for i := range container.children {
			index.last[container.children[i].name] = i
		}
	}
	return index
}

// isShadowed reports whether a later member has the name of child i.
func (x nameIndex) isShadowed(i int) bool {
	children := x.container.children
	if x.last != nil {
		return x.last[children[i].name] != i
	}
	return !x.container.isArray() && lastNamed(children, children[i].name) != &children[i]
}
