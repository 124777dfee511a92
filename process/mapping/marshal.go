package mapping

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// Marshal returns mappings as a file for people to edit, and for [Load] to read. It escapes
// the characters that are not graphic, so the text is safe to print.
func Marshal(mappings []Mapping) ([]byte, error) {
	var texts []string
	for _, m := range mappings {
		match, err := marshalMatch(m.Match)
		if err != nil {
			return nil, err
		}
		var tables []string
		for _, t := range m.Tables {
			table, err := marshalTable(t)
			if err != nil {
				return nil, err
			}
			tables = append(tables, table)
		}
		format := "tables"
		if len(m.Fields) > 0 {
			format = "json"
		}
		texts = append(texts, block("{}", member("source", inline(member("match", match))), text("output_format", format),
			member("tables", block("[]", tables...)), member("mapping", marshalColumns(m.Fields))))
	}
	return []byte(rawjson.Printable(cmp.Or(block("[]", texts...), "[]")) + "\n"), nil
}

func marshalMatch(m Match) (string, error) {
	value, err := rawjson.Marshal(m.Value)
	if err != nil {
		return "", fmt.Errorf("mapping: the value to match: %w", err)
	}
	return inline(text("field", m.Field), text("expression", m.Expression),
		member("value", strings.TrimPrefix(value, "null")), text("id_prefix", m.IDPrefix)), nil
}

func marshalTable(t Table) (string, error) {
	match, err := marshalMatch(t.Match)
	if err != nil {
		return "", err
	}
	return block("{}", text("name", t.Name), flag("history", t.History),
		text("parent", t.Parent), member("match", match), text("source_array", t.SourceArray), names("primary_key", t.PrimaryKey),
		member("foreign_key", inline(names("column", t.ForeignKey), names("references", t.References))),
		text("replace_strategy", string(t.ReplaceStrategy)), text("on_delete", string(t.OnDelete)), member("columns", marshalColumns(t.Columns))), nil
}

func marshalColumns(columns []Column) string {
	var members []string
	for _, c := range columns {
		if c.Transform == "" && c.Type == "" && !c.Overflow && len(c.Except) == 0 {
			members = append(members, member(c.Name, rawjson.Quote(c.Path)))
		} else {
			members = append(members, member(c.Name, inline(text("path", c.Path), text("transform", c.Transform), text("type", c.Type),
				flag("overflow", c.Overflow), member("except", list(c.Except)))))
		}
	}
	return block("{}", members...)
}

// The functions below return "" for an empty value, and skip the items that are "".

func member(name, value string) string {
	if value == "" {
		return ""
	}
	return rawjson.Quote(name) + ": " + value
}

func text(name, value string) string {
	if value == "" {
		return ""
	}
	return member(name, rawjson.Quote(value))
}

func flag(name string, isSet bool) string {
	if !isSet {
		return ""
	}
	return member(name, "true")
}

func names(name string, values []string) string {
	if len(values) == 1 {
		return text(name, values[0])
	}
	return member(name, list(values))
}

func list(values []string) string {
	var quoted []string
	for _, value := range values {
		quoted = append(quoted, rawjson.Quote(value))
	}
	return enclose("[", ", ", "]", quoted)
}

func inline(members ...string) string { return enclose("{", ", ", "}", members) }

func block(brackets string, items ...string) string {
	for i, item := range items {
		items[i] = strings.ReplaceAll(item, "\n", "\n  ")
	}
	return enclose(brackets[:1]+"\n  ", ",\n  ", "\n"+brackets[1:], items)
}

func enclose(before, between, after string, items []string) string {
	items = withoutEmpty(items)
	if len(items) == 0 {
		return ""
	}
	return before + strings.Join(items, between) + after
}
