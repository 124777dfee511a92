package object

import (
	"context"
	"errors"
	"fmt"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/objects/blobkey"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
	"github.com/couchflow/couchflow/internal/objects/blobprefix"
)

// Mirrors implements [couchflow.Mirror]. It is true if a document always has the same key,
// and OnDelete is not Ignore.
func (s *Sink) Mirrors() bool { return s.hasStableKeys && s.cfg.OnDelete != Ignore }

// IsEmpty implements [couchflow.EmptyChecker]. It looks for any key that fits the template,
// and returns [errors.ErrUnsupported] if the store cannot list or the account may not.
func (s *Sink) IsEmpty(ctx context.Context) (bool, error) {
	isEmpty, err := s.prefix.IsEmpty(ctx)
	return isEmpty, blobkit.Classify(err)
}

// Erase implements [couchflow.Eraser]. It deletes all the objects that the documents have under
// the current Key, tombstones included. It cannot take lines out of batches.
func (s *Sink) Erase(ctx context.Context, docs []couchflow.Change) (couchflow.Erasure, error) {
	if s.cfg.Batch != nil {
		return couchflow.Erasure{Unreachable: []string{
			fmt.Sprintf("the batches at %s hold many documents each, so rewrite them without the documents' lines, or let them expire", s.key),
		}}, nil
	}
	removed, unreachable, err := s.prefix.Erase(ctx, docs)
	if err != nil {
		err = fmt.Errorf("object: erase: %w", blobkit.Classify(err))
	}
	return couchflow.Erasure{Objects: removed, Unreachable: unreachable}, err
}

// removeUnmatched removes a document that may never have been stored, and then leaves no trace of it.
func (s *Sink) removeUnmatched(ctx context.Context, key string, v *blobkey.Values) error {
	if s.cfg.OnDelete == Delete {
		return s.deleteUnmatched(ctx, key)
	}
	isStored, err := s.isStored(ctx, key, v.Change)
	switch {
	case blobprefix.IsDeniedOrUnsupported(err) && s.hasStableKeys:
		return s.deleteUnmatched(ctx, key)
	case blobprefix.IsDeniedOrUnsupported(err): // Such a sink gets removals only on request.
	case err != nil:
		return s.reportFailure(ctx, key, err)
	case !isStored:
		return nil
	}
	return s.put(ctx, key, tombstone(v.Change, v.Time), s.metadataOf(v.Change))
}

// isStored reports whether a document has an object. key is the key that its tombstone would get.
func (s *Sink) isStored(ctx context.Context, key string, c *couchflow.Change) (bool, error) {
	if s.hasStableKeys {
		_, err := s.cfg.Store.Stat(ctx, key)
		if errors.Is(err, blob.ErrNotFound) {
			return false, nil
		}
		return err == nil, err
	}
	if !s.key.GroupsByDocument() {
		return false, errors.ErrUnsupported
	}
	for _, err := range s.prefix.KeysOf(ctx, c) {
		return err == nil, err
	}
	return false, nil
}

// deleteUnmatched fails for a refused delete only if the object is known to be there. Most
// unmatched documents have none, and an account that may only write must be able to go on.
func (s *Sink) deleteUnmatched(ctx context.Context, key string) error {
	deleteErr := s.cfg.Store.Delete(ctx, key)
	if !blobprefix.IsDeniedOrUnsupported(deleteErr) {
		return s.countDelete(ctx, key, deleteErr)
	}
	_, err := s.cfg.Store.Stat(ctx, key)
	switch {
	case err == nil:
		return s.reportFailure(ctx, key, deleteErr)
	case errors.Is(err, blob.ErrNotFound):
		return nil
	case !blobprefix.IsDeniedOrUnsupported(err):
		return s.reportFailure(ctx, key, err)
	}
	s.logCannotRemove.Do(func() {
		couchflow.EnvFrom(ctx).Logger.WarnContext(ctx, "the account may neither read nor delete objects, "+
			"so a document that stops matching keeps its object", "error", deleteErr)
	})
	return couchflow.ErrSkip
}

// metadataOf returns the owner metadata, if an erasure may not be able to tell the document from the key.
func (s *Sink) metadataOf(c *couchflow.Change) map[string]string {
	if !s.namesOwners {
		return nil
	}
	return map[string]string{blobprefix.MetaOwner: blobprefix.OwnerOf(c.Key())}
}
