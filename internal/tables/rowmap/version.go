package rowmap

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"
)

// Version returns a text that describes what the mappings store. It is the same for files that differ
// only in their names, formatting, comments, or order of tables and columns.
//
// Jobs backfill when the text changes, so a new release must give the same text for the same mappings.
func (s *Set) Version() string {
	var text strings.Builder
	for _, m := range s.mappings {
		text.WriteString(m.describe())
		for _, field := range m.Fields {
			fmt.Fprintf(&text, " field %q %q", field.Name, field.Expr)
		}
		text.WriteString(describeParts(m.Roots, nil) + "\n")
	}
	return text.String()
}

func (f *Filter) describe() string {
	text := fmt.Sprintf("match %q", f.IDPrefix)
	if f.Condition != nil {
		text += fmt.Sprintf(" %q %q", f.Condition, slices.Sorted(slices.Values(f.Values)))
	}
	return text
}

// IDSize is the length of a [Set.ID].
const IDSize = 16

// ID returns a digest of the [Set.Version].
func (s *Set) ID() string { return fmt.Sprintf("%x", sha256.Sum256([]byte(s.Version())))[:IDSize] }

var actionNames = map[Action]string{Delete: "delete", SoftDelete: "soft", Keep: "keep"}

// describeParts describes the parts that have one parent, or none, with all their children.
func describeParts(parts []*Part, parent *Table) string {
	var texts []string
	for _, p := range parts {
		t := p.Table
		text := fmt.Sprintf(" table %q key %q %s %s", t.Name, t.Names(t.Key), actionNames[t.OnTombstone], actionNames[t.OnUnmatched])
		if t.History != nil {
			text += " history"
		}
		if t.Stamp != "" {
			text += fmt.Sprintf(" stamp %q", t.Stamp)
		}
		if p.Filter != nil {
			text += " " + p.Filter.describe()
		}
		if p.Array != nil {
			text += fmt.Sprintf(" each %q", p.Array)
		}
		texts = append(texts, text+" {"+describeCells(p, parent)+describeParts(p.Children, t)+" }")
	}
	slices.Sort(texts)
	return strings.Join(texts, "")
}

func describeCells(p *Part, parent *Table) string {
	var texts []string
	for _, cell := range p.Cells {
		column := p.Table.Columns[cell.Column]
		text := fmt.Sprintf(" column %q %q", column.Name, column.Type)
		if p.Overflow != nil && p.Overflow.Column == cell.Column {
			text += p.Overflow.describe()
		} else if cell.Expr != nil {
			text += fmt.Sprintf(" %q", cell.Expr)
		}
		if cell.Parent >= 0 {
			text += fmt.Sprintf(" from %q", parent.Columns[cell.Parent].Name)
		}
		texts = append(texts, text)
	}
	slices.Sort(texts)
	return strings.Join(texts, "")
}

func (o *Overflow) describe() string {
	var except []string
	for _, path := range o.Except {
		except = append(except, path.String())
	}
	slices.Sort(except)
	return fmt.Sprintf(" overflow %q except %q", o.Path, except)
}
