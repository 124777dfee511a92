package inference_test

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/process/mapping"
	"github.com/couchflow/couchflow/source"
)

// documents returns documents as a database holds them, each with a revision.
func documents(texts ...string) (docs []json.RawMessage) {
	for _, text := range texts {
		docs = append(docs, json.RawMessage(`{"_rev":"1-a",`+text[1:]))
	}
	return docs
}

// infer returns the mappings for a sample, and their file.
func infer(t testing.TB, sample []json.RawMessage) ([]mapping.Mapping, []byte) {
	t.Helper()
	mappings, err := mapping.Infer(sample, mapping.InferOptions{})
	require.NoError(t, err)
	file, err := mapping.Marshal(mappings)
	require.NoError(t, err)
	return mappings, file
}

// A loadedCase is a database with the tables that were inferred from a sample.
type loadedCase struct {
	t      *testing.T
	db     *database
	tables []*table
	status couchflow.Status
}

// runCase infers a mapping from the sample, and loads the sample and the later documents on each
// engine. It makes the case's own assertions, and then finds every value again.
func runCase(t *testing.T, sample, later []json.RawMessage, assertions func(*testing.T, loadedCase)) {
	t.Parallel()
	_, file := infer(t, sample)
	docs := slices.Concat(sample, later)
	eachEngine(t, func(t *testing.T, db *database) {
		status := db.load(t, source.FromSlice(docs), file)
		assertions(t, loadedCase{t: t, db: db, tables: allTables(readMappings(t, file)), status: status})
		check(t, db, file, docs).requireNoProblems(t)
	})
}

// tableWith returns the first table that has a plain column for a path.
func (c loadedCase) tableWith(path string) *table {
	c.t.Helper()
	i := slices.IndexFunc(c.tables, func(t *table) bool { return t.columnFor(path, "") != "" })
	require.GreaterOrEqual(c.t, i, 0, "no table has a column for %s", path)
	return c.tables[i]
}

// cells returns the cells of a column that are not NULL, by the id of their document.
func (c loadedCase) cells(from *table, name string) map[string]string {
	c.t.Helper()
	require.NotEmpty(c.t, name, "table %s lacks the column", from.Name)
	cells := map[string]string{}
	for _, r := range c.db.readRows(c.t, from) {
		if r.cells[name].Valid {
			cells[r.cells["doc_id"].String] = r.cells[name].String
		}
	}
	return cells
}

// instants is like cells for a timestamp column, and returns its times in UTC.
func (c loadedCase) instants(from *table, name string) map[string]string {
	c.t.Helper()
	cells := c.cells(from, name)
	for id, text := range cells {
		instant, err := parseInstant(text)
		require.NoError(c.t, err)
		cells[id] = instant.Format(time.RFC3339)
	}
	return cells
}

// ids returns the document of each row of a table.
func (c loadedCase) ids(from *table) (ids []string) {
	c.t.Helper()
	for _, r := range c.db.readRows(c.t, from) {
		ids = append(ids, r.cells["doc_id"].String)
	}
	slices.Sort(ids)
	return ids
}

func TestShapesThatTheSampleLackedAreStoredAndReported(t *testing.T) {
	sample := documents(`{"_id":"first","address":{"town":"Northby"},"items":[{"sku":"s1"}]}`)
	later := documents(`{"_id":"b","address":"4 Mill Lane"}`, `{"_id":"c","items":["loose item"]}`, `{"_id":"d","phone":"555-0100"}`)
	runCase(t, sample, later, func(t *testing.T, c loadedCase) {
		root, items := c.tableWith("$.address.town"), c.tableWith("$.sku")
		overflow := c.cells(root, root.overflowColumn())
		require.Len(t, overflow, 2)
		require.JSONEq(t, `{"address":"4 Mill Lane"}`, overflow["b"])
		require.JSONEq(t, `{"phone":"555-0100"}`, overflow["d"])
		require.Equal(t, map[string]string{"c": `"loose item"`}, c.cells(items, items.overflowColumn()))

		var reported []string
		for _, drift := range c.status.Copy.Drift.Paths {
			reported = append(reported, fmt.Sprint(drift.Path, " ", drift.Type, " ", drift.Count))
		}
		require.ElementsMatch(t, []string{"$.address string 1", "$.items[*] string 1", "$.phone string 1"}, reported)
	})
}

func TestTimeKeepsItsOffsetBesideItsInstant(t *testing.T) {
	sample := documents(`{"_id":"a","seen":"2026-03-01T22:30:00-05:00"}`, `{"_id":"b","seen":"2026-03-02T12:30:00+09:00"}`)
	runCase(t, sample, nil, func(t *testing.T, c loadedCase) {
		visits := c.tableWith("$.seen")
		require.Equal(t, "timestamp", visits.Columns["seen"].Type)
		require.Equal(t, map[string]string{"a": "2026-03-02T03:30:00Z", "b": "2026-03-02T03:30:00Z"}, c.instants(visits, "seen"))
		require.Equal(t, map[string]string{"a": "-05:00", "b": "+09:00"}, c.cells(visits, visits.columnFor("$.seen", "utc_offset")))
	})
}

func TestLocalTimeGetsNoInstant(t *testing.T) {
	sample := documents(`{"_id":"a","seen":"2026-03-01T22:30:00.123456789-05:00"}`)
	later := documents(`{"_id":"b","seen":"2026-03-01T22:30:00"}`, `{"_id":"c","seen":"2026-03-01"}`)
	runCase(t, sample, later, func(t *testing.T, c loadedCase) {
		visits := c.tableWith("$.seen")
		require.Equal(t, map[string]string{"a": "2026-03-02T03:30:00Z"}, c.instants(visits, visits.columnFor("$.seen", "to_iso8601")))
	})
}

func TestBlankDateIsNULL(t *testing.T) {
	runCase(t, documents(`{"_id":"a","born":"2000-02-01"}`), documents(`{"_id":"b","born":""}`), func(t *testing.T, c loadedCase) {
		people := c.tableWith("$.born")
		require.Equal(t, "date", people.Columns["born"].Type)
		require.Equal(t, []string{"a", "b"}, c.ids(people))
		require.NotContains(t, c.cells(people, "born"), "b")
	})
}

func TestLongNamesKeepWhatTellsThemApartInAnyOrder(t *testing.T) {
	withDoses := func(a, b, c int) []json.RawMessage {
		const dose = `"received_pneumococcal_%[1]d":"dose%[1]d"`
		doses := []string{fmt.Sprintf(dose, a), fmt.Sprintf(dose, b), fmt.Sprintf(dose, c)}
		return documents(`{"_id":"a","fields":{"vaccines_received":{` + strings.Join(doses, ",") + `}}}`)
	}
	_, reordered := infer(t, withDoses(2, 3, 1))
	runCase(t, withDoses(3, 1, 2), nil, func(t *testing.T, c loadedCase) {
		for _, n := range []string{"1", "2", "3"} {
			path := "$.fields.vaccines_received.received_pneumococcal_" + n
			vaccines := c.tableWith(path)
			name := vaccines.columnFor(path, "")
			require.Contains(t, name, "pneumococcal_"+n)
			require.Equal(t, map[string]string{"a": "dose" + n}, c.cells(vaccines, name))
			require.Equal(t, name, readMappings(t, reordered)[0].Tables[0].columnFor(path, ""))
		}
	})
}

func TestNamesThatDifferOnlyInAnAccentBothGetTables(t *testing.T) {
	runCase(t, documents(`{"_id":"shop","cafe":[1],"café":[2]}`), nil, func(t *testing.T, c loadedCase) {
		var values []string
		for _, child := range c.tables {
			if child.SourceArray != "" {
				values = append(values, c.cells(child, child.columnFor("$", ""))["shop"])
			}
		}
		require.ElementsMatch(t, []string{"1", "2"}, values)
	})
}

func TestDDLThatTheServerRefusesIsFatal(t *testing.T) {
	t.Parallel()
	columns := []mapping.Column{{Name: "doc_id", Path: "$._id"}}
	for i := range 2100 { // No engine allows so many.
		columns = append(columns, mapping.Column{Name: fmt.Sprint("c", i), Path: fmt.Sprint("$.c", i)})
	}
	file, err := mapping.Marshal([]mapping.Mapping{{Tables: []mapping.Table{{Name: "too_wide", PrimaryKey: []string{"doc_id"}, Columns: columns}}}})
	require.NoError(t, err)
	eachEngine(t, func(t *testing.T, db *database) {
		p, err := db.catchUp(t, source.FromSlice(documents(`{"_id":"a"}`)), file, dlq.NewMemory())
		require.ErrorContains(t, err, "too_wide")
		require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))
		require.Zero(t, p.Status().Counts.Retries)
	})
}

func TestEachFormGetsATableBesideThatOfAllRecords(t *testing.T) {
	sample := documents(
		`{"_id":"p1","type":"person","name":"A","reported_date":1772400000000}`,
		`{"_id":"r1","type":"data_record","form":"pregnancy","reported_date":1772400000000,"fields":{"weeks":"12"}}`,
		`{"_id":"r2","type":"data_record","form":"delivery","reported_date":1772486400000,"fields":{"place":"home"}}`)
	runCase(t, sample, nil, func(t *testing.T, c loadedCase) {
		require.Equal(t, []string{"p1"}, c.ids(c.tableWith("$.name")))
		require.Equal(t, []string{"r1"}, c.ids(c.tableWith("$.fields.weeks")))
		require.Equal(t, []string{"r2"}, c.ids(c.tableWith("$.fields.place")))
		records := c.tableWith("$.form")
		require.Equal(t, map[string]string{"r1": "1772400000000", "r2": "1772486400000"}, c.cells(records, "reported_date"))
		require.Equal(t, map[string]string{"r1": "2026-03-01T21:20:00Z", "r2": "2026-03-02T21:20:00Z"},
			c.instants(records, records.columnFor("$.reported_date", "from_epoch")))
	})
}
