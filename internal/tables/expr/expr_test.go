package expr_test

import (
	"encoding/json"
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/tables/expr"
)

func evaluate(t *testing.T, transforms expr.Transforms, path, chain, body string) (string, error) {
	t.Helper()
	e, err := expr.Compile(path, chain, 0, transforms)
	require.NoError(t, err)
	return e.Eval(expr.NewScope(&couchflow.Change{ID: "order::7", Rev: "2-b", Origin: "shop"}, body))
}

func TestPaths(t *testing.T) {
	const body = `{"_id":"stale","a":{"b":[10,{"c":1.10}]},"odd key":1,"it's":2,"_key":"own","twice":1,"twice":2,"none":null,
		"items":[{"n":1},{},{"n":[2]}],"one":{"n":3},"\u00e9":4}`
	for path, want := range map[string]string{
		"$._id": `"order::7"`, "$._rev": `"2-b"`, "$._origin": `"shop"`, "$['_id']": `"stale"`, "$['_key']": `"own"`, "$._root.one.n": "3",
		"$.a.b[0]": "10", "$.a.b[1].c": "1.10", "$['odd key']": "1", `$['it\'s']`: "2", "$.twice": "2", "$.é": "4", "$.none": "null",
		"$.missing": "", "$.a.b[2]": "", "$.none.x": "", "$.twice.x": "", "$.one[0]": "", "$.missing[*].n": "", "$.none[*]": "",
		"$.items[*].n": "[1,[2]]", "$.items.n": "[1,[2]]", "$.one[*].n": "[3]", "$.one.*": "[3]", "$.items[*].x": "[]", "$": body,
	} {
		got, err := evaluate(t, expr.Builtin(), path, "", body)
		require.NoError(t, err, path)
		require.Equal(t, want, got, path)
	}
}

func TestTransforms(t *testing.T) {
	for _, tt := range [][3]string{
		{`trim().lowercase()`, `" Ann@X.org\n"`, `"ann@x.org"`},
		{`TRIMSTART`, `" a "`, `"a "`}, {`trimEnd($.v)`, `" a "`, `" a"`}, {`toUpperCase($.v).upper($.v)`, `"é"`, `"É"`}, {`toLowerCase().lower()`, `"É"`, `"é"`},
		{`lowercase(trim($.v))`, `" A "`, `"a"`}, {`uppercase()`, `null`, ``}, {`trim()`, `1.10`, `"1.10"`},
		{`propercase()`, `"mary-ann o'NEIL"`, `"Mary-Ann O'neil"`},
		{`left(,2)`, `"😀éx"`, `"😀é"`}, {`left()`, `"ab"`, `"a"`}, {`right(,2)`, `"😀éx"`, `"éx"`}, {`right(,9)`, `"ab"`, `"ab"`}, {`right(,0)`, `"ab"`, `""`},
		{`substring(,1,2)`, `"abcd"`, `"bc"`}, {`substring(,-1)`, `"abcd"`, `"d"`}, {`substring(,9)`, `"ab"`, `""`},
		{`replace(,"-",' ')`, `"a-b-c"`, `"a b c"`}, {`replace(a,b)`, `"aa"`, `"bb"`}, {`replace(, ",", "\").")`, `"a,b"`, `"a\").b"`},
		{`replace_regex(,"(\d+)-(\\d+)","\2x$1 $")`, `"1-2"`, `"2x1 $"`}, {`regex_match(,"^\d+$")`, `"12"`, `true`}, {`regex_match(,"x*")`, `null`, `false`},
		{`split(,"::")`, `"a::<b>"`, `["a","<b>"]`}, {`split()[1].upper()`, `"a,b"`, `"B"`}, {`split()[-1]`, `"a,b"`, `"b"`}, {`split()[2]`, `"a,b"`, ``},
		{`join(,"|")`, `["a",1.10,null]`, `"a|1.10|"`}, {`join()`, `[]`, `""`}, {`join()`, `"a"`, `"a"`},
		{`concat(," ",$.w,$.missing)`, `"a"`, `"a other"`}, {`concat(,"!")`, `null`, ``}, {`concat(,$.w)`, `null`, `"other"`}, {`concat(,$)`, `""`, `"{\"v\":\"\",\"w\":\"other\"}"`},
		{`concat(,"$.w")`, `"a"`, `"a$.w"`}, {`trim().concat("ID-",$.v,"!")`, `" 7"`, `"ID-7!"`}, {`concat(," ",$.missing)`, `null`, ``}, {`split(,"\r\n")`, `"a\r\nb"`, `["a","b"]`},
		{`startsWith(,"a")`, `"ab"`, `true`}, {`endsWith(,"a")`, `"ab"`, `false`}, {`endsWith(,"b")`, `"ab"`, `true`},
		{`includes(,"b")`, `"abc"`, `true`}, {`includes(,1)`, `["1",1.0]`, `true`}, {`includes(,"a")`, `["ab"]`, `false`},
		{`length()`, `"😀é"`, `2`}, {`length()`, `[1,[2,3]]`, `2`}, {`length()`, `{}`, `0`},
		{`parseInt()`, `" -007.9 "`, `-7`}, {`parseInt()`, `-0.5`, `0`}, {`parseInt()`, `9007199254740993`, `9007199254740993`}, {`parseInt()`, `""`, ``},
		{`parseFloat()`, `"+.50"`, `0.50`}, {`parseFloat()`, `"0e2"`, `0`}, {`parseFloat()`, `"12345678901234567.89"`, `12345678901234567.89`},
		{`to_decimal(,2)`, `1.005`, `1.01`}, {`toFixed()`, `"3"`, `3.00`}, {`to_decimal(1)`, `12345678901234567.89`, `12345678901234567.9`},
		{`round()`, `-2.5`, `-3`}, {`round(,-2)`, `1250`, `1300`}, {`round(,-2)`, `12`, `0`}, {`round(,2)`, `0.0004`, `0.00`}, {`round(,2)`, `0.005`, `0.01`},
		{`toString()`, `1e3`, `"1e3"`}, {`toString()`, `{"a":true}`, `"{\"a\":true}"`},
		{`coalesce(,$.missing,0)`, `null`, `0`}, {`coalesce(,upper($.w))`, `null`, `"OTHER"`}, {`coalesce(,"x")`, `""`, `""`}, {`coalesce(,false)`, `null`, `false`},
		{`to_date($.v)`, `"2026-03-01T23:30:00-05:00"`, `"2026-03-01"`}, {`to_date(,"02/01/2006")`, `"31/12/2026"`, `"2026-12-31"`},
		{`to_iso8601()`, `"2026-03-01 10:15+0200"`, `"2026-03-01T08:15:00Z"`}, {`to_iso8601(,3)`, `"2026-03-01T10:15:00.123999Z"`, `"2026-03-01T10:15:00.123Z"`},
		{`from_epoch()`, `1772360100.25`, `"2026-03-01T10:15:00.25Z"`}, {`from_epoch(,ms)`, `-1`, `"1969-12-31T23:59:59.999Z"`},
		{`from_epoch(,"ms",50)`, `0`, ``}, {`from_epoch(,"ms",50)`, `1772360100`, ``}, {`from_epoch(,"ms",50)`, `-86400000000`, `"1967-04-07T00:00:00Z"`},
		{`from_epoch(,"ns")`, `1772360100000000001`, `"2026-03-01T10:15:00.000000001Z"`},
		{`utc_offset()`, `"2026-03-01T22:30:00-05:00"`, `"-05:00"`}, {`utc_offset()`, `"2026-03-01 22:30+0545"`, `"+05:45"`},
		{`utc_offset()`, `"2026-03-01T22:30:00Z"`, `"+00:00"`}, {`utc_offset()`, `"2026-03-01T22:30:00"`, ``}, {`utc_offset()`, `"2026-03-01"`, ``},
		{`to_epoch()`, `"2026-03-01T10:15:00.9Z"`, `1772360100`}, {`to_epoch(,"ms")`, `"1969-12-31T23:59:59.999Z"`, `-1`}, {`to_epoch(,ns)`, `"9999-01-01"`, `253370764800000000000`},
		{`json_stringify()`, `{"a": [1.10, "b c"]}`, `"{\"a\":[1.10,\"b c\"]}"`}, {`json_stringify()`, `"a"`, `"\"a\""`},
		{`json_parse()`, `" {\"n\":9007199254740993}"`, `{"n":9007199254740993}`}, {`json_parse()`, `[1]`, `[1]`},
		{`sha256()`, `"abc"`, `"ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"`},
	} {
		got, err := evaluate(t, expr.Builtin(), "$.v", tt[0], `{"v":`+tt[1]+`,"w":"other"}`)
		require.NoError(t, err, tt)
		require.Equal(t, tt[2], got, tt)
	}
}

func TestBadValuesAreErrorsThatDoNotQuoteThem(t *testing.T) {
	for _, tt := range [][3]string{
		{`parseInt()`, `"12 private"`, "parseInt: the value is not a number"},
		{`parseFloat()`, `"NaN"`, "not a number"},
		{`round()`, `1e99999`, "more than 1000 digits"},
		{`trim()`, `["private"]`, "is an array, and not text"},
		{`trim()`, `"private\ud800"`, "not valid Unicode"},
		{`to_date()`, `"2026-02-30"`, "not a date"},
		{`to_date(,"20060102")`, `"private"`, "not a date such as 20060102"},
		{`to_iso8601(,0,"2006-01-02 MST")`, `"2026-03-01 PST"`, "name of a zone"},
		{`from_epoch()`, `1772360100000`, `from_epoch(,"ms")`},
		{`json_parse()`, `"{private"`, "not JSON"},
	} {
		_, err := evaluate(t, expr.Builtin(), "$.v", tt[0], `{"v":`+tt[1]+`}`)
		require.ErrorContains(t, err, tt[2])
		require.NotContains(t, err.Error(), "private")
	}
}

func TestCompileErrors(t *testing.T) {
	for _, tt := range [][3]string{
		{"a.b", "", "must start with $"}, {"", "", "must start with $"}, {"$.a[", "", "malformed"}, {"$..a", "", "malformed"}, {"$._id.x", "", "has no parts"},
		{"$._key", "", "does not have"}, {"$._parent.a", "", "does not have"}, {"", "trim()", "there is no path"},
		{"$.a.trim()", "", "seems to hold a transform"}, {"$.a", "concat(,$b)", "neither a path"}, {"$.a", `replace_regex(,"a","$5")`, "no group 5"},
		{"$.a", `to_date(,"DD/MM/YYYY")`, "2 January 2006"}, {"$.a", `to_date(,"2006-01-01")`, "2 January 2006"},
		{"$.a", "trimm()", `"trimm" is unknown`}, {"$.a", "trim(", "it ends where"}, {"$.a", "trim() lower()", "a dot should be"}, {"$.a", "trim().", "a name should be"},
		{"$.a", `replace(,"a)`, "malformed"}, {"$.a", `replace(,"a")`, `it is written replace(,"old","new")`}, {"$.a", `replace(,"a",)`, "an argument is empty"},
		{"$.a", "trim($.b)", "leave it empty or repeat $.a"}, {"$.a", "left(,x)", "whole number"}, {"$.a", "left(,$.n)", "must be literals"},
		{"$.a", `regex_match(,"(")`, "missing closing )"}, {"$.a", "from_epoch(,days)", "none of s, ms"}, {"$.a", "concat(,$.b[)", "malformed"},
	} {
		_, err := expr.Compile(tt[0], tt[1], 0, expr.Builtin())
		require.ErrorContains(t, err, tt[2], tt)
	}
}

func TestGoFunctions(t *testing.T) {
	all := expr.Builtin()
	require.NoError(t, all.Add("Trim", func(value any, args ...any) (any, error) { return append(args, value), nil }))
	require.NoError(t, all.Add("fails", func(any, ...any) (any, error) { return nil, errors.New("no") }))
	require.NoError(t, all.Add("panics", func(value any, _ ...any) (any, error) { return value.(json.Number), nil }))
	require.Error(t, all.Add("two words", func(any, ...any) (any, error) { return nil, nil }))

	got, err := evaluate(t, all, "$.n", `trim(,"a",$.missing)`, `{"n":9007199254740993}`)
	require.NoError(t, err)
	require.Equal(t, `["a",null,9007199254740993]`, got)
	for chain, want := range map[string]string{"fails()": "fails: no", "panics()": "panics: panic"} {
		_, err = evaluate(t, all, "$.n", chain, `{}`)
		require.ErrorContains(t, err, want)
	}
}

func FuzzResultIsJSON(f *testing.F) {
	f.Add("$.a[*].b", `join(,"|").split()[0].concat(,upper($.c))`, `{"a":[{"b":1}],"c":"x"}`)
	f.Add("$.a", `json_parse().round(,-1).from_epoch(,ms).to_epoch()`, `{"a":"1e3"}`)
	f.Fuzz(func(t *testing.T, path, chain, doc string) {
		e, err := expr.Compile(path, chain, 0, expr.Builtin())
		body, bodyErr := rawjson.Body([]byte(doc))
		if err != nil || bodyErr != nil {
			return
		}
		if value, err := e.Eval(expr.NewScope(&couchflow.Change{ID: "a"}, body)); err == nil && value != "" {
			require.True(t, json.Valid([]byte(value)), value)
		}
	})
}
