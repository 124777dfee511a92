package inference_test

import (
	"bytes"
	"encoding/json"
	"flag"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/process/mapping"
	"github.com/couchflow/couchflow/source/couch"
)

var (
	documentsFile = flag.String("documents", "testdata/clinic.ndjson", "a `file` with a JSON document on each line, for TestDocumentsOfAFile")
	sampleSize    = flag.Int("sample", 4, "how many of the file's documents to infer from")
)

// TestDocumentsOfAFile puts documents in CouchDB, samples them there, and finds every value again.
// To try your own, and keep the mappings:
//
//	go test -run TestDocumentsOfAFile -v -artifacts -documents FILE -sample 100
func TestDocumentsOfAFile(t *testing.T) {
	t.Parallel()
	data, err := os.ReadFile(*documentsFile)
	require.NoError(t, err)
	var lines []string
	for line := range bytes.Lines(bytes.TrimSpace(data)) {
		lines = append(lines, string(line))
	}
	db := testenv.RealCouch(t)
	db.Bulk(lines...)
	var docs []json.RawMessage
	for _, doc := range db.Docs() {
		docs = append(docs, json.RawMessage(doc.Body))
	}

	from, err := couch.New(couch.Config{URL: db.URL})
	require.NoError(t, err)
	samples, err := mapping.Sample(t.Context(), from, mapping.SampleOptions{MaxDocs: *sampleSize})
	require.NoError(t, err)
	requireNoLoss(t, from, samples.Docs, docs)
}
