package mapping

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/tables/expr"
	"github.com/couchflow/couchflow/internal/tables/rowmap"
)

// Extend returns the mappings with columns, child tables, forms and kinds added for what the
// samples have and the mappings lack. It chooses them as [Infer] does, and adds nothing the second time.
//
// It renames, retypes, reorders and removes nothing, and does not modify its arguments. A new kind
// goes before a mapping that matches every document. A path stays out if an overflow column
// excepts it, or if the mapping stores it only through a transform, such as a hash.
//
// The options are those with which the mappings compile. Bodies have no origin, so for mappings that
// match on $._origin, use [Propose].
func Extend(mappings []Mapping, samples []json.RawMessage, opts ...Option) ([]Mapping, error) {
	return extendWith(mappings, readSamples(samples), opts)
}

func extendWith(mappings []Mapping, docs []document, opts []Option) ([]Mapping, error) {
	e, err := newExtension(mappings, opts)
	if err != nil {
		return nil, err
	}
	var matches []Match
	for _, m := range mappings {
		matches = append(matches, m.Match)
	}
	return e.extend(docs, commonSelector(matches, opts))
}

// An extension adds to a copy of some mappings.
type extension struct {
	mappings   []Mapping
	opts       []Option
	transforms expr.Transforms
	// set is the mappings as they were last compiled.
	set *rowmap.Set
	// newTables has the names of the tables that no database has yet.
	newTables map[string]bool
	// rootColumns are in the table of each new kind, whatever its documents have.
	rootColumns []Column
}

func newExtension(mappings []Mapping, opts []Option) (*extension, error) {
	e := &extension{mappings: slices.Clone(mappings), opts: opts, transforms: newCompiler(opts).transforms, newTables: map[string]bool{}}
	for i := range e.mappings {
		e.mappings[i].Tables = slices.Clone(e.mappings[i].Tables)
	}
	if err := e.compile(); err != nil {
		return nil, err
	}
	if len(e.set.Tables()) == 0 {
		return nil, errors.New("mapping: only a mapping of tables can be extended, and this one has JSON output")
	}
	return e, nil
}

func (e *extension) compile() error {
	set, err := Compile(e.mappings, e.opts...)
	if err == nil {
		e.set = set.compiled()
	}
	return err
}

// extend adds what the documents need. It adds no kinds if their selector is nil.
func (e *extension) extend(docs []document, kinds *selector) ([]Mapping, error) {
	if kinds != nil {
		e.addKinds(docs, kinds)
	}
	err := e.compile()
	if err == nil {
		byMapping := e.assign(docs)
		for i := range e.mappings {
			if len(byMapping[i]) > 0 {
				e.newTableTree(i).extend(byMapping[i])
			}
		}
		err = e.compile()
	}
	if err != nil {
		return nil, fmt.Errorf("mapping: the proposed mappings are invalid: %w", err)
	}
	return e.mappings, nil
}

// assign groups documents by the index of their mapping, which is -1 for those that nothing matches.
func (e *extension) assign(docs []document) map[int][]document {
	byMapping := map[int][]document{}
	for _, doc := range docs {
		m, _, err := e.set.Match(&couchflow.Change{ID: doc.id, Origin: doc.origin, Doc: []byte(doc.body)})
		if err == nil {
			i := slices.Index(e.set.Mappings(), m)
			byMapping[i] = append(byMapping[i], doc)
		}
	}
	return byMapping
}

// addKinds adds a mapping for each kind among the documents that only a catch-all matches, or nothing does.
func (e *extension) addKinds(docs []document, by *selector) {
	at, model, catchAll := len(e.mappings), 0, -1
	if last := e.mappings[at-1].Match; last.Value == nil && last.IDPrefix == "" {
		at--
		model, catchAll = at, at
	}
	except := e.hiddenInNewKinds(catchAll)
	if slices.Contains(except, "$") {
		return
	}

	kinds := by.group(e.assign(docs)[catchAll])
	if by.condition == nil && len(docs) > fewGroups { // A random id can seem to have a prefix.
		kinds = slices.DeleteFunc(kinds, func(k kind) bool { return len(k.docs) == 1 && !strings.ContainsAny(k.label, ":/") })
	}
	kinds = kinds[:min(len(kinds), max(maxKinds-at, 0))]
	sortKinds(kinds)
	var wanted [][]string
	for _, k := range kinds {
		wanted = append(wanted, by.nameFor(k.label))
	}
	var added []Mapping
	for i, name := range e.nameTables(wanted) {
		root := e.newRootLike(model, name)
		root.Columns[len(root.Columns)-1].Except = except
		added = append(added, Mapping{Match: by.matchFor(kinds[i].label), Tables: []Table{root}})
		e.newTables[name] = true
	}
	e.mappings = slices.Insert(e.mappings, at, added...)
}

// hiddenInNewKinds returns the paths that any mapping hides, except those that the catch-all has
// stored until now. The index of the catch-all is -1 if there is none.
func (e *extension) hiddenInNewKinds(catchAll int) []string {
	wasStored := func(rawjson.Path) bool { return false }
	if catchAll >= 0 {
		wasStored = e.newTableTree(catchAll).rootStores
	}
	var hidden []rawjson.Path
	for i := range e.mappings {
		for _, c := range e.newTableTree(i).claims {
			if c.kind == hides && (i == catchAll || !wasStored(c.path)) {
				hidden = append(hidden, c.path)
			}
		}
	}
	return formatPaths(hidden)
}

// newRootLike returns a root table that stores ids and origins, and follows deletes, as a mapping's first root does.
func (e *extension) newRootLike(mapping int, name string) Table {
	root := newRootTable(name, e.rootColumns...)
	model := e.set.Mappings()[mapping].Roots[0].Table
	tables := e.mappings[mapping].Tables
	spec := tables[slices.IndexFunc(tables, func(t Table) bool { return t.Name == model.Name })]
	if model.History == nil {
		root.OnDelete = spec.OnDelete
	}
	if model.IDs.Expr != nil && !model.IDs.MustRoundTrip {
		id, _ := findColumn(spec, model.Columns[model.DocKey[0]].Name) // A transformed id is always written out.
		root.Columns[0].Transform = id.Transform
	}
	if len(model.DocKey) > 1 {
		root = keyedByOrigin(root)
	}
	return root
}

func findColumn(t Table, name string) (Column, bool) {
	i := slices.IndexFunc(t.Columns, func(c Column) bool { return strings.EqualFold(c.Name, name) })
	if i < 0 {
		return Column{}, false
	}
	return t.Columns[i], true
}

// tableNames returns the name of each table once.
func (e *extension) tableNames() (names []string) {
	for _, m := range e.mappings {
		for _, t := range m.Tables {
			names = append(names, t.Name)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// nameTables returns names that no table has, and that a sink without a mapping would not use.
func (e *extension) nameTables(wanted [][]string) []string {
	if len(wanted) == 0 {
		return nil
	}
	return nameTables(append(e.tableNames(), "documents"), wanted)
}

// roomForTables returns how many more forms and arrays may get a table.
func (e *extension) roomForTables() int { return max(maxTables-len(e.tableNames()), 0) }

// compiledTable returns nil for a table that was added since the mappings were compiled.
func (e *extension) compiledTable(name string) *rowmap.Table {
	i := slices.IndexFunc(e.set.Tables(), func(t *rowmap.Table) bool { return t.Name == name })
	if i < 0 {
		return nil
	}
	return e.set.Tables()[i]
}

// columnsOf returns the columns that any mapping gives a table.
func (e *extension) columnsOf(table string) (columns []Column) {
	for _, m := range e.mappings {
		for _, t := range m.Tables {
			if t.Name == table {
				columns = append(columns, t.Columns...)
			}
		}
	}
	return columns
}

// columnNames returns the name of each of a table's columns once, with those that no mapping lists.
func (e *extension) columnNames(spec Table) []string {
	names := slices.Clone(spec.ForeignKey)
	for _, c := range e.columnsOf(spec.Name) {
		names = append(names, c.Name)
	}
	if t := e.compiledTable(spec.Name); t != nil {
		for _, c := range t.Columns {
			names = append(names, c.Name)
		}
		names = append(names, t.Serial, t.Stamp)
		if t.HasDeletedAt() {
			names = append(names, rowmap.DeletedAt)
		}
	}
	slices.Sort(names)
	return slices.Compact(withoutEmpty(names))
}
