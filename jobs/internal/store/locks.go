package store

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"

	"github.com/gofrs/flock"

	"github.com/couchflow/couchflow"
)

// fileLocks are the leases of a SQLite state. All its processes are on one machine, so
// the operating system can hand a lock on at the moment when its holder dies.
type fileLocks struct {
	directory atomic.Pointer[string] // nil for a database in memory
	held      sync.Map               // the names that this store holds
}

func (l *fileLocks) useDirectoryBeside(sqlitePath string) {
	if sqlitePath != "" {
		l.directory.Store(new(sqlitePath + "-locks"))
	}
}

// LockCheckpoint takes the right to run the job that has the named checkpoint, on a SQLite
// state. It returns [couchflow.ErrLeaseHeld] if that right is taken.
func (s *Store) LockCheckpoint(checkpoint string) (unlock func(), err error) {
	return s.locks.lock("checkpoint " + checkpoint)
}

// path returns the file of a lock, or "" if the database is in memory.
func (l *fileLocks) path(name string) string {
	directory := l.directory.Load()
	if directory == nil {
		return ""
	}
	return filepath.Join(*directory, fmt.Sprintf("%.16x", sha256.Sum256([]byte(name))))
}

func (l *fileLocks) lock(name string) (unlock func(), err error) {
	if _, isHeld := l.held.LoadOrStore(name, true); isHeld {
		return nil, couchflow.ErrLeaseHeld
	}
	path := l.path(name)
	if path == "" {
		return func() { l.held.Delete(name) }, nil
	}
	file, err := lockFile(path)
	if err != nil {
		l.held.Delete(name)
		return nil, err
	}
	return func() {
		_ = file.Close() // Closing gives the lock up even if it fails.
		l.held.Delete(name)
	}, nil
}

// lockAndRemove is lock for a name that is never used again, so its file can go with the lock.
func (l *fileLocks) lockAndRemove(name string) (unlock func(), err error) {
	unlockOnly, err := l.lock(name)
	if err != nil {
		return nil, err
	}
	return func() {
		unlockOnly()
		l.remove(name)
	}, nil
}

// remove deletes the file of a lock that is never used again.
func (l *fileLocks) remove(name string) {
	_ = os.Remove(l.path(name)) // A file that stays is empty and harmless.
}

// isFree reports whether it is certain that no process holds a lock. It creates no file, and it
// tests with a shared lock, so that two callers do not take each other for the holder.
func (l *fileLocks) isFree(name string) bool {
	path := l.path(name)
	if path == "" {
		_, isHeld := l.held.Load(name)
		return !isHeld
	}
	file := flock.New(path, flock.SetFlag(os.O_RDONLY))
	defer func() { _ = file.Close() }()
	isLocked, err := file.TryRLock()
	return isLocked || errors.Is(err, fs.ErrNotExist)
}

func lockFile(path string) (*flock.Flock, error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, fmt.Errorf("jobs: create the directory for locks: %w", err)
	}
	file := flock.New(path)
	isLocked, err := file.TryLock()
	if err != nil {
		return nil, fmt.Errorf("jobs: take a lock: %w", err)
	}
	if !isLocked {
		return nil, couchflow.ErrLeaseHeld
	}
	return file, nil
}
