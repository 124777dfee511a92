package postgres

import (
	"context"
	"errors"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/tables/sqlsink"
)

// A Layout is a form of the document table.
type Layout string

const (
	// LayoutDocuments is the default, which the package's documentation shows.
	LayoutDocuments Layout = "documents"

	// LayoutCouch2pg writes the rows that medic's couch2pg writes, in
	//
	//	v1.couchdb(saved_timestamp timestamp, _id varchar PRIMARY KEY, _deleted boolean, source varchar, doc jsonb)
	//
	// unless Schema and Table say otherwise. Start creates the schema, tables and indexes that are
	// missing. A job without a checkpoint resumes from its row of couchdb_progress, and every job keeps
	// that row current. While couch2pg updates the row, the job waits.
	//
	// Unlike couch2pg, the sink sets saved_timestamp only on rows that change, in the order of
	// commits, and does not round integers beyond 2^53. The source must include design documents.
	LayoutCouch2pg Layout = "couch2pg"
)

func (l Layout) check() error {
	if l == "" || l == LayoutDocuments || l == LayoutCouch2pg {
		return nil
	}
	return driverutil.FieldErrorf("Layout", "there is no layout %q; use %s or %s", l, LayoutDocuments, LayoutCouch2pg)
}

var _ couchflow.ProgressKeeper = (*Sink)(nil)

// KeepsProgress reports whether the sink has [LayoutCouch2pg].
func (s *Sink) KeepsProgress() bool { return sqlsink.ProgressOf(s.sharedSink) != nil }

// LoadProgress returns the sequence in the calling job's row of couchdb_progress. It
// returns [errors.ErrUnsupported] in any other layout than [LayoutCouch2pg].
func (s *Sink) LoadProgress(ctx context.Context) (string, error) {
	if !s.KeepsProgress() {
		return "", errors.ErrUnsupported
	}
	return sqlsink.ProgressOf(s.sharedSink).Load(ctx)
}

// SaveProgress updates the calling job's row of couchdb_progress. It returns
// [errors.ErrUnsupported] in any other layout than [LayoutCouch2pg].
func (s *Sink) SaveProgress(ctx context.Context, p couchflow.FeedProgress) error {
	if !s.KeepsProgress() {
		return errors.ErrUnsupported
	}
	return sqlsink.ProgressOf(s.sharedSink).Save(ctx, p)
}
