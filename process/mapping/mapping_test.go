package mapping_test

import (
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/process/mapping"
)

const invoices = `// Invoices, with their lines.
{"source": {"match": {"field": "type", "value": "invoice"}},
 "output_format": "tables",
 "tables": [
  {"name": "invoices", "primary_key": "doc_id", "on_delete": "delete",
   "columns": {"doc_id": "$._id", "city": "$.address.city",
               "email": {"path": "$.email", "transform": "trim().lowercase()"}}},
  {"name": "invoice_lines", "parent": "invoices", "source_array": "$.lines",
   "foreign_key": {"column": "invoice_id", "references": "doc_id"}, "replace_strategy": "delete_insert",
   "columns": {"invoice_id": "$._id", "sku": "$.sku", "price": {"path": "$.price", "transform": "to_decimal(,2)"}}},
 ]} // Café`

const invoice = `{"_id":"i1","type":"invoice","email":" Ann@Example.com","lines":[{"sku":"x","price":"1.005"},{"_id":"own"}]}`

func rows(t *testing.T, set *mapping.Set, doc string) (lines []string) {
	t.Helper()
	rows, err := set.Rows(testsql.Batch(doc).Changes[0])
	require.NoError(t, err)
	for _, row := range rows {
		lines = append(lines, fmt.Sprintf("%s %s", row.Table, row.Values))
	}
	return lines
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	wide := func(order binary.AppendByteOrder, text string) string {
		var data []byte
		for _, unit := range utf16.Encode([]rune(text)) {
			data = order.AppendUint16(data, unit)
		}
		return string(data)
	}
	for name, text := range map[string]string{
		"plain": invoices, "list": "[" + invoices + "\n]", "BOM and CRLF": "\ufeff" + strings.ReplaceAll(invoices, "\n", "\r\n"), "CR": strings.ReplaceAll(invoices, "\n", "\r"),
		"UTF-16": wide(binary.LittleEndian, "\ufeff"+invoices), "UTF-16BE": wide(binary.BigEndian, "\ufeff"+invoices),
	} {
		set, err := mapping.Parse(name, []byte(text))
		require.NoError(t, err)
		require.Equal(t, []string{`invoices ["i1" null "ann@example.com"]`, `invoice_lines ["i1" "x" 1.01]`, `invoice_lines ["i1" null null]`}, rows(t, set, invoice), name)
	}
	for text, want := range map[string]string{
		"": "f: the file is empty", "{\n\"a\" 1}": "f:2:5: not valid JSON", "{\n\"caf\xe9\": 1}": "f:2: the text is not UTF-8", "[]": "f:1: the list has no mapping",
		wide(binary.LittleEndian, invoices[:30]): "f:1: the text is not UTF-8, or UTF-16 with a byte order mark",
		"[1]":                                    "f:1: [0]: it is a number, and must be an object", strings.Repeat("[", 1e5): "f:",
	} {
		_, err := mapping.Parse("f", []byte(text))
		require.ErrorContains(t, err, want)
	}
}

func TestLoadReadsADirectoryInOrder(t *testing.T) {
	dir := t.TempDir()
	_, err := mapping.Load(dir)
	require.ErrorContains(t, err, "the directory has no mapping file")
	_, err = mapping.Load(filepath.Join(dir, "absent.json"))
	require.ErrorIs(t, err, os.ErrNotExist)

	const rest = `"tables": [{"name": "rest", "primary_key": "id", "columns": {"id": "$._id"}}]}`
	for name, text := range map[string]string{
		"a.json": `{"meta": {"active": false}, ` + rest, "b.JSONC": invoices, "c.json": "{" + rest, "b.meta.json": "x", "._b.json": "x", "notes.txt": "x",
	} {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	set, err := mapping.Load(dir)
	require.NoError(t, err)
	require.Equal(t, []string{"invoices", "rest", "invoice_lines"}, set.Tables())
	require.Len(t, rows(t, set, invoice), 3)
	require.Equal(t, []string{`rest ["x"]`}, rows(t, set, `{"_id":"x"}`))

	require.NoError(t, os.WriteFile(filepath.Join(dir, "d.json"), []byte(invoices), 0o600))
	_, err = mapping.Load(dir)
	require.ErrorContains(t, err, "d.json:2: no document can reach this mapping, since "+filepath.Join(dir, "b.JSONC")+":2 matches them first")
}

func TestAllErrorsAreReportedTogether(t *testing.T) {
	_, err := mapping.Parse("shop.json", []byte(`{"source": {"match": {"field": "type"}}, "tables": [
{"name": "a", "primary_key": "nope", "on_delete": "cascade", "colums": {}, "columns": {"id": "$._id",
  "x": "$.a[", "y": {"path": "$.y", "transform": "trimm().left(,x)", "type": "int"}, "X": "$.x", "z": 5}},
{"name": "b", "parent": "c", "columns": {"id": "$._id"}},
{"name": "c", "parent": "b", "columns": {"id": "$._id", "up": "$._parent.x"}},
{"name": "d", "primary_key": "sku", "columns": {"sku": "$.sku"}},
{"name": "e", "columns": {"id": {"path": "$._id", "transform": "lowercase()"}}},
{"name": "f", "parent": "a", "source_array": "list", "foreign_key": {"column": "a_id", "references": "gone"}, "replace_strategy": "upsert"},
{"name": "g", "parent": "nowhere"}]}`))
	lines := strings.Split(err.Error(), "\n")
	want := []string{
		`2: tables[0].colums: the key is unknown; the nearest is columns`,
		`3: tables[0].columns.z: it must be a path`,
		`1: match: it needs a value`,
		`3: table a: column x: the path "$.a[" is malformed`,
		`3: table a: column y: the transform "trimm" is unknown`,
		`3: table a: column y: left: "x" must be a whole number`,
		`3: table a: column y: the type "int" is unknown`,
		`3: table a: column X: it is given twice`,
		`2: table a: its primary_key nope is not among its columns`,
		`2: table a: on_delete "cascade" is none of`,
		`5: table c: its parents form a cycle: b -> c -> b`,
		`6: table d: no column is derived from $._id, and a deleted document has nothing else`,
		`7: table e: it has no primary_key`,
		`7: table e: column id: its transform could give two ids one value`,
		`8: table f: source_array: the path "list" must start with $`,
		`8: table f: its foreign_key references gone, which is not a mapped column of a`,
		`8: table f: the replace_strategy "upsert" is neither`,
		`9: table g: its parent nowhere is not a table of this mapping`,
	}
	require.Len(t, lines, len(want), err)
	for i, start := range want {
		require.Contains(t, lines[i], "shop.json:"+start)
		var invalid *couchflow.FieldError
		require.ErrorAs(t, err.(interface{ Unwrap() []error }).Unwrap()[i], &invalid)
		require.Contains(t, lines[i], fmt.Sprintf("shop.json:%d: %s: ", invalid.Line, invalid.Field))
	}
}

func TestErrorsBetweenTables(t *testing.T) {
	const root = `{"name": "r", "primary_key": ["o", "id"], "columns": {"id": "$._id", "o": "$._origin", "v": {"path": "$.v", "type": "date"}}}`
	for more, want := range map[string]string{
		`{"name": "c", "parent": "r", "columns": {"id": "$._id"}}`:                                                 "its parent maps $._origin, so it must too",
		`{"name": "c", "parent": "r", "foreign_key": {"column": "id"}}`:                                            "has 1 columns and references 2",
		`{"name": "c", "primary_key": "id", "foreign_key": {"column": "id"}, "columns": {"id": "$._id"}}`:          "a foreign_key and no parent",
		`{"name": "r", "primary_key": "id", "columns": {"id": "$._id"}}`:                                           "both must have the same name, primary_key",
		strings.Replace(root, "date", "json", 1):                                                                   "column v: it has another type",
		`{"name": "c", "on_delete": "soft", "primary_key": "id", "columns": {"id": "$._id", "deleted_at": "$.d"}}`: "cannot be mapped",
		`{"name": "c", "source_array": "$.a", "columns": {"id": "$._id"}}, {"name": "g", "parent": "c", "replace_strategy": "merge", "primary_key": "id", "columns": {"id": "$._id"}}`: "it cannot merge while",
		root: "it is in the mapping twice",
		`{"name": "c", "primary_key": "id", "columns": {"id": "$._id", "o": {"path": "$._origin", "transform": "upper()"}}}`:      "it transforms $._origin",
		`{"name": "c", "primary_key": "id", "columns": {"id": {"path": "$._id", "type": "date"}}}`:                                "must be text, integer or decimal",
		`{"name": "c", "primary_key": "id", "columns": {"id": {"path": "$._id", "transform": "replace(,'a:','').left(,0)"}}}`:     "could give two ids one value",
		`{"name": "c", "parent": "r", "source_array": "$.a", "primary_key": ["o", "id"], "foreign_key": {"column": ["o", "id"]}}`: "the same for every element",
		`{"name": "c", "source_array": "$.a", "columns": {"id": "$._parent._id"}}`:                                                "is ambiguous",
		`{"name": "c", "name": "d"}`: `tables[1].name: the key is given twice`,
		`{"columns": {" ": "$"}}`:    `table without a name: the name "" is empty`,
	} {
		_, err := mapping.Parse("f", []byte(`{"tables": [`+root+`, `+more+`]}`))
		require.ErrorContains(t, err, want)
	}
	_, err := mapping.Parse("f", []byte(`[{"source": {"match": {"id_prefix": "a"}}, "mapping": {"a": "$.a"}}, {"output_format": "json", "tables": [`+root+`]}]`))
	require.ErrorContains(t, err, "JSON output cannot be in one set with tables")
	require.ErrorContains(t, err, "the output_format is json")
}

func TestMatches(t *testing.T) {
	const doc = `{"_id":"order::1","kind":"Order","meta":{"v":2.0,"odd key":true},"list":["a"]}`
	for match, want := range map[string]bool{
		`{}`: true, `{"id_prefix": "order::"}`: true, `{"id_prefix": "Order"}`: false, `{"field": "kind", "value": "order"}`: false,
		`{"field": "kind", "value": ["Quote", "\u004frder"]}`: true, `{"field": "$.meta.v", "value": 2}`: true, `{"field": "meta.v", "value": "2.0"}`: false,
		`{"field": "meta['odd key']", "value": true}`: true, `{"field": "list", "value": "a"}`: false, `{"field": "kind", "value": "Order", "id_prefix": "x"}`: false,
		`{"expression": "split($._id, '::')[0]", "value": "order"}`: true, `{"expression": "includes($.list, 'a')", "value": true}`: true,
	} {
		set := testsql.Mapping(t, `{"source": {"match": `+match+`}, "tables": [{"name": "t", "primary_key": "id", "columns": {"id": "$._id"}}]}`)
		require.Equal(t, want, len(rows(t, set, doc)) == 1, match)
	}
}

func TestElementsOfArraysAndObjects(t *testing.T) {
	set := testsql.Mapping(t, `{"tables": [
		{"name": "r", "primary_key": "code", "columns": {"code": "$.code", "id": "$._id"}},
		{"name": "one", "parent": "r", "foreign_key": {"column": "code"}, "columns": {"id": "$._id", "code": "$.ref"}},
		{"name": "deep", "parent": "r", "source_array": "$.groups[*].members[*]", "columns": {"id": "$._id", "key": "$._key", "v": "$", "code": "$._parent.code"}}]}`)
	require.Equal(t, []string{`r [7 "a"]`, `one ["a" "7"]`, `deep ["a" 0 1 7]`, `deep ["a" "y" 3 7]`, `deep ["a" "x" 4 7]`},
		rows(t, set, `{"_id":"a","code":7,"ref":"7","groups":[{"members":[1]},{},{"members":{"x":2,"y":3,"x":4}}]}`))
	for doc, want := range map[string]string{
		`{"_id":"a","code":7}`:                         "table one: column code: the value differs from that of the parent's row",
		`{"_id":"a","groups":[{"members":"private"}]}`: "table deep: $.groups[*].members is a string, and not an array or object",
		`{"_id":"a",`:                                  "the body is not a JSON object",
	} {
		_, err := set.Rows(testsql.Batch(doc).Changes[0])
		require.ErrorContains(t, err, want)
		require.Equal(t, couchflow.ClassRejected, couchflow.ClassOf(err))
	}
}

func TestJSONOutputIsATransformer(t *testing.T) {
	set := testsql.Mapping(t, `{"source": {"match": {"field": "type", "value": "a"}}, "output_format": "JSON",
		"mapping": {"z": "$.n", "id": "$._id", "none": "$.x", "when": {"path": "$.at", "transform": "from_epoch()"}}}`)
	source, sink := testenv.FakeCouch(t), &testenv.Recorder{}
	source.Bulk(`{"_id":"good","type":"a","n":9007199254740993,"at":0}`, `{"_id":"bad","type":"a","at":"x"}`, `{"_id":"other"}`, `{"_id":"gone"}`)
	source.Delete("gone")
	p, _ := testsql.MemoryPipeline(t, source.URL, sink, couchflow.WithTransformers(set))
	require.NoError(t, p.CatchUp(t.Context()))
	require.Equal(t, `{"z":9007199254740993,"id":"good","none":null,"when":"1970-01-01T00:00:00Z"}`, string(sink.Last("good").Doc))
	require.Equal(t, couchflow.Delete, sink.Last("gone").Op)
	require.Equal(t, [2]int64{1, 1}, [2]int64{p.Status().Counts.Skipped, p.Status().Counts.DeadLettered})

	_, err := set.Transform(t.Context(), couchflow.Change{ID: "other", Doc: []byte(`{}`)})
	require.ErrorIs(t, err, couchflow.ErrUnmatched)
	tombstone := couchflow.Change{ID: "a", Rev: "2-b", Op: couchflow.Delete, Doc: []byte(`{"type":"a","n":1}`), Attachments: make([]couchflow.Attachment, 1)}
	tombstone, err = set.Transform(t.Context(), tombstone)
	require.NoError(t, err)
	require.Equal(t, couchflow.Change{ID: "a", Rev: "2-b", Op: couchflow.Delete, Doc: []byte(`{"_id":"a","_rev":"2-b","_deleted":true}`)}, tombstone)

	p, _ = testsql.MemoryPipeline(t, source.URL, sink, couchflow.WithTransformers(testsql.Mapping(t, invoices)))
	require.ErrorContains(t, p.CatchUp(t.Context()), "pass it as the SQL sink's Config.Mapping")
}

func FuzzParse(f *testing.F) {
	f.Add(invoices, invoice)
	f.Fuzz(func(t *testing.T, text, doc string) {
		set, err := mapping.Parse("f", []byte(text))
		require.NotEqual(t, set == nil, err == nil)
		if err == nil {
			_, _ = set.Rows(couchflow.Change{ID: "a", Doc: []byte(doc)})
		}
	})
}

func TestTransformThatWouldMakeAHugeValueIsRefused(t *testing.T) {
	long := strings.Repeat("x", 3000)
	change := couchflow.Change{ID: "a", Doc: []byte(`{"text":"` + strings.Repeat("x", 500_000) + `"}`)}
	for _, transform := range []string{
		`replace(,"x","` + long + `")`,
		`replace_regex(,"x","` + long + `")`,
		`replace_regex(,"(.+)","` + strings.Repeat("$1", 3000) + `")`,
		`concat(` + strings.Repeat(",$.text", 3000) + `)`,
	} {
		set, err := mapping.Compile([]mapping.Mapping{{Fields: []mapping.Column{{Name: "text", Path: "$.text", Transform: transform}}}})
		require.NoError(t, err)
		_, err = set.Transform(t.Context(), change)
		require.ErrorContains(t, err, "the limit of 64 MiB", "%.30s", transform)
		require.Equal(t, couchflow.ClassRejected, couchflow.ClassOf(err))
	}
}
