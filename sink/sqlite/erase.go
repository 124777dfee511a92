package sqlite

import (
	"context"
	"fmt"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/state/sqltable"
	"github.com/couchflow/couchflow/internal/tables/sqlerr"
)

// Erase deletes every row of the documents in one transaction, whatever on_delete or
// SoftDelete say. It then rewrites the file and empties its WAL, so that neither holds
// anything that was deleted from any table. Writes wait meanwhile.
func (s *Sink) Erase(ctx context.Context, docs []couchflow.Change) (couchflow.Erasure, error) {
	erasure, err := s.writer.Erase(ctx, docs)
	if err != nil {
		return erasure, err
	}
	if err := sqltable.DropDeletedText(ctx, s.db); err != nil {
		return erasure, fmt.Errorf("sqlite: the rows are deleted, but their text may still be in the file: %w", sqlerr.Classify(err))
	}
	return erasure, nil
}
