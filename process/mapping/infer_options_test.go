package mapping_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/process"
	"github.com/couchflow/couchflow/process/mapping"
	"github.com/couchflow/couchflow/source/couch"
)

func samplesOf(docs ...string) (samples mapping.Samples) {
	for _, doc := range docs {
		samples.Docs = append(samples.Docs, json.RawMessage(doc))
	}
	return samples
}

func ExampleSamples_SecretPaths() {
	samples := mapping.Samples{Docs: []json.RawMessage{[]byte(`{"_id": "ann", "name": "Ann", "password": "x"}`)}}
	secrets := samples.SecretPaths()
	mappings, err := mapping.Infer(samples.Docs, mapping.InferOptions{Except: secrets})
	if err != nil {
		panic(err)
	}
	for _, column := range mappings[0].Tables[0].Columns {
		fmt.Println(column.Name, column.Except)
	}
	// Output:
	// doc_id []
	// doc_rev []
	// name []
	// extra [$.password]
}

func TestSecretPathsGoByTheEndOfAName(t *testing.T) {
	samples := samplesOf(`{"_id":"a","Password":"x","password_sha":"x","derived_key":"x","logins":[{"apiKey":"x","user":"x"}],
		"oauth":{"refresh-token":"x"},"credentials":{"a":"x"},"db_pass":"x",
		"password_changed_at":"2026-03-01","token_count":3,"has_password":true,"secret":"","compass":"N","secretary":"Bo","key":"k"}`)
	want := []string{"$.Password", "$.credentials", "$.db_pass", "$.derived_key", "$.logins[*].apiKey", "$.oauth.refresh-token", "$.password_sha"}
	require.Equal(t, want, samples.SecretPaths())
	require.Empty(t, samples.SecretPaths(want...))
	require.Equal(t, want[:4], samples.SecretPaths("logins.apiKey", "oauth", "password_sha"))
}

func TestInferStoresNothingOfAnExceptedPath(t *testing.T) {
	docs := numbered(30, func(i int) string {
		return fmt.Sprintf(`"type":"SECRET_%s","logins":[{"user":"SHOWN","token":"SECRET"}],"deep":[[{"token":"SECRET"}]],%s`,
			word(i%2), []string{`"a":1,"b":1,"c":1`, `"x":1,"y":1,"z":1`}[i%2])
	})
	except := []string{"type", "$.logins[*].token", "deep.token"}
	mappings, err := mapping.Infer(samplesOf(docs...).Docs, mapping.InferOptions{Except: except})
	require.NoError(t, err)
	require.NotContains(t, strings.ToUpper(marshaled(t, mappings)), "SECRET")
	set, err := mapping.Compile(mappings)
	require.NoError(t, err)
	for _, doc := range []string{docs[0], `{"_id":"later","type":"SECRET","logins":{"user":"SHOWN","token":"SECRET"}}`} {
		stored := strings.Join(rows(t, set, doc), " ")
		require.Contains(t, stored, "SHOWN")
		require.NotContains(t, stored, "SECRET")
	}

	for message, opts := range map[string]mapping.InferOptions{
		"would show its values": {Except: except, KindField: "type"},
		"is malformed":          {Except: []string{"a["}},
		"cannot be left out":    {Except: []string{"_id"}},
	} {
		_, err := mapping.Infer(samplesOf(docs...).Docs, opts)
		require.ErrorContains(t, err, message)
	}
}

func TestEachKindGetsAColumnForLinks(t *testing.T) {
	docs := samplesOf(`{"_id":"a","type":"order","attachment_links":1}`, `{"_id":"b","type":"memo","files":{"a.txt":{"url":"u"}}}`).Docs
	mappings, err := mapping.Infer(docs, mapping.InferOptions{KindField: "type", LinksField: "files"})
	require.NoError(t, err)
	text := marshaled(t, mappings)
	require.Equal(t, 3, strings.Count(text, `"attachment_links": {"path": "$.files", "type": "json"}`), text)
	require.Equal(t, 3, strings.Count(text, "$.files"), text)
	require.Contains(t, text, "$.attachment_links")
}

func TestHiddenPathsAreExceptedOrOnlyTransformed(t *testing.T) {
	set, err := mapping.Parse("m.json", []byte(`{"tables": [{"name": "t", "primary_key": "id", "columns": {
		"id": "$._id", "rev": {"path": "$._rev", "transform": "sha256()"}, "name": "$.name", "ssn": {"path": "$.ssn", "transform": "sha256()"},
		"rest": {"path": "$", "overflow": true, "except": ["$.password"]}}}]}`))
	require.NoError(t, err)
	require.Equal(t, []string{"$.password", "$.ssn"}, set.HiddenPaths())
}

func TestASamplePassesTheTransformers(t *testing.T) {
	db := testenv.FakeCouch(t)
	db.Bulk(`{"_id":"a","n":1,"ssn":"x"}`, `{"_id":"b","n":2}`)
	source := couchSource(t, couch.Config{URL: db.URL})
	skipB := couchflow.TransformerFunc(func(_ context.Context, c couchflow.Change) (couchflow.Change, error) {
		if c.ID == "b" {
			return c, couchflow.ErrSkip
		}
		return c, nil
	})
	fail := couchflow.TransformerFunc(func(_ context.Context, c couchflow.Change) (couchflow.Change, error) {
		return c, couchflow.Fatal(errors.New("no key"))
	})
	onlyFeed := struct{ couchflow.Source }{source}
	for _, source := range []couchflow.Source{source, onlyFeed} {
		samples := sampleOf(t, source, mapping.SampleOptions{Transformers: []couchflow.Transformer{skipB, process.Drop("ssn")}})
		require.Equal(t, []string{"1"}, sampledValues(samples, "n"))
		require.Empty(t, sampledValues(samples, "ssn"))
		_, err := mapping.Sample(t.Context(), source, mapping.SampleOptions{Transformers: []couchflow.Transformer{fail}})
		require.ErrorContains(t, err, "no key")
	}
}
