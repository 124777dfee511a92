// Package fileblob keeps objects as files in a directory.
//
// A file appears whole or not at all, and is synced to disk with its name. No key
// or symbolic link leads out of the directory.
package fileblob

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/url"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
	"github.com/couchflow/couchflow/internal/state/statefile"
)

// tempDir holds the files that are being written. A store's first Put removes the files there
// that are over a day old, which killed processes have left.
const tempDir = ".couchflow-tmp"

// Config says where to keep the files.
type Config struct {
	// Root is created, if it is missing, when the first object is put.
	Root string
	// Portable escapes names so that they stay apart on a file system that ignores
	// case or accents, and suit Windows: "A:é" becomes "!a^3a^c3^a9". It is always
	// set on macOS and Windows. Elsewhere, such a file system is refused without it.
	Portable bool
}

// A Store is one directory. It is safe for concurrent use, also by several processes.
type Store struct {
	cfg      Config
	name     string
	prepared blobkit.Lazy[struct{}]
}

var _ interface {
	blob.Store
	blob.Getter
	blob.Lister
	couchflow.Checker
} = (*Store)(nil)

// New returns a store for cfg. It does not touch the directory.
func New(cfg Config) (*Store, error) {
	root, err := filepath.Abs(cfg.Root)
	if cfg.Root == "" || err != nil {
		return nil, fmt.Errorf("fileblob: %w", driverutil.FieldErrorf("Root", "it must name a directory"))
	}
	cfg.Root = root
	cfg.Portable = cfg.Portable || runtime.GOOS == "darwin" || runtime.GOOS == "windows"
	return &Store{cfg: cfg, name: "fileblob: " + root}, nil
}

// Provider returns "filesystem".
func (s *Store) Provider() string { return "filesystem" }

// isReserved reports whether a key leads into one of the store's own directories.
func isReserved(key string) bool {
	first, _, _ := strings.Cut(key, "/")
	return strings.EqualFold(first, tempDir) || strings.EqualFold(first, sidecarDir)
}

// inRoot opens the root, and calls work with the name of a key's file.
func (s *Store) inRoot(ctx context.Context, key string, work func(root *os.Root, name string) error) error {
	if isReserved(key) {
		return blobkit.RejectObject(errors.New("the name is reserved for the store's own files"))
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	root, err := os.OpenRoot(s.cfg.Root)
	if err != nil {
		return rootError(err)
	}
	defer func() { _ = root.Close() }()
	return work(root, s.fileName(key))
}

// Put implements [blob.Store].
func (s *Store) Put(ctx context.Context, o blob.Object) error {
	return blobkit.Do(s.name, "put", o.Key, func() error {
		if _, err := s.prepared.Get(ctx, s.prepare); err != nil {
			return rootError(err)
		}
		return s.inRoot(ctx, o.Key, func(root *os.Root, name string) error { return putFile(ctx, root, name, o) })
	})
}

// putFile writes a temporary file, renames it to name, and syncs the directories above it.
func putFile(ctx context.Context, root *os.Root, name string, o blob.Object) error {
	temp := tempDir + "/" + rand.Text()
	defer func() { _ = root.Remove(temp) }() // It is gone if all went well.
	body := blobkit.NewBody(ctx, o)
	if err := writeFile(root, temp, body); err != nil {
		return cmp.Or(body.Err(), rootError(err))
	}
	err := publish(root, temp, name, o)
	// A delete of another key can remove a parent directory while that is still empty. If that
	// happens just after MkdirAll has found the directory, it reports that the directory exists.
	mayBeRace := func(err error) bool { return errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrExist) }
	for attempt := 1; attempt < maxPublishAttempts && mayBeRace(err); attempt++ {
		err = publish(root, temp, name, o)
	}
	if err != nil {
		return err
	}
	// Any parent directory may be new, and the call that created it may not have synced it yet.
	for dir := name; err == nil && dir != "."; {
		dir = path.Dir(dir)
		err = statefile.SyncDir(root.Open, dir)
	}
	return fileError(err)
}

const maxPublishAttempts = 100

// publish gives the finished file temp its name.
func publish(root *os.Root, temp, name string, o blob.Object) error {
	// A link or a file in place of a directory blocks every key below it.
	if err := root.MkdirAll(path.Dir(name), 0o777); err != nil {
		return rootError(err)
	}
	if err := writeSidecar(root, temp, name, o); err != nil {
		return rootError(err)
	}
	return fileError(root.Rename(temp, name))
}

func writeFile(root *os.Root, name string, body io.Reader) error {
	if err := root.MkdirAll(tempDir, 0o777); err != nil {
		return err
	}
	file, err := root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if err != nil {
		return err
	}
	_, err = io.Copy(file, body)
	if err == nil {
		err = file.Sync()
	}
	return errors.Join(err, file.Close())
}

// prepare creates the root, tests whether its file system ignores case, and removes old temporary files.
func (s *Store) prepare(ctx context.Context) (*struct{}, error) {
	existing := nearestExisting(s.cfg.Root)
	for dir := s.cfg.Root; dir != existing; dir = filepath.Dir(dir) {
		if err := os.MkdirAll(dir, 0o777); err != nil {
			return nil, err
		}
		if err := statefile.SyncDir(os.Open, filepath.Dir(dir)); err != nil {
			return nil, err
		}
	}
	root, err := os.OpenRoot(s.cfg.Root)
	if err != nil {
		return nil, err
	}
	defer func() { _ = root.Close() }()
	if err := root.MkdirAll(tempDir, 0o777); err != nil {
		return nil, err
	}
	if _, err := root.Lstat(strings.ToUpper(tempDir)); err == nil && !s.cfg.Portable {
		return nil, couchflow.Fatal(errors.New("the file system ignores case, so two keys could share a file; set " + errs.SettingName(ctx, "Portable")))
	}
	entries, _ := fs.ReadDir(root.FS(), tempDir)
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil && time.Since(info.ModTime()) > 24*time.Hour {
			_ = root.Remove(tempDir + "/" + entry.Name())
		}
	}
	return &struct{}{}, nil
}

func nearestExisting(dir string) string {
	for {
		if _, err := os.Stat(dir); err == nil || dir == filepath.Dir(dir) {
			return dir
		}
		dir = filepath.Dir(dir)
	}
}

// Stat implements [blob.Store]. It returns a content type and metadata only for a file that was
// put with metadata, and has not been touched since.
func (s *Store) Stat(ctx context.Context, key string) (blob.Info, error) {
	return blobkit.Get(s.name, "stat", key, func() (blob.Info, error) {
		var info blob.Info
		err := s.onFile(ctx, key, func(root *os.Root, name string, found fs.FileInfo) error {
			info = describeFile(root, name, found)
			return nil
		})
		return info, err
	})
}

// Get implements [blob.Getter].
func (s *Store) Get(ctx context.Context, key string) (content io.ReadCloser, info blob.Info, err error) {
	err = blobkit.Do(s.name, "get", key, func() error {
		return s.onFile(ctx, key, func(root *os.Root, name string, _ fs.FileInfo) error {
			file, err := root.Open(name)
			if err != nil {
				return err
			}
			opened, err := file.Stat() // The name may have got another file meanwhile.
			if err != nil {
				return errors.Join(err, file.Close())
			}
			content = file
			info = describeFile(root, name, opened)
			return nil
		})
	})
	return content, info, err
}

// Delete implements [blob.Store]. It also removes the directories that it leaves empty, since
// their names can hold a document's id.
func (s *Store) Delete(ctx context.Context, key string) error {
	return blobkit.Do(s.name, "delete", key, func() error {
		err := s.onFile(ctx, key, func(root *os.Root, name string, _ fs.FileInfo) error {
			if err := root.Remove(name); err != nil {
				return err
			}
			_ = root.Remove(sidecarName(name)) // Most files have no sidecar.
			return statefile.SyncDir(root.Open, removeEmptyDirs(root, path.Dir(name)))
		})
		if errors.Is(err, blob.ErrNotFound) {
			return nil
		}
		return err
	})
}

// removeEmptyDirs works upwards from dir, and returns the first directory that stays.
func removeEmptyDirs(root *os.Root, dir string) string {
	for ; dir != "."; dir = path.Dir(dir) {
		info, err := root.Lstat(dir)
		if err != nil || !info.IsDir() { // A symbolic link is the user's.
			break
		}
		if err := root.Remove(dir); err != nil {
			break
		}
	}
	return dir
}

// onFile calls work if the key has a regular file, and otherwise returns blob.ErrNotFound.
func (s *Store) onFile(ctx context.Context, key string, work func(root *os.Root, name string, found fs.FileInfo) error) error {
	err := s.inRoot(ctx, key, func(root *os.Root, name string) error {
		found, err := root.Lstat(name)
		if err == nil && !found.Mode().IsRegular() {
			return blob.ErrNotFound
		}
		if err == nil {
			err = work(root, name, found)
		}
		if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) {
			return blob.ErrNotFound
		}
		return fileError(err)
	})
	if errors.Is(err, fs.ErrNotExist) { // The root is yet to be created.
		return blob.ErrNotFound
	}
	return err
}

// URL returns a file: address.
func (s *Store) URL(_ context.Context, key string) (string, error) {
	return blobkit.Get(s.name, "address", key, func() (string, error) {
		address := url.URL{Scheme: "file", Path: path.Join("/", filepath.ToSlash(s.cfg.Root), s.fileName(key))}
		return address.String(), nil
	})
}

// Check makes sure that the root is a directory that may be written, or could be created.
func (s *Store) Check(context.Context) error {
	dir, err := os.Open(nearestExisting(s.cfg.Root) + "/.") // The dot fails for a file.
	if err != nil {
		return fmt.Errorf("%s: %w", s.name, rootError(err))
	}
	if err := errors.Join(dir.Close(), statefile.CheckWritableDir(filepath.Join(s.cfg.Root, tempDir))); err != nil {
		return fmt.Errorf("%s: %w", s.name, rootError(err))
	}
	return nil
}
