package mapping_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/expr"
	"github.com/couchflow/couchflow/internal/tables/rowmap"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/process/mapping"
)

const overflowColumn = `"extra": {"path": "$", "overflow": true}`

// rootWith returns a mapping whose table t has an id and the given columns, followed by further tables.
func rootWith(columns string, tables ...string) string {
	root := `{"name": "t", "primary_key": "id", "columns": {"id": "$._id", ` + columns + `}}`
	return `{"tables": [` + strings.Join(append([]string{root}, tables...), ",") + `]}`
}

// childWith returns a child c of the table t.
func childWith(settings, columns string) string {
	return `{"name": "c", "parent": "t", ` + settings + `, "columns": {"id": "$._id", ` + columns + `}}`
}

// outcome returns the rows of a document with the given members, without its id, and then its gaps after a bar.
func outcome(t *testing.T, set *mapping.Set, members string) string {
	t.Helper()
	doc := `{"_id":"a","_rev":"1-a",` + members + `}`
	change := testsql.Batch(doc).Changes[0]
	if _, err := set.Rows(change); err != nil {
		require.Equal(t, couchflow.ClassRejected, couchflow.ClassOf(err))
		return err.Error()
	}
	text := strings.ReplaceAll(strings.Join(rows(t, set, doc), " "), `"a" `, "")

	compiled := (*rowmap.Set)(set)
	m, scope, err := compiled.Match(&change)
	require.NoError(t, err)
	_, _, err = m.AppendRows(nil, scope, 1<<20, rowmap.DeclaredColumns)
	require.NoError(t, err)
	m.Gaps(scope, func(gap expr.Gap) {
		text += fmt.Sprintf(" | %s %s %s", set.Tables()[gap.Table], gap.Path, gap.Type)
		if gap.IsMisfit {
			text += " misfit"
		}
	})
	return text
}

func TestAColumnTakesOnlyWhatFitsBesideAnOverflow(t *testing.T) {
	for typeName, tt := range map[string]struct{ fit, misfit, blank []string }{
		"text":         {fit: []string{`"x"`, `""`, `"12"`}, misfit: []string{`12`, `true`, `{"n":1}`, `[1]`, `"\ud800"`}, blank: []string{`{}`, `[ ]`}},
		"text(2)":      {fit: []string{`"éé"`}, misfit: []string{`"abc"`}},
		"integer":      {fit: []string{`12`, `1.0`}, misfit: []string{`"12"`, `"007"`, `1.5`, `true`, `9223372036854775808`}, blank: []string{`""`, `" \t"`}},
		"decimal(4,2)": {fit: []string{`10.25`}, misfit: []string{`100`, `0.125`, `"1.5"`}, blank: []string{`""`}},
		"float":        {fit: []string{`0.1`}, misfit: []string{`9007199254740993`, `1e400`}},
		"boolean":      {fit: []string{`false`}, misfit: []string{`1`, `"true"`}, blank: []string{`""`}},
		"date":         {fit: []string{`"2026-03-01"`}, misfit: []string{`"2026-03-01T00:00:00Z"`, `"0000-00-00"`, `"2026-02-30"`, `20260301`}, blank: []string{`""`}},
		"json":         {fit: []string{`""`, `{"n":1e400}`, `[]`}},
		"timestamp": {
			fit:    []string{`"2026-03-01T10:15:00.123456Z"`, `"2026-03-01T10:15:00+00:00"`},
			misfit: []string{`"2026-03-01T10:15:00"`, `"2026-03-01"`, `"2026-03-01T10:15:00.1234567Z"`, `"0000-01-01T00:00:00Z"`, `1772400000`},
		},
	} {
		set := testsql.Mapping(t, rootWith(`"v": {"path": "$.v", "type": "`+typeName+`"}, `+overflowColumn))
		for _, value := range append(tt.fit, "null") {
			require.Equal(t, "t ["+value+" null]", outcome(t, set, `"v":`+value), typeName)
		}
		for _, value := range tt.misfit {
			got := outcome(t, set, `"v":`+value)
			require.True(t, strings.HasPrefix(got, `t [null {"v":`+value+`}] | t $.v `) && strings.HasSuffix(got, " misfit"), "%s: %s", typeName, got)
		}
		for _, value := range tt.blank {
			require.Equal(t, `t [null {"v":`+value+`}]`, outcome(t, set, `"v":`+value), typeName)
		}
	}
}

func TestWhatAnOverflowHolds(t *testing.T) {
	const (
		items    = `"source_array": "$.items"`
		hidden   = `"extra": {"path": "$", "overflow": true, "except": ["$.pin", "$.user.pin"]}`
		noHome   = "mapping: table t: the string at $.n does not fit, and no overflow column may hold that path"
		position = `"n": {"path": "$._key", "type": "integer"}, `
		integer  = `"n": {"path": "$.n", "type": "integer"}, `
		seen     = `"seen": {"path": "$.seen", "type": "timestamp"}, `
	)
	for name, tt := range map[string]struct {
		mapping string
		// outcomes has the result of outcome for the members of each document.
		outcomes map[string]string
	}{
		"nested fields": {rootWith(`"town": "$.address.town", "first": "$.list[0]", ` + overflowColumn), map[string]string{
			`"address":{"town":"N"}`:                 `t ["N" null null]`,
			`"address":null`:                         `t [null null null]`,
			`"address":{},"new":null`:                `t [null null {"address":{},"new":null}]`,
			`"address":{"town":"N","zip":{"a":1}}`:   `t ["N" null {"address":{"zip":{"a":1}}}] | t $.address.zip object`,
			`"address":"4 Mill Lane"`:                `t [null null {"address":"4 Mill Lane"}] | t $.address string`,
			`"address":[{"town":"N"}]`:               `t [null null {"address":[{"town":"N"}]}] | t $.address array`,
			`"list":["x","y"]`:                       `t [null "x" {"list":[null,"y"]}] | t $.list[*] string`,
			`"k":1,"k":2`:                            `t [null null {"k":2}] | t $.k number`,
			`"it's\u002e":1,"":true,"_key":1.10`:     `t [null null {"it's\u002e":1,"":true,"_key":1.10}] | t $['it\'s.'] number | t $[''] boolean | t $['_key'] number`,
			`"address":{"town":1},"address":{"t":2}`: `t [null null {"address":{"t":2}}] | t $.address.t number`,
		}},
		"what is left out on purpose": {rootWith(`"sum": {"path": "$.ssn", "transform": "concat(,$.salt).length()"}, ` + hidden), map[string]string{
			`"pin":1,"p\u0069n":2,"ssn":"x","ssn":"12","salt":"s"`: `t [3 null]`,
			`"user":{"pin":1},"user":{"pin":2,"name":"A"}`:         `t [null {"user":{"name":"A"}}] | t $.user.name string`,
			`"user":[[{"pin":1}],{"pin":2,"n":3}]`:                 `t [null {"user":[null,{"n":3}]}] | t $.user[*].n number`,
		}},
		"an array of records": {rootWith(overflowColumn, childWith(items, position+`"sku": "$.sku", `+hidden)), map[string]string{
			`"items":[{"sku":"s","_id":"own","pin":1}]`: `t [null] c [0 "s" {"_id":"own"}] | c $.items[*]['_id'] string`,
			`"items":["1234",null,{},[{"sku":"s"}]]`: `t [null] c [0 null null] c [1 null null] c [2 null {}] c [3 null [{"sku":"s"}]]` +
				` | c $.items[*] string | c $.items[*] array`,
			`"items":null`:                  `t [null]`,
			`"items":[]`:                    `t [{"items":[]}]`,
			`"items":"1234"`:                "mapping: table c: the string at $.items does not fit, and no overflow column may hold that path",
			`"items":{"sku":"s","pin":1}`:   `t [{"items":{"sku":"s"}}] | c $.items object misfit`,
			`"items":{"7":{"n":1,"pin":1}}`: `t [{"items":{"7":{"n":1}}}] | c $.items object misfit`,
		}},
		"a scalar in place of records": {rootWith(overflowColumn, childWith(items, `"sku": "$.sku", `+overflowColumn)), map[string]string{
			`"items":["loose"]`: `t [null] c [null "loose"] | c $.items[*] string`,
			`"items":"none"`:    `t [{"items":"none"}] | c $.items string misfit`,
		}},
		"a secret in another shape": {rootWith(`"sum": {"transform": "sha256($.card.number)"}, ` +
			`"extra": {"path": "$", "overflow": true, "except": ["$.user.pin", "$.list[*].pin", "$.codes[0]", "$.*.token"]}`), map[string]string{
			`"user":"{\"pin\":1234}"`:           `t [null null] | t $.user string`,
			`"user":["1234",{"n":1}]`:           `t [null {"user":[null,{"n":1}]}] | t $.user[*] string | t $.user[*].n number`,
			`"card":1234`:                       `t [null null] | t $.card number`,
			`"codes":{"code":1234}`:             `t [null null] | t $.codes.code number`,
			`"list":{"k":{"pin":1234},"n":1}`:   `t [null {"list":{"n":1}}] | t $.list.k.pin number | t $.list.n number`,
			`"user":"","card":false,"name":"A"`: `t [null {"user":"","card":false,"name":"A"}] | t $.card boolean | t $.name string`,
		}},
		"the secrets of another form": {rootWith(overflowColumn, childWith(`"match": {"field": "form", "value": "visit"}`,
			`"sum": {"transform": "sha256($.fields.ssn)"}, "extra": {"path": "$.fields", "overflow": true, "except": ["$.fields.pin"]}`)), map[string]string{
			`"fields":{"pin":1234,"ssn":"1234","n":1}`: `t [{"fields":{"n":1}}] | t $.fields.ssn string | t $.fields.n number`,
		}},
		"a parent's except": {rootWith(`"extra": {"path": "$", "overflow": true, "except": ["$.items.vault", "$.items.box.keys"]}`,
			childWith(items, `"name": "$._key", `+overflowColumn),
			`{"name": "g", "parent": "c", "source_array": "$.keys", "columns": {"id": "$._id", `+overflowColumn+`}}`), map[string]string{
			`"items":{"vault":{"pin":1234}}`:  `t [null] c ["vault" null]`,
			`"items":{"box":{"keys":[1234]}}`: `t [null] c ["box" null] g [null]`,
		}},
		"names that a child transforms": {rootWith(overflowColumn, childWith(items, `"size": {"transform": "length($._key)"}`)), map[string]string{
			`"items":{"alice":{"n":1}}`: `t [null] c [5] | c $.items.* object`,
		}},
		"a container in a text column": {rootWith(`"all": "$", "tags": "$.tags", "town": {"transform": "coalesce($.town,$.address.town)"}`), map[string]string{
			`"tags":[]`:      `t [{"_id":"a","_rev":"1-a","tags":[]} [] null]`,
			`"tags":[1]`:     `t [{"_id":"a","_rev":"1-a","tags":[1]} [1] null] | t $.tags array misfit`,
			`"town":{"n":1}`: `t [{"_id":"a","_rev":"1-a","town":{"n":1}} null {"n":1}] | t $.town object misfit`,
		}},
		"a container from a transform": {rootWith(`"a": "$.a", "b": {"transform": "coalesce($.a,1)"}, "c": {"transform": "coalesce($.c,1)"}, ` + overflowColumn), map[string]string{
			`"a":[1]`: `t [null null 1 {"a":[1]}] | t $.a array misfit`,
			`"c":[1]`: `mapping: table t: column c: the value is an array, and not text; to store its JSON, give the column "type": "json"`,
		}},
		"an array behind an array": {rootWith(overflowColumn, childWith(`"source_array": "$.box.items"`, position+overflowColumn)), map[string]string{
			`"box":[{"items":[1]}]`: `t [{"box":[{"items":[1]}]}] | c $.box[*].items array misfit`,
		}},
		"a dictionary": {rootWith(overflowColumn, childWith(items, `"name": {"path": "$._key", "type": "text(2)"}, `+overflowColumn)), map[string]string{
			`"items":{"k1":{"n":1}}`: `t [null] c ["k1" {"n":1}] | c $.items.* object`,
			`"items":{"long":1}`:     `t [{"items":{"long":1}}] | c $.items object misfit`,
		}},
		"a child without an overflow": {rootWith(overflowColumn, childWith(items, `"sku": "$.sku"`)), map[string]string{
			`"items":[{"sku":1},{"n":2}]`: `t [{"items":[null,{"n":2}]}] c [1] c [null] | c $.items[*].n number`,
			`"items":1`:                   "mapping: table c: $.items is a number, and not an array or object",
		}},
		"a child that transforms": {rootWith(overflowColumn, childWith(items, `"sum": {"transform": "concat($.pin,$._parent.salt)"}, `+overflowColumn)), map[string]string{
			`"salt":"s"`: `t [null]`,
			`"items":{"pin":"1"}`: "mapping: table c: $.items is an object that gives no rows, " +
				"and an overflow column would show what the table stores only through a transform",
		}},
		"forms": {rootWith(overflowColumn, childWith(`"match": {"field": "form", "value": "visit"}`,
			`"place": "$.fields.place", "extra": {"path": "$.fields", "overflow": true}`)), map[string]string{
			`"form":"visit","fields":{"place":1,"n":2}`: `t [{"form":"visit"}] c [null {"place":1,"n":2}] | c $.fields.place number misfit | c $.fields.n number`,
			`"form":"visit","fields":"none"`:            `t [{"form":"visit"}] c [null "none"] | c $.fields string`,
			`"form":"new","fields":{"place":"x"}`:       `t [{"form":"new","fields":{"place":"x"}}] | t $.form string | t $.fields object`,
		}},
		"a child with its parent's path": {rootWith(overflowColumn, childWith(`"match": {"id_prefix": "a"}`, overflowColumn)), map[string]string{
			`"n":1`: `t [null] c [{"n":1}] | c $.n number`,
		}},
		"a history beside a table": {rootWith(integer+overflowColumn, `{"name": "h", "history": true, "columns": {"id": "$._id", "s": "$.s", `+overflowColumn+`}}`), map[string]string{
			`"n":1,"s":"x"`: `t [1 {"s":"x"}] h ["x" {"n":1} "1-a" "upsert"]`,
		}},
		"a time with its offset": {rootWith(seen + `"offset": {"path": "$['seen']", "transform": "utc_offset()"}, ` + overflowColumn), map[string]string{
			`"seen":"2026-03-01T22:30:00-05:00"`: `t ["2026-03-01T22:30:00-05:00" "-05:00" null]`,
			`"seen":"soon"`:                      `t [null null {"seen":"soon"}] | t $.seen string misfit`,
		}},
		"a time without its offset": {rootWith(seen + overflowColumn), map[string]string{
			`"seen":"2026-03-01T22:30:00-05:00"`: `t ["2026-03-01T22:30:00-05:00" {"seen":"2026-03-01T22:30:00-05:00"}]`,
		}},
		"an epoch time": {rootWith(integer + `"at": {"path": "$.n", "transform": "from_epoch()"}, ` + overflowColumn), map[string]string{
			`"n":60`:          `t [60 "1970-01-01T00:01:00Z" null]`,
			`"n":1e15`:        `t [1e15 null null]`,
			`"n":0.123456789`: `t [null null {"n":0.123456789}] | t $.n number misfit`,
		}},
		"a transform alone": {rootWith(`"n": {"path": "$.n", "transform": "trim()"}, ` + overflowColumn), map[string]string{
			`"n":[]`: "mapping: table t: column n: trim: the value is an array, and not text",
		}},
		"a misfit within a transformed value": {rootWith(`"size": {"transform": "length($.o)"}, "s": "$.o.s", ` + overflowColumn), map[string]string{
			`"o":{"s":1,"pin":2}`: `t [2 null {"o":{"s":1}}] | t $.o.s number misfit`,
		}},
		"a misfit outside the overflow": {rootWith(integer + `"extra": {"path": "$.fields", "overflow": true}`), map[string]string{`"n":"x"`: noHome}},
		"a misfit that is excepted":     {rootWith(integer + `"extra": {"path": "$", "overflow": true, "except": ["$.n"]}`), map[string]string{`"n":"x"`: noHome}},
		"a referenced column": {rootWith(`"code": "$.code", `+overflowColumn, childWith(`"foreign_key": {"column": "code", "references": "code"}`, `"s": "$.s"`)), map[string]string{
			`"code":12`: `t [12 null] c [null 12]`,
		}},
		"no overflow column": {rootWith(`"town": "$.address.town", "name": {"transform": "trim($.name)"}`, childWith(items, `"sku": "$.sku"`)), map[string]string{
			`"address":{"town":1,"zip":2},"name":"A","items":[{"sku":"s","n":true}],"new":[1]`: `t [1 "A"] c ["s"]` +
				` | t $.address.zip number | c $.items[*].n boolean | t $.new array`,
		}},
	} {
		t.Run(name, func(t *testing.T) {
			set := testsql.Mapping(t, tt.mapping)
			for members, want := range tt.outcomes {
				require.Equal(t, want, outcome(t, set, members), members)
			}
		})
	}
}

func TestTheLastMemberOfANameCountsInALargeObject(t *testing.T) {
	set := testsql.Mapping(t, rootWith(`"k": "$.k", `+overflowColumn))
	require.Equal(t, `t ["last" {"n":2}] | t $.n number`, outcome(t, set, strings.Repeat(`"k":"early","n":1,`, 100)+`"k":"last","n":2`))
}

func TestAnOutageInATransformIsNoMisfit(t *testing.T) {
	lookUp := func(any, ...any) (any, error) { return nil, couchflow.Fatal(errors.New("no access")) }
	text := rootWith(`"n": "$.n", "name": {"path": "$.n", "transform": "lookUp()"}, ` + overflowColumn)
	set, err := mapping.Parse("f", []byte(text), mapping.WithFunc("lookUp", lookUp))
	require.NoError(t, err)
	_, err = set.Rows(couchflow.Change{ID: "a", Doc: []byte(`{"n":"x"}`)})
	require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))
}

func TestMistakesInOverflowsAndTableMatches(t *testing.T) {
	for text, want := range map[string]string{
		rootWith(`"x": {"path": "$", "overflow": true, "type": "text"}`):                        "column x: the type of an overflow column is json",
		rootWith(`"x": {"path": "$", "overflow": true, "transform": "trim()"}`):                 "takes no transform",
		rootWith(`"x": {"overflow": true}`):                                                     "must start with $",
		rootWith(`"x": {"path": "$.a[*]", "overflow": true}`):                                   "must lead to one value",
		rootWith(`"x": {"path": "$._id", "overflow": true}`):                                    "must lead to one value",
		rootWith(`"x": {"path": "$.a", "overflow": true, "except": ["$.pin"]}`):                 `except: the path "$.pin" is not a field within $.a`,
		rootWith(`"x": {"path": "$", "overflow": true, "except": ["pin"]}`):                     "must start with $",
		rootWith(`"x": {"path": "$", "overflow": true, "except": "$.pin, $.pw"}`):               "seems to be several paths",
		rootWith(`"x": {"path": "$", "except": ["$.pin"]}`):                                     "only an overflow column leaves paths out",
		rootWith(overflowColumn + `, "x": {"path": "$.a", "overflow": true}`):                   "already has the overflow column extra",
		rootWith(overflowColumn + `, "x": {"path": "$", "transform": "sha256()"}`):              "column x: it takes all of $ through a transform",
		rootWith(`"x": "$.x"`, childWith(`"match": {"field": "form"}`, `"x": "$.x"`)):           "table c: match: it needs a value",
		rootWith(`"x": "$.x"`, childWith(`"primary_key": "extra"`, overflowColumn)):             "cannot be in a key",
		strings.Replace(rootWith(`"x": "$.x"`), `"t",`, `"t", "match": {"id_prefix": "a"},`, 1): "only a table with a parent",
		`{"mapping": {` + overflowColumn + `}}`:                                                 "only a column of a table",
	} {
		_, err := mapping.Parse("f", []byte(text))
		require.ErrorContains(t, err, want)
	}
}

func TestOverflowsAndTableMatchesSurviveMarshalAndCountInTheVersion(t *testing.T) {
	build := func(form string, isOverflow bool, except ...string) []mapping.Mapping {
		id := mapping.Column{Name: "id", Path: "$._id"}
		return []mapping.Mapping{{Tables: []mapping.Table{{Name: "t", PrimaryKey: []string{"id"}, Columns: []mapping.Column{id}}, {
			Name: "c", Parent: "t", Match: mapping.Match{Field: "form", Value: form},
			Columns: []mapping.Column{id, {Name: "x", Path: "$", Type: "json", Overflow: isOverflow, Except: except}},
		}}}}
	}
	versions := map[string]bool{}
	for _, mappings := range [][]mapping.Mapping{
		build("a", false), build("b", false), build("a", true), build("a", true, "$.p"), build("a", true, "$.p", "$.q"), build("a", true, "$.q", "$.p"),
	} {
		set, err := mapping.Compile(mappings)
		require.NoError(t, err)
		text, err := mapping.Marshal(mappings)
		require.NoError(t, err)
		require.Equal(t, set.Version(), testsql.Mapping(t, string(text)).Version())
		versions[set.Version()] = true
	}
	require.Len(t, versions, 5, "only the order of except makes no difference")
}

func TestAnOverflowCountsTowardTheLimitOnRows(t *testing.T) {
	set := (*rowmap.Set)(testsql.Mapping(t, rootWith(overflowColumn)))
	m, scope, err := set.Match(&couchflow.Change{ID: "a", Doc: []byte(`{"text":"` + strings.Repeat("x", 1000) + `"}`)})
	require.NoError(t, err)
	_, _, err = m.AppendRows(nil, scope, 1000, rowmap.DeclaredColumns)
	require.ErrorAs(t, err, new(*rowmap.TooLargeError))
}
