package sqlite

import (
	"context"
	"errors"
	"fmt"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/sqlerr"
	"github.com/couchflow/couchflow/internal/sqltable"
)

// Erase deletes every row of the documents in one transaction, whatever on_delete or
// SoftDelete say. It then rewrites the file and empties its WAL, so that neither holds
// anything that was deleted from any table. Writes wait meanwhile.
func (s *Sink) Erase(ctx context.Context, docs []couchflow.Change) (couchflow.Erasure, error) {
	erasure, err := s.writer.Erase(ctx, docs)
	if err != nil {
		return erasure, err
	}
	if err := s.dropDeletedText(ctx); err != nil {
		return erasure, fmt.Errorf("sqlite: the rows are deleted, but their text may still be in the file: %w", sqlerr.Classify(err))
	}
	return erasure, nil
}

func (s *Sink) dropDeletedText(ctx context.Context) error {
	// secure_delete is not enough: it misses the copies that are left when rows move
	// between pages, and all that a connection without it has deleted.
	_, err := s.db.ExecContext(sqltable.DryRun(ctx), "VACUUM") // The context keeps a missing file from being created.
	if errors.Is(err, sqlerr.ErrNoFile) {
		return nil
	}
	if err != nil {
		return err
	}
	var isBlocked bool
	var walPages, movedPages int
	if err := s.db.QueryRowContext(ctx, "PRAGMA wal_checkpoint(TRUNCATE)").Scan(&isBlocked, &walPages, &movedPages); err != nil {
		return err
	}
	if isBlocked {
		return errors.New("another connection is using the WAL; erase again once its transaction has ended")
	}
	return nil
}
