package mapping

import (
	"cmp"
	"slices"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// attachmentsField is CouchDB's dictionary of a document's files.
const attachmentsField = "_attachments"

// isDocumentKey reports whether a field at the top of a document is one that the feed gives by itself.
func isDocumentKey(name string) bool { return name == "_id" || name == "_rev" }

// A proposal is a column or a child table for a path that has none.
type proposal struct {
	// names lead to the field from what the table is about. There are none for a scalar element.
	names []string
	// count is the number of values in the samples.
	count      int
	columnType columnType
	// isArray is set for a child table, whose overflow column must leave out except.
	isArray bool
	except  []string
}

// A fieldWalk gathers the proposals for one table.
type fieldWalk struct {
	claims []claim
	node   *tableNode
	// start is the path from the document to what the table is about.
	start                   rawjson.Path
	hasOverflow, addsArrays bool
	proposals               []proposal
}

// propose returns what the samples have for a table and the mapping lacks, the most common first.
// Beyond the given number of arrays, an array gets a JSON column.
func (t *tableTree) propose(n *tableNode, hasOverflow bool, arrays int) []proposal {
	values, start := t.values(n)
	w := fieldWalk{claims: t.claims, node: n, start: start, hasOverflow: hasOverflow, addsArrays: arrays > 0}
	w.visit(nil, values)
	slices.SortFunc(w.proposals, func(a, b proposal) int { return cmp.Or(b.count-a.count, slices.Compare(a.names, b.names)) })
	var proposals []proposal
	for _, p := range w.proposals {
		switch {
		case !p.isArray:
		case arrays > 0:
			arrays--
		case w.coverage(p.names).hasParts || w.coverage(p.names).hasColumn:
			continue
		default:
			p.isArray, p.columnType = false, jsonColumn
		}
		proposals = append(proposals, p)
	}
	return proposals
}

func appendNames(path rawjson.Path, names []string) rawjson.Path {
	for _, name := range names {
		path = childPath(path, name)
	}
	return path
}

func (w *fieldWalk) coverage(names []string) coverage {
	return coverageOf(w.claims, appendNames(w.start, names), w.node.form, w.node.parent != nil)
}

// visit proposes what the values of one field need.
func (w *fieldWalk) visit(names, values []string) {
	covered := w.coverage(names)
	stats := newValueStats(values, w.hasOverflow)
	isElement := len(names) == 0
	isTop := len(w.start) == 0 && len(names) == 1
	if covered.isTaken || stats.total == 0 || isTop && isDocumentKey(names[0]) {
		return
	}
	p := proposal{names: names, count: stats.total, columnType: stats.columnType(w.fieldName(names))}
	if p.columnType != jsonColumn {
		// Without an overflow column, a text column would take a later object, with its hidden parts.
		isSafe := w.hasOverflow || !covered.hasParts
		standsForNoObject := w.hasOverflow && covered.hasParts && stats.blanks == stats.total
		if isSafe && !standsForNoObject && !covered.hasColumn && (!isElement || w.node.array != nil) {
			w.proposals = append(w.proposals, p)
		}
		return
	}

	// A JSON column would repeat or expose the parts that are claimed.
	canStayWhole := !covered.hasParts && !covered.hasColumn && !isElement
	if stats.isEnough(len(stats.arrays)) && !isElement {
		elements := stats.elements()
		p.isArray = w.addsArrays && fillsTable(elements)
		p.except = formatPaths(w.hiddenInElements(names))
		if elements.total > 0 && (p.isArray || canStayWhole) {
			w.proposals = append(w.proposals, p)
		}
		return
	}
	r := readRecord(stats.objects)
	isDictionary := r.isDictionary || isTop && names[0] == attachmentsField
	isRecord := stats.isEnough(len(stats.objects)) && !isDictionary && len(names) <= maxNesting
	if canStayWhole && !isRecord {
		w.proposals = append(w.proposals, p)
		return
	}
	for _, f := range r.fields {
		w.visit(append(slices.Clip(names), f.name), f.values)
	}
}

// fieldName returns the name that says what a field's values mean. For an element it is the array's.
func (w *fieldWalk) fieldName(names []string) string {
	path := containerPath(appendNames(w.start, names))
	if len(path) == 0 {
		return ""
	}
	return path[len(path)-1].Name
}

func (w *fieldWalk) hiddenInElements(names []string) []rawjson.Path {
	return coverageOf(w.claims, elementPath(appendNames(w.start, names)), w.node.form, w.node.parent != nil).hidden
}

// fillsTable reports whether the elements of arrays are records, or scalars of one type.
func fillsTable(elements *valueStats) bool {
	if elements.isEnough(len(elements.objects)) {
		r := readRecord(elements.objects)
		return !r.isDictionary && len(r.fields) > 0
	}
	return elements.columnType("") != jsonColumn
}

// extendTable adds the columns and the child tables that fit within the limits.
func (t *tableTree) extendTable(n *tableNode) {
	spec := *t.spec(n)
	room := maxColumns - len(t.columnNames(spec))
	var columns, arrays []proposal
	for _, p := range t.propose(n, hasOverflow(spec), t.roomForArrays(n)) {
		width := 1
		if p.columnType.transform != "" {
			width++
		}
		switch {
		case p.isArray:
			arrays = append(arrays, p)
		case width <= room:
			room -= width
			columns = append(columns, p)
		}
	}
	byPath := func(a, b proposal) int { return slices.Compare(a.names, b.names) }
	slices.SortFunc(columns, byPath)
	slices.SortFunc(arrays, byPath)
	t.addColumns(n, columns)
	t.addArrays(n, arrays)
}

// roomForArrays returns how many more of a table's arrays may get a child table.
func (t *tableTree) roomForArrays(n *tableNode) int {
	enclosing := 0
	for ancestor := n; ancestor != nil; ancestor = ancestor.parent {
		if ancestor.array != nil {
			enclosing++
		}
	}
	if enclosing >= maxNesting || t.parentKey(n) == nil {
		return 0
	}
	room := maxArrays
	for _, other := range t.nodes {
		if other.parent == n && other.array != nil {
			room--
		}
	}
	return min(room, t.roomForTables())
}

func (t *tableTree) addColumns(n *tableNode, proposals []proposal) {
	spec := t.spec(n)
	var fields, companions []Column
	var wanted [][]string
	for _, p := range proposals {
		fields = append(fields, Column{Path: appendNames(n.part, p.names).String(), Type: p.columnType.name})
		if len(p.names) == 0 {
			p.names = []string{"value"}
		}
		wanted = append(wanted, p.names)
	}
	taken := t.nameColumns(*spec, t.columnNames(*spec), fields, wanted)

	// The second columns are named last, so that a real field keeps its name.
	wanted = nil
	for i, p := range proposals {
		if p.columnType.transform != "" {
			companions = append(companions, Column{Path: fields[i].Path, Transform: p.columnType.transform})
			wanted = append(wanted, []string{fields[i].Name, p.columnType.suffix})
		}
	}
	t.nameColumns(*spec, taken, companions, wanted)

	var added []Column
	for _, column := range fields {
		added = append(added, column)
		if len(companions) > 0 && companions[0].Path == column.Path {
			added = append(added, companions[0])
			companions = companions[1:]
		}
	}
	at := len(spec.Columns)
	if t.newTables[spec.Name] && hasOverflow(*spec) {
		at-- // The overflow column stays last.
	}
	spec.Columns = slices.Concat(spec.Columns[:at], added, spec.Columns[at:])
	t.claimColumns(n, added)
}

// nameColumns names new columns of a table, and returns taken with their names added. If
// another mapping has the same column in that table, the two share it.
func (e *extension) nameColumns(table Table, taken []string, columns []Column, wanted [][]string) []string {
	others := e.columnsOf(table.Name)
	for i, name := range nameColumns(taken, wanted) {
		isSame := func(other Column) bool {
			_, isUsed := findColumn(table, other.Name)
			return !isUsed && !other.Overflow && other.Path == columns[i].Path && other.Transform == columns[i].Transform && other.Type == columns[i].Type
		}
		if j := slices.IndexFunc(others, isSame); j >= 0 {
			name = others[j].Name
		}
		columns[i].Name = name
		taken = append(taken, name)
	}
	return taken
}

func (t *tableTree) addArrays(n *tableNode, proposals []proposal) {
	var wanted [][]string
	for _, p := range proposals {
		wanted = append(wanted, append([]string{t.spec(n).Name}, p.names...))
	}
	for i, name := range t.nameTables(wanted) {
		child := t.newChildTable(n, name, appendNames(n.part, proposals[i].names).String())
		child.Columns = append(child.Columns, Column{Name: overflowName, Path: "$", Overflow: true, Except: proposals[i].except})
		t.addChild(n, child, n.docs)
	}
}
