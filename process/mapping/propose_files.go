package mapping

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/tailscale/hujson"

	"github.com/couchflow/couchflow/internal/encoding/settings"
)

// filesWith returns the files that must change to hold the extended mappings. It adds to their
// text, so they keep their comments, their "meta" and their inactive mappings.
func (o origin) filesWith(extended []Mapping) (changed []File, err error) {
	if len(o.files) == 0 {
		return nil, nil
	}
	// A new mapping goes into the file of the mapping that follows it, since the order counts.
	byFile := map[string][]Mapping{}
	name := o.mappings[len(o.mappings)-1].Name
	for _, m := range slices.Backward(extended) {
		if i := indexByMatch(o.mappings, m); i >= 0 {
			name = o.mappings[i].Name
		}
		byFile[name] = slices.Insert(byFile[name], 0, m)
	}
	for _, file := range o.files {
		text, isChanged, err := extendFile(file, byFile[file.Name])
		if err != nil {
			return nil, fmt.Errorf("mapping: extend %s: %w", file.Name, err)
		}
		if isChanged {
			changed = append(changed, File{Name: file.Name, Text: text})
		}
	}
	return changed, nil
}

// indexByMatch relies on no two mappings of a set having the same match.
func indexByMatch(mappings []Mapping, wanted Mapping) int {
	match, _ := marshalMatch(wanted.Match) // The mappings have been compiled, so their values are JSON.
	return slices.IndexFunc(mappings, func(m Mapping) bool {
		other, _ := marshalMatch(m.Match)
		return other == match
	})
}

// extendFile returns the text of a file whose active mappings are to be the wanted ones.
func extendFile(file File, wanted []Mapping) (text string, isChanged bool, err error) {
	nodes, err := settings.Parse(file.Name, []byte(file.Text))
	if err != nil {
		return "", false, err
	}
	root, err := hujson.Parse([]byte(strings.TrimRight(strings.TrimPrefix(file.Text, "\uFEFF"), "\n") + "\n"))
	if err != nil { // The file is in UTF-16, or its lines end in \r.
		if root, err = hujson.Parse(nodes.JSON()); err != nil {
			return "", false, err
		}
	}
	list, wasList := root.Value.(*hujson.Array)
	if !wasList {
		list = &hujson.Array{Elements: []hujson.Value{{Value: root.Value}}}
		nodes = &settings.Node{Children: []*settings.Node{nodes}}
	}

	var editor fileEditor
	var elements []hujson.Value
	for i, element := range list.Elements {
		if old, isActive := decodeMapping(&settings.Reader{}, nodes.Children[i]); isActive {
			at := indexByMatch(wanted, old)
			if at < 0 {
				return "", false, fmt.Errorf("the match of the mapping at line %d has changed", old.line)
			}
			elements = append(elements, editor.newMappings(wanted[:at])...)
			editor.extendMapping(&element, old, wanted[at])
			wanted = wanted[at+1:]
		}
		elements = append(elements, element)
	}
	list.Elements = slices.Concat(elements, editor.newMappings(wanted))
	if len(list.Elements) > 1 {
		root.Value = list
	}
	return string(root.Pack()), editor.hasChanged, editor.err
}

// A fileEditor adds to the syntax tree of a mapping file. It keeps its first error.
type fileEditor struct {
	hasChanged bool
	err        error
}

// parse returns JSON as a value whose later lines begin with indent.
func (e *fileEditor) parse(text, indent string, marshalErr error) hujson.Value {
	value, err := hujson.Parse([]byte(strings.ReplaceAll(text, "\n", "\n"+indent)))
	e.err = cmp.Or(e.err, marshalErr, err)
	e.hasChanged = true
	if err != nil {
		return hujson.Value{Value: &hujson.Object{}}
	}
	return value
}

func (e *fileEditor) newMappings(mappings []Mapping) []hujson.Value {
	if len(mappings) == 0 {
		return nil
	}
	text, err := Marshal(mappings)
	list, _ := e.parse(string(text), "", err).Value.(*hujson.Array)
	if list == nil {
		return nil
	}
	return list.Elements
}

func (e *fileEditor) extendMapping(value *hujson.Value, old, extended Mapping) {
	tables := value.Find("/tables").Value.(*hujson.Array) //nolint:forcetypeassert // The mapping has been compiled.
	indent := indentOf(tables.Elements[0].BeforeExtra, "    ")
	for _, t := range extended.Tables {
		i := slices.IndexFunc(old.Tables, func(other Table) bool { return other.Name == t.Name })
		if i >= 0 {
			e.extendTable(&tables.Elements[i], old.Tables[i], t, indent)
			continue
		}
		text, err := marshalTable(t)
		added := e.parse(text, indent, err)
		added.BeforeExtra, tables.AfterExtra = spaceAroundNewItem(tables.AfterExtra, indent)
		tables.Elements = append(tables.Elements, added)
	}
}

// extendTable adds the new columns to a table. If more than that has changed, it writes the table anew.
func (e *fileEditor) extendTable(value *hujson.Value, old, extended Table, indent string) {
	isNew := func(c Column) bool {
		return !slices.ContainsFunc(old.Columns, func(other Column) bool { return other.Name == c.Name })
	}
	kept := extended
	kept.Columns = slices.DeleteFunc(slices.Clone(extended.Columns), isNew)
	oldText, _ := marshalTable(old) // An error shows below.
	keptText, _ := marshalTable(kept)
	if keptText != oldText || len(old.Columns) == 0 && len(extended.Columns) > 0 {
		text, err := marshalTable(extended)
		value.Value = e.parse(text, indent, err).Value
		return
	}
	for _, c := range extended.Columns {
		if isNew(c) {
			e.addColumn(value.Find("/columns").Value.(*hujson.Object), c, indent) //nolint:forcetypeassert // The table has been compiled.
		}
	}
}

func (e *fileEditor) addColumn(columns *hujson.Object, c Column, tableIndent string) {
	indent := indentOf(columns.Members[len(columns.Members)-1].Name.BeforeExtra, tableIndent+"  ")
	for _, added := range e.parse(marshalColumns([]Column{c}), "", nil).Value.(*hujson.Object).Members { //nolint:forcetypeassert // It is one.
		added.Name.BeforeExtra, columns.AfterExtra = spaceAroundNewItem(columns.AfterExtra, indent)
		columns.Members = append(columns.Members, added)
	}
}

// indentOf returns the indentation of an item, given the space and the comments before it.
// It returns fallback if the item does not begin a line.
func indentOf(before hujson.Extra, fallback string) string {
	if !bytes.ContainsRune(before, '\n') {
		return fallback
	}
	line := before[bytes.LastIndexByte(before, '\n')+1:]
	return string(line[:len(line)-len(bytes.TrimLeft(line, " \t"))])
}

// spaceAroundNewItem splits what precedes a closing bracket, so that a comment stays with the item that it followed.
func spaceAroundNewItem(closing hujson.Extra, indent string) (before, after hujson.Extra) {
	comments := bytes.TrimRight(closing, " \t\r\n")
	return slices.Concat(comments, []byte("\n"+indent)), closing[len(comments):]
}
