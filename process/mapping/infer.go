package mapping

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// These limits keep Infer's tables within what every database accepts.
const (
	maxKinds   = 100
	maxColumns = 150
	maxNesting = 3
)

// InferOptions guide [Infer]. The zero value is valid.
type InferOptions struct {
	// KindField names the member whose text tells kinds of document apart. By default
	// the usual names are tried, such as type.
	KindField string
}

// Infer proposes mappings for documents like the samples. It tells kinds apart by
// a field such as type, or else by the prefixes of their ids, and gives each kind
// a table, with a column for each field and a child table for each array. Any
// other document is kept whole, in the table other_documents.
//
// A field that no sample has gets no column, so review the result. Samples that
// no mapping could read are left out.
func Infer(samples []json.RawMessage, opts InferOptions) ([]Mapping, error) {
	var docs []gjson.Result
	for _, sample := range samples {
		if body, err := rawjson.Body(sample); err == nil {
			docs = append(docs, gjson.Parse(body))
		}
	}
	if len(docs) == 0 {
		return nil, errors.New("mapping: there is no document to infer from")
	}

	const others = "other_documents"
	tableNames := nameSet{tableNameRules, map[string]bool{others: true, "documents": true}}
	field, kinds := findKinds(docs, opts.KindField)
	if kinds == nil && opts.KindField != "" {
		return nil, fmt.Errorf("mapping: the samples must have from 1 to %d different texts in %s", maxKinds, opts.KindField)
	}
	if kinds == nil {
		return []Mapping{{Tables: inferTables(tableNames, "docs", docs, "")}}, nil
	}
	var mappings []Mapping
	for _, kind := range slices.Sorted(maps.Keys(kinds)) {
		m := Mapping{Match: Match{IDPrefix: kind}, Tables: inferTables(tableNames, kind, kinds[kind], field)}
		if field != "" {
			m.Match = Match{Field: strings.TrimPrefix(memberPath("$", field), "$."), Value: kind}
		}
		mappings = append(mappings, m)
	}
	return append(mappings, Mapping{Tables: []Table{{
		Name: others, PrimaryKey: []string{"doc_id"},
		Columns: []Column{{Name: "doc_id", Path: "$._id"}, {Name: "doc_rev", Path: "$._rev"}, {Name: "doc", Path: "$", Type: "json"}},
	}}}), nil
}

var idPrefix = regexp.MustCompile(`^[A-Za-z][A-Za-z_-]*(::|:|/)|^[A-Za-z]+_`)

// usualKindFields are the fields in which documents often state their kind.
var usualKindFields = []string{"type", "_type", "$type", "@type", "doc_type", "docType", "doctype", "kind", "collection", "class", "_class"}

// findKinds groups documents by the field that most of them have. If there is no such
// field, it groups them by id prefix and returns an empty field. It returns no kinds unless
// they cover at least half the documents, or the caller chose the field.
func findKinds(docs []gjson.Result, chosen string) (field string, kinds map[string][]gjson.Result) {
	candidates := usualKindFields
	mostCovered := (len(docs) - 1) / 2
	if chosen != "" {
		candidates = []string{chosen}
		mostCovered = 0
	}
	try := func(candidate string, kindOf func(gjson.Result) string) {
		groups := map[string][]gjson.Result{}
		covered := 0
		for _, doc := range docs {
			if kind := kindOf(doc); kind != "" {
				groups[kind] = append(groups[kind], doc)
				covered++
			}
		}
		if covered > mostCovered && len(groups) <= maxKinds {
			field, kinds, mostCovered = candidate, groups, covered
		}
	}
	for _, candidate := range candidates {
		try(candidate, func(doc gjson.Result) string { return doc.Get(gjson.Escape(candidate)).Str })
	}
	if kinds != nil || chosen != "" {
		return field, kinds
	}
	try("", func(doc gjson.Result) string { return idPrefix.FindString(doc.Get("_id").Str) })
	for short := range kinds { // Of the prefixes a: and a::, the first would match both.
		for long := range kinds {
			if long != short && strings.HasPrefix(long, short) && kinds[short] != nil {
				kinds[short] = append(kinds[short], kinds[long]...)
				delete(kinds, long)
			}
		}
	}
	return field, kinds
}

func inferTables(tableNames nameSet, kind string, docs []gjson.Result, kindField string) []Table {
	stats := newFieldStats()
	for _, doc := range docs {
		stats.add(doc, 0)
	}
	stats.names = slices.DeleteFunc(stats.names, func(name string) bool { return name == "_id" || name == "_rev" || name == kindField && name != "" })
	root := newInferredTable(tableNames, kind)
	root.PrimaryKey = []string{root.add("doc_id", "$._id", "")}
	root.add("doc_rev", "$._rev", "")
	root.addMembers(stats, "$", "", 0)
	return slices.Insert(root.descendants, 0, root.Table)
}

// An inferredTable is a table that [Infer] is building.
type inferredTable struct {
	Table
	tableNames, columnNames nameSet
	descendants             []Table
	overflowed              bool
}

func newInferredTable(tableNames nameSet, name string) *inferredTable {
	columnNames := nameSet{columnNameRules, map[string]bool{}}
	return &inferredTable{Table: Table{Name: tableNames.claim(name)}, tableNames: tableNames, columnNames: columnNames}
}

// add adds a column, and returns the unique name that it got.
func (t *inferredTable) add(name, path, typeName string) string {
	t.Columns = append(t.Columns, Column{Name: t.columnNames.claim(name), Path: path, Type: typeName})
	return t.Columns[len(t.Columns)-1].Name
}

func (t *inferredTable) addMembers(object *fieldStats, path, prefix string, depth int) {
	for _, member := range object.names {
		stats := object.members[member]
		path := memberPath(path, member)
		name := prefix + member
		switch {
		case stats.isRecord() && depth < maxNesting && member != "_attachments":
			t.addMembers(stats, path, name+"_", depth+1)
		case stats.isList() && len(t.PrimaryKey) <= maxNesting:
			t.addChild(stats.element, path, name)
		case len(t.Columns) < maxColumns:
			t.add(name, path, stats.typeName())
		case !t.overflowed: // A column with the whole value keeps the fields that get none.
			t.overflowed = true
			t.add("whole", "$", "json")
		}
	}
}

// addChild adds a table for an array. Its key is the document's id and the position in each enclosing array.
func (t *inferredTable) addChild(element *fieldStats, path, name string) {
	child := newInferredTable(t.tableNames, t.Name+"_"+name)
	child.Parent, child.SourceArray = t.Name, path
	child.ForeignKey = []string{child.add("doc_id", "$._id", "")}
	for up := len(t.PrimaryKey) - 1; up > 0; up-- {
		position := child.add(strings.Repeat("parent_", up)+"position", "$"+strings.Repeat("._parent", up)+"._key", "integer")
		child.ForeignKey = append(child.ForeignKey, position)
	}
	child.PrimaryKey = append(slices.Clone(child.ForeignKey), child.add("position", "$._key", "integer"))
	if element.isRecord() {
		child.addMembers(element, "$", "", 0)
	} else {
		child.add("value", "$", element.typeName())
	}
	t.descendants = slices.Concat(t.descendants, []Table{child.Table}, child.descendants)
}

var plainMember = regexp.MustCompile(`^[A-Za-z][\w-]*$`)

func memberPath(path, name string) string {
	if plainMember.MatchString(name) {
		return path + "." + name
	}
	return path + "['" + strings.NewReplacer(`\`, `\\`, `'`, `\'`).Replace(name) + "']"
}
