package attach

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
	"github.com/couchflow/couchflow/internal/objects/blobprefix"
)

// Erase implements [couchflow.Eraser]. It deletes all the files that the documents have in the
// store under the current Key, and in the spool. That includes the files which a write-back
// has moved out of the source, and which have no other copy.
func (h *Handler) Erase(ctx context.Context, docs []couchflow.Change) (couchflow.Erasure, error) {
	spooled, spoolErr := eraseSpooled(h.cfg.Spool.Dir, docs)
	erasure := couchflow.Erasure{Files: spooled}
	if h.spool != nil && couchflow.EnvFrom(ctx).Shared {
		erasure.Unreachable = append(erasure.Unreachable, "the spools of other workers may have files whose upload failed, until those expire")
	}
	var storeErr error
	if h.cfg.Store != nil {
		var stored couchflow.Erasure
		stored.Files, stored.Unreachable, storeErr = h.store.prefix.Erase(errs.WithinField(ctx, "Store"), docs)
		erasure.Add(stored)
	}
	if err := errors.Join(blobkit.Classify(storeErr), spoolErr); err != nil {
		return erasure, fmt.Errorf("attach: erase: %w", err)
	}
	return erasure, nil
}

// eraseSpooled deletes the documents' files from a spool's directory, and counts them. It also
// deletes the files whose names show no owner, since a spool can do without any file.
func eraseSpooled(dir string, docs []couchflow.Change) (removed int, err error) {
	owners := map[string]bool{}
	for _, doc := range docs {
		owners[blobprefix.OwnerOf(doc.Key())] = true
	}
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return 0, nil
	}
	failures := []error{err}
	for _, entry := range entries {
		name, isSpooled := strings.CutSuffix(entry.Name(), spoolSuffix)
		owner, _, hasOwner := strings.Cut(name, "-")
		if !isSpooled || hasOwner && !owners[owner] {
			continue
		}
		err := os.Remove(filepath.Join(dir, entry.Name()))
		if err == nil && hasOwner {
			removed++
		}
		if !errors.Is(err, fs.ErrNotExist) {
			failures = append(failures, err)
		}
	}
	return removed, errors.Join(failures...)
}
