package blobkey_test

import (
	"fmt"
	"math/rand/v2"
	"path"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/objects/blobkey"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
)

func parse(t *testing.T, text string, opts blobkey.Options) *blobkey.Template {
	t.Helper()
	opts.Placeholders = blobkey.PerChange()
	template, err := blobkey.Parse(text, opts)
	require.NoError(t, err, text)
	return template
}

func key(t *testing.T, template *blobkey.Template, c couchflow.Change) string {
	t.Helper()
	key, err := template.Key(&blobkey.Values{Change: &c, Job: "job", Time: time.Date(2026, 4, 17, 14, 30, 0, 0, time.FixedZone("", 7200))})
	require.NoError(t, err)
	return key
}

// These spellings name what users have stored, and must never change.
func TestSpelling(t *testing.T) {
	plain := parse(t, "{prefix}/{doc_id}.json", blobkey.Options{Prefix: "/changes/"})
	for id, want := range map[string]string{
		"p:12345": "p:12345", "Größe_😀+1@x": "Größe_😀+1@x", "a/../b": "a%2F..%2Fb", `a\b c%`: "a%5Cb%20c%25", "x\x00\n\u0081\ufffd": "x%00%0A%C2%81%EF%BF%BD", "a?#*": "a%3F%23%2A", "..": "..",
		strings.Repeat("a", 250): strings.Repeat("a", 250),
		strings.Repeat("a", 251): strings.Repeat("a", 208) + "%~772f911dd9d6692897188d0b03f718fb5fbd0202",
	} {
		require.Equal(t, "changes/"+want+".json", key(t, plain, couchflow.Change{ID: id}))
	}

	c := couchflow.Change{ID: "p_1.", Rev: "4-abc", Seq: "42", Origin: "shop", Keyspace: couchflow.Keyspace{Database: "db", Scope: "us"}, Doc: []byte(`{"t":{"id":"a-b/c"},"n":1.10,"e":""}`)}
	for text, want := range map[string]string{
		"{doc_id}": "p_1%2E", "{database}/{scope}/{collection}/{doc_id}/{rev}.json": "db/us/_default/p_1%2E/4-abc.json", "/{job_id}/{origin}/{seq}": "job/shop/42",
		"{year}/{month}/{day}/{hour}/{doc_id}_{timestamp}.json": "2026/04/17/12/p_1._1776429000.json", "{iso_date}": "2026-04-17T12:30:00Z",
		"{doc.t.id}-{doc_id}-{rev}": "a%2Db%2Fc-p_1.-4%2Dabc", "{doc.n}/{doc['e']}/{doc.missing}": "1.10/~none/~none",
	} {
		require.Equal(t, want, key(t, parse(t, text, blobkey.Options{}), c), text)
	}
	require.Equal(t, "%5Fdefault/c=_default/%2Ea", key(t, parse(t, "{scope}/c={collection}/{doc_id}", blobkey.Options{EscapeHidden: true}), couchflow.Change{ID: ".a"}))
	require.Equal(t, "sales", key(t, parse(t, "{collection}", blobkey.Options{}), couchflow.Change{Keyspace: couchflow.Keyspace{Collection: "sales"}}))
	require.Equal(t, "in/a--b", key(t, parse(t, "{doc_id}", blobkey.Options{Prefix: "in", ColonReplacement: "--"}), couchflow.Change{ID: "a:b"}))
}

func TestMistakes(t *testing.T) {
	for _, tt := range [][3]string{
		{"{docid}", "", "{docid} is unknown; there are {prefix}, {collection}"}, {"{doc_id", "", "stray brace"}, {"../{doc_id}", "in", "ends in a dot"}, {"a//{doc_id}", "", "empty"},
		{"{doc_id}", "in/../out", "must be a plain path"}, {"{doc_id}", "{year}", "without placeholders"}, {"{doc.a[}", "", "malformed"},
		{"{prefix}{doc.t}/{doc_id}", "in/", "a slash must follow"}, {"{doc_id}{rev}", "", "two documents could share a key"}, {"{scope}x{year}{doc_id}", "", "two documents could share a key"},
		{strings.Repeat("x", 220) + "{doc_id}", "", "too long"},
	} {
		_, err := blobkey.Parse(tt[0], blobkey.Options{Prefix: tt[1], Placeholders: blobkey.PerChange()})
		require.ErrorContains(t, err, tt[2], tt)
	}
}

func TestKeysAreDistinctAndContained(t *testing.T) {
	pieces := []string{"a", "-", "_", ".", "/", "..", `\`, "%", "%2F", "%2E", "%~", "2F", " ", "\x00", "é", "😀", ":", "~none", strings.Repeat("a", 120), strings.Repeat("/", 400)}
	random := rand.New(rand.NewPCG(1, 2))
	text := func(pieces []string) (text string) {
		for range 1 + random.IntN(3) {
			text += pieces[random.IntN(len(pieces))]
		}
		return text
	}
	for _, template := range []string{
		"{doc_id}", "{doc_id}.json", "{doc.t}/{doc_id}/{rev}", "{doc.t}-{doc_id}_{rev}.json", "{doc.t}.{rev}.{doc_id}", "{doc_id}-{iso_date}-{rev}-{doc.t}",
		"{doc.t}/{rev}/{doc.t}/{rev}/{doc.t}/{doc_id}",
	} {
		compiled, owners := parse(t, template, blobkey.Options{Prefix: "in/here"}), map[string]string{}
		for n := range 20_000 {
			pieces := pieces[:[]int{4, len(pieces)}[n%2]] // Few pieces meet more often.
			c := couchflow.Change{ID: text(pieces), Rev: text(pieces), Doc: fmt.Appendf(nil, `{"t":%s}`, rawjson.Quote(text(pieces)))}
			key := key(t, compiled, c)
			if owner, taken := owners[key]; taken && owner != c.ID {
				t.Fatalf("%s gives both %q and %q the key %q", template, owner, c.ID, key)
			}
			owners[key] = c.ID
			if blobkit.CheckKey(key) != nil || path.Clean(key) != key || !strings.HasPrefix(key, "in/here/") || strings.Count(key, "/") != 2+strings.Count(template, "/") {
				t.Fatalf("%s gives %q the key %q", template, c.ID, key)
			}
		}
		require.Greater(t, len(owners), 2000)
	}
}
