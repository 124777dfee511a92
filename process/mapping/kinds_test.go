package mapping_test

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/process/mapping"
)

var formDocs = []string{
	`{"_id":"p1","type":"person","name":"A","reported_date":1772400000000}`,
	`{"_id":"r1","type":"data_record","form":"pregnancy","reported_date":1772400000000,"fields":{"weeks":"12"}}`,
	`{"_id":"r2","type":"data_record","form":"delivery","reported_date":1772486400000,"fields":{"place":"home"}}`,
}

func TestEachFormHasATableUnderItsKind(t *testing.T) {
	mappings, set := inferred(t, formDocs...)
	require.Equal(t, []string{"data_record", "person", "other_documents", "data_record_delivery", "data_record_pregnancy"}, set.Tables())
	require.Equal(t, "doc_id, weeks, extra", columns(mappings[0].Tables[2]))
	require.Equal(t, []string{
		`data_record ["r" "1-a" "pregnancy" 1772400000000 "2026-03-01T21:20:00Z" "data_record" null]`,
		`data_record_pregnancy ["r" "12" {"twins":true}]`,
	}, rows(t, set, `{"_id":"r","type":"data_record","form":"pregnancy","reported_date":1772400000000,"fields":{"weeks":"12","twins":true}}`))
	require.Equal(t, []string{`data_record ["r" "1-a" "new" null null "data_record" {"fields":{"a":1}}]`},
		rows(t, set, `{"_id":"r","type":"data_record","form":"new","fields":{"a":1}}`))
}

func TestInferFindsKindsByShape(t *testing.T) {
	shapes := []string{`"title":"t","pages":3`, `"artist":"a","tracks":9`, `"director":"d","minutes":90`}
	media := []string{"book", "album", "film"}
	withIDs := func(id func(i int) string, body func(i int) string) (docs []string) {
		for i := range 30 {
			docs = append(docs, fmt.Sprintf(`{"_id":"%s%d",%s}`, id(i), i, body(i)))
		}
		return docs
	}
	for _, tt := range []struct {
		name          string
		docs          []string
		field, tables string
	}{
		{"any name will do", numbered(30, func(i int) string {
			return fmt.Sprintf(`"type":%q,"medium":%q,%s`, word(i%2), media[i%3], shapes[i%3])
		}), "medium", "album book film other_documents"},
		{"a usual name breaks a tie", numbered(30, func(i int) string {
			return fmt.Sprintf(`"a":%q,"kind":%q,%s`, word(i%3), media[i%3], shapes[i%3])
		}), "kind", "album book film other_documents"},
		{"a nested field", numbered(30, func(i int) string {
			return fmt.Sprintf(`"meta":{"is":%q},%s`, media[i%3], shapes[i%3])
		}), "meta.is", "album book film other_documents"},
		{"a code", numbered(30, func(i int) string { return fmt.Sprintf(`"t":%d,%s`, i%2, shapes[i%2]) }), "t", "t_0 t_1 other_documents"},
		{"shapes that differ only inside", numbered(30, func(i int) string {
			return fmt.Sprintf(`"medium":%q,"data":{%s}`, media[i%3], shapes[i%3])
		}), "medium", "album book film other_documents"},
		{"a kind with one document", numbered(200, func(i int) string {
			return fmt.Sprintf(`"type":%q,%q:1,%s`, media[i/199], word(i%3), shapes[i/199])
		}), "type", "album book other_documents"},
		{"a status is no kind", numbered(30, func(i int) string {
			return fmt.Sprintf(`"status":%q,"who":"w","total":1,"note":"n","city":"c",%q:1`, word(i%3), "since_"+word(i%3))
		}), "", "docs"},
		{"nor is a status that is called type", numbered(30, func(i int) string { return fmt.Sprintf(`"type":%q,"total":1`, word(i%3)) }), "", "docs"},
		{"nor is a status that divides the kinds", numbered(60, func(i int) string {
			return fmt.Sprintf(`"medium":%q,"step":%q,%q:1,"x":1,"y":1,%s`, media[i%2], word(i%4), "since_"+word(i%4), shapes[i%2])
		}), "medium", "album book other_documents"},
		{"a nearly unique field is no kind", numbered(30, func(i int) string { return fmt.Sprintf(`"name":%q,%s`, word(i%27), shapes[i%3]) }), "", "docs"},
		{"nor is a name in two documents", numbered(2, func(i int) string { return fmt.Sprintf(`"name":%q,%s`, word(i), shapes[i]) }), "", "docs"},
		{"an id or a URL is no kind", numbered(30, func(i int) string {
			return fmt.Sprintf(`"owner":"9f3a7c1e5b%d","site":"https://%s.example/",%s`, i%3, word(i%3), shapes[i%3])
		}), "", "docs"},
		{"nor is a field of an embedded record", numbered(30, func(i int) string {
			others := joined(12, func(j int) string { return fmt.Sprintf("%q:1", word(j)) })
			return fmt.Sprintf(`"owner":{"login":%q,%s},%s`, word(i%3), others, shapes[i%3])
		}), "", "docs"},
		{"prefixes of different shapes", withIDs(func(i int) string { return media[i%3] + "::" }, func(i int) string { return shapes[i%3] }),
			"", "album book film other_documents"},
		{"partitions of one shape", withIDs(func(i int) string { return word(i%3) + ":" }, func(int) string { return shapes[0] }), "", "docs"},
		{"partitions that each hold every kind", withIDs(func(i int) string { return word(i%2) + ":" }, func(i int) string {
			return fmt.Sprintf(`"medium":%q,%s`, media[i%3], shapes[i%3])
		}), "medium", "album book film other_documents"},
		{"forms at the top of their documents", numbered(60, func(i int) string {
			if i < 3 {
				return `"is":"person","name":"n"`
			}
			return fmt.Sprintf(`"is":"item","medium":%q,"price":1,%s`, media[i%3], shapes[i%3])
		}), "is", "item person other_documents item_album item_book item_film"},
		{"forms in a sample of one kind", formDocs[1:], "type", "data_record other_documents data_record_delivery data_record_pregnancy"},
	} {
		t.Run(tt.name, func(t *testing.T) {
			mappings, set := inferred(t, tt.docs...)
			require.Equal(t, tt.tables, strings.Join(set.Tables(), " "))
			require.Equal(t, tt.field, mappings[0].Match.Field)
		})
	}
}

func TestKindsAndFormsAreFoundInNoisyData(t *testing.T) {
	mappings, _ := inferred(t, mixedDocs(rand.New(rand.NewPCG(1, 0)), 300)...)
	require.Len(t, mappings, 5)
	require.Equal(t, mapping.Match{Field: "sort", Value: "report"}, mappings[0].Match)
	forms := 0
	for _, m := range mappings {
		for _, table := range m.Tables {
			if table.Match.Value != nil {
				require.Equal(t, "sheet", table.Match.Field)
				forms++
			}
		}
	}
	require.Equal(t, 8, forms)
}

func TestTheUserCanNameTheKindField(t *testing.T) {
	samples := rawDocs(`{"_id":"1","type":"a","form":"visit","meta":{"kind":"note"},"a.b":"dotted","$odd":"odd"}`)
	for field, want := range map[string]string{"form": "visit", "meta.kind": "note", "$.meta.kind": "note", "a.b": "dotted", "$odd": "odd"} {
		mappings, err := mapping.Infer(samples, mapping.InferOptions{KindField: field})
		require.NoError(t, err)
		require.Regexp(t, "^"+want+" ", rows(t, reloaded(t, mappings), string(samples[0]))[0])
	}
	for field, want := range map[string]string{"missing": "in missing, and have 0", "a[": "the kind field"} {
		_, err := mapping.Infer(samples, mapping.InferOptions{KindField: field})
		require.ErrorContains(t, err, want)
	}
}
