package checkpoint

import (
	"context"
	"os"
	"path/filepath"
	"slices"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/state/statefile"
)

// originSuffix names the file of origins.
const originSuffix = ".origins"

var _ couchflow.OriginStore = (*File)(nil)

// SaveWithOrigins implements [couchflow.OriginStore]. It saves c, and then up to 2,000 origins in each atomic step.
func (f *File) SaveWithOrigins(_ context.Context, c couchflow.Checkpoint, origins []couchflow.OriginCheckpoint) error {
	rows, err := encodeOrigins(origins)
	if err != nil {
		return f.wrap(err)
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if err := f.save(c); err != nil {
		return f.wrap(err)
	}
	for chunk := range slices.Chunk(rows, originsPerWrite) {
		if err := f.origins.append(f.lock.Sibling(originSuffix), chunk); err != nil {
			return f.wrapOrigins(err)
		}
	}
	return nil
}

// ListOrigins implements [couchflow.OriginStore]. It needs no lock.
func (f *File) ListOrigins(_ context.Context, q couchflow.OriginQuery) (origins []couchflow.OriginCheckpoint, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	err = f.origins.view(f.originPath(), func(file *os.File) error {
		origins, err = f.origins.index.list(q, func(e extent) ([]byte, error) { return e.read(file) })
		return err
	})
	return origins, f.wrapOrigins(err)
}

// SummarizeOrigins implements [couchflow.OriginStore]. It needs no lock.
func (f *File) SummarizeOrigins(_ context.Context, job string) (summary couchflow.OriginSummary, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	err = f.origins.view(f.originPath(), func(*os.File) error {
		summary = f.origins.index.summary(job)
		return nil
	})
	return summary, f.wrapOrigins(err)
}

// DeleteOrigins implements [couchflow.OriginStore].
func (f *File) DeleteOrigins(_ context.Context, c couchflow.Checkpoint) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if _, err := f.recordsWith(c); err != nil {
		return f.wrap(err)
	}
	return f.wrapOrigins(f.origins.deleteJob(f.lock.Sibling(originSuffix), c.Job))
}

func (f *File) checkOrigins() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	path := f.originPath()
	return f.wrapOrigins(f.origins.view(path, func(*os.File) error { return statefile.CheckWritable(path) }))
}

// originPath returns the file of origins, which lies beside the target of a symbolic link.
func (f *File) originPath() string {
	if f.lock != nil {
		return f.lock.Path + originSuffix
	}
	if target, err := filepath.EvalSymlinks(f.path); err == nil {
		return target + originSuffix
	}
	return f.path + originSuffix
}

func (f *File) wrapOrigins(err error) error {
	if err == nil {
		return nil
	}
	return statefile.Wrap("checkpoint", f.originPath(), statefile.Classify(err))
}
