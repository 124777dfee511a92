package mapping_test

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/process/mapping"
	"github.com/couchflow/couchflow/source"
)

// kindTables returns the names of the tables that have no parent.
func kindTables(mappings []mapping.Mapping) string {
	var names []string
	for _, m := range mappings {
		names = append(names, m.Tables[0].Name)
	}
	return strings.Join(names, " ")
}

func TestOrdinaryDatabasesGetATableForEachKind(t *testing.T) {
	var prefixed []string
	for i := range 10 {
		prefixed = append(prefixed, fmt.Sprintf(`{"_id":"tag:%d","name":"n"}`, i), fmt.Sprintf(`{"_id":"topic:%d","name":"n"}`, i),
			fmt.Sprintf(`{"_id":"post:%d","title":"t","body":"b"}`, i))
	}
	for _, tt := range []struct {
		name   string
		docs   []string
		tables string
	}{
		{"one document of each of many kinds", numbered(12, func(i int) string {
			return fmt.Sprintf(`"type":"%c","name":"n","%[1]c_code":1`, 'a'+i)
		}), "a b c d e f g h i j k l other_documents"},
		{"kinds that differ only in optional fields", numbered(120, func(i int) string {
			kind := []string{"customer", "supplier"}[i%2]
			if i%3 > 0 {
				return fmt.Sprintf(`"type":%q,"name":"n"`, kind)
			}
			return fmt.Sprintf(`"type":%q,"name":"n","%s_since":1`, kind, kind)
		}), "customer supplier other_documents"},
		{"a common kind whose shape changed with its version", numbered(200, func(i int) string {
			shape := []string{`"type":"sale","sum":1,"who":"w","at":1`, `"type":"sale","total":1,"buyer":"w","time":1`}[i%2]
			if i < 10 {
				shape = `"type":"person","name":"n","email":"e"`
			}
			return fmt.Sprintf(`"version":%d,%s`, i%2, shape)
		}), "person sale other_documents"},
		{"one kind whose shape changed with its version", numbered(20, func(i int) string {
			return `"type":"sale",` + []string{`"version":1,"sum":1,"who":"w"`, `"version":2,"total":1,"buyer":"w"`}[i%2]
		}), "sale other_documents"},
		{"two prefixes of three that look alike", prefixed, "post tag topic other_documents"},
	} {
		t.Run(tt.name, func(t *testing.T) {
			mappings, _ := inferred(t, tt.docs...)
			require.Equal(t, tt.tables, kindTables(mappings))
		})
	}
}

func TestKindsSurviveASampleThatFavorsRareShapes(t *testing.T) {
	docs := numbered(2000, func(i int) string {
		if i%10 > 0 {
			return []string{`"type":"sale","total":1`, `"type":"person","name":"n"`}[i%2]
		}
		return fmt.Sprintf(`%q:1`, word(i))
	})
	samples := sampleOf(t, source.FromSlice(rawDocs(docs...)), mapping.SampleOptions{MaxDocs: 100})
	mappings, err := mapping.Infer(samples.Docs, mapping.InferOptions{})
	require.NoError(t, err)
	require.Equal(t, "person sale other_documents", kindTables(mappings))
}

func TestRareShapesDoNotOutvoteTheUsualType(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 0))
	docs := numbered(2000, func(i int) string {
		if i%10 > 0 {
			return `"n":1`
		}
		return `"n":"text",` + joined(5, func(int) string { return fmt.Sprintf(`%q:1`, word(random.IntN(12))) })
	})
	samples := sampleOf(t, source.FromSlice(rawDocs(docs...)), mapping.SampleOptions{MaxDocs: 200})
	mappings, err := mapping.Infer(samples.Docs, mapping.InferOptions{})
	require.NoError(t, err)
	require.Contains(t, columns(mappings[0].Tables[0]), "n integer")
}

func TestAnArrayOfAFormHasColumns(t *testing.T) {
	mappings, _ := inferred(t, formDocs[1], `{"_id":"r","type":"data_record","form":"delivery","fields":{"babies":[{"weight":3,"checks":["eyes"]}]}}`)
	tables := mappings[0].Tables
	require.Len(t, tables, 5)
	require.Equal(t, "data_record_delivery_babies", tables[3].Name)
	require.Equal(t, "doc_id, position integer, weight integer, extra", columns(tables[3]))
	require.Contains(t, columns(tables[4]), "value")
}
