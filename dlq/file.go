package dlq

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"sync"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/state/statefile"
)

// File keeps dead letters in a JSON Lines file, synced to disk at each write.
// The line of an entry that is deleted or replaced is overwritten with spaces before
// Delete or Put returns, and the file is rewritten once most of it is blank. A last
// line that a crash cut short is dropped; its write was never acknowledged.
// The keys of all entries are held in memory.
//
// From first use until Close it holds a lock, and another File on the same path
// fails with [couchflow.ErrStateLocked], except that it can list and count in a dry run.
// Pipelines in one process share one File.
type File struct {
	path    string
	mu      sync.Mutex
	lock    *statefile.Lock
	journal *journal
}

// NewFile returns a queue for path. The file and its directory are created at
// first use, along with path + ".lock".
func NewFile(path string) *File { return &File{path: path} }

// Start takes the lock and reads the file, except in a dry run.
func (f *File) Start(_ context.Context, env couchflow.Env) error {
	if env.DryRun {
		return nil
	}
	return f.use(func(*journal) error { return nil })
}

// Check reads the file, if there is one, and tests that it may be written. It does not take the file's lock.
func (f *File) Check(context.Context) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if err := f.peek(func(*journal) error { return nil }); err != nil {
		return err
	}
	return statefile.Wrap("dlq", f.path, statefile.CheckWritable(f.path))
}

// peek runs work on the file as it is now, without its lock. It does nothing if there is no file.
func (f *File) peek(work func(*journal) error) (err error) {
	// A line that another process erases while it is being read looks damaged, but only once.
	for range 3 {
		err = f.peekOnce(work)
		if !errors.Is(err, couchflow.ErrStateDamaged) {
			break
		}
	}
	return err
}

func (f *File) peekOnce(work func(*journal) error) error {
	file, err := os.Open(f.path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return f.wrap(err)
	}
	j := journal{file: file}
	err = j.load()
	if err == nil {
		err = work(&j)
	}
	return f.wrap(errors.Join(err, file.Close()))
}

// Put implements [couchflow.DLQ].
func (f *File) Put(ctx context.Context, deadLetters []couchflow.DeadLetter) error {
	return f.use(func(j *journal) error {
		if err := j.append(deadLetters); err != nil {
			return err
		}
		return f.cleanUp(ctx, j)
	})
}

// List implements [couchflow.DLQ].
func (f *File) List(ctx context.Context, q couchflow.DLQQuery) (deadLetters []couchflow.DeadLetter, err error) {
	err = f.read(ctx, func(j *journal) error {
		deadLetters, err = j.index.list(q, j.read)
		return err
	})
	return deadLetters, err
}

// Delete implements [couchflow.DLQ].
func (f *File) Delete(ctx context.Context, job string, keys []couchflow.DocKey) error {
	return f.use(func(j *journal) error {
		for _, key := range keys {
			j.remove(job, key)
		}
		return f.cleanUp(ctx, j)
	})
}

// Count implements [couchflow.DLQ].
func (f *File) Count(ctx context.Context, job string) (n int, err error) {
	err = f.read(ctx, func(j *journal) error {
		n = len(j.index.entries(job))
		return nil
	})
	return n, err
}

// Close closes the file and releases the lock. The queue can be used again
// afterwards.
func (f *File) Close() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	err := errors.Join(f.closeJournal(), f.lock.Release())
	f.lock = nil
	return f.wrap(err)
}

// read is use for work that changes nothing. A dry run may do that while another File has the lock.
func (f *File) read(ctx context.Context, work func(*journal) error) error {
	err := f.use(work)
	if errors.Is(err, couchflow.ErrStateLocked) && couchflow.EnvFrom(ctx).DryRun {
		return f.peek(work)
	}
	return err
}

// use runs work on the open journal. After a failure the file is read again,
// which also repairs a partial write.
func (f *File) use(work func(*journal) error) (err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.lock == nil {
		f.lock, err = statefile.Acquire(f.path)
		if err != nil {
			return f.wrap(err)
		}
	}
	if f.journal == nil {
		f.journal, err = openJournal(f.lock)
		if err != nil {
			return f.wrap(err)
		}
	}
	if err := work(f.journal); err != nil {
		return f.wrap(errors.Join(err, f.closeJournal()))
	}
	return nil
}

// cleanUp erases the outdated lines, and shrinks the file if it is mostly blank.
func (f *File) cleanUp(ctx context.Context, j *journal) error {
	if len(j.outdated) == 0 {
		return nil
	}
	if err := j.eraseOutdated(); err != nil {
		return err
	}
	if !j.isMostlyBlank() {
		return nil
	}
	// The entries are safe whatever happens now.
	if err := errors.Join(f.lock.Replace(j.copyLive), f.closeJournal()); err != nil {
		couchflow.EnvFrom(ctx).Logger.WarnContext(ctx, "could not shrink the dead-deadLetter file", "error", f.wrap(err))
	}
	return nil
}

func (f *File) closeJournal() error {
	if f.journal == nil {
		return nil
	}
	err := f.journal.file.Close()
	f.journal = nil
	return err
}

func (f *File) wrap(err error) error { return statefile.Wrap("dlq", f.path, statefile.Classify(err)) }
