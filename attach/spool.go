package attach

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach/attachsource"
	"github.com/couchflow/couchflow/internal/errs"
)

// The spool touches no other files in its folder.
const (
	spoolSuffix  = ".couchflow-spool"
	gzippedInfix = ".gz"
)

// A spool keeps files on disk. Whatever it gives back is verified again, so a file
// need not be synced, and may be deleted at any time.
type spool struct {
	Spool
	room      *semaphore.Weighted
	nextSweep atomic.Int64 // in Unix nanoseconds
	create    func(path string) (*os.File, error)

	mu       sync.Mutex
	inUse    map[string]int // by name
	reserved int64
}

func newSpool(cfg Spool) *spool {
	return &spool{Spool: cfg, room: semaphore.NewWeighted(cfg.MaxBytes), inUse: map[string]int{}, create: func(path string) (*os.File, error) {
		return os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	}}
}

func (s *spool) path(name string, gzipped bool) string {
	if gzipped {
		name += gzippedInfix
	}
	return filepath.Join(s.Dir, name+spoolSuffix)
}

// start makes sure that the folder can be written to, and sweeps it.
func (s *spool) start(ctx context.Context) error {
	var probe *os.File
	err := os.MkdirAll(s.Dir, 0o700)
	if err == nil {
		probe, err = os.CreateTemp(s.Dir, "*"+spoolSuffix)
	}
	if err != nil {
		return couchflow.Fatal(fmt.Errorf("attach: %s: %w", errs.SettingName(ctx, "Spool.Dir"), err))
	}
	_, _ = probe.Close(), os.Remove(probe.Name()) // A sweep would get it.
	s.nextSweep.Store(0)
	s.sweepIfDue(ctx)
	return nil
}

// sweepIfDue is called for each change, since nothing may run once the pipeline has stopped.
func (s *spool) sweepIfDue(ctx context.Context) {
	now, due := time.Now(), s.nextSweep.Load()
	if now.UnixNano() >= due && s.nextSweep.CompareAndSwap(due, now.Add(min(s.TTL, time.Minute)).UnixNano()) {
		s.sweep(ctx)
	}
}

// sweep deletes the idle files that are too old, and the oldest of those that do not fit.
func (s *spool) sweep(ctx context.Context) {
	s.mu.Lock()
	defer s.mu.Unlock()
	var idle []fs.FileInfo
	entries, _ := os.ReadDir(s.Dir) // Writing there will say what is wrong.
	for _, entry := range entries {
		name, isOurs := strings.CutSuffix(entry.Name(), spoolSuffix)
		if info, err := entry.Info(); err == nil && isOurs && s.inUse[strings.TrimSuffix(name, gzippedInfix)] == 0 {
			idle = append(idle, info)
		}
	}
	slices.SortFunc(idle, func(a, b fs.FileInfo) int { return b.ModTime().Compare(a.ModTime()) })
	used := s.reserved
	for _, info := range idle {
		if used+info.Size() <= s.MaxBytes && time.Since(info.ModTime()) <= s.TTL {
			used += info.Size()
		} else if os.Remove(filepath.Join(s.Dir, info.Name())) == nil {
			count(ctx, tempFilesCleaned, 1)
		}
	}
}

func (s *spool) has(name string) bool {
	return slices.ContainsFunc([]bool{false, true}, func(gzipped bool) bool {
		_, err := os.Lstat(s.path(name, gzipped))
		return err == nil
	})
}

// A slot is the room for one file.
type slot struct {
	spool   *spool
	name    string
	size    int64
	file    *os.File
	gzipped bool
	// keep leaves the file for another attempt.
	keep bool
}

// take waits for room, which must not be more than MaxBytes.
func (s *spool) take(ctx context.Context, name string, size int64) (*slot, error) {
	if err := s.room.Acquire(ctx, size); err != nil {
		return nil, err
	}
	s.mu.Lock()
	s.inUse[name]++
	s.reserved += size
	s.mu.Unlock()
	s.sweep(ctx)
	return &slot{spool: s, name: name, size: size}, nil
}

func (s *slot) release() {
	if s.file != nil {
		_ = s.file.Close() // It was read back.
	}
	if !s.keep {
		s.remove()
	}
	s.spool.mu.Lock()
	defer s.spool.mu.Unlock()
	if s.spool.inUse[s.name]--; s.spool.inUse[s.name] == 0 {
		delete(s.spool.inUse, s.name)
	}
	s.spool.reserved -= s.size
	s.spool.room.Release(s.size)
}

// remove leaves to the sweep what it cannot delete.
func (s *slot) remove() {
	_, _ = os.Remove(s.spool.path(s.name, false)), os.Remove(s.spool.path(s.name, true))
}

// fill saves a download, and returns the size of the user's file. A full disk is
// transient, so the pipeline goes on once there is room.
func (s *slot) fill(ctx context.Context, download *verifier) (size int64, err error) {
	s.remove()
	s.gzipped = download.gzipped
	if err = os.MkdirAll(s.spool.Dir, 0o700); err == nil {
		s.file, err = s.spool.create(s.spool.path(s.name, s.gzipped))
	}
	if err == nil {
		size, err = download.saveTo(s.file, s.size)
	}
	if _, onDisk := errors.AsType[*fs.PathError](err); onDisk {
		err = fmt.Errorf("the spool in %s cannot take it; make room there, or set %s: %w", s.spool.Dir, errs.SettingName(ctx, "Spool.Dir"), err)
	}
	return size, err
}

// reopen reads through verify the file that an earlier attempt left, and returns its size.
func (s *slot) reopen(verify func(attachsource.Content) io.Reader) (size int64, err error) {
	for _, s.gzipped = range []bool{false, true} {
		if s.file, err = os.Open(s.spool.path(s.name, s.gzipped)); err == nil {
			return io.Copy(io.Discard, verify(s.content()))
		}
	}
	return 0, err
}

func (s *slot) content() attachsource.Content {
	return attachsource.Content{Body: io.NewSectionReader(s.file, 0, math.MaxInt64), Gzipped: s.gzipped}
}
