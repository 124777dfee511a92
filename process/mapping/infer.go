package mapping

import (
	"cmp"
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

// Limits on what Infer makes, which every database can take.
const (
	maxKinds   = 100
	maxColumns = 150
	maxNesting = 3
	maxName    = 50
)

// InferOptions guide [Infer]. The zero value leaves everything to it.
type InferOptions struct {
	// KindField names the member whose text tells kinds of document apart. By default
	// the usual ones are tried, such as type.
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
	tableNames := nameSet{others: true, "documents": true, "couchflow_checkpoints": true, "couchflow_dead_letters": true, "couchflow_dead_letter_epochs": true, "couchflow_epochs": true, "couchflow_leases": true, "couchflow_owners": true, "couchflow_stamps": true}
	field, kinds := findKinds(docs, opts.KindField)
	if kinds == nil && opts.KindField != "" {
		return nil, fmt.Errorf("mapping: the samples must have from 1 to %d different texts in %s", maxKinds, opts.KindField)
	} else if kinds == nil {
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

// findKinds groups documents by the field that sorts most of them, or else by id
// prefix. It gives up unless that sorts at least half, or the field was chosen.
func findKinds(docs []gjson.Result, chosen string) (field string, kinds map[string][]gjson.Result) {
	most, candidates := (len(docs)-1)/2, []string{"type", "_type", "$type", "@type", "doc_type", "docType", "doctype", "kind", "collection", "class", "_class", ""}
	if chosen != "" {
		most, candidates = 0, []string{chosen}
	}
	for _, candidate := range candidates {
		if candidate == "" && kinds != nil {
			break
		}
		groups, sorted := map[string][]gjson.Result{}, 0
		for _, doc := range docs {
			kind := doc.Get(gjson.Escape(cmp.Or(candidate, "_id"))).Str
			if candidate == "" {
				kind = idPrefix.FindString(kind)
			}
			if kind != "" {
				groups[kind], sorted = append(groups[kind], doc), sorted+1
			}
		}
		if sorted > most && len(groups) <= maxKinds {
			field, kinds, most = candidate, groups, sorted
		}
	}
	for short := range kinds { // Of the prefixes a: and a::, the first would match both.
		for long := range kinds {
			if field == "" && long != short && strings.HasPrefix(long, short) && kinds[short] != nil {
				kinds[short] = append(kinds[short], kinds[long]...)
				delete(kinds, long)
			}
		}
	}
	return field, kinds
}

func inferTables(tableNames nameSet, kind string, docs []gjson.Result, kindField string) []Table {
	seen := &sighting{}
	for _, doc := range docs {
		seen.add(doc, 0)
	}
	seen.names = slices.DeleteFunc(seen.names, func(name string) bool { return name == "_id" || name == "_rev" || name == kindField && name != "" })
	root := newDraft(tableNames, kind)
	root.PrimaryKey = []string{root.add("doc_id", "$._id", "")}
	root.add("doc_rev", "$._rev", "")
	root.addMembers(seen, "$", "", 0)
	return root.tables()
}

// A draft is a table that is being inferred.
type draft struct {
	Table
	tableNames, columnNames nameSet
	children                []*draft
	overflowed              bool
}

func newDraft(tableNames nameSet, name string) *draft {
	return &draft{Table: Table{Name: tableNames.claim(name)}, tableNames: tableNames, columnNames: nameSet{}}
}

func (d *draft) tables() []Table {
	tables := []Table{d.Table}
	for _, child := range d.children {
		tables = append(tables, child.tables()...)
	}
	return tables
}

func (d *draft) add(name, path, typeName string) (claimed string) {
	d.Columns = append(d.Columns, Column{Name: d.columnNames.claim(name), Path: path, Type: typeName})
	return d.Columns[len(d.Columns)-1].Name
}

func (d *draft) addMembers(object *sighting, path, prefix string, depth int) {
	for _, member := range object.names {
		seen, path, name := object.members[member], memberPath(path, member), prefix+member
		switch {
		case seen.isRecord() && depth < maxNesting && member != "_attachments":
			d.addMembers(seen, path, name+"_", depth+1)
		case seen.isList() && len(d.PrimaryKey) <= maxNesting:
			d.addChild(seen.element, path, name)
		case len(d.Columns) < maxColumns:
			d.add(name, path, seen.typeName())
		case !d.overflowed: // The whole keeps what has no column.
			d.overflowed = true
			d.add("whole", "$", "json")
		}
	}
}

// addChild keys a table by the document and by its position in each array.
func (d *draft) addChild(element *sighting, path, name string) {
	child := newDraft(d.tableNames, d.Name+"_"+name)
	child.Parent, child.SourceArray = d.Name, path
	child.ForeignKey = []string{child.add("doc_id", "$._id", "")}
	for up := len(d.PrimaryKey) - 1; up > 0; up-- {
		child.ForeignKey = append(child.ForeignKey, child.add(strings.Repeat("parent_", up)+"position", "$"+strings.Repeat("._parent", up)+"._key", "integer"))
	}
	child.PrimaryKey = append(slices.Clone(child.ForeignKey), child.add("position", "$._key", "integer"))
	if element.isRecord() {
		child.addMembers(element, "$", "", 0)
	} else {
		child.add("value", "$", element.typeName())
	}
	d.children = append(d.children, child)
}

var plainMember = regexp.MustCompile(`^[A-Za-z][\w-]*$`)

func memberPath(path, name string) string {
	if plainMember.MatchString(name) {
		return path + "." + name
	}
	return path + "['" + strings.NewReplacer(`\`, `\\`, `'`, `\'`).Replace(name) + "']"
}

// A nameSet hands out names in snake case, each once.
type nameSet map[string]bool

var (
	wordStart = regexp.MustCompile(`([\p{Ll}\d])(\p{Lu})`)
	notWord   = regexp.MustCompile(`[^\pL\pM\pN]+|[\x{10000}-\x{10FFFF}]+`)
	// reserved are the names that PostgreSQL or SQLite keep for themselves.
	reserved = regexp.MustCompile(`^(xmin|xmax|cmin|cmax|ctid|tableoid|rowid|sqlite|sqlite_.*|pg_.*|.*_pkey)$`)
)

func (taken nameSet) claim(wanted string) string {
	stem := strings.ToLower(notWord.ReplaceAllString(wordStart.ReplaceAllString(wanted, "${1}_$2"), "_"))
	stem = cmp.Or(strings.Trim(strings.ToValidUTF8(stem[:min(len(stem), maxName-6)], ""), "_"), "field")
	if reserved.MatchString(stem) {
		stem = "x_" + stem + "_"
	}
	name := stem
	folded := func(name string) string { return strings.ToLower(strings.ToUpper(name)) }
	for n := 2; taken[folded(name)]; n++ {
		name = fmt.Sprint(stem, "_", n)
	}
	taken[folded(name)] = true
	return name
}
