package mapping_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/process/mapping"
)

// extended returns the extension of some mappings, after checking what Extend promises for all of them.
func extended(t *testing.T, before []mapping.Mapping, docs ...string) ([]mapping.Mapping, *mapping.Set) {
	t.Helper()
	original := marshaled(t, before)
	after, err := mapping.Extend(before, rawDocs(docs...))
	require.NoError(t, err)
	require.Equal(t, original, marshaled(t, before), "the argument is not modified")

	rest := after
	for _, old := range before {
		i := slices.IndexFunc(rest, func(m mapping.Mapping) bool { return fmt.Sprint(m.Match) == fmt.Sprint(old.Match) })
		require.GreaterOrEqual(t, i, 0, "the mappings keep their order")
		for j, table := range old.Tables {
			kept := rest[i].Tables[j]
			kept.Columns = kept.Columns[:len(table.Columns)]
			require.Equal(t, table, kept)
		}
		rest = rest[i+1:]
	}
	again, err := mapping.Extend(after, rawDocs(docs...))
	require.NoError(t, err)
	require.Equal(t, marshaled(t, after), marshaled(t, again), "a second call adds nothing")
	return after, reloaded(t, after)
}

// ordersWith returns a mapping of orders, as a person might write it, with more columns.
func ordersWith(more ...mapping.Column) []mapping.Mapping {
	return []mapping.Mapping{{Match: mapping.Match{Field: "type", Value: "order"}, Tables: []mapping.Table{{
		Name: "orders", PrimaryKey: []string{"id"},
		Columns: append([]mapping.Column{{Name: "id", Path: "$._id"}, {Name: "type", Path: "$.type"}}, more...),
	}}}}
}

func TestExtendAddsColumnsTablesFormsAndKinds(t *testing.T) {
	before, _ := inferred(t, append(formDocs, `{"_id":"p2","type":"person","address":{"town":"T"},"items":[{"sku":"s"}]}`)...)
	later := []string{
		`{"_id":"1","type":"person","address":"4 Mill Lane","phone":"555","items":[{"sku":"s","lots":[1]}]}`,
		`{"_id":"2","type":"data_record","form":"pregnancy","fields":{"twins":true}}`,
		`{"_id":"3","type":"data_record","form":"referral","by":"B","fields":{"to":"clinic"}}`,
		`{"_id":"4","type":"clinic","beds":4}`,
		`{"_id":"5","note":"no kind"}`,
	}
	after, set := extended(t, before, later...)
	require.Equal(t, []string{"data_record", "person", "clinic", "other_documents",
		"data_record_delivery", "data_record_pregnancy", "data_record_referral", "person_items", "person_items_lots"}, set.Tables())
	require.Equal(t, "doc_id, weeks, extra, twins boolean", columns(after[0].Tables[2]))
	for _, doc := range later {
		require.NotContains(t, strings.Join(rows(t, set, doc), " "), "{", "nothing is left for an overflow column")
	}
}

func TestExtendKeepsItsPromisesOnMixedDocuments(t *testing.T) {
	for seed := range uint64(8) {
		random := rand.New(rand.NewPCG(seed, 1))
		mappings, _ := inferred(t, mixedDocs(random, 1+random.IntN(8))...)
		extended(t, mappings, mixedDocs(random, 1+random.IntN(30))...)
	}
}

func TestExtendExposesNothingThatIsHidden(t *testing.T) {
	const members = `"password":"SECRET","email":"SECRET","first":"A","last":"SECRET","login":{"name":"n","key":"SECRET"},` +
		`"cards":[{"brand":"b","number":"SECRET"}],"keys":{"2026-01-01":{"pin":"SECRET"}},"a":{"b":{"c":{"d":{"e":"SECRET"}}}},"shown":"SHOWN"`
	hiding := []mapping.Column{
		{Name: "email_hash", Path: "$.email", Transform: "sha256()"},
		{Name: "name_hash", Path: "$.first", Transform: "concat(,$.last).sha256()"},
		{Name: "rest", Path: "$", Overflow: true, Except: []string{"$.password", "$.login.key", "$.cards[*].number", "$.keys.*.pin", "$.a.b.c.d.e"}},
	}
	docs := []string{
		`{"_id":"1","type":"order",` + members + `}`,
		`{"_id":"2","type":"new",` + members + `}`,
		`{"_id":"3","type":"order","form":"a","fields":{"x":1},` + members + `}`,
		`{"_id":"4","type":"order","form":"b","other":1,` + members + `}`,
	}
	catchAll := ordersWith(hiding...)[0]
	catchAll.Match, catchAll.Tables[0].Name = mapping.Match{}, "others"
	for _, before := range [][]mapping.Mapping{ordersWith(hiding...), append(ordersWith(hiding...), catchAll)} {
		after, set := extended(t, before, docs...)
		require.Equal(t, "new", after[1].Match.Value)
		require.Contains(t, columns(after[0].Tables[0]), "login_name")
		require.Contains(t, set.Tables(), "orders_cards")
		for _, doc := range docs {
			stored := strings.Join(rows(t, set, doc), " ")
			require.Contains(t, stored, "SHOWN")
			require.NotContains(t, stored, "SECRET")
		}
	}
}

func TestExtendHidesAFieldOfOneMemberOfAnObject(t *testing.T) {
	before := ordersWith(mapping.Column{Name: "rest", Path: "$", Overflow: true, Except: []string{"$.parties.buyer.phone"}})
	before[0].Tables = append(before[0].Tables, mapping.Table{
		Name: "parties", Parent: "orders", SourceArray: "$.parties", ForeignKey: []string{"id"}, Columns: []mapping.Column{{Name: "role", Path: "$._key"}},
	})
	after, _ := extended(t, before, `{"_id":"1","type":"order","parties":{"buyer":{"city":"c","phone":"1"}}}`)
	require.Equal(t, "role, city", columns(after[0].Tables[1]))
}

func TestExtendStoresIDsAndOriginsAsTheMappingDoes(t *testing.T) {
	before := ordersWith(mapping.Column{Name: "db", Path: "$._origin"})
	before[0].Tables[0].Columns[0].Transform = "sha256()"
	before[0].Tables[0].PrimaryKey = []string{"id", "db"}
	docs := []string{`{"_id":"SECRET","type":"order","items":[{"tags":["a"]}]}`, `{"_id":"SECRET","type":"refund","items":[1]}`}
	after, set := extended(t, before, docs...)
	require.Equal(t, []string{"origin", "doc_id"}, after[1].Tables[0].PrimaryKey)
	require.Len(t, set.Tables(), 5)
	for _, doc := range docs {
		require.NotContains(t, strings.Join(rows(t, set, doc), " "), "SECRET")
	}
}

func TestExtendRejectsNoSampleInATableWithoutOverflow(t *testing.T) {
	docs := numbered(5, func(i int) string {
		if i == 0 {
			return `"type":"order","n":"many","day":"","items":"none","id":"x"`
		}
		return `"type":"order","n":1,"day":"2026-01-02","items":[1]`
	})
	after, set := extended(t, ordersWith(), docs...)
	require.Regexp(t, `^id, type, day, id_\w+, items json, n json$`, columns(after[0].Tables[0]))
	require.Len(t, rows(t, set, docs[0]), 1)
}

func TestExtendFollowsHandWrittenTables(t *testing.T) {
	before := ordersWith(mapping.Column{Name: "number", Path: "$.no"}, mapping.Column{Name: "meta", Path: "$.meta", Type: "json"})
	before[0].Tables[0].PrimaryKey = []string{"number"}
	before[0].Tables = append(before[0].Tables,
		mapping.Table{Name: "log", History: true},
		mapping.Table{Name: "lines", Parent: "orders", SourceArray: "$.items[*]", Columns: []mapping.Column{
			{Name: "id", Path: "$._id"}, {Name: "code", Path: "$.sku"}, {Name: "currency", Path: "$._parent.currency"},
		}})
	const doc = `{"_id":"1","type":"order","no":"A1","meta":{"a":1},"currency":"EUR","total":1,"items":[{"sku":"s","lots":[1]}],"tags":["t"]}`
	after, set := extended(t, before, doc)
	require.Equal(t, "id, type, number, meta json, total integer", columns(after[0].Tables[0]))
	require.Empty(t, after[0].Tables[1].Columns)
	require.Equal(t, "id, code, currency, lots json", columns(after[0].Tables[2]), "a table with no key has no children")
	require.Contains(t, rows(t, set, doc), `orders_tags ["1" 0 "t" null "A1"]`)
}

func TestExtendSharesTheColumnsOfASharedTable(t *testing.T) {
	before := append(ordersWith(), ordersWith()...)
	before[1].Match.Value = "refund"
	after, _ := extended(t, before, `{"_id":"1","type":"order","total":1,"n":1}`, `{"_id":"2","type":"refund","total":2,"n":"x"}`)
	require.Equal(t, "id, type, n integer, total integer", columns(after[0].Tables[0]))
	require.Regexp(t, `^id, type, n_\w+, total integer$`, columns(after[1].Tables[0]))
}

func TestExtendAddsKindsToAnEarlierInferredMapping(t *testing.T) {
	root := func(name string, more ...mapping.Column) []mapping.Table {
		return []mapping.Table{{Name: name, PrimaryKey: []string{"doc_id"}, Columns: append([]mapping.Column{{Name: "doc_id", Path: "$._id"}}, more...)}}
	}
	before := []mapping.Mapping{
		{Match: mapping.Match{IDPrefix: "user::"}, Tables: root("user")},
		{Tables: root("other_documents", mapping.Column{Name: "doc", Path: "$", Type: "json"})},
	}
	after, set := extended(t, before, `{"_id":"user::1","name":"n"}`, `{"_id":"post_1","a":1}`, `{"_id":"post_tag:1","b":1}`, `{"_id":"7","c":1}`)
	require.Equal(t, []string{"user", "post_tag", "post", "other_documents"}, set.Tables())
	require.Equal(t, "doc_id, name", columns(after[0].Tables[0]))
	require.Equal(t, before[1], after[3])
}

func TestExtendNeedsValidMappingsOfTables(t *testing.T) {
	_, err := mapping.Extend([]mapping.Mapping{{Fields: []mapping.Column{{Name: "a", Path: "$.a"}}}}, nil)
	require.ErrorContains(t, err, "JSON output")

	own := ordersWith(mapping.Column{Name: "a", Path: "$.a", Transform: "mask()"})
	samples := rawDocs(`{"_id":"1","type":"order","a":1,"b":2}`)
	_, err = mapping.Extend(own, samples)
	require.ErrorContains(t, err, `"mask" is unknown`)
	after, err := mapping.Extend(own, samples, mapping.WithFunc("mask", func(any, ...any) (any, error) { return "x", nil }))
	require.NoError(t, err)
	require.Equal(t, "id, type, a mask(), b integer", columns(after[0].Tables[0]))
}

// awkwardValue returns JSON whose names collide with those of key columns, special paths and each other.
func awkwardValue(random *rand.Rand, depth int) string {
	names := []string{"type", "form", "fields", "position", "parent_position", "doc_id", "extra", "value", "_key", "_parent", "_id", "ts", "ts_utc",
		"", "*", "a.b", "a(b)", "it's\\", " ", "\n", "Type", "é", "e"}
	scalars := []string{`null`, `1`, `"a"`, `"A"`, `"1"`, `""`, `true`, `1772400000`, `"2026-03-01T10:00:00+01:00"`, `"$"`, `-0`}
	switch choice := random.IntN(5); {
	case depth == 0 || choice == 0 && depth < 6:
		return "{" + joined(1+random.IntN(4), func(int) string {
			return fmt.Sprintf("%q:%s", names[random.IntN(1+random.IntN(len(names)))], awkwardValue(random, depth+1))
		}) + "}"
	case choice == 1 && depth < 6:
		return "[" + joined(random.IntN(3), func(int) string { return awkwardValue(random, depth+1) }) + "]"
	}
	return scalars[random.IntN(len(scalars))]
}

func TestAwkwardDocumentsGiveValidMappingsThatRejectNone(t *testing.T) {
	for seed := range uint64(60) {
		random := rand.New(rand.NewPCG(seed, 2))
		var docs []string
		for i := range 2 + random.IntN(12) {
			docs = append(docs, strings.TrimSuffix(awkwardValue(random, 0), "}")+fmt.Sprintf(`,"_id":"%d"}`, i))
		}
		mappings, _ := inferred(t, docs[:len(docs)/2]...)
		_, set := extended(t, mappings, docs[len(docs)/2:]...)
		for _, doc := range docs {
			_, err := set.Rows(couchflow.Change{ID: "id", Doc: []byte(doc)})
			require.NoError(t, err, "seed %d", seed)
		}
	}
}

func TestExtendDividesAnExistingKindOnlyByAUsualName(t *testing.T) {
	for field, tables := range map[string]string{"village": "person other_documents", "form": "person other_documents person_south"} {
		old := numbered(20, func(int) string { return fmt.Sprintf(`"type":"person",%q:"north","x":1`, field) })
		later := numbered(20, func(int) string { return fmt.Sprintf(`"type":"person",%q:"south","a":1,"b":1,"c":1`, field) })
		before, _ := inferred(t, old...)
		_, set := extended(t, before, slices.Concat(old, later)...)
		require.Equal(t, tables, strings.Join(set.Tables(), " "))
	}
}

func TestExtendAddsNoColumnForABlankInPlaceOfAnObject(t *testing.T) {
	before, _ := inferred(t, `{"_id":"1","place":{"town":"T"}}`)
	after, _ := extended(t, before, `{"_id":"2","place":""}`)
	require.Equal(t, before, after)
}
