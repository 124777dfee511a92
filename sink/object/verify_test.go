package object_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/objects/blobprefix"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/sink/object"
)

// A verifiedJob calls a sink as the pipeline of one job and database does.
type verifiedJob struct {
	t        *testing.T
	ctx      context.Context
	sink     *object.Sink
	database string
}

func newVerifiedJob(t *testing.T, store blob.Store, job, database string, cfg object.Config) verifiedJob {
	ctx := couchflow.ContextWithEnv(t.Context(), couchflow.Env{Job: job, Origin: database})
	return verifiedJob{t: t, ctx: ctx, sink: newSink(t, store, cfg), database: database}
}

func bodyOf(id string) string { return fmt.Sprintf(`{"_id":%q,"_rev":"1-a"}`, id) }

func (j verifiedJob) change(op couchflow.Op, id string) couchflow.Change {
	return couchflow.Change{ID: id, Rev: "1-a", Op: op, Origin: j.database, Keyspace: couchflow.Keyspace{Database: j.database}, Doc: []byte(bodyOf(id))}
}

func (j verifiedJob) write(changes ...couchflow.Change) {
	j.t.Helper()
	require.NoError(j.t, j.sink.Write(j.ctx, couchflow.Batch{Changes: changes}))
}

func (j verifiedJob) upsert(ids ...string) {
	j.t.Helper()
	for _, id := range ids {
		j.write(j.change(couchflow.Upsert, id))
	}
}

// listed returns the sorted documents as "id@rev".
func (j verifiedJob) listed() (docs []string) {
	j.t.Helper()
	for doc, err := range j.sink.List(j.ctx, couchflow.DepthRevisions) {
		require.NoError(j.t, err)
		docs = append(docs, doc.Key.ID+"@"+doc.Rev)
	}
	slices.Sort(docs)
	return docs
}

func (j verifiedJob) verdict(depth couchflow.Depth, c couchflow.Change) couchflow.Verdict {
	j.t.Helper()
	verdicts, err := j.sink.Compare(j.ctx, []couchflow.Change{c}, depth)
	require.NoError(j.t, err)
	return verdicts[0]
}

func (j verifiedJob) onRemoval(id string) couchflow.Verdict {
	j.t.Helper()
	return j.verdict(couchflow.DepthRevisions, j.change(couchflow.Remove, id))
}

func (f *dirStore) plant(t *testing.T, key, content string, metadata map[string]string) {
	require.NoError(t, f.Store.Put(t.Context(), blob.Object{Key: key, Body: strings.NewReader(content), Metadata: metadata}))
}

func TestOnlyStableKeysCanBeVerified(t *testing.T) {
	for _, tt := range []struct {
		cfg        object.Config
		holdsState bool
		reason     string
	}{
		{object.Config{}, true, ""},
		{object.Config{OnDelete: object.Ignore}, true, ""},
		{object.Config{Key: "{doc.tenant}/{doc_id}"}, true, "with {doc.tenant} in the key"},
		{object.Config{Key: "{doc_id}/{rev}"}, false, "with {rev} in the key"},
		{object.Config{Key: "{year}/{doc_id}"}, false, "with {year} in the key"},
		{object.Config{Batch: &object.Batch{}}, false, "batches are a log"},
	} {
		sink := newSink(t, newDirStore(t), tt.cfg)
		require.Equal(t, tt.holdsState, sink.HoldsState(), tt.cfg.Key)
		if tt.reason == "" {
			require.NoError(t, sink.CheckVerifiable())
		} else {
			require.ErrorContains(t, sink.CheckVerifiable(), tt.reason)
		}
	}
	require.ErrorContains(t, newSink(t, newMemory(), object.Config{}).CheckVerifiable(), "cannot list")
}

func TestListingLeavesOutWhatIsNoDocumentOfTheJob(t *testing.T) {
	store := newDirStore(t)
	job := newVerifiedJob(t, store, "job", "db", object.Config{Prefix: "in"})
	job.upsert("a")
	newVerifiedJob(t, store, "nested", "other", object.Config{Prefix: "in/sub"}).upsert("b")
	newVerifiedJob(t, store, "history", "other", object.Config{Prefix: "in", Key: "{origin}-{doc_id}_{rev}.json"}).upsert("c")
	store.plant(t, "in/a-data.json", bodyOf("a-data"), map[string]string{blobprefix.MetaUploadedAt: "2026-04-18T12:00:00Z"})
	store.plant(t, "in/old-data.json", "{}", map[string]string{"couchflow_uploaded_at": "2026-04-18T12:00:00Z"})
	store.plant(t, "in/notes.txt", "", nil)
	store.plant(t, "in/not escaped.json", "{}", nil)
	require.Equal(t, []string{"a@1-a"}, job.listed())
	require.Equal(t, couchflow.VerdictSame, job.onRemoval("a-data"))
	require.Equal(t, couchflow.VerdictUnknown, job.verdict(couchflow.DepthContents, job.change(couchflow.Upsert, "a-data")))

	store.plant(t, "in/copy.json", bodyOf("a"), nil)
	require.Equal(t, []string{"a@1-a", "copy@1-a"}, job.listed())
	require.Equal(t, couchflow.VerdictUnknown, job.onRemoval("copy"))
}

func TestEachJobListsItsOwnDocuments(t *testing.T) {
	for _, cfg := range []object.Config{
		{Key: "{origin}/{doc_id}"}, {Key: "{doc_id}.{origin}"}, {Key: "{job_id}-{doc_id}"},
		{Key: "{database}/{collection}/{doc_id}"}, {Key: "{doc_id}/{database}"}, {AllowMixedOrigins: true},
	} {
		store := newDirStore(t)
		first, second := newVerifiedJob(t, store, "first", "a.b", cfg), newVerifiedJob(t, store, "second", "c-d", cfg)
		first.upsert("x-1.y")
		second.upsert("z")
		require.Equal(t, []string{"x-1.y@1-a"}, first.listed(), cfg.Key)
		require.Equal(t, []string{"z@1-a"}, second.listed(), cfg.Key)
		require.Equal(t, couchflow.VerdictSame, first.onRemoval("z"), cfg.Key)
		require.Equal(t, couchflow.VerdictStale, second.onRemoval("z"), cfg.Key)
	}
}

func TestAnObjectThatMayBeAnothersIsNeverStale(t *testing.T) {
	t.Run("mixed origins without metadata", func(t *testing.T) {
		store := newDirStore(t)
		store.plant(t, "a.json", bodyOf("a"), nil)
		require.Equal(t, couchflow.VerdictUnknown, newVerifiedJob(t, store, "job", "db", object.Config{AllowMixedOrigins: true}).onRemoval("a"))
	})
	t.Run("a file that the sink never wrote", func(t *testing.T) {
		store := newDirStore(t)
		job := newVerifiedJob(t, store, "job", "db", object.Config{})
		store.plant(t, "manifest.json", `{"owner":"the data team"}`, nil)
		require.Equal(t, couchflow.VerdictUnknown, job.onRemoval("manifest"))
		require.Equal(t, couchflow.VerdictUnknown, job.verdict(couchflow.DepthRevisions, job.change(couchflow.Delete, "manifest")))

		store.plant(t, "a.json", bodyOf("a"), nil) // The first release stored no metadata.
		require.Equal(t, couchflow.VerdictSame, job.verdict(couchflow.DepthContents, job.change(couchflow.Upsert, "a")))
		require.Equal(t, couchflow.VerdictStale, job.onRemoval("a"))
	})
	t.Run("a removal without its keyspace", func(t *testing.T) {
		job := newVerifiedJob(t, newDirStore(t), "job", "db", object.Config{Key: "{database}/{doc_id}"})
		job.upsert("a")
		require.Equal(t, couchflow.VerdictUnknown, job.verdict(couchflow.DepthRevisions, couchflow.Change{ID: "a", Origin: "db", Op: couchflow.Remove}))
	})
	t.Run("another job of the same database", func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			store := newDirStore(t)
			job := newVerifiedJob(t, store, "job", "db", object.Config{})
			job.upsert("a")
			newVerifiedJob(t, store, "second", "db", object.Config{}).upsert("b")
			unmatched := job.change(couchflow.Remove, "b")
			unmatched.Unmatched = true
			require.Equal(t, couchflow.VerdictKept, job.verdict(couchflow.DepthRevisions, unmatched))
			require.Equal(t, couchflow.VerdictUnknown, job.onRemoval("b"))
			require.Equal(t, couchflow.VerdictStale, job.verdict(couchflow.DepthRevisions, job.change(couchflow.Delete, "b")))
		})
	})
}

func TestIDsThatAKeyHidesComeFromTheBody(t *testing.T) {
	long := strings.Repeat("x", 300)
	job := newVerifiedJob(t, newDirStore(t), "job", "db", object.Config{Sanitize: true})
	job.upsert("a:b", long)
	require.Equal(t, []string{"a:b@1-a", long + "@1-a"}, job.listed())
	require.Equal(t, couchflow.VerdictUnknown, job.verdict(couchflow.DepthRevisions, job.change(couchflow.Upsert, "a_b")))

	for _, id := range []string{"a:b", long, "c_d"} {
		bare := job.change(couchflow.Upsert, id)
		bare.Doc = []byte("{}")
		job.write(bare)
		require.Equal(t, couchflow.VerdictSame, job.verdict(couchflow.DepthRevisions, bare))
	}
	require.Equal(t, []string{"@", "@", "c_d@"}, job.listed())
}

func TestARevisionIsFoundAtTheEndOfALargeBody(t *testing.T) {
	job := newVerifiedJob(t, newDirStore(t), "job", "db", object.Config{})
	large := job.change(couchflow.Upsert, "a")
	large.Doc = fmt.Appendf(nil, `{"text":%q,"_id":"a","_rev":"1-a"}`, strings.Repeat("x", 200_000))
	job.write(large)
	require.Equal(t, []string{"a@1-a"}, job.listed())
	require.Equal(t, couchflow.VerdictSame, job.verdict(couchflow.DepthContents, large))
}

func TestWriteRepairsADamagedObjectOfTheSameRevision(t *testing.T) {
	store := newDirStore(t)
	job := newVerifiedJob(t, store, "job", "db", object.Config{OnDelete: object.Tombstone})
	a := job.change(couchflow.Upsert, "a")
	for _, damaged := range []string{
		"", bodyOf("a")[:12], bodyOf("a") + "\n", bodyOf("a") + strings.Repeat(" ", 100_000), `{"_rev":"1-a","_id":"a"}`,
	} {
		store.plant(t, "a.json", damaged, nil)
		require.Equal(t, couchflow.VerdictStale, job.verdict(couchflow.DepthContents, a), "%.100s", damaged)
		job.write(a)
		require.Equal(t, couchflow.VerdictSame, job.verdict(couchflow.DepthContents, a))
	}
	job.write(job.change(couchflow.Remove, "a"))
	require.Equal(t, couchflow.VerdictMissing, job.verdict(couchflow.DepthRevisions, a), "the tombstone has the same revision")
}

func TestAMalformedObjectMatchesNoRevision(t *testing.T) {
	store := newDirStore(t)
	job := newVerifiedJob(t, store, "job", "db", object.Config{})
	whole, bare := job.change(couchflow.Upsert, "a"), job.change(couchflow.Upsert, "a")
	bare.Doc = []byte(`{"n":1}`)
	for _, malformed := range []string{"", "null", "<html>", strings.TrimSuffix(bodyOf("a"), "}"), strings.Repeat("\x00", 100_000)} {
		store.plant(t, "a.json", malformed, nil)
		require.Equal(t, []string{"a@malformed"}, job.listed())
		require.Equal(t, couchflow.VerdictStale, job.verdict(couchflow.DepthRevisions, whole))
		require.Equal(t, couchflow.VerdictStale, job.verdict(couchflow.DepthRevisions, bare))
	}

	store.plant(t, "a.json", "<a/>", nil)
	require.Equal(t, []string{"a@"}, newVerifiedJob(t, store, "job", "db", object.Config{ContentType: "text/xml"}).listed())
}

func TestAnAccountWithFewRightsNeverPassesAsClean(t *testing.T) {
	store := newDirStore(t)
	job := newVerifiedJob(t, store, "job", "db", object.Config{})
	job.upsert("a")
	store.denied = "get"
	require.Equal(t, []string{"@"}, job.listed())
	require.Equal(t, couchflow.VerdictUnknown, job.verdict(couchflow.DepthRevisions, job.change(couchflow.Upsert, "a")))

	store.denied = "list"
	var last error
	for _, err := range job.sink.List(job.ctx, couchflow.DepthRevisions) {
		last = err
	}
	require.ErrorIs(t, last, errors.ErrUnsupported)
}

func TestListingOfAnotherOriginsPrefixFails(t *testing.T) {
	store := newDirStore(t)
	require.NoError(t, newSink(t, store, object.Config{}).Write(t.Context(), testsql.Batch(bodyOf("a"))))
	job := newVerifiedJob(t, store, "job", "other", object.Config{})
	var last error
	for _, err := range job.sink.List(job.ctx, couchflow.DepthRevisions) {
		last = err
	}
	require.ErrorContains(t, last, `belong to the origin "db"`)
}

func TestVersionFollowsWhatIsStoredAndWhere(t *testing.T) {
	store := newDirStore(t)
	versionOf := func(store blob.Store, cfg object.Config) string {
		sink := newSink(t, store, cfg)
		require.NoError(t, sink.Start(t.Context(), couchflow.Env{}))
		return sink.Version()
	}
	seen := map[string]bool{versionOf(newDirStore(t), object.Config{}): true}
	for _, cfg := range []object.Config{
		{}, {Prefix: "in"}, {Key: "{doc_id}"}, {Sanitize: true}, {Sanitize: true, Replacement: "-"}, {ContentType: "text/plain"},
		{AllowMixedOrigins: true}, {Batch: &object.Batch{}}, {Batch: &object.Batch{Gzip: true}},
	} {
		version := versionOf(store, cfg)
		require.False(t, seen[version], version)
		seen[version] = true
	}
	require.True(t, seen[versionOf(store, object.Config{Prefix: "/in/", Key: "{doc_id}.json"})])
	require.True(t, seen[versionOf(store, object.Config{Batch: &object.Batch{MaxDocs: 7}})])
}
