package mapping_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/process/mapping"
)

func TestExtendTakesNoHiddenFieldForTheForm(t *testing.T) {
	docs := numbered(30, func(i int) string {
		return fmt.Sprintf(`"type":"order","illness":"secret_%s",%s`, word(i%2), []string{`"a":1,"b":1,"c":1`, `"x":1,"y":1,"z":1`}[i%2])
	})
	after, _ := extended(t, ordersWith(mapping.Column{Name: "rest", Path: "$", Overflow: true, Except: []string{"$.illness"}}), docs...)
	require.NotContains(t, marshaled(t, after), "secret")
}

func TestExtendHidesWhatAnotherFormHides(t *testing.T) {
	const doc = `{"_id":"1","type":"order","form":"b","fields":{"ssn":"SECRET","note":"SHOWN"}}`
	form := mapping.Table{
		Name: "form_a", Parent: "orders", Match: mapping.Match{Field: "form", Value: "a"}, PrimaryKey: []string{"id"}, ForeignKey: []string{"id"},
		Columns: []mapping.Column{{Name: "ssn", Path: "$.fields.ssn", Transform: "sha256()"}, {Name: "rest", Path: "$.fields", Overflow: true}},
	}
	for _, before := range [][]mapping.Mapping{ordersWith(), ordersWith(mapping.Column{Name: "rest", Path: "$", Overflow: true})} {
		before[0].Tables = append(before[0].Tables, form)
		_, set := extended(t, before, doc)
		stored := strings.Join(rows(t, set, doc), " ")
		require.Contains(t, stored, "SHOWN")
		require.NotContains(t, stored, "SECRET")
	}
}

func TestANewKindHidesWhatAnyMappingHidesIfTheCatchAllStoredOnlyAPart(t *testing.T) {
	const doc = `{"_id":"1","type":"new","password":"SECRET","note":"SHOWN"}`
	catchAll := ordersWith()[0]
	catchAll.Match, catchAll.Tables[0].Name = mapping.Match{}, "others"
	_, set := extended(t, append(ordersWith(mapping.Column{Name: "rest", Path: "$", Overflow: true, Except: []string{"$.password"}}), catchAll), doc)
	stored := strings.Join(rows(t, set, doc), " ")
	require.Contains(t, stored, "SHOWN")
	require.NotContains(t, stored, "SECRET")
}
