package fileblob

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"iter"
	"os"
	"path"
	"strings"
	"syscall"

	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
)

// List implements [blob.Lister]. A portable name that was cut short gives its key only through
// the file's metadata. If that is missing, the listing has all other keys, and then ends with
// an error that wraps [errors.ErrUnsupported].
func (s *Store) List(ctx context.Context, prefix string) iter.Seq2[blob.Entry, error] {
	return blobkit.Listing(s.name, prefix, func(found func(string) bool) error {
		folderKey, _ := path.Split(prefix)
		if err := ctx.Err(); err != nil {
			return err
		}
		if folderKey != "" && blobkit.CheckKey(folderKey+"x") != nil {
			return nil // No key has such a prefix.
		}
		root, err := os.OpenRoot(s.cfg.Root)
		if errors.Is(err, fs.ErrNotExist) { // The root is yet to be created.
			return nil
		}
		if err != nil {
			return rootError(err)
		}
		defer func() { _ = root.Close() }()

		w := &walker{store: s, root: root, prefix: prefix, found: found}
		if err := w.walk(ctx, path.Clean(s.fileName(folderKey)), folderKey); err != nil {
			return err
		}
		if w.unnamed > 0 {
			return fmt.Errorf("the keys of %d files are unknown, since their names were cut short: %w", w.unnamed, errors.ErrUnsupported)
		}
		return nil
	})
}

// A walker is one listing.
type walker struct {
	store   *Store
	root    *os.Root
	prefix  string
	found   func(key string) bool
	stopped bool
	// unnamed counts the files that may have the prefix, but whose keys are unknown.
	unnamed int
}

// walk lists a folder. folderKey is what its keys start with, as far as its name tells.
func (w *walker) walk(ctx context.Context, folder, folderKey string) error {
	const entriesAtOnce = 1000
	dir, err := w.root.Open(folder)
	if err != nil {
		return folderError(err)
	}
	defer func() { _ = dir.Close() }()
	for !w.stopped {
		if err := ctx.Err(); err != nil {
			return err
		}
		// Names alone spare a call to the system for each entry that lacks the prefix.
		names, err := dir.Readdirnames(entriesAtOnce)
		if err != nil {
			return folderError(err)
		}
		for _, name := range names {
			err := w.visit(ctx, path.Join(folder, name), folderKey+w.store.keyOfName(name))
			if err != nil || w.stopped {
				return err
			}
		}
	}
	return nil
}

// folderError returns nil at the end of a folder, and for a folder that is not there.
func folderError(err error) error {
	if errors.Is(err, io.EOF) || errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) {
		return nil
	}
	return rootError(err)
}

func (w *walker) visit(ctx context.Context, name, key string) error {
	if isReserved(key) || !w.mayHavePrefix(key) {
		return nil
	}
	info, err := w.root.Lstat(name)
	switch {
	case err != nil:
		return folderError(err)
	case info.IsDir():
		return w.walk(ctx, name, key+"/")
	case !info.Mode().IsRegular():
		return nil
	}
	if w.store.fileName(key) != name {
		if !isCut(name) { // The file is not the store's, since no key leads to it.
			return nil
		}
		n, _ := loadNote(w.root, name)
		if n.Key == "" {
			w.unnamed++
			return nil
		}
		key = n.Key
	}
	if strings.HasPrefix(key, w.prefix) {
		w.stopped = !w.found(key)
	}
	return nil
}

// mayHavePrefix goes by the start of a name that was cut short.
func (w *walker) mayHavePrefix(key string) bool {
	if strings.HasPrefix(key, w.prefix) {
		return true
	}
	start, _, wasCut := strings.Cut(key, "^^")
	const longestEscape = 3 // The cut may have gone through one.
	return w.store.cfg.Portable && wasCut && strings.HasPrefix(w.prefix, start[:max(len(start)-longestEscape, 0)])
}
