package object_test

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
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
		testenv.ChildFailed(worker(args, func(p *couchflow.Pipeline) error {
			testenv.ChildReady()
			return p.Run(context.Background())
		}))
	}
	m.Run()
}

// worker is given the source, the endpoint, the bucket and the checkpoint's file.
func worker(args []string, run func(*couchflow.Pipeline) error) error {
	source, sourceErr := couch.New(couch.Config{URL: args[0]})
	store, storeErr := s3blob.New(s3blob.Config{Endpoint: args[1], Bucket: args[2], AccessKeyID: testserver.MinIOKey, SecretAccessKey: testserver.MinIOSecret})
	sink, sinkErr := object.New(object.Config{Store: store, Batch: &object.Batch{MaxDocs: 20, MaxWait: time.Hour, Gzip: true}})
	checkpoints := checkpoint.NewFile(args[3])
	p, err := couchflow.New("lake", couchflow.WithSource(source), couchflow.WithSink(sink), couchflow.WithCheckpoints(checkpoints), couchflow.WithCheckpointInterval(time.Millisecond))
	if err := errors.Join(sourceErr, storeErr, sinkErr, err); err != nil {
		return err
	}
	return errors.Join(run(p), checkpoints.Close(), store.Close())
}

// Each worker dies with a batch that is not full, and so only in its memory.
func TestSIGKILLDuringBatchingLosesNothing(t *testing.T) {
	testenv.FullOnly(t)
	source, bucket := testenv.RealCouch(t), minio.NewBucket(t)
	args := []string{source.URL, bucket.Config.Endpoint, bucket.Config.Bucket, filepath.Join(t.TempDir(), "checkpoint.json")}
	for round := range 5 {
		before := len(bucket.Keys(t))
		kill := testenv.StartChild(t, args...)
		for i := range 47 {
			id := fmt.Sprint("doc", (round*31+i)%90)
			if i%9 == 8 {
				source.Put(id, `"doomed":true`)
				source.Delete(id)
			} else {
				source.Put(id, fmt.Sprintf(`"round":%d`, round))
			}
		}
		testenv.Eventually(t, "it has stored batches", func() bool { return len(bucket.Keys(t)) >= before+2 })
		kill()
	}
	require.NoError(t, worker(args, func(p *couchflow.Pipeline) error {
		err := p.CatchUp(t.Context())
		require.Less(t, p.Status().Counts.Written, int64(90), "it resumed from a checkpoint")
		return err
	}))

	objects, got := map[string]string{}, map[string]testenv.Doc{}
	for _, key := range bucket.Keys(t) {
		content, err := bucket.Read(t.Context(), key)
		require.NoError(t, err)
		objects[key] = string(content)
	}
	for key, l := range latest(t, objects) {
		got[key.ID] = testenv.Doc{Rev: l.Rev, Body: testenv.Canonical(t, l.Doc)}
	}
	testenv.RequireSame(t, source.Docs(), got)
}
