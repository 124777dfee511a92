package attach_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach"
	"github.com/couchflow/couchflow/blob/fileblob"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/process"
	"github.com/couchflow/couchflow/source/couch"
)

type mirroringSink struct{ testenv.Recorder }

func (*mirroringSink) Mirrors() bool { return true }

func TestWriteBackThatUnmatchesItsDocumentLeavesItInTheSink(t *testing.T) {
	t.Parallel()
	hasFiles := process.Filter(func(c couchflow.Change) bool { return len(c.Attachments) > 0 })
	for name, filter := range map[string]struct {
		selector []byte
		steps    []couchflow.Transformer
	}{
		"a selector": {selector: []byte(`{"_attachments":{"$exists":true}}`)},
		"a step":     {steps: []couchflow.Transformer{hasFiles}},
	} {
		t.Run(name, func(t *testing.T) {
			db, sink := testenv.RealCouch(t), &mirroringSink{}
			db.Put("a", with(files{"a.png": "picture"}))
			source, err := couch.New(couch.Config{URL: db.URL, Selector: filter.selector})
			require.NoError(t, err)
			store, err := fileblob.New(fileblob.Config{Root: t.TempDir()})
			require.NoError(t, err)
			handler, err := attach.New(attach.Config{Source: source, Store: store, WriteBack: attach.WriteBack{Actions: []attach.Action{attach.DeleteAttachments}}})
			require.NoError(t, err)
			p, err := couchflow.New("test", couchflow.WithSource(source), couchflow.WithTransformers(filter.steps...),
				couchflow.WithAttachments(handler), couchflow.WithSink(sink), couchflow.WithCheckpoints(checkpoint.NewMemory()))
			require.NoError(t, err)

			require.NoError(t, p.CatchUp(t.Context()))
			require.NoError(t, p.CatchUp(t.Context()))
			require.NotContains(t, db.Docs()["a"].Body, `"_attachments"`)
			require.Equal(t, couchflow.Upsert, sink.Last("a").Op)

			db.Put("a", `"edited":true`)
			require.NoError(t, p.CatchUp(t.Context()))
			require.Equal(t, couchflow.Remove, sink.Last("a").Op)
		})
	}
}
