package mapping_test

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/process/mapping"
)

func rawDocs(docs ...string) (samples []json.RawMessage) {
	for _, doc := range docs {
		samples = append(samples, json.RawMessage(doc))
	}
	return samples
}

func marshaled(t *testing.T, mappings []mapping.Mapping) string {
	t.Helper()
	file, err := mapping.Marshal(mappings)
	require.NoError(t, err)
	return string(file)
}

// reloaded goes through the file, as a user does.
func reloaded(t *testing.T, mappings []mapping.Mapping) *mapping.Set {
	t.Helper()
	file := marshaled(t, mappings)
	set, err := mapping.Parse("inferred.json", []byte(file))
	require.NoError(t, err, file)
	return set
}

// inferred also checks that Extend finds nothing to add for the same documents.
func inferred(t *testing.T, docs ...string) ([]mapping.Mapping, *mapping.Set) {
	t.Helper()
	mappings, err := mapping.Infer(rawDocs(docs...), mapping.InferOptions{})
	require.NoError(t, err)
	again, err := mapping.Extend(mappings, rawDocs(docs...))
	require.NoError(t, err)
	require.Equal(t, marshaled(t, mappings), marshaled(t, again))
	return mappings, reloaded(t, mappings)
}

func columns(table mapping.Table) string {
	var texts []string
	for _, c := range table.Columns {
		texts = append(texts, strings.TrimSpace(c.Name+" "+c.Type+c.Transform))
	}
	return strings.Join(texts, ", ")
}

// numbered returns count documents, each with an id and the members that body gives.
func numbered(count int, body func(i int) string) (docs []string) {
	for i := range count {
		docs = append(docs, fmt.Sprintf(`{"_id":"%d",%s}`, i, body(i)))
	}
	return docs
}

// word returns a different word of letters for each number.
func word(n int) string {
	return "u" + strings.Map(func(digit rune) rune { return digit - '0' + 'a' }, fmt.Sprint(n))
}

func joined(count int, member func(i int) string) string {
	var members []string
	for i := range count {
		members = append(members, member(i))
	}
	return strings.Join(members, ",")
}

func TestInferFindsColumnsAndChildren(t *testing.T) {
	const order = `{"_id":"1","type":"salesOrder","paid":true,"shipTo":{"city":"Oslo"},"it's":1,"_attachments":{"a":{"length":1}},` +
		`"items":[{"_key":"k","tags":["a","b"]}],"grid":[[1]],"a":{"b":{"c":{"d":{"e":1}}}}}`
	mappings, set := inferred(t, order, `{"_id":"3","type":"person","name":"Ann"}`)
	require.Equal(t, []string{"person", "sales_order", "other_documents", "sales_order_items", "sales_order_items_tags"}, set.Tables())
	require.Equal(t, "doc_id, doc_rev, attachments json, a_b_c_d json, grid json, it_s integer, paid boolean, ship_to_city, type, extra", columns(mappings[1].Tables[0]))
	require.Equal(t, []string{
		`sales_order_items ["1" 0 "k" null]`, `sales_order_items_tags ["1" 0 0 "a" null]`, `sales_order_items_tags ["1" 0 1 "b" null]`,
	}, rows(t, set, order)[1:])
}

func TestInferChoosesTypes(t *testing.T) {
	const ms = "1772400000000"
	for _, tt := range []struct{ name, field, values, want string }{
		{"whole numbers", "n", `1|2|null`, "n integer"},
		{"one fraction makes a decimal", "n", `1|2|3|4|5.5`, "n decimal"},
		{"a large exponent makes a float", "n", `1e200`, "n float"},
		{"a number that no column holds stays JSON", "n", strings.Repeat("1234567890", 4), "n json"},
		{"text that looks like a number stays text", "n", `"12"|"007"`, "n"},
		{"blanks do not count against a number", "n", `""|" "|3`, "n integer"},
		{"blanks do not count against a date", "born", `""|""|"2000-02-01"`, "born date"},
		{"blanks alone are text", "n", `""`, "n"},
		{"a clear majority decides", "n", `1|2|3|"many"`, "n integer"},
		{"a clear majority of objects has columns", "n", `{"a":1}|{"a":2}|{"a":3}|"none"`, "n_a integer"},
		{"an even mix stays JSON", "n", `1|"1"`, "n json"},
		{"a field that is always null or empty has no column", "n", `null|[]`, ""},
		{"a zoned time has its offset", "seen", `"2026-03-01T22:30:00-05:00"|""`, "seen timestamp, seen_offset utc_offset()"},
		{"a local time stays text", "seen", `"2026-03-01T22:30:00"`, "seen"},
		{"nanoseconds stay in text", "seen", `"2026-03-01T22:30:00.123456789Z"`, `seen, seen_utc to_iso8601(,6,"2006-01-02T15:04:05Z07:00")`},
		{"seconds", "createdAt", `1772400000|0`, `created_at integer, created_at_utc from_epoch(,"s",50)`},
		{"milliseconds", "reported_date", ms, `reported_date integer, reported_date_utc from_epoch(,"ms",50)`},
		{"microseconds", "ts", ms + "000", `ts integer, ts_utc from_epoch(,"us",50)`},
		{"fractions of seconds", "mtime", `1772400000.1234567`, `mtime decimal, mtime_utc from_epoch(,"s",50).to_iso8601(,6)`},
		{"the range alone makes no time", "phone", `1772400000`, "phone integer"},
		{"the name alone makes no time", "load_time", `250`, "load_time integer"},
		{"an id is no time", "created_by", `1772400000`, "created_by integer"},
	} {
		t.Run(tt.name, func(t *testing.T) {
			values := strings.Split(tt.values, "|")
			docs := numbered(len(values), func(i int) string { return fmt.Sprintf("%q:%s", tt.field, values[i]) })
			mappings, set := inferred(t, docs...)
			require.Equal(t, strings.Replace("doc_id, doc_rev, "+tt.want+", extra", ", ,", ",", 1), columns(mappings[0].Tables[0]))
			for _, doc := range docs {
				require.Len(t, rows(t, set, doc), 1)
			}
		})
	}
}

func TestALaterKindLandsInATable(t *testing.T) {
	_, set := inferred(t, `{"_id":"1","type":"visit","n":1}`)
	require.Equal(t, []string{`visit ["2" "1-a" null "visit" {"n":"x","late":true}]`}, rows(t, set, `{"_id":"2","type":"visit","n":"x","late":true}`))
	for _, members := range []string{`"type":"new"`, `"n":1`, `"type":7`, `"type":{"name":"visit"}`, `"type":["visit"]`} {
		require.Equal(t, []string{`other_documents ["2" "1-a" {` + members + `}]`}, rows(t, set, `{"_id":"2",`+members+`}`))
	}
}

func TestInferKeepsKeysThatAreDataOutOfTheColumns(t *testing.T) {
	for _, tt := range []struct {
		name string
		docs int
		body func(i int) string
		want string
	}{
		{"dates in one document", 1, func(int) string { return `"sales":{"2026-01-01":1,"2026-01-02":2}` }, "sales json, "},
		{"ids at the top", 2, func(i int) string {
			return `"n":1,` + joined(3000, func(j int) string { return fmt.Sprintf(`"%08d-4b1c-9e7f":[{"a":1}]`, i*3000+j) })
		}, "n integer, "},
		{"a short id in hex", 1, func(int) string { return `"seen":{"afef1628ff67d943":1}` }, "seen json, "},
		{"addresses", 1, func(int) string { return `"roles":{"ann@example.com":"admin"}` }, "roles json, "},
		{"a few users in many documents", 200, func(i int) string { return fmt.Sprintf(`"votes":{%q:1}`, word(i%15)) }, "votes json, "},
		{"users in a few documents", 3, func(i int) string { return fmt.Sprintf(`"votes":{%q:1,%q:2}`, word(i), word(i+10)) }, "votes json, "},
		{"users at the top", 3000, func(i int) string { return fmt.Sprintf(`"n":1,%q:1,%q:1`, word(i), word(i+5000)) }, "n integer, "},
		{"users with records in one document", 1, func(int) string {
			return `"members":{` + joined(20, func(j int) string { return fmt.Sprintf(`%q:{"roles":["a"]}`, word(j)) }) + "}"
		}, "members json, "},
		{"users in one document", 1, func(int) string {
			return `"scores":{` + joined(500, func(j int) string { return fmt.Sprintf(`%q:1`, word(j)) }) + "}"
		}, "scores json, "},
		{"optional fields are no keys", 30, func(i int) string { return fmt.Sprintf(`"flags":{%q:true}`, word(i%2)) }, "flags_ua boolean, flags_ub boolean, "},
	} {
		t.Run(tt.name, func(t *testing.T) {
			mappings, set := inferred(t, numbered(tt.docs, tt.body)...)
			require.Equal(t, []string{"docs"}, set.Tables())
			require.Equal(t, "doc_id, doc_rev, "+tt.want+"extra", columns(mappings[0].Tables[0]))
		})
	}
}

func TestInferPrefersCommonFieldsWithinTheLimits(t *testing.T) {
	mappings, _ := inferred(t, numbered(4, func(i int) string {
		return `"zz":1,` + joined(min(i, 1)*300+1, func(j int) string { return fmt.Sprintf(`"f%d":"2026-03-01T22:30:00Z","list%[1]d":[1]`, j) })
	})...)
	tables := mappings[0].Tables
	require.Len(t, tables[0].Columns, 120)
	require.Contains(t, columns(tables[0]), "zz integer")
	require.Len(t, tables, 21)
}

// mixedDocs returns documents of several kinds and forms, with optional fields, mixed types and ids for keys.
func mixedDocs(random *rand.Rand, count int) []string {
	values := []string{`1`, `2.5`, `"text"`, `""`, `null`, `true`, `"2026-03-01"`, `"2026-03-01T10:00:00+01:00"`, `{"a":1,"B":{"c":[1]}}`, `[{"x":1,"y":["a"]},3]`}
	return numbered(count, func(i int) string {
		kind, form := random.IntN(6), random.IntN(8)
		field := func(group int) func(int) string {
			return func(j int) string {
				value := values[(group+j)%len(values)]
				if random.IntN(8) == 0 {
					value = values[random.IntN(len(values))]
				}
				return fmt.Sprintf(`"%s_%s":%s`, word(group), word(j), value)
			}
		}
		common := fmt.Sprintf(`"status":%q,"created":%d,"seen_by":{"%016x":1}`, word(random.IntN(3)), 1772400000+i, random.Uint64())
		if kind < 3 {
			return fmt.Sprintf(`"sort":"report",%s,"sheet":%q,"answers":{%s}`, common, word(form), joined(20+random.IntN(5), field(10+form)))
		}
		return fmt.Sprintf(`"sort":%q,%s,%s`, word(kind), common, joined(8+random.IntN(5), field(kind)))
	})
}

func TestTheOrderOfTheSampleDoesNotMatter(t *testing.T) {
	for seed := range uint64(12) {
		random := rand.New(rand.NewPCG(seed, 0))
		docs := mixedDocs(random, 1+random.IntN(60))
		mappings, _ := inferred(t, docs...)
		shuffled := slices.Clone(docs)
		random.Shuffle(len(shuffled), func(i, j int) { shuffled[i], shuffled[j] = shuffled[j], shuffled[i] })
		again, err := mapping.Infer(rawDocs(shuffled...), mapping.InferOptions{})
		require.NoError(t, err)
		require.Equal(t, marshaled(t, mappings), marshaled(t, again), "seed %d", seed)
	}
}

func TestInferNeedsADocument(t *testing.T) {
	tooDeep := strings.Repeat(`{"a":`, 300) + "1" + strings.Repeat("}", 300)
	for _, samples := range [][]json.RawMessage{nil, rawDocs("[]", "{", tooDeep, `{"_id":"a","_deleted":true}`)} {
		_, err := mapping.Infer(samples, mapping.InferOptions{})
		require.ErrorContains(t, err, "no document")
	}
}

func TestInferAvoidsThePrefixOfTheStateTables(t *testing.T) {
	mappings, set := inferred(t, `{"_id":"1","type":"couchflow_jobs","couchflow_id":1}`, `{"_id":"2","type":"couchflow","leases":[1]}`)
	for _, table := range set.Tables() {
		require.NotRegexp(t, "^couchflow_", table)
	}
	require.Equal(t, "doc_id, doc_rev, couchflow_id integer, type, extra", columns(mappings[0].Tables[0]), "columns may have the prefix")
}

func BenchmarkInfer(b *testing.B) {
	samples := rawDocs(mixedDocs(rand.New(rand.NewPCG(1, 0)), 10_000)...)
	b.ReportAllocs()
	for b.Loop() {
		_, err := mapping.Infer(samples, mapping.InferOptions{})
		require.NoError(b, err)
	}
}
