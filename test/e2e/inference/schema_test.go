package inference_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// This file reads mapping files as the manual describes them. It uses none of the library's
// code, so that a fault there cannot hide itself.

type fileMapping struct {
	Source struct{ Match match }
	Tables []*table
}

type match struct {
	Field string
	Value any
}

type table struct {
	Name        string
	Parent      string
	Match       match
	SourceArray string                                `json:"source_array"`
	PrimaryKey  nameList                              `json:"primary_key"`
	ForeignKey  struct{ Column, References nameList } `json:"foreign_key"`
	Columns     map[string]column
}

type column struct {
	Path, Transform, Type string
	Overflow              bool
}

// UnmarshalJSON reads a path, or an object with a path.
func (c *column) UnmarshalJSON(data []byte) error {
	if data[0] == '"' {
		return json.Unmarshal(data, &c.Path)
	}
	type plain column
	return json.Unmarshal(data, (*plain)(c))
}

type nameList []string

// UnmarshalJSON reads a name, or a list of names.
func (l *nameList) UnmarshalJSON(data []byte) error {
	if data[0] == '"' {
		data = fmt.Appendf(nil, "[%s]", data)
	}
	return json.Unmarshal(data, (*[]string)(l))
}

// decode is json.Unmarshal, but keeps every digit of a number.
func decode(data []byte, target any) error {
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber()
	return decoder.Decode(target)
}

func readMappings(t testing.TB, file []byte) (mappings []fileMapping) {
	t.Helper()
	require.NoError(t, decode(file, &mappings))
	return mappings
}

func allTables(mappings []fileMapping) (tables []*table) {
	for _, m := range mappings {
		tables = append(tables, m.Tables...)
	}
	return tables
}

// columnNames returns the mapped columns and those of the foreign key, sorted.
func (t *table) columnNames() []string {
	names := slices.AppendSeq(slices.Clone([]string(t.ForeignKey.Column)), maps.Keys(t.Columns))
	slices.Sort(names)
	return slices.Compact(names)
}

// findColumn returns the name of the first column that meets a condition, or "".
func (t *table) findColumn(condition func(column) bool) string {
	for _, name := range slices.Sorted(maps.Keys(t.Columns)) {
		if condition(t.Columns[name]) {
			return name
		}
	}
	return ""
}

// columnFor returns the name of the column that has a path and a transform, or "".
// It ignores the transform's arguments, and an empty transform means none.
func (t *table) columnFor(path, transform string) string {
	return t.findColumn(func(c column) bool { return !c.Overflow && c.Path == path && c.transformName() == transform })
}

func (t *table) overflowColumn() string {
	return t.findColumn(func(c column) bool { return c.Overflow })
}

func (c column) transformName() string {
	name, _, _ := strings.Cut(c.Transform, "(")
	return name
}

// isPosition reports whether the column holds the index or name of an element, and no value.
func (c column) isPosition() bool { return strings.HasSuffix(c.Path, "._key") }

// A location is the place of a value in a document, such as ."items"[0]."sku". The index 0 and
// the member "0" are different locations.
type location string

func (l location) member(name string) location { return l + "." + location(strconv.Quote(name)) }

func (l location) element(index string) location { return l + "[" + location(index) + "]" }

var (
	pathStep   = regexp.MustCompile(`(?s)^(?:\.([^.\[]+)|\['((?:[^'\\]|\\.)*)'\])`)
	pathEscape = regexp.MustCompile(`(?s)\\(.)`)
)

// follow returns the locations on a path, from l to the path's end.
func (l location) follow(t testing.TB, path string) []location {
	t.Helper()
	rest := strings.TrimPrefix(path, "$")
	if rest == path && !strings.HasPrefix(rest, "[") { // The field of a match may lack its "$.".
		rest = "." + rest
	}
	steps := []location{l}
	for rest != "" {
		step := pathStep.FindStringSubmatch(rest)
		if step == nil {
			t.Fatalf("the checker cannot read the path %q", path)
		}
		l = l.member(step[1] + pathEscape.ReplaceAllString(step[2], "$1"))
		steps = append(steps, l)
		rest = rest[len(step[0]):]
	}
	return steps
}

// at returns the location at the end of a path that starts at l.
func (l location) at(t testing.TB, path string) location {
	t.Helper()
	steps := l.follow(t, path)
	return steps[len(steps)-1]
}
