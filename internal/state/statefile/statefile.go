// Package statefile locks a file for one writer, and replaces the file atomically.
package statefile

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"syscall"

	"github.com/gofrs/flock"

	"github.com/couchflow/couchflow"
)

// A Lock is the right to write one file. The system takes it back if the
// process dies.
type Lock struct {
	// Path is the file, with symbolic links resolved.
	Path string
	lock *flock.Flock
}

// Acquire locks path, by way of a file beside it, and creates its directory if
// needed. It does not wait: if the lock is taken, it returns [couchflow.ErrStateLocked].
func Acquire(path string) (*Lock, error) {
	if path == "" {
		return nil, couchflow.Fatal(errors.New("the path is empty"))
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, Classify(err)
	}
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	path, err := filepath.Abs(path)
	if err != nil {
		return nil, err
	}
	lock := flock.New(path + ".lock")
	locked, err := lock.TryLock()
	if err != nil {
		return nil, Classify(err)
	}
	if !locked {
		return nil, couchflow.ErrStateLocked
	}
	return &Lock{Path: path, lock: lock}, nil
}

// Release gives up the lock. It does nothing on a nil Lock.
func (l *Lock) Release() error {
	if l == nil {
		return nil
	}
	return l.lock.Close()
}

// Sibling returns the right to write the file whose name is that of l with the suffix added. The
// right lasts as long as l, and must not be released itself.
func (l *Lock) Sibling(suffix string) *Lock { return &Lock{Path: l.Path + suffix} }

// tempSuffix names the file that Replace writes first.
const tempSuffix = ".tmp"

// RemoveLeftover removes the copy that a crash during Replace leaves beside the file.
func (l *Lock) RemoveLeftover() error {
	err := os.Remove(l.Path + tempSuffix)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// Replace gives the file the content that write produces. After a crash at any
// moment, the file has all of its old content or all of the new.
func (l *Lock) Replace(write func(io.Writer) error) error {
	temp, err := os.OpenFile(l.Path+tempSuffix, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return Classify(err)
	}
	err = write(temp)
	if err == nil {
		err = temp.Sync()
	}
	err = errors.Join(err, temp.Close())
	if err == nil {
		err = os.Rename(temp.Name(), l.Path)
	}
	if err != nil {
		_ = os.Remove(temp.Name()) // The next attempt overwrites it anyway.
		return Classify(err)
	}
	return l.SyncDir()
}

// SyncDir makes the file's name durable.
func (l *Lock) SyncDir() error { return SyncDir(os.Open, filepath.Dir(l.Path)) }

// SyncDir makes the names in a directory durable.
func SyncDir(open func(name string) (*os.File, error), name string) error {
	if runtime.GOOS == "windows" {
		return nil // A directory cannot be opened for syncing there.
	}
	dir, err := open(name)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

// Classify marks as fatal the file errors that waiting will not cure.
func Classify(err error) error {
	for _, permanent := range []error{fs.ErrPermission, syscall.EISDIR, syscall.ENOTDIR, syscall.EROFS} {
		if errors.Is(err, permanent) {
			return couchflow.Fatal(err)
		}
	}
	return err
}

// Wrap names the store and the file in err. It returns nil if err is nil.
func Wrap(store, path string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %s: %w", store, path, err)
}
