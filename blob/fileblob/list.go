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

// List implements [blob.Lister]. A portable name that was truncated gives its key only through
// the file's metadata. If that is missing, the listing has all other keys, and then ends with
// an error that wraps [errors.ErrUnsupported].
func (s *Store) List(ctx context.Context, prefix string) iter.Seq2[blob.Entry, error] {
	return blobkit.Listing(s.name, prefix, func(found func(blob.Entry) bool) error {
		dirKey, _ := path.Split(prefix)
		if err := ctx.Err(); err != nil {
			return err
		}
		if dirKey != "" && blobkit.CheckKey(dirKey+"x") != nil {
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
		if err := w.walk(ctx, path.Clean(s.fileName(dirKey)), dirKey); err != nil {
			return err
		}
		if w.unnamed > 0 {
			return fmt.Errorf("the keys of %d files are unknown, since their names were truncated: %w", w.unnamed, errors.ErrUnsupported)
		}
		return nil
	})
}

// A walker holds the state of one listing.
type walker struct {
	store   *Store
	root    *os.Root
	prefix  string
	found   func(blob.Entry) bool
	stopped bool
	// unnamed counts the files that may have the prefix, but whose keys are unknown.
	unnamed int
}

// walk lists a directory. dirKey is what its keys start with, as far as its name tells.
func (w *walker) walk(ctx context.Context, dir, dirKey string) error {
	const entriesAtOnce = 1000
	handle, err := w.root.Open(dir)
	if err != nil {
		return dirError(err)
	}
	defer func() { _ = handle.Close() }()
	for !w.stopped {
		if err := ctx.Err(); err != nil {
			return err
		}
		// Reading only names saves a system call for each entry that lacks the prefix.
		names, err := handle.Readdirnames(entriesAtOnce)
		if err != nil {
			return dirError(err)
		}
		for _, name := range names {
			err := w.visit(ctx, path.Join(dir, name), dirKey+w.store.keyOfName(name))
			if err != nil || w.stopped {
				return err
			}
		}
	}
	return nil
}

// dirError returns nil at the end of a directory, and for a directory that is not there.
func dirError(err error) error {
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
		return dirError(err)
	case info.IsDir():
		return w.walk(ctx, name, key+"/")
	case !info.Mode().IsRegular():
		return nil
	}
	if w.store.fileName(key) != name {
		if !isTruncated(name) { // The file is not the store's, since no key leads to it.
			return nil
		}
		meta, _ := loadSidecar(w.root, name)
		if meta.Key == "" {
			w.unnamed++
			return nil
		}
		key = meta.Key
	}
	if strings.HasPrefix(key, w.prefix) {
		w.stopped = !w.found(blob.Entry{Key: key})
	}
	return nil
}

// mayHavePrefix reports whether a key may have the prefix. Of a truncated name, only the start is known.
func (w *walker) mayHavePrefix(key string) bool {
	if strings.HasPrefix(key, w.prefix) {
		return true
	}
	start, _, wasCut := strings.Cut(key, "^^")
	const longestEscape = 3 // The cut may have gone through an escape.
	return w.store.cfg.Portable && wasCut && strings.HasPrefix(w.prefix, start[:max(len(start)-longestEscape, 0)])
}
