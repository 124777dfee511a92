package expr

import (
	"cmp"
	"strings"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// An Overflow is the claim of one row's overflow column on a value.
//
// History tables and ordinary tables ignore each other's claims and columns, since an ordinary
// table forgets old values, and a history table gains no values after the fact.
type Overflow struct {
	scope *Scope
	// node is nil if the document has no value at the column's path.
	node   *node
	stored Mark
	rank   uint8
}

// Claim reserves the value at the path for an overflow column, and so keeps it out of the overflow
// columns around it. The table has the given index, number of ancestors and mark for its values. Of
// several claims on one value, that of the table with the most ancestors wins.
func (p *Path) Claim(s *Scope, table, ancestors int, stored Mark) Overflow {
	o := Overflow{scope: s, stored: stored, rank: uint8(min(ancestors+1, 255))} //nolint:gosec // It is in range.
	selection := p.Select(s)
	if selection.isMultiple || len(selection.nodes) == 0 {
		return o
	}
	o.node = selection.nodes[0]
	if claim := o.claimOn(o.node); *claim < o.rank {
		*claim = o.rank
		o.node.setTable(table)
	}
	return o
}

func (o Overflow) claimOn(n *node) *uint8 {
	if o.stored == StoredInHistory {
		return &n.claims[1]
	}
	return &n.claims[0]
}

// Value returns what is left of the claimed value, or "" if nothing is. All the
// document's marks and claims must have been made.
func (o Overflow) Value() string {
	if o.node == nil || rawjson.IsNull(o.node.text) || *o.claimOn(o.node) > o.rank {
		return ""
	}
	if o.node == o.scope.Document().value {
		o.scope.exceptIdentity()
	}
	return o.rest(o.node, false)
}

// rest returns the parts of n that no column took. onlyMisfits is set within a transformed value.
func (o Overflow) rest(n *node, onlyMisfits bool) string {
	switch {
	case n.marks&(o.stored|passedNull|keptOut) != 0:
		return ""
	case n.marks&Misfit != 0:
		n.marks |= overflowed
		onlyMisfits = false
	case n.marks&(Transformed|TransformedElsewhere) != 0:
		onlyMisfits = true
	}
	if len(n.children) > 0 {
		return o.restOfChildren(n, onlyMisfits)
	}
	if onlyMisfits {
		return ""
	}
	return n.text
}

// restOfChildren puts null in place of the elements that are gone, so that the others keep their indexes.
func (o Overflow) restOfChildren(n *node, onlyMisfits bool) string {
	var texts []string
	var hasKnown, hasUnknown bool
	names := newNameIndex(n)
	for i := range n.children {
		child := &n.children[i]
		var rest string
		if child.marks&hiddenName == 0 && *o.claimOn(child) == 0 {
			rest = o.rest(child, onlyMisfits)
		}
		if rest != "" && names.isShadowed(i) {
			continue
		}
		if o.scope.IsAnyValue(rest) {
			hasUnknown = true
		} else if rest != "" {
			hasKnown = true
		}
		if n.isArray() {
			texts = append(texts, cmp.Or(rest, "null"))
		} else if rest != "" {
			texts = append(texts, child.rawName+":"+rest)
		}
	}
	switch {
	case hasKnown && n.isArray():
		return "[" + strings.Join(texts, ",") + "]"
	case hasKnown:
		return "{" + strings.Join(texts, ",") + "}"
	case hasUnknown: // The real values may be missing or in columns, and then nothing was left.
		return anyValueJSON
	}
	return ""
}
