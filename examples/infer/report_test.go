package main

import (
	"encoding/json"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/sink/sqlite"
)

// A lateWriter is the program's output. It adds documents to the source between the sample and the copy.
type lateWriter struct {
	text   strings.Builder
	source *testenv.Couch
	later  []string
}

func (w *lateWriter) Write(p []byte) (int, error) {
	if strings.Contains(string(p), "The mapping is saved") {
		w.source.Bulk(w.later...)
	}
	return w.text.Write(p)
}

// inferBefore infers from one document, and then copies it and the later ones into a SQLite file.
func inferBefore(t *testing.T, source *testenv.Couch, sampled string, later ...string) (out, file string) {
	t.Setenv("TMPDIR", t.TempDir())
	file = filepath.Join(t.TempDir(), "copy.db")
	source.Bulk(sampled)
	w := &lateWriter{source: source, later: later}
	require.NoError(t, run(t.Context(), []string{"-source", source.URL, "-into", file}, w))
	return w.text.String(), file
}

func TestShapesThatTheSampleLackedAreStoredAndReported(t *testing.T) {
	out, file := inferBefore(t, testenv.RealCouch(t), `{"_id":"first","address":{"town":"Northby"},"items":[{"sku":"s1"}]}`,
		`{"_id":"b","address":"4 Mill Lane"}`, `{"_id":"c","items":["loose item"]}`, `{"_id":"d","phone":"555-0100"}`)
	require.Contains(t, out, "4 changes written, 0 skipped, 0 rejected")
	require.Contains(t, out, `
docs has no column that fits the string at "$.address" (documents: 1)
docs has no column that fits the string at "$.phone" (documents: 1)
docs_items has no column that fits the string at "$.items[*]" (documents: 1)
`)
	require.NotRegexp(t, "Mill Lane|loose item|555-0100", out)

	sink, err := sqlite.New(sqlite.Config{Path: file})
	require.NoError(t, err)
	defer func() { require.NoError(t, sink.Close()) }()
	const query = `SELECT doc_id || ' ' || extra FROM (SELECT doc_id, extra FROM docs UNION SELECT doc_id, extra FROM docs_items) WHERE extra IS NOT NULL ORDER BY 1`
	require.Equal(t, []string{`b {"address":"4 Mill Lane"}`, `c "loose item"`, `d {"phone":"555-0100"}`}, testsql.Table(t, sink.DB(), query))
}

func TestDocumentTextCannotControlTheTerminal(t *testing.T) {
	const name = `a\u001b[2J\u009b\u202e\u007f\udb40\udc01\r\nb`
	out, _ := inferBefore(t, testenv.FakeCouch(t), `{"_id":"a","type":"`+name+`","`+name+`":[1]}`, `{"_id":"b","type":"`+name+`","late`+name+`":1}`)
	require.Contains(t, out, "no column that fits")
	require.NotRegexp(t, `[\x00-\x08\x0b-\x1f\x7f-\x9f\x{202e}\x{e0001}]|\nb`, out)

	var printed json.RawMessage
	require.NoError(t, json.NewDecoder(strings.NewReader(out)).Decode(&printed))
	require.Contains(t, gjson.GetBytes(printed, "0.tables.1.source_array").Str, gjson.Parse(`"`+name+`"`).Str, "the printed mapping keeps its meaning")
}

func TestARareKindAtTheEndGetsATable(t *testing.T) {
	source := testenv.FakeCouch(t)
	for i := range 300 {
		source.Put(fmt.Sprint(i), `"type":"visit","minutes":5`)
	}
	source.Put("999", `"type":"refund","reason":"broken"`)
	out, _, err := infer(t, "-source", source.URL, "-sample", "20")
	require.NoError(t, err)
	require.Contains(t, out, `CREATE TABLE "refund"`)
	require.Contains(t, out, "Read the whole database, and kept 20 of 301 documents.")
	require.NotContains(t, out, "no column that fits")
}
