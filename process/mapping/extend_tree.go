package mapping

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/tables/coltype"
	"github.com/couchflow/couchflow/internal/tables/expr"
	"github.com/couchflow/couchflow/internal/tables/rowmap"
)

// A tableTree is the tables of one mapping, while they are extended.
type tableTree struct {
	*extension
	mapping *Mapping
	// nodes has parents before their children.
	nodes  []*tableNode
	claims []claim
}

// A tableNode says where one table of a mapping finds its rows.
type tableNode struct {
	// index is the table's position in the mapping.
	index  int
	parent *tableNode
	// array is nil for a table with one row for each document or parent row.
	array *expr.Path
	// scopes has the path from the document to each enclosing element, and last to the table's own.
	scopes []rawjson.Path
	// match is nil unless the table has one.
	match *rowmap.Filter
	// form identifies the match that limits the table or an ancestor, or is empty.
	form string
	// part is the path, from the element, of what a table without an array is about, such as $.fields.
	part rawjson.Path
	// docs are the samples for which the table may have rows.
	docs []document
}

func (n *tableNode) element() rawjson.Path { return n.scopes[len(n.scopes)-1] }

func (n *tableNode) depth() int { return len(n.scopes) - 1 }

// resolve returns the path from the document to an input of the table.
func (n *tableNode) resolve(input expr.Input) rawjson.Path {
	return slices.Concat(n.scopes[n.depth()-input.Up], input.Steps)
}

// isForPart reports whether the table holds some fields of its parent's element, as a form's does.
func (n *tableNode) isForPart() bool { return n.parent != nil && n.array == nil }

func (e *extension) newTableTree(mapping int) *tableTree {
	t := &tableTree{extension: e, mapping: &e.mappings[mapping]}
	t.addNodesUnder(nil)
	for i := 0; i < len(t.nodes); i++ {
		t.addNodesUnder(t.nodes[i])
	}
	return t
}

func (t *tableTree) addNodesUnder(parent *tableNode) {
	name := ""
	if parent != nil {
		name = t.spec(parent).Name
	}
	for _, history := range []bool{false, true} { // A field goes to the first table that can take it.
		for i, spec := range t.mapping.Tables {
			if spec.Parent == name && spec.History == history {
				t.addNode(i, parent)
			}
		}
	}
}

func (t *tableTree) spec(n *tableNode) *Table { return &t.mapping.Tables[n.index] }

// addNode adds the node and the claims of a table. The table is valid, so nothing in it fails to compile.
func (t *tableTree) addNode(index int, parent *tableNode) *tableNode {
	spec := t.mapping.Tables[index]
	n := &tableNode{index: index, parent: parent, scopes: []rawjson.Path{nil}}
	if parent != nil {
		n.scopes, n.form = slices.Clip(parent.scopes), parent.form
	}
	if spec.Match.Value != nil || spec.Match.IDPrefix != "" {
		c := newCompiler(t.opts)
		n.match = c.compileMatch(location{compiler: c}, spec.Match)
		n.form = fmt.Sprint(n.match.IDPrefix, n.match.Condition, n.match.Values)
	}
	switch {
	case spec.SourceArray != "":
		n.array, _ = expr.ParseArrayPath(spec.SourceArray, n.depth())
		array := n.resolve(n.array.Input())
		t.claims = append(t.claims, claim{array, takesElements, n.form})
		n.scopes = append(n.scopes, elementPath(array))
	case parent != nil:
		n.scopes = append(n.scopes, n.element())
	}
	t.nodes = append(t.nodes, n)
	t.claimColumns(n, spec.Columns)
	return n
}

func hasOverflow(t Table) bool {
	return slices.ContainsFunc(t.Columns, func(c Column) bool { return c.Overflow })
}

func (t *tableTree) compileColumn(n *tableNode, path, transform string) *expr.Expr {
	e, _ := expr.Compile(path, transform, n.depth(), t.transforms)
	return e
}

// claimColumns adds the claims of some of a table's columns.
func (t *tableTree) claimColumns(n *tableNode, columns []Column) {
	var plain, transformed []rawjson.Path
	for _, c := range columns {
		if c.Overflow {
			t.claimOverflow(n, c)
			continue
		}
		e := t.compileColumn(n, c.Path, c.Transform)
		for _, input := range e.Inputs() {
			path := n.resolve(input)
			if !e.IsPlain() {
				transformed = append(transformed, path)
				continue
			}
			plain = append(plain, path)
			kind := takesAll
			if declared, _ := coltype.ParseDeclared(c.Type); declared.Kind != coltype.JSON && hasOverflow(*t.spec(n)) {
				kind = takesScalar
			}
			// A column for items[0].sku leaves the other items' sku unmapped.
			if !slices.ContainsFunc(containerPath(path), func(s rawjson.Step) bool { return s.Kind == rawjson.ByIndex }) {
				t.claims = append(t.claims, claim{path, kind, n.form})
			}
		}
	}
	for _, path := range transformed {
		if !slices.ContainsFunc(plain, func(other rawjson.Path) bool { return slices.Equal(other, path) }) {
			t.hide(containerPath(path))
		}
	}
}

func (t *tableTree) claimOverflow(n *tableNode, c Column) {
	for _, except := range c.Except {
		for _, input := range t.compileColumn(n, except, "").Inputs() {
			t.hide(containerPath(n.resolve(input)))
		}
	}
	for _, input := range t.compileColumn(n, cmp.Or(c.Path, "$"), "").Inputs() {
		isWildcard := func(s rawjson.Step) bool { return s.Kind != rawjson.ByName }
		if n.isForPart() && input.Up == 0 && len(input.Steps) > 0 && !slices.ContainsFunc(input.Steps, isWildcard) {
			n.part = input.Steps
			t.claims = append(t.claims, claim{n.resolve(input), keepsForChild, n.form})
		}
	}
}

// hide claims a path that a table keeps out. What a form hides stays out of the other forms too.
func (t *tableTree) hide(path rawjson.Path) {
	t.claims = append(t.claims, claim{path: path, kind: hides})
}

// isHidden reports whether any table keeps a path out, by itself or as part of another.
func (t *tableTree) isHidden(path rawjson.Path) bool {
	return slices.ContainsFunc(t.claims, func(c claim) bool { return c.kind == hides && isWithin(path, c.path) })
}

// rootStores reports whether a path lies within that of an overflow column, or another column
// without a transform, in the first root table.
func (t *tableTree) rootStores(path rawjson.Path) bool {
	root := t.nodes[0]
	return slices.ContainsFunc(t.spec(root).Columns, func(c Column) bool {
		e := t.compileColumn(root, cmp.Or(c.Path, "$"), c.Transform)
		return e.IsPlain() && slices.ContainsFunc(e.Inputs(), func(input expr.Input) bool { return isWithin(path, root.resolve(input)) })
	})
}

// extend adds what the mapping's documents need.
func (t *tableTree) extend(docs []document) {
	root := t.nodes[0]
	byLabel := map[string]map[string][]document{}
	for _, n := range t.nodes {
		n.docs = docs
		if n.parent != nil {
			n.docs = n.parent.docs
		}
		if n.match != nil {
			n.docs = matchingDocs(n, byLabel)
		}
	}
	forms := t.planForms(root)
	for i := 0; i < len(t.nodes); i++ {
		t.extendTable(t.nodes[i])
		if i == 0 && forms != nil { // The root has taken the fields that the forms share.
			t.addForms(root, forms)
		}
	}
}

// matchingDocs returns those of a node's documents that meet its match. The cache has documents by
// parent and condition, and then by the condition's value, since many forms test the same field.
func matchingDocs(n *tableNode, cache map[string]map[string][]document) (docs []document) {
	if n.match.Condition == nil {
		docs = slices.Clone(n.docs)
	} else {
		key := fmt.Sprintf("%p %s", n.parent, n.match.Condition)
		if cache[key] == nil {
			cache[key] = map[string][]document{}
			for _, k := range (&selector{condition: n.match.Condition}).group(n.docs) {
				cache[key][k.label] = k.docs
			}
		}
		for _, value := range n.match.Values {
			docs = append(docs, cache[key][labelOf(value)]...)
		}
	}
	return slices.DeleteFunc(docs, func(doc document) bool { return !strings.HasPrefix(doc.id, n.match.IDPrefix) })
}

// elements returns the scope of each of the table's rows for a document.
func (n *tableNode) elements(document *expr.Scope) (scopes []*expr.Scope) {
	outer := []*expr.Scope{document}
	if n.parent != nil {
		outer = n.parent.elements(document)
	}
	for _, scope := range outer {
		switch {
		case n.array != nil:
			found, _ := n.array.Elements(scope) // A value that is not an array has no elements.
			scopes = append(scopes, found...)
		case n.parent != nil:
			scopes = append(scopes, scope.Nested())
		default:
			scopes = append(scopes, scope)
		}
	}
	return scopes
}

// values returns what the table's rows are made of in the samples, and the path to those values from the document.
func (t *tableTree) values(n *tableNode) ([]string, rawjson.Path) {
	value, key := t.compileColumn(n, n.part.String(), ""), t.compileColumn(n, "$._key", "")
	var elements, members []string
	for _, doc := range n.docs {
		for _, scope := range n.elements(doc.scope()) {
			text, _ := value.Eval(scope) // A path cannot fail.
			position := ""
			if n.array != nil {
				position, _ = key.Eval(scope)
			}
			if strings.HasPrefix(position, `"`) {
				members = append(members, text)
			} else {
				elements = append(elements, text)
			}
		}
	}
	path := slices.Concat(n.element(), n.part)
	if len(members) > len(elements) { // The table is for the members of an object, which a claim may name one by one.
		path[len(path)-1].Kind = rawjson.EachChild
		return members, path
	}
	return elements, path
}

// parentKey returns the columns by which a child refers to a table's row, or nil if the table has no such key.
func (t *tableTree) parentKey(n *tableNode) []string {
	spec := t.spec(n)
	compiled := t.compiledTable(spec.Name)
	switch {
	case compiled == nil:
		return spec.PrimaryKey
	case compiled.History != nil || len(compiled.Key) == 0:
		return nil
	case len(t.nodesNamed(spec.Name)) > 1: // A child could not say which of them is its parent.
		return nil
	}
	key := slices.Clone(compiled.Key)
	for _, column := range compiled.DocKey {
		if !slices.Contains(key, column) {
			key = append(key, column)
		}
	}
	return compiled.Names(key)
}

func (t *tableTree) nodesNamed(name string) []*tableNode {
	return slices.DeleteFunc(slices.Clone(t.nodes), func(n *tableNode) bool { return t.spec(n).Name != name })
}

// newChildTable returns a table with the columns that refer to its parent, and with a position if it is for an array.
func (t *tableTree) newChildTable(parent *tableNode, name, sourceArray string) Table {
	spec := *t.spec(parent)
	child := Table{Name: name, Parent: spec.Name, SourceArray: sourceArray}
	key := t.parentKey(parent)
	taken := []string{"position", overflowName}
	for _, reference := range key {
		column, isListed := findColumn(spec, reference)
		isPlain := isListed && column.Transform == ""
		isPosition := isPlain && strings.HasSuffix(column.Path, "._key")
		wanted := []string{reference}
		if isPosition || slices.Contains(taken, reference) {
			wanted = []string{"parent", reference}
		}
		column = Column{Name: nameColumns(taken, [][]string{wanted})[0], Path: column.Path, Type: column.Type}
		taken = append(taken, column.Name)
		child.ForeignKey = append(child.ForeignKey, column.Name)
		switch { // Any other column is filled from the parent's row.
		case isPosition:
			column.Path = "$._parent" + strings.TrimPrefix(column.Path, "$")
			child.Columns = append(child.Columns, column)
		case isPlain && (column.Path == "$._id" || column.Path == "$._origin"):
			child.Columns = append(child.Columns, column)
		}
	}
	if !slices.Equal(key, spec.PrimaryKey) {
		child.References = key
	}
	child.PrimaryKey = slices.Clone(child.ForeignKey)
	if sourceArray != "" {
		child.Columns = append(child.Columns, Column{Name: "position", Path: "$._key", Type: "integer"})
		child.PrimaryKey = append(child.PrimaryKey, "position")
	}
	return child
}

// addChild adds a table, which is extended in its turn.
func (t *tableTree) addChild(parent *tableNode, child Table, docs []document) {
	t.mapping.Tables = append(t.mapping.Tables, child)
	t.newTables[child.Name] = true
	t.addNode(len(t.mapping.Tables)-1, parent).docs = docs
}
