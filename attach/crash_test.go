package attach_test

import (
	"context"
	"errors"
	"io"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach"
	"github.com/couchflow/couchflow/attach/attachsource"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/blob/s3blob"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/internal/testutil/testblob"
	"github.com/couchflow/couchflow/internal/testutil/testblob/minio"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testserver"
	"github.com/couchflow/couchflow/sink/object"
	"github.com/couchflow/couchflow/source/couch"
)

func TestMain(m *testing.M) {
	testblob.KeepOffClouds()
	if args := testenv.ChildArgs(); args != nil {
		w := worker{args[0], args[1], args[2], args[3], args[4], args[5], args[6]}
		_, err := w.catchUp(context.Background())
		testenv.ChildFailed(errors.Join(err, errors.New("it never reached "+w.stopAt)))
	}
	m.Run()
}

// A worker copies documents and files to one bucket. As a child process, it stands
// still at one step until it is killed.
type worker struct{ source, admin, endpoint, bucket, state, action, stopAt string }

func (w worker) start(t testing.TB) (kill func()) {
	return testenv.StartChild(t, w.source, w.admin, w.endpoint, w.bucket, w.state, w.action, w.stopAt)
}

func (w worker) reach(step string) {
	if step == w.stopAt {
		testenv.ChildReady()
		select {}
	}
}

func (w worker) around(step string, call func() error) error {
	w.reach("before " + step)
	err := call()
	w.reach("after " + step)
	return err
}

type steppedSource struct {
	*couch.Source
	worker
}

// ReadAttachments stops in the second part of a large upload.
func (s steppedSource) ReadAttachments(ctx context.Context, q attachsource.Query, found func(attachsource.Content) error) error {
	return s.Source.ReadAttachments(ctx, q, func(c attachsource.Content) error {
		if c.Name == "large" {
			c.Body = io.MultiReader(io.LimitReader(c.Body, 17<<19), midway(s.worker), c.Body)
		}
		return found(c)
	})
}

type midway worker

func (m midway) Read([]byte) (int, error) {
	worker(m).reach("mid-download")
	worker(m).reach("mid-spool")
	return 0, io.EOF
}

func (s steppedSource) WriteDocument(ctx context.Context, next attachsource.Revision) error {
	return s.around("the write-back", func() error { return s.Source.WriteDocument(ctx, next) })
}

func (s steppedSource) Purge(ctx context.Context, current attachsource.Revision) error {
	return s.around("the write-back", func() error { return s.Source.Purge(ctx, current) })
}

type steppedStore struct {
	blob.Store
	worker
	step string
}

func (s steppedStore) Put(ctx context.Context, o blob.Object) error {
	return s.around(s.step, func() error { return s.Store.Put(ctx, o) })
}

func (w worker) catchUp(ctx context.Context) (read int64, _ error) {
	source, sourceErr := couch.New(couch.Config{URL: w.source})
	admin, adminErr := couch.New(couch.Config{URL: w.admin})
	store, storeErr := s3blob.New(s3blob.Config{Endpoint: w.endpoint, Bucket: w.bucket, AccessKeyID: testserver.MinIOKey, SecretAccessKey: testserver.MinIOSecret})
	sink, sinkErr := object.New(object.Config{Store: steppedStore{store, w, "the sink"}})
	cfg := attach.Config{
		Source: steppedSource{source, w}, Store: steppedStore{store, w, "an upload"},
		Spool:     attach.Spool{Always: w.stopAt == "mid-spool", Threshold: 1, Dir: w.state},
		WriteBack: attach.WriteBack{Actions: []attach.Action{attach.Action(w.action)}, Deletes: attach.IgnoreDeletes},
	}
	if w.action == string(attach.Purge) {
		cfg.WriteBack.Admin = steppedSource{admin, w}
	}
	handler, handlerErr := attach.New(cfg)
	checkpoints := checkpoint.NewFile(filepath.Join(w.state, "checkpoint.json"))
	p, err := couchflow.New("crash", couchflow.WithSource(source), couchflow.WithAttachments(handler), couchflow.WithSink(sink),
		couchflow.WithCheckpoints(checkpoints), couchflow.WithCheckpointInterval(time.Millisecond))
	if err := errors.Join(sourceErr, adminErr, storeErr, sinkErr, handlerErr, err); err != nil {
		return 0, err
	}
	err = p.CatchUp(ctx)
	return p.Status().Counts.Read, errors.Join(err, checkpoints.Close(), store.Close())
}

func TestSIGKILLAtEachStepLosesNothing(t *testing.T) {
	testenv.FullOnly(t)
	crash := func(t *testing.T, db *testenv.Couch, actions ...attach.Action) {
		bucket := minio.NewBucket(t)
		w := worker{source: db.URL, admin: db.AdminURL, endpoint: bucket.Config.Endpoint, bucket: bucket.Config.Bucket, state: t.TempDir()}
		for _, action := range actions {
			steps := []string{"before an upload", "after an upload", "before the sink", "after the sink", "before the write-back", "after the write-back"}
			if action == attach.DeleteAttachments {
				steps = append(steps, "mid-download", "mid-spool")
			}
			for _, step := range steps {
				id, want := strings.ReplaceAll(string(action)+" "+step, " ", "_"), files{"a.txt": "text of " + step, "b": noise(500)}
				if strings.HasPrefix(step, "mid-") {
					want["large"] = noise(9 << 20)
				}
				db.Put(id, `"n":1,`+with(want))
				w.action, w.stopAt = string(action), step
				w.start(t)()
				requireSomewhere(t, db, bucket, id, want)

				w.stopAt = ""
				for runs := 0; ; runs++ {
					read, err := w.catchUp(t.Context())
					require.NoError(t, err)
					require.Less(t, runs, 4, "the feed never becomes idle")
					if read == 0 {
						break
					}
				}
				requireInBucket(t, bucket, id, want)
				doc, exists := db.Docs()[id]
				require.Equal(t, action != attach.DeleteDoc && action != attach.Purge, exists, id)
				if exists {
					require.Equal(t, "2-", doc.Rev[:2], id)
					require.Len(t, gjson.Get(doc.Body, "attachments_external").Map(), len(want))
					require.Equal(t, action != attach.DeleteAttachments, gjson.Get(doc.Body, "_attachments").Exists())
				}
			}
		}
	}
	all := []attach.Action{attach.UpdateDoc, attach.DeleteAttachments, attach.DeleteDoc, attach.Purge}
	t.Run("CouchDB", func(t *testing.T) { crash(t, testenv.RealCouch(t), all...) })
	t.Run("Sync Gateway", func(t *testing.T) { crash(t, testenv.RealGateway(t).NewDatabase(t, ""), append(all, attach.SetTTL)...) })
}

// requireSomewhere holds at every moment: what the source has lost, the bucket has.
func requireSomewhere(t *testing.T, db *testenv.Couch, bucket *minio.Bucket, id string, want files) {
	if !gjson.Get(db.Docs()[id].Body, "_attachments").Exists() {
		requireInBucket(t, bucket, id, want)
	}
	for _, key := range bucket.Keys(t) {
		if strings.HasPrefix(key, "attachments/"+id+"/") {
			content, err := bucket.Read(t.Context(), key)
			require.NoError(t, err)
			require.True(t, want[filepath.Base(key)] == string(content), key)
		}
	}
}

func requireInBucket(t *testing.T, bucket *minio.Bucket, id string, want files) {
	doc, err := bucket.Read(t.Context(), id+".json")
	require.NoError(t, err, id)
	require.EqualValues(t, 1, gjson.GetBytes(doc, "n").Int())
	for name, content := range want {
		got, err := bucket.Read(t.Context(), gjson.GetBytes(doc, "attachments_external").Map()[name].Get("key").Str)
		require.NoError(t, err, id)
		require.True(t, content == string(got), "%s of %s", name, id)
	}
}
