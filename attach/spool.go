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

// The spool touches only the files whose names end in spoolSuffix.
const (
	spoolSuffix  = ".couchflow-spool"
	gzippedInfix = ".gz"
)

// A spool keeps files on disk between their download and their upload. A spooled file is
// verified again when it is read, so it need not be synced, and may be deleted at any time.
type spool struct {
	Spool
	space     *semaphore.Weighted // in bytes
	nextSweep atomic.Int64        // in Unix nanoseconds
	create    func(path string) (*os.File, error)

	mu       sync.Mutex
	inUse    map[string]int // the number of slots, by name
	reserved int64
}

func newSpool(cfg Spool) *spool {
	create := func(path string) (*os.File, error) { return os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600) }
	return &spool{Spool: cfg, space: semaphore.NewWeighted(cfg.MaxBytes), create: create, inUse: map[string]int{}}
}

func (s *spool) path(name string, gzipped bool) string {
	if gzipped {
		name += gzippedInfix
	}
	return filepath.Join(s.Dir, name+spoolSuffix)
}

// start makes sure that the directory can be written to, and sweeps it.
func (s *spool) start(ctx context.Context) error {
	var probe *os.File
	err := os.MkdirAll(s.Dir, 0o700)
	if err == nil {
		probe, err = os.CreateTemp(s.Dir, "*"+spoolSuffix)
	}
	if err != nil {
		return couchflow.Fatal(fmt.Errorf("attach: %s: %w", errs.SettingName(ctx, "Spool.Dir"), err))
	}
	_ = probe.Close()
	_ = os.Remove(probe.Name()) // A sweep removes it if this fails.
	s.nextSweep.Store(0)
	s.sweepIfDue(ctx)
	return nil
}

// sweepIfDue is called for each change. There is no timer, since nothing may run once the
// pipeline has stopped.
func (s *spool) sweepIfDue(ctx context.Context) {
	now, due := time.Now(), s.nextSweep.Load()
	if now.UnixNano() >= due && s.nextSweep.CompareAndSwap(due, now.Add(min(s.TTL, time.Minute)).UnixNano()) {
		s.sweep(ctx)
	}
}

// sweep deletes the idle files that are older than TTL, and the oldest files beyond MaxBytes.
func (s *spool) sweep(ctx context.Context) {
	s.mu.Lock()
	defer s.mu.Unlock()
	var idle []fs.FileInfo
	entries, _ := os.ReadDir(s.Dir) // The next write reports any problem.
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

// A slot is the space that is reserved for one file.
type slot struct {
	spool   *spool
	name    string
	size    int64
	file    *os.File
	gzipped bool
	// keep makes release leave the file for another attempt.
	keep bool
}

// reserve waits until size bytes are free. The size must not exceed MaxBytes.
func (s *spool) reserve(ctx context.Context, name string, size int64) (*slot, error) {
	if err := s.space.Acquire(ctx, size); err != nil {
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
		_ = s.file.Close() // The content is verified whenever it is read.
	}
	if !s.keep {
		s.remove()
	}
	s.spool.mu.Lock()
	defer s.spool.mu.Unlock()
	s.spool.inUse[s.name]--
	if s.spool.inUse[s.name] == 0 {
		delete(s.spool.inUse, s.name)
	}
	s.spool.reserved -= s.size
	s.spool.space.Release(s.size)
}

// remove deletes the slot's file. If that fails, a later sweep deletes it.
func (s *slot) remove() {
	_ = os.Remove(s.spool.path(s.name, false))
	_ = os.Remove(s.spool.path(s.name, true))
}

// fill saves a download, and returns its decompressed size. A full disk is a transient error,
// so the pipeline goes on once there is space.
func (s *slot) fill(ctx context.Context, download *verifier) (size int64, err error) {
	s.remove()
	s.gzipped = download.gzipped
	err = os.MkdirAll(s.spool.Dir, 0o700)
	if err == nil {
		s.file, err = s.spool.create(s.spool.path(s.name, s.gzipped))
	}
	if err == nil {
		size, err = download.saveTo(s.file, s.size)
	}
	if _, isDiskError := errors.AsType[*fs.PathError](err); isDiskError {
		err = fmt.Errorf("the spool in %s cannot take it; make room there, or set %s: %w", s.spool.Dir, errs.SettingName(ctx, "Spool.Dir"), err)
	}
	return size, err
}

// reopen opens the file that an earlier attempt left, and reports whether that succeeded.
func (s *slot) reopen() bool {
	for _, gzipped := range []bool{false, true} {
		if file, err := os.Open(s.spool.path(s.name, gzipped)); err == nil {
			s.file = file
			s.gzipped = gzipped
			return true
		}
	}
	return false
}

// content returns a reader from the start of the file.
func (s *slot) content() attachsource.Content {
	return attachsource.Content{Body: io.NewSectionReader(s.file, 0, math.MaxInt64), Gzipped: s.gzipped}
}
