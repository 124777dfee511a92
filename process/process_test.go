package process_test

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/process"
)

const (
	skipped   = "skipped"
	unmatched = "unmatched"
	deleted   = `{"_id":"order:1","_rev":"1-a","_deleted":true}`
	removed   = `{"_id":"order:1","_rev":"1-a","_removed":true}`
)

func apply(t *testing.T, step couchflow.Transformer, op couchflow.Op, doc string) string {
	t.Helper()
	in := couchflow.Change{ID: "order:1", Rev: "1-a", Op: op, Doc: []byte(doc)}
	out, err := step.Transform(t.Context(), in)
	require.Equal(t, doc, string(in.Doc), "the input is read-only")
	switch {
	case errors.Is(err, couchflow.ErrUnmatched):
		return unmatched
	case errors.Is(err, couchflow.ErrSkip):
		return skipped
	case err != nil:
		return fmt.Sprintf("%s: %v", couchflow.ClassOf(err), err)
	}
	return string(out.Doc)
}

func hashed(text string) string {
	mac := hmac.New(sha256.New, []byte("key"))
	mac.Write([]byte(text))
	return fmt.Sprintf(`"%x"`, mac.Sum(nil))
}

func TestFieldsAreEditedAndAllOtherBytesStay(t *testing.T) {
	const odd = `"big" : 9007199254740993, "s":"\u00e9<,]}\"", "e":1.10e2`
	for _, tt := range []struct {
		name     string
		step     couchflow.Transformer
		in, want string
	}{
		{"drop", process.Drop("a", "b.c"), `{"a":1,` + odd + `,"b":{ "c":2 }}`, `{` + odd + `,"b":{ }}`},
		{"drop every spelling of a name", process.Drop("pw"), `{"pw":1,"p\u0077":2,"x":3,"pw":4}`, `{"x":3}`},
		{"drop through arrays", process.Drop("u.pw"), `{"u":[{"pw":1,"n":2},[{"pw":3}],4]}`, `{"u":[{"n":2},[{}],4]}`},
		{"drop where a list is one object", process.Drop("u[*].pw"), `{"u":{"pw":1,"n":2}}`, `{"u":{"n":2}}`},
		{"hash everything but the name", process.Hash([]byte("key"), "*"), `{"_id":"a","_rev":"1-a","n":1}`, `{"_id":"a","_rev":"1-a","n":` + hashed("1") + `}`},
		{"move into an empty array", process.Rename("x", "l.y"), `{"x":1,"l":[]}`, "rejected: process: cannot move x to l.y, since an array is in the way"},
		{"a deep body", process.Drop("pw"), `{"a":` + strings.Repeat("[", 256) + strings.Repeat("]", 256) + `}`, "rejected: process: the body is nested deeper than the limit of 256 levels"},
		{"drop elements", process.Drop("l[0]", "l[1]", "m.*.x", "$['a.b']"), `{"l":[1,2,3],"m":{"k":{"x":1}},"a.b":1,"a":{"b":1}}`, `{"l":[3],"m":{"k":{}},"a":{"b":1}}`},
		{"drop what is not there", process.Drop("x.y", "0"), "{ \"x\":1,\n" + odd + " }\n", "{ \"x\":1,\n" + odd + " }\n"},
		{"keep", process.Keep("big", "s", "e", "a.b", "l.sku", "n.x"), `{"_id":"x",` + odd + `,"z":1,"a":{"b":{"c":1},"z":2},"l":[{"sku":1,"z":3},"z"],"n":"z"}`,
			`{"_id":"x",` + odd + `,"a":{"b":{"c":1}},"l":[{"sku":1}]}`},
		{"set", process.Set("a.b", "<x>"), `{` + odd + `}`, `{` + odd + `,"a":{"b":"<x>"}}`},
		{"set over a value and a null", process.Chain(process.Set("a", json.RawMessage(`1.10`)), process.Set("n.x", nil)), `{"a" : "old","n":null}`, `{"a" : 1.10,"n":{"x":null}}`},
		{"set in each element", process.Set("l[*].x", true), `{"l":[{},{"x":1}]}`, `{"l":[{"x":true},{"x":true}]}`},
		{"set in a list that is not there", process.Set("l[*].x", true), `{}`, `{}`},
		{"set under a scalar", process.Set("a.b", 1), `{"a":"private"}`, "rejected: process: cannot set a.b, since a field on the way is no object"},
		{"rename in place", process.Rename("a", "b"), `{"a" : 1.10,` + odd + `,"b":2}`, `{"b" : 1.10,` + odd + `}`},
		{"rename in each element", process.Rename("l[*].a", "l[*].b"), `{"l":[{"a":1},{"b":2}]}`, `{"l":[{"b":1},{"b":2}]}`},
		{"move", process.Rename("a.b", "c.d"), `{"a":{"b":[ 1.10 ]}}`, `{"a":{},"c":{"d":[ 1.10 ]}}`},
		{"move into itself", process.Rename("a", "a.b"), `{"a":1}`, `{"a":{"b":1}}`},
		{"move several", process.Rename("l.a", "b"), `{"l":[{"a":1},{"a":2}]}`, "rejected: process: cannot move l.a to b, since an array is in the way"},
		{"hash", process.Hash([]byte("key"), "m", "l.p", "o", "n"), `{"m":"\u0041b","l":[{"p":17}],"o":{ "a": 1 },"n":null,` + odd + `}`,
			`{"m":` + hashed("Ab") + `,"l":[{"p":` + hashed("17") + `}],"o":` + hashed(`{"a":1}`) + `,"n":null,` + odd + `}`},
		{"a broken body", process.Drop("pw"), `{"pw":"private`, "rejected: process: the body is not a JSON object"},
	} {
		t.Run(tt.name, func(t *testing.T) {
			for _, op := range []couchflow.Op{couchflow.Upsert, couchflow.Delete, couchflow.Remove} {
				require.Equal(t, tt.want, apply(t, tt.step, op, tt.in))
			}
		})
	}
}

func TestTombstonesKeepTheirName(t *testing.T) {
	const doc = `{"_id":"a","_rev":"1-a","_deleted":true}`
	step := process.Chain(process.Keep("x"), process.Drop("_rev"), process.Rename("_id", "id"))
	require.Equal(t, `{"id":"a","_deleted":true}`, apply(t, step, couchflow.Upsert, doc))
	require.Equal(t, `{"id":"a","_deleted":true,"_rev":"1-a","_id":"a"}`, apply(t, step, couchflow.Delete, doc))
	require.Equal(t, `{"_id":"a","_rev":"1-a"}`, apply(t, process.Drop("*"), couchflow.Delete, doc))
}

func TestFiltersLetTombstonesThroughOrRemove(t *testing.T) {
	const doc = `{"type":"\u006frder","n":9007199254740993,"f":1.50,"ok":true,"none":null,"tags":["a","b"],"items":[{"sku":"x"}]}`
	for i, tt := range []struct {
		filter  process.Selection
		matches bool
	}{
		{process.Filter(func(c couchflow.Change) bool { return c.Rev == "1-a" }), true},
		{process.Filter(func(couchflow.Change) bool { return false }), false},
		{process.FilterIDPrefix("user:", "order:"), true},
		{process.FilterIDPrefix("user:"), false},
		{process.FilterField("type", "note", "order"), true},
		{process.FilterField("type", "Order"), false},
		{process.FilterField("n", 9007199254740993), true},
		{process.FilterField("n", 9007199254740992, "9007199254740993"), false},
		{process.FilterField("f", 1.5), true},
		{process.FilterField("ok", true), true},
		{process.FilterField("ok", false, nil), false},
		{process.FilterField("none", nil), true},
		{process.FilterField("missing", nil), false},
		{process.FilterField("tags", "b"), true},
		{process.FilterField("items.sku", "x"), true},
	} {
		want, wantRemoved := unmatched, removed
		if tt.matches {
			want, wantRemoved = doc, doc
		}
		require.Equal(t, want, apply(t, tt.filter, couchflow.Upsert, doc), i)
		require.Equal(t, wantRemoved, apply(t, tt.filter.OrRemove(), couchflow.Upsert, doc), i)
		if !tt.matches {
			require.Equal(t, deleted, apply(t, tt.filter, couchflow.Delete, doc), i)
			require.Equal(t, removed, apply(t, tt.filter.OrRemove(), couchflow.Remove, doc), i)
		}
	}
	require.Equal(t, doc, apply(t, process.FilterField("type", "order"), couchflow.Delete, doc))
	require.Equal(t, deleted, apply(t, process.FilterField("type", "order"), couchflow.Delete, `{"cut`))
	require.Equal(t, deleted, apply(t, process.Filter(func(couchflow.Change) bool { return true }), couchflow.Delete, doc))

	c, err := process.FilterIDPrefix("x").OrRemove().Transform(t.Context(), couchflow.Change{ID: "a", Attachments: make([]couchflow.Attachment, 1)})
	require.NoError(t, err)
	require.Equal(t, couchflow.Remove, c.Op)
	require.Empty(t, c.Attachments)
}

func TestIgnoring(t *testing.T) {
	for op, want := range map[couchflow.Op][2]string{couchflow.Upsert: {"{}", "{}"}, couchflow.Delete: {skipped, "{}"}, couchflow.Remove: {"{}", skipped}} {
		require.Equal(t, want, [2]string{apply(t, process.IgnoreDeletes(), op, "{}"), apply(t, process.IgnoreRemovals(), op, "{}")})
	}
}

func TestInvalidArgumentsShowAtStartAlsoInsideAChain(t *testing.T) {
	for want, step := range map[string]couchflow.Transformer{
		`process.Drop: the path "a..b" is malformed`:  process.Drop("a..b"),
		`process.Drop: the path "a, b " is malformed`: process.Drop("a, b "),
		`process.Keep: the path "l[x]" is malformed`:  process.Keep("l[x]"),
		"process.Keep: it was given no path":          process.Keep(),
		"process.Hash: the key is empty":              process.Hash(nil, "a"),
		"_id and _rev cannot be overwritten":          process.Hash([]byte("key"), "_id"),
		"process.Set: json: unsupported type":         process.Set("a", make(chan int)),
		"may differ only in their last name":          process.Rename("a[*].b", "c"),
		"a value is not a string":                     process.FilterField("a", []string{"x"}).OrRemove(),
		"it was given no prefix":                      process.FilterIDPrefix(),
		"process.Chain: a transformer is nil":         process.Chain(nil),
	} {
		step = process.Chain(process.IgnoreDeletes(), step)
		for _, err := range []error{step.(couchflow.Starter).Start(t.Context(), couchflow.Env{}), step.(couchflow.Checker).Check(t.Context())} {
			require.ErrorContains(t, err, want)
			require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))
		}
		require.Contains(t, apply(t, step, couchflow.Upsert, "{}"), "fatal: ")
	}
}

type order struct {
	Name   string
	Total  float64   `json:"total"`
	Count  int       `json:"count"`
	Note   string    `json:"note,omitempty"`
	Placed time.Time `json:"placed"`
	Extra  any       `json:"extra"`
	Items  []struct {
		SKU string `json:"sku"`
		Qty int    `json:"qty"`
	} `json:"items"`
}

func TestTypedWritesBackOnlyWhatChanged(t *testing.T) {
	const doc = `{"_id":"a", "name":"x","total":12345678901234567.89,"note":"n","extra":{"big":9007199254740993,"k":1},"items":[{"sku":"a","unknown":1.10}, {"sku":"b","unknown":2}]}`
	for _, tt := range []struct {
		edit     func(*order)
		old, new string
	}{
		{func(*order) {}, "", ""},
		{func(o *order) { o.Name = "<y>" }, `"name":"x"`, `"name":"<y>"`},
		{func(o *order) { o.Count = 3 }, `}]}`, `}],"count":3}`},
		{func(o *order) { o.Note = "" }, `"note":"n",`, ``},
		{func(o *order) { o.Extra.(map[string]any)["k"] = 2 }, `"k":1`, `"k":2`},
		{func(o *order) { o.Items[1].Qty = 2 }, `"unknown":2`, `"unknown":2,"qty":2`},
		{func(o *order) { o.Items = o.Items[1:] }, `{"sku":"a","unknown":1.10}, `, ``},
		{func(o *order) { slices.Reverse(o.Items) }, `{"sku":"a","unknown":1.10}, {"sku":"b","unknown":2}`, `{"sku":"b","unknown":2}, {"sku":"a","unknown":1.10}`},
	} {
		step := process.Typed(func(_ context.Context, o *order) error { tt.edit(o); return nil })
		require.Equal(t, strings.Replace(doc, tt.old, tt.new, 1), apply(t, step, couchflow.Upsert, doc))
	}
}

func TestTypedNeverGivesAnElementAnothersFields(t *testing.T) {
	const doc = `{"items":[{"sku":"car","qty":1,"note":"red"},{"sku":"pen","qty":2,"note":"blue"}]}`
	type named struct {
		SKU string `json:"sku"`
		Qty int    `json:"qty"`
	}
	require.Equal(t, `{"items":[{"sku":"pen","qty":4,"note":"blue"},{"sku":"car","qty":2,"note":"red"},{"sku":"new","qty":0}]}`,
		apply(t, process.Typed(func(_ context.Context, o *struct{ Items []named }) error {
			o.Items = []named{{"pen", 4}, {"car", 2}, {"new", 0}}
			return nil
		}), couchflow.Upsert, doc))

	for _, edited := range [][]named{{{"pen", 1}, {"car", 2}}, {{"pen", 1}}, {{"car", 1}, {"new", 3}}} {
		require.Contains(t, apply(t, process.Typed(func(_ context.Context, o *struct{ Items []named }) error {
			o.Items = edited
			return nil
		}), couchflow.Upsert, doc), "rejected: ", edited)
	}

	double := process.Typed(func(_ context.Context, o *struct{ Items []struct{ Qty int } }) error {
		for i := range o.Items {
			o.Items[i].Qty *= 2
		}
		return nil
	})
	require.Contains(t, apply(t, double, couchflow.Upsert, doc), "rejected: process: the edited elements of an array cannot be told apart")
	require.Equal(t, `{"items":[{"Qty":6,"x":""},{"Qty":4}]}`, apply(t, double, couchflow.Upsert, `{"items":[{"Qty":3,"x":""},{"Qty":2}]}`))
}

func TestTypedEditsEverySpellingAndKeepsWhatAZeroStructLacks(t *testing.T) {
	step := process.Typed(func(_ context.Context, p *struct {
		SSN  string              `json:"ssn"`
		Meta struct{ Seen bool } `json:"meta,omitzero"`
	},
	) error {
		p.SSN, p.Meta.Seen = "", true
		return nil
	})
	require.Equal(t, `{"ssn":"","SSN":"","meta":{"owner":"bob","Seen":true}}`, apply(t, step, couchflow.Upsert, `{"ssn":"1","SSN":"2","meta":{"owner":"bob"}}`))
}

func TestTypedSkipsRejectsAndCutsTombstones(t *testing.T) {
	step := process.Typed(func(context.Context, *order) error { return couchflow.ErrSkip })
	require.Equal(t, skipped, apply(t, step, couchflow.Upsert, `{}`))
	require.Equal(t, deleted, apply(t, step, couchflow.Delete, `{"count":"x"}`))
	require.Equal(t, removed, apply(t, step, couchflow.Remove, `{"count":"x"}`))
	require.Equal(t, "rejected: process: the field count of process_test.order has the type int, which the document's number does not fit",
		apply(t, step, couchflow.Upsert, `{"count":1.7}`))
	require.NotContains(t, apply(t, step, couchflow.Upsert, `{"placed":"private"}`), "private")

	spoil := process.Typed(func(_ context.Context, doc *map[string]any) error {
		(*doc)["n"] = json.Number("private")
		return nil
	})
	require.Regexp(t, `^rejected: .* cannot be encoded: a field failed with a \S+$`, apply(t, spoil, couchflow.Upsert, `{}`))
}

// FuzzSteps holds the editing of text to the editing of decoded values.
func FuzzSteps(f *testing.F) {
	f.Add(`{ "a" : [1, {"b":"]"}] , "\u0062":{"a":null} }`, "a", "a[*].b")
	f.Add(`{"":{},"a":1,"a":2}`, "", "$['a'].*")
	decode := func(t *testing.T, text string) (members map[string]any) {
		decoder := json.NewDecoder(strings.NewReader(text))
		decoder.UseNumber()
		require.NoError(t, decoder.Decode(&members), text)
		return members
	}
	f.Fuzz(func(t *testing.T, doc, name, path string) {
		valid := json.Valid([]byte(doc)) && len(doc) < 500 && strings.HasPrefix(doc, "{")
		for _, step := range []couchflow.Transformer{
			process.Drop(path), process.Keep(path), process.Set(path, 1), process.Rename(path, name), process.Hash([]byte("key"), path), process.FilterField(path, 1),
		} {
			if c, err := step.Transform(t.Context(), couchflow.Change{Doc: []byte(doc)}); err == nil && valid {
				decode(t, string(c.Doc))
			}
		}
		if !valid || strings.Contains(strings.ToLower(doc), `\ud`) || strings.ContainsAny(name, "_\\'\n") || strings.ToValidUTF8(doc+" "+name, "") != doc+" "+name {
			return
		}
		quoted, want := "['"+name+"']", decode(t, doc)
		want[name] = true
		require.Equal(t, want, decode(t, apply(t, process.Set(quoted, true), couchflow.Upsert, doc)))
		delete(want, name)
		require.Equal(t, want, decode(t, apply(t, process.Drop(quoted), couchflow.Upsert, doc)))
	})
}

func Example() {
	step := process.Chain(
		process.FilterField("type", "user"),
		process.Drop("password"),
		process.Rename("addr.zip", "addr.postcode"),
	)
	c, _ := step.Transform(context.Background(), couchflow.Change{Doc: []byte(`{"type":"user","password":"x","addr":{"zip":"N1"},"balance":1.10}`)})
	fmt.Println(string(c.Doc))
	// Output: {"type":"user","addr":{"postcode":"N1"},"balance":1.10}
}
