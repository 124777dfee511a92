package mapping

import (
	"cmp"
	"encoding/json"
	"maps"
	"slices"
	"strings"

	"github.com/couchflow/couchflow/internal/encoding/jsonc"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// read returns the mappings of a file, as far as it can make them out.
func (c *compiler) read(name string, data []byte) (mappings []Mapping) {
	root, err := jsonc.Parse(name, data)
	if c.note(err); err != nil {
		return nil
	}
	here, values := place{c: c, file: name}, []jsonc.Value{root}
	if root.Kind == '[' {
		values = root.Children
	}
	if len(values) == 0 {
		here.mistake("the list has no mapping")
	}
	for _, v := range values {
		if here := here.at(v.Line); here.is(v, '{', "an object") {
			if m, active := here.readMapping(v); active {
				mappings = append(mappings, m)
			}
		}
	}
	return mappings
}

// keys has a reader for each key that an object may have.
type keys map[string]func(jsonc.Value)

// readObject takes null for an absent key, and lets descriptions pass.
func (p place) readObject(v jsonc.Value, readers keys) {
	if !p.is(v, '{', "an object") {
		return
	}
	for i, member := range v.Children {
		switch read := readers[member.Name]; {
		case member.Name == "description" || member.Name == "$schema" || strings.HasPrefix(member.Name, "_comment"):
		case read == nil:
			p.at(member.Line).mistake("the key %q is unknown; the keys here are %s", member.Name, strings.Join(slices.Sorted(maps.Keys(readers)), ", "))
		case slices.ContainsFunc(v.Children[:i], func(earlier jsonc.Value) bool { return earlier.Name == member.Name }):
			p.at(member.Line).mistake("the key %q is given twice", member.Name)
		case member.Kind != 'n':
			read(member)
		}
	}
}

func (p place) is(v jsonc.Value, kind byte, wanted string) bool {
	if v.Kind != kind {
		p.at(v.Line).mistake("%s is %s, and must be %s", cmp.Or(v.Name, "the value"), rawjson.Describe(string(v.JSON())), wanted)
	}
	return v.Kind == kind
}

func (p place) text(target *string) func(jsonc.Value) {
	return func(v jsonc.Value) {
		if p.is(v, '"', "a string") {
			*target = v.Text
		}
	}
}

// names reads one name or a list. Editors write "" for none.
func (p place) names(target *[]string) func(jsonc.Value) {
	return func(v jsonc.Value) {
		values := []jsonc.Value{v}
		if v.Kind == '[' {
			values = v.Children
		}
		for _, v := range values {
			if p.is(v, '"', "a name or a list of names") && v.Text != "" {
				*target = append(*target, v.Text)
			}
		}
	}
}

func (p place) readMapping(v jsonc.Value) (_ Mapping, active bool) {
	m, format, active := Mapping{Name: p.file, line: v.Line}, "", true
	p.readObject(v, keys{
		"name": p.text(new(string)),
		"meta": func(v jsonc.Value) {
			for _, v := range v.Children {
				if strings.EqualFold(v.Name, "active") && (v.Kind == 'f' || !p.is(v, 't', "true or false")) {
					active = false
				}
			}
		},
		"source":        func(v jsonc.Value) { p.readObject(v, keys{"match": func(v jsonc.Value) { m.Match = p.readMatch(v) }}) },
		"output_format": p.text(&format),
		"mapping":       func(v jsonc.Value) { m.Fields = p.readColumns("field", v) },
		"tables": func(v jsonc.Value) {
			if p.is(v, '[', "a list") {
				for _, v := range v.Children {
					if p.is(v, '{', "an object") {
						m.Tables = append(m.Tables, p.readTable(v))
					}
				}
			}
		},
	})
	switch lower := strings.ToLower(format); {
	case lower != "" && lower != "tables" && lower != "json":
		p.mistake("the output_format %q is neither tables nor json", format)
	case lower == "tables" && len(m.Fields) > 0 || lower == "json" && len(m.Tables) > 0:
		p.mistake(`the output_format is %s; "tables" goes with tables, and "mapping" with json`, format)
	}
	return m, active
}

func (p place) readMatch(v jsonc.Value) (m Match) {
	p, m.line = p.within("match", "", v.Line), v.Line
	p.readObject(v, keys{
		"field": p.text(&m.Field), "expression": p.text(&m.Expression), "id_prefix": p.text(&m.IDPrefix),
		"value": func(v jsonc.Value) { m.Value = json.RawMessage(v.JSON()) },
	})
	return m
}

func (p place) readTable(v jsonc.Value) Table {
	t := Table{line: v.Line}
	name := "without a name"
	if i := slices.IndexFunc(v.Children, func(v jsonc.Value) bool { return v.Name == "name" }); i >= 0 {
		name = v.Children[i].Text
	}
	p = p.within("table", name, v.Line)
	p.readObject(v, keys{
		"name": p.text(&t.Name), "primary_key": p.names(&t.PrimaryKey), "on_delete": p.text((*string)(&t.OnDelete)),
		"parent": p.text(&t.Parent), "source_array": p.text(&t.SourceArray), "replace_strategy": p.text((*string)(&t.ReplaceStrategy)),
		"foreign_key": func(v jsonc.Value) {
			p.readObject(v, keys{"column": p.names(&t.ForeignKey), "references": p.names(&t.References)})
		},
		"columns": func(v jsonc.Value) { t.Columns = p.readColumns("column", v) },
	})
	return t
}

func (p place) readColumns(what string, v jsonc.Value) (columns []Column) {
	if !p.is(v, '{', "an object") {
		return nil
	}
	for _, member := range v.Children {
		c, here := Column{Name: member.Name, line: member.Line}, p.within(what, member.Name, member.Line)
		switch {
		case member.Kind == '{':
			here.readObject(member, keys{"path": here.text(&c.Path), "transform": here.text(&c.Transform), "type": here.text(&c.Type)})
		case here.is(member, '"', "a path, or an object with one"):
			c.Path = member.Text
		default:
			c.Path = "$" // One mistake is enough.
		}
		columns = append(columns, c)
	}
	return columns
}
