package checkpoint

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"os"
	"sync"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/wire"
	"github.com/couchflow/couchflow/internal/state/statefile"
)

// File keeps checkpoints in a JSON file, which each save replaces atomically
// and syncs to disk.
//
// From Start or the first Save until Close it holds a lock, and another File on
// the same path fails with [couchflow.ErrStateLocked]. Pipelines in one process
// share one File.
//
// A job of many origins appends their checkpoints to a second file, whose name ends in ".origins".
type File struct {
	path    string
	mu      sync.Mutex
	lock    *statefile.Lock
	origins originLog
}

// NewFile returns a store for path. The file and its directory are created when
// they are first needed, along with path + ".lock".
func NewFile(path string) *File { return &File{path: path} }

// Start takes the lock, except in a dry run.
func (f *File) Start(_ context.Context, env couchflow.Env) error {
	if env.DryRun {
		return nil
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.wrap(f.acquire())
}

// Check reads the file, if there is one, and tests that it may be written.
func (f *File) Check(ctx context.Context) error {
	_, err := readRecords(f.path)
	if err == nil {
		err = statefile.CheckWritable(f.path)
	}
	if err == nil && couchflow.EnvFrom(ctx).ManyOrigins {
		return f.checkOrigins()
	}
	return f.wrap(err)
}

// Load implements [couchflow.CheckpointStore]. It needs no lock.
func (f *File) Load(_ context.Context, job string) (couchflow.Checkpoint, error) {
	records, err := readRecords(f.path)
	if err != nil {
		return couchflow.Checkpoint{}, f.wrap(err)
	}
	c, err := decode(job, records[job])
	return c, f.wrap(err)
}

// Save implements [couchflow.CheckpointStore].
func (f *File) Save(_ context.Context, c couchflow.Checkpoint) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.wrap(f.save(c))
}

func (f *File) save(c couchflow.Checkpoint) error {
	records, err := f.recordsWith(c)
	if err != nil {
		return err
	}
	return f.lock.Replace(func(w io.Writer) error {
		encoder := json.NewEncoder(w)
		encoder.SetIndent("", "  ")
		return encoder.Encode(records)
	})
}

// recordsWith takes the lock, and returns the file's records as they would be after a save of c.
func (f *File) recordsWith(c couchflow.Checkpoint) (map[string]json.RawMessage, error) {
	if err := f.acquire(); err != nil {
		return nil, err
	}
	records, err := readRecords(f.lock.Path)
	if err != nil {
		return nil, err
	}
	records[c.Job], err = encode(c, records[c.Job])
	return records, err
}

// Close releases the lock. The store can be used again afterwards.
func (f *File) Close() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	err := f.lock.Release()
	f.lock = nil
	f.origins = originLog{}
	return f.wrap(err)
}

func (f *File) acquire() (err error) {
	if f.lock == nil {
		f.lock, err = statefile.Acquire(f.path)
	}
	return err
}

func (f *File) wrap(err error) error { return statefile.Wrap("checkpoint", f.path, err) }

// readRecords returns the file's records by job. It fails if any record is unreadable,
// so that a save never overwrites a file that holds something else.
func readRecords(path string) (map[string]json.RawMessage, error) {
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return map[string]json.RawMessage{}, nil
	}
	if err != nil {
		return nil, statefile.Classify(err)
	}
	var records map[string]json.RawMessage
	if err := json.Unmarshal(data, &records); err != nil {
		return nil, wire.Damaged(err)
	}
	if records == nil {
		return nil, wire.Damaged(errors.New("the file holds no JSON object"))
	}
	for job, record := range records {
		if _, err := decode(job, record); err != nil {
			return nil, err
		}
	}
	return records, nil
}
