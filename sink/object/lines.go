package object

import (
	"bytes"
	"compress/gzip"
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/encoding/wire"
	"github.com/couchflow/couchflow/internal/objects/blobkey"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
)

// batchName is the format of {batch}, which sorts by epoch and number. The hash of the content
// keeps apart jobs and replicas that have both in common, and lets a retry replace its own object.
const batchName = "%016d-%016d-%.12x"

const batchNameWidth = 16 + 1 + 16 + 1 + 24

// A batchFile has the lines of a batch that go into one object, and their indexes in the batch.
type batchFile struct {
	values  *blobkey.Values
	lines   []byte
	indexes []int
}

// writeLines writes one object for each key that the template gives the changes of a batch.
func (s *Sink) writeLines(ctx context.Context, b couchflow.Batch) error {
	var refused couchflow.BatchError
	files := map[string]*batchFile{} // by their keys without {batch}
	job := couchflow.EnvFrom(ctx).Job
	now := time.Now()
	for i := range b.Changes {
		c := &b.Changes[i]
		if c.Op != couchflow.Upsert && s.cfg.OnDelete == Ignore {
			refused.Add(i, couchflow.ErrSkip)
			continue
		}
		values := &blobkey.Values{Change: c, Job: job, Time: now}
		key, err := s.keyOf(values)
		if err != nil {
			refused.Add(i, err)
			continue
		}
		if files[key] == nil {
			files[key] = &batchFile{values: values}
		}
		if err := files[key].add(b, i); err != nil {
			refused.Add(i, err)
		}
	}
	filled := slices.DeleteFunc(slices.Collect(maps.Values(files)), func(f *batchFile) bool { return len(f.indexes) == 0 })
	results := blobkit.Each(ctx, filled, concurrency, func(f *batchFile) error { return s.putFile(ctx, b, f) })
	for n, err := range results {
		if err == nil {
			continue
		}
		// After an error for the whole batch, the pipeline retries it under the same number, or splits it.
		if len(filled) == 1 || couchflow.ClassOf(err) != couchflow.ClassTransient {
			return err
		}
		for _, i := range filled[n].indexes {
			refused.Add(i, err)
		}
	}
	return refused.Err()
}

func (f *batchFile) add(b couchflow.Batch, i int) error {
	members := fmt.Sprintf(`"job":%s,"epoch":%d,"batch":%d,"index":%d,`, rawjson.Quote(f.values.Job), b.Epoch, b.Number, i)
	lines, err := wire.AppendEnvelope(f.lines, b.Changes[i], members)
	if err != nil {
		return couchflow.Reject(fmt.Errorf("object: %w", err))
	}
	lines = append(lines, '\n')
	f.lines = lines
	f.indexes = append(f.indexes, i)
	return nil
}

func (s *Sink) putFile(ctx context.Context, b couchflow.Batch, f *batchFile) error {
	f.values.Batch = fmt.Sprintf(batchName, b.Epoch, b.Number, sha256.Sum256(f.lines))
	key, err := s.keyOf(f.values)
	if err != nil {
		return err
	}
	if s.cfg.Batch.Gzip {
		return s.put(ctx, key, s.compress(f.lines), nil)
	}
	return s.put(ctx, key, f.lines, nil)
}

// compress returns data as gzip. It reuses writers, each of which takes about a megabyte.
func (s *Sink) compress(data []byte) []byte {
	var compressed bytes.Buffer
	w, ok := s.compressors.Get().(*gzip.Writer)
	if !ok {
		w = gzip.NewWriter(nil)
	}
	defer s.compressors.Put(w)
	w.Reset(&compressed)
	_, _ = w.Write(data) // A buffer does not fail.
	_ = w.Close()
	return compressed.Bytes()
}
