// Package fileblob keeps objects as files in a folder.
//
// A file appears whole or not at all, and is synced to disk with its name. No key
// or symbolic link leads out of the folder.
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

// scratch is the folder of files that are being written. What a killed process
// leaves there is removed, once it is a day old, by the next to write.
const scratch = ".couchflow-tmp"

// Config says where to keep the files.
type Config struct {
	// Root is created, if it is missing, when the first object is put.
	Root string
	// Portable spells names so that they stay apart on a file system that ignores
	// case or accents, and suit Windows: "A:é" becomes "!a^3a^c3^a9". It is always
	// so on macOS and Windows. Elsewhere, such a file system is refused without it.
	Portable bool
}

// A Store is one folder. It is safe for concurrent use, also by several processes.
type Store struct {
	cfg      Config
	name     string
	prepared blobkit.Lazy[struct{}]
}

var _ interface {
	blob.Store
	blob.Lister
	couchflow.Checker
} = (*Store)(nil)

// New returns a store for cfg. It does not touch the folder.
func New(cfg Config) (*Store, error) {
	root, err := filepath.Abs(cfg.Root)
	if cfg.Root == "" || err != nil {
		return nil, fmt.Errorf("fileblob: %w", driverutil.FieldErrorf("Root", "it must name a directory"))
	}
	cfg.Root, cfg.Portable = root, cfg.Portable || runtime.GOOS == "darwin" || runtime.GOOS == "windows"
	return &Store{cfg: cfg, name: "fileblob: " + root}, nil
}

// Provider returns "filesystem".
func (s *Store) Provider() string { return "filesystem" }

// isReserved reports whether a key leads into one of the store's own folders.
func isReserved(key string) bool {
	first, _, _ := strings.Cut(key, "/")
	return strings.EqualFold(first, scratch) || strings.EqualFold(first, notes)
}

// inRoot runs work on the file of a key.
func (s *Store) inRoot(ctx context.Context, key string, work func(root *os.Root, name string) error) error {
	if isReserved(key) {
		return blobkit.Rejection(errors.New("the name is the store's own"))
	} else if err := ctx.Err(); err != nil {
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
		return s.inRoot(ctx, o.Key, func(root *os.Root, name string) error {
			temp, body := scratch+"/"+rand.Text(), blobkit.NewBody(ctx, o)
			defer func() { _ = root.Remove(temp) }() // It is gone if all went well.
			if err := writeFile(root, temp, body); err != nil {
				return cmp.Or(body.Err(), rootError(err))
			}
			err := publish(root, temp, name, o)
			// A delete of another key can take away a folder on the way while that is empty.
			for attempt := 1; attempt < maxPublishAttempts && errors.Is(err, fs.ErrNotExist); attempt++ {
				err = publish(root, temp, name, o)
			}
			if err != nil {
				return err
			}
			// Every folder on the way may be new, and be another call's to create.
			for folder := name; err == nil && folder != "."; {
				folder = path.Dir(folder)
				err = statefile.SyncFolder(root.Open, folder)
			}
			return fileError(err)
		})
	})
}

const maxPublishAttempts = 100

// publish gives the finished file temp its name.
func publish(root *os.Root, temp, name string, o blob.Object) error {
	// A link or file in a folder's place is in the way of every key there.
	if err := root.MkdirAll(path.Dir(name), 0o777); err != nil {
		return rootError(err)
	}
	if err := writeNote(root, temp, name, o); err != nil {
		return rootError(err)
	}
	return fileError(root.Rename(temp, name))
}

func writeFile(root *os.Root, name string, body io.Reader) error {
	if err := root.MkdirAll(scratch, 0o777); err != nil {
		return err
	}
	file, err := root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if err != nil {
		return err
	}
	if _, err = io.Copy(file, body); err == nil {
		err = file.Sync()
	}
	return errors.Join(err, file.Close())
}

// prepare creates the root, tries its file system, and removes old scratch files.
func (s *Store) prepare(ctx context.Context) (*struct{}, error) {
	for existing, created := nearestExisting(s.cfg.Root), s.cfg.Root; created != existing; created = filepath.Dir(created) {
		if err := cmp.Or(os.MkdirAll(created, 0o777), statefile.SyncFolder(os.Open, filepath.Dir(created))); err != nil {
			return nil, err
		}
	}
	root, err := os.OpenRoot(s.cfg.Root)
	if err != nil {
		return nil, err
	}
	defer func() { _ = root.Close() }()
	if err := root.MkdirAll(scratch, 0o777); err != nil {
		return nil, err
	}
	if _, err := root.Lstat(strings.ToUpper(scratch)); err == nil && !s.cfg.Portable {
		return nil, couchflow.Fatal(errors.New("the file system ignores case, so two keys could share a file; set " + errs.SettingName(ctx, "Portable")))
	}
	entries, _ := fs.ReadDir(root.FS(), scratch)
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil && time.Since(info.ModTime()) > 24*time.Hour {
			_ = root.Remove(scratch + "/" + entry.Name())
		}
	}
	return &struct{}{}, nil
}

func nearestExisting(folder string) string {
	for {
		if _, err := os.Stat(folder); err == nil || folder == filepath.Dir(folder) {
			return folder
		}
		folder = filepath.Dir(folder)
	}
}

// Stat gives a content type and metadata only for a file that was put with metadata,
// and has not been touched since.
func (s *Store) Stat(ctx context.Context, key string) (blob.Info, error) {
	return blobkit.Get(s.name, "stat", key, func() (info blob.Info, _ error) {
		err := s.onFile(ctx, key, func(root *os.Root, name string, found fs.FileInfo) error {
			info = readNote(root, name, found)
			return nil
		})
		return info, err
	})
}

// Delete also removes the folders that it leaves empty, whose names can have a document's id.
func (s *Store) Delete(ctx context.Context, key string) error {
	return blobkit.Do(s.name, "delete", key, func() error {
		err := s.onFile(ctx, key, func(root *os.Root, name string, _ fs.FileInfo) error {
			if err := root.Remove(name); err != nil {
				return err
			}
			_ = root.Remove(noteOf(name)) // Most files have none.
			return statefile.SyncFolder(root.Open, removeEmptyFolders(root, path.Dir(name)))
		})
		if errors.Is(err, blob.ErrNotFound) {
			return nil
		}
		return err
	})
}

// removeEmptyFolders works upwards from folder, and returns the first folder that stays.
func removeEmptyFolders(root *os.Root, folder string) string {
	for ; folder != "."; folder = path.Dir(folder) {
		info, err := root.Lstat(folder)
		if err != nil || !info.IsDir() { // A symbolic link is the user's.
			break
		}
		if err := root.Remove(folder); err != nil {
			break
		}
	}
	return folder
}

// onFile runs work if the key has a file, and else returns blob.ErrNotFound.
func (s *Store) onFile(ctx context.Context, key string, work func(root *os.Root, name string, found fs.FileInfo) error) error {
	err := s.inRoot(ctx, key, func(root *os.Root, name string) error {
		found, err := root.Lstat(name)
		if err == nil && found.Mode().IsRegular() {
			err = work(root, name, found)
		} else if err == nil {
			return blob.ErrNotFound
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
		return (&url.URL{Scheme: "file", Path: path.Join("/", filepath.ToSlash(s.cfg.Root), s.fileName(key))}).String(), nil
	})
}

// Check makes sure that the root is a folder, or could be created as one.
func (s *Store) Check(context.Context) error {
	folder, err := os.Open(nearestExisting(s.cfg.Root) + "/.") // The dot fails for a file.
	if err != nil {
		return fmt.Errorf("%s: %w", s.name, rootError(err))
	}
	return folder.Close()
}
