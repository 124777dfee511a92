package mapping

import (
	"encoding/json"
	"errors"
	"slices"
	"strings"

	"github.com/couchflow/couchflow/internal/encoding/settings"
)

// These structs hold the keys of a mapping file.
type (
	mappingKeys struct {
		Name   string         `json:"name"`
		Meta   *settings.Node `json:"meta"`
		Source struct {
			Match matchKeys `json:"match"`
		} `json:"source"`
		Format string         `json:"output_format" enum:"tables,json"`
		Fields *settings.Node `json:"mapping"`
		Tables *settings.Node `json:"tables"`
	}
	metaKeys struct {
		Active bool `json:"active" default:"true"`
	}
	matchKeys struct {
		settings.Block
		Field      string         `json:"field"`
		Expression string         `json:"expression"`
		IDPrefix   string         `json:"id_prefix"`
		Value      *settings.Node `json:"value"`
	}
	tableKeys struct {
		Name            string          `json:"name"`
		PrimaryKey      []string        `json:"primary_key"`
		History         bool            `json:"history"`
		OnDelete        OnDelete        `json:"on_delete"`
		Parent          string          `json:"parent"`
		Match           matchKeys       `json:"match"`
		SourceArray     string          `json:"source_array"`
		ReplaceStrategy ReplaceStrategy `json:"replace_strategy"`
		ForeignKey      struct {
			Columns    []string `json:"column"`
			References []string `json:"references"`
		} `json:"foreign_key"`
		Columns *settings.Node `json:"columns"`
	}
	columnKeys struct {
		Path      string   `json:"path"`
		Transform string   `json:"transform"`
		Type      string   `json:"type"`
		Overflow  bool     `json:"overflow"`
		Except    []string `json:"except"`
	}
)

// decodeFile returns the active mappings of a file, even if some of their keys are invalid.
func (c *compiler) decodeFile(name string, data []byte) (mappings []Mapping) {
	root, err := settings.Parse(name, data)
	if err != nil {
		c.addError(err)
		return nil
	}
	c.origin.files = append(c.origin.files, File{Name: name, Text: string(data)})
	decoder := &settings.Reader{File: name}
	nodes := []*settings.Node{root}
	if root.Kind == '[' {
		nodes = root.Children
	}
	if len(nodes) == 0 {
		decoder.Errorf(root, "the list has no mapping")
	}
	for _, n := range nodes {
		m, isActive := decodeMapping(decoder, n)
		if isActive {
			mappings = append(mappings, m)
		}
	}
	for _, invalid := range settings.ValidationErrorsOf(decoder.Err()) {
		c.addError(settings.LineError(name, invalid.Line, invalid.Key, errors.New(invalid.Message)))
	}
	return mappings
}

func decodeMapping(decoder *settings.Reader, n *settings.Node) (m Mapping, isActive bool) {
	var keys mappingKeys
	decoder.Decode(n, &keys)
	m = Mapping{
		Name:   decoder.File,
		Match:  decodeMatch(keys.Source.Match),
		Fields: decodeColumns(decoder, keys.Fields),
		line:   n.Line,
	}
	for _, table := range decoder.Elements(keys.Tables) {
		m.Tables = append(m.Tables, decodeTable(decoder, table))
	}
	if keys.Format == "tables" && len(m.Fields) > 0 || keys.Format == "json" && len(m.Tables) > 0 {
		decoder.Errorf(n, `the output_format is %s; "tables" goes with tables, and "mapping" with json`, keys.Format)
	}

	meta := metaKeys{Active: true}
	for _, member := range keys.Meta.Children { // Its other members are the user's own.
		if strings.EqualFold(member.Name, "active") {
			decoder.Decode(keys.Meta.Only().With("active", member), &meta)
		}
	}
	// A value that is not an object has an error already.
	return m, meta.Active && (n.Kind == '{' || !n.Given())
}

func decodeMatch(keys matchKeys) Match {
	match := Match{Field: keys.Field, Expression: keys.Expression, IDPrefix: keys.IDPrefix, line: keys.Line}
	if keys.Value.Kind != 0 {
		match.Value = json.RawMessage(keys.Value.JSON())
	}
	return match
}

func decodeTable(decoder *settings.Reader, n *settings.Node) Table {
	var keys tableKeys
	decoder.Decode(n, &keys)
	return Table{
		Name: keys.Name, PrimaryKey: withoutEmpty(keys.PrimaryKey), History: keys.History, Columns: decodeColumns(decoder, keys.Columns),
		Parent: keys.Parent, Match: decodeMatch(keys.Match), SourceArray: keys.SourceArray, OnDelete: keys.OnDelete, ReplaceStrategy: keys.ReplaceStrategy,
		ForeignKey: withoutEmpty(keys.ForeignKey.Columns), References: withoutEmpty(keys.ForeignKey.References),
		line: n.Line,
	}
}

func decodeColumns(decoder *settings.Reader, n *settings.Node) (columns []Column) {
	for _, member := range decoder.Members(n) {
		var keys columnKeys
		switch member.Kind {
		case '{':
			decoder.Decode(member, &keys)
		case '"':
			keys.Path = member.Text
		default:
			decoder.Errorf(member, "it must be a path, or an object with a path")
			keys.Path = "$" // A valid path avoids a second error.
		}
		columns = append(columns, Column{
			Name: member.Name, Path: keys.Path, Transform: keys.Transform, Type: keys.Type,
			Overflow: keys.Overflow, Except: keys.Except, line: member.Line,
		})
	}
	return columns
}

func withoutEmpty(texts []string) []string {
	return slices.DeleteFunc(texts, func(text string) bool { return text == "" })
}
