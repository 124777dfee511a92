package mapping

import (
	"cmp"
	"slices"
	"strings"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/tables/coltype"
	"github.com/couchflow/couchflow/internal/tables/expr"
	"github.com/couchflow/couchflow/internal/tables/rowmap"
)

// A part is one Table of one mapping, while it is compiled. Its table describes
// this use alone, until it is shared.
type part struct {
	place
	spec   Table
	parent *part
	// depth is the number of scopes around that of a row.
	depth int
	table rowmap.Table
	// cells has one for each of the table's columns.
	cells    []rowmap.Cell
	compiled *rowmap.Part
	// references are the parent's columns, for each of the table's Links.
	references []int
}

// parts compiles the tables of a mapping, parents first.
func (c *compiler) parts(here place, m *rowmap.Mapping, specs []Table) {
	parts := make([]*part, len(specs))
	var visit func(i int, trail []int) *part
	visit = func(i int, trail []int) *part {
		if parts[i] != nil {
			return parts[i]
		}
		p := &part{place: here.within("table", cmp.Or(specs[i].Name, "without a name"), specs[i].line), spec: specs[i]}
		trail = append(trail, i)
		if j := p.findParent(specs, trail); j >= 0 {
			p.parent = visit(j, trail)
		}
		p.compile(m.IDPrefix)
		c.share(p, m.Tables)
		if p.parent == nil {
			m.Roots = append(m.Roots, p.compiled)
		} else {
			p.parent.compiled.Children = append(p.parent.compiled.Children, p.compiled)
		}
		m.Tables, parts[i] = append(m.Tables, p.compiled.Table), p
		return p
	}
	for i := range specs {
		visit(i, nil)
	}
}

// findParent returns an index into specs, or -1. The trail leads from
// descendants to p.
func (p *part) findParent(specs []Table, trail []int) int {
	isParent := func(t Table) bool { return t.Name == p.spec.Parent }
	i := slices.IndexFunc(specs, isParent)
	switch {
	case p.spec.Parent == "":
	case i < 0:
		p.mistake("its parent %s is not a table of this mapping", p.spec.Parent)
	case slices.Contains(trail, i):
		var names []string
		for _, j := range trail[slices.Index(trail, i):] {
			names = append(names, specs[j].Name)
		}
		p.mistake("its parents form a cycle: %s -> %s", strings.Join(names, " -> "), p.spec.Parent)
	case slices.ContainsFunc(specs[i+1:], isParent):
		p.mistake("its parent %s is in the mapping twice", p.spec.Parent)
	default:
		return i
	}
	return -1
}

func (p *part) compile(idPrefix string) {
	p.table.Name, p.compiled = p.spec.Name, &rowmap.Part{}
	p.checkName(p.spec.Name)
	if p.parent != nil {
		p.depth = p.parent.depth
	} else if p.isOrphan() {
		p.depth = rawjson.MaxDepth // It is unknown, so no path is blamed for climbing.
	}
	if p.spec.SourceArray != "" {
		array, err := expr.ParseArrayPath(p.spec.SourceArray, p.depth)
		p.within("source_array", "", 0).check(err)
		p.compiled.Array = array
	}
	if p.isChild() {
		p.depth++
	}
	before := len(p.c.mistakes)
	for _, column := range p.spec.Columns {
		p.addColumn(column)
	}
	p.link()
	sound := len(p.c.mistakes) == before && !p.isOrphan()
	p.chooseKey()
	p.chooseActions()
	p.chooseOwner(idPrefix, sound)
}

func (p *part) isChild() bool { return p.spec.Parent != "" || p.spec.SourceArray != "" }

func (p *part) isOrphan() bool { return p.spec.Parent != "" && p.parent == nil }

func (p place) checkName(name string) {
	if strings.TrimSpace(name) != name || name == "" || strings.ContainsRune(name, 0) {
		p.mistake("the name %q is empty, has space around it, or holds NUL", name)
	}
}

func columnIndex(t *rowmap.Table, name string) int {
	return slices.IndexFunc(t.Columns, func(c rowmap.Column) bool { return strings.EqualFold(c.Name, name) })
}

func (p *part) addColumn(spec Column) {
	here := p.within("column", spec.Name, spec.line)
	if here.checkName(spec.Name); columnIndex(&p.table, spec.Name) >= 0 {
		here.mistake("it is given twice")
	}
	e, err := expr.Compile(spec.Path, spec.Transform, p.depth, p.c.transforms)
	here.check(err)
	column := rowmap.Column{Name: spec.Name, Type: e.Type(), Stringified: e.Stringifies()}
	if spec.Type != "" {
		column.Type, err = coltype.ParseDeclared(spec.Type)
		here.check(err)
	}
	p.table.Columns, p.cells = append(p.table.Columns, column), append(p.cells, rowmap.Cell{Expr: e, Parent: -1})
}

// link ties the foreign key to the parent's columns.
func (p *part) link() {
	names, references := p.spec.ForeignKey, p.spec.References
	if len(names)+len(references) == 0 || p.isOrphan() {
		return
	} else if p.parent == nil {
		p.mistake("it has a foreign_key and no parent")
		return
	}
	if len(references) == 0 {
		references = p.parent.spec.PrimaryKey
	}
	if len(names) != len(references) {
		p.mistake("its foreign_key has %d columns and references %d", len(names), len(references))
		return
	}
	for n, name := range names {
		from, i := columnIndex(&p.parent.table, references[n]), columnIndex(&p.table, name)
		if from < 0 {
			p.mistake("its foreign_key references %s, which is not a mapped column of %s", references[n], p.spec.Parent)
			continue
		}
		if i < 0 {
			p.checkName(name)
			i, p.table.Columns, p.cells = len(p.cells), append(p.table.Columns, rowmap.Column{Name: name}), append(p.cells, rowmap.Cell{})
		}
		if p.table.Columns[i].Type.Kind == coltype.Unstated {
			p.table.Columns[i].Type = p.parent.table.Columns[from].Type
		}
		p.cells[i].Parent = from
		p.table.Links, p.references = append(p.table.Links, i), append(p.references, from)
	}
}

func (p *part) chooseKey() {
	strategy := ReplaceStrategy(strings.ToLower(string(p.spec.ReplaceStrategy)))
	p.table.InPlace = strategy == Merge || !p.isChild()
	switch {
	case strategy != "" && strategy != Merge && strategy != DeleteInsert:
		p.mistake("the replace_strategy %q is neither delete_insert nor merge", p.spec.ReplaceStrategy)
	case strategy == Merge && p.parent != nil && !p.parent.table.InPlace:
		p.mistake("it cannot merge while the rows of its parent are replaced; give %s the replace_strategy merge too", p.spec.Parent)
	case p.table.InPlace && len(p.spec.PrimaryKey) == 0:
		p.mistake("it has no primary_key, by which to update its rows")
	}
	for _, name := range p.spec.PrimaryKey {
		switch i := columnIndex(&p.table, name); {
		case i < 0 && !p.table.InPlace && len(p.spec.PrimaryKey) == 1 && strings.EqualFold(name, "id"):
			p.table.Serial = name
		case i < 0 && !p.isOrphan():
			p.mistake("its primary_key %s is not among its columns", name)
		case i >= 0 && !slices.Contains(p.table.Key, i):
			p.table.Key = append(p.table.Key, i)
		}
	}
}

func (p *part) chooseActions() {
	t := &p.table
	if p.parent != nil { // The children of a row that is only marked stay with it.
		follow := func(parents rowmap.Action) rowmap.Action {
			if parents == rowmap.Mark {
				return rowmap.Keep
			}
			return parents
		}
		t.OnTombstone, t.OnLeave = follow(p.parent.table.OnTombstone), follow(p.parent.table.OnLeave)
	}
	switch OnDelete(strings.ToLower(string(p.spec.OnDelete))) {
	case "":
	case Delete:
		t.OnTombstone, t.OnLeave = rowmap.Delete, rowmap.Delete
	case Ignore:
		t.OnTombstone = rowmap.Keep
	case Soft:
		if t.OnTombstone, t.OnLeave = rowmap.Mark, rowmap.Mark; columnIndex(t, rowmap.DeletedAt) >= 0 {
			p.mistake("a soft delete sets the column %s, so that cannot be mapped", rowmap.DeletedAt)
		}
	default:
		p.mistake("on_delete %q is none of delete, ignore and soft", p.spec.OnDelete)
	}
}
