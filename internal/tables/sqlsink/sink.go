// Package sqlsink holds what the SQL sinks share. Each sink package supplies a [Dialect] and a
// [Database] that renders and runs statements, and embeds the [Sink] that is built on them.
//
// A Sink converts a batch into a plan of rows, and runs the plan's statements. It has these components:
//
//   - The catalog compares the real tables with the wanted schema, and creates what is missing.
//   - The ownership keeps each table to the documents of one source database.
//   - The fence keeps a run that has lost its lease from committing.
//
// To verify the tables, a listing pages through their ids, and a comparison reads the rows of
// some documents and matches them with the rows that a plan would write.
package sqlsink

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/state/statedb"
)

// A Sink is safe for concurrent use. The public sinks embed it, so each of its exported
// methods is public API, and is listed in the godoc of each of those sinks.
type Sink struct {
	db        client
	schema    *schema
	catalog   *catalog
	fence     *fence
	ownership *ownership
	// progress is nil except in the couch2pg layout.
	progress *Couch2pgProgress
	// effects is nil until a sink with a hook has opened effectsTable.
	effects atomic.Pointer[effectTable]
	// largeSlot is held while a document with very many rows is in memory.
	largeSlot chan struct{}
	// location says where the tables are. It is nil before Start.
	location atomic.Pointer[string]
	// indexWarnings are those of the latest start.
	indexWarnings atomic.Pointer[[]string]
	// disconnected is set from the loss of the server until the next commit.
	disconnected atomic.Bool
}

var _ interface {
	couchflow.Sink
	couchflow.Starter
	couchflow.Checker
	couchflow.Limiter
	couchflow.LinkChecker
	couchflow.Mirror
	couchflow.StateHolder
	couchflow.EmptyChecker
	couchflow.Eraser
	couchflow.Warner
	couchflow.Verifier
	couchflow.Versioner
	couchflow.ServerIdentifier
	couchflow.DriftReporter
	couchflow.OriginChecker
} = (*Sink)(nil)

// New returns a sink that writes to database. configErr is what the caller found invalid in the
// rest of its Config, or nil. If that or opts is invalid, New closes database and reports both.
func New(dialect *Dialect, database Database, opts Options, configErr error) (*Sink, error) {
	schema, schemaErr := newSchema(dialect, opts)
	if configErr != nil || schemaErr != nil {
		return nil, fmt.Errorf("%s: %w", dialect.Name, errors.Join(configErr, schemaErr, database.Close()))
	}
	s := &Sink{db: client{database, dialect, newQuota()}, schema: schema, largeSlot: make(chan struct{}, 1)}
	s.catalog = &catalog{db: s.db, schema: schema, cache: make([]atomic.Pointer[target], len(schema.tables))}
	s.fence = newFence(s.db, schema)
	s.ownership = &ownership{db: s.db, schema: schema, fence: s.fence}
	s.progress = newCouch2pgProgress(s)
	return s, nil
}

// Start creates the tables that it may, except in a dry run, and checks that the tables are
// compatible and hold no other database's documents. Under a lease, it fences off earlier runs.
func (s *Sink) Start(ctx context.Context, env couchflow.Env) error {
	ctx = couchflow.ContextWithEnv(ctx, env)
	s.newMeter(ctx).declare()
	err := s.db.CheckConnection(ctx)
	if err == nil {
		err = s.prepare(ctx)
	}
	if err == nil && env.Lease.Epoch != 0 {
		err = s.fence.raise(ctx, env.Lease)
	}
	return s.db.wrap(err)
}

// Check makes the checks of Start, tests that the account may create what is missing, and changes nothing.
func (s *Sink) Check(ctx context.Context) error {
	ctx = statedb.DryRun(ctx)
	err := s.db.CheckConnection(ctx)
	if err == nil {
		err = s.checkTables(ctx)
	}
	return s.db.explain(err)
}

func (s *Sink) checkTables(ctx context.Context) error {
	changes, err := s.catalog.pendingChanges(ctx)
	if err != nil {
		return err
	}
	err = s.prepare(ctx)
	if err == nil && couchflow.EnvFrom(ctx).Lease.Duration != 0 {
		err = s.fence.check(ctx)
	}
	if checker, ok := s.db.Database.(RightsChecker); ok {
		err = errors.Join(err, checker.CheckRights(ctx, changes))
	}
	if err == nil {
		warnOfAlterations(ctx, changes)
	}
	return err
}

func (s *Sink) prepare(ctx context.Context) error {
	prepareTables := s.catalog.prepare
	if s.progress != nil {
		prepareTables = s.progress.prepareTables
	}
	targets, err := prepareTables(ctx)
	if err != nil {
		return err
	}
	if err := s.locate(ctx, targets); err != nil {
		return err
	}
	s.indexWarnings.Store(new(s.schema.originIndexWarnings(ctx, targets)))
	if _, err := s.prepareEffects(ctx, targets); err != nil {
		return err
	}
	return s.ownership.prepare(ctx, targets)
}

// PendingDDL returns a script that creates what the database lacks, also of the sink's own tables.
func (s *Sink) PendingDDL(ctx context.Context) (string, error) {
	statements, err := s.catalog.pendingDDL(statedb.DryRun(ctx))
	return script(statements), s.db.wrap(err)
}

// CheckLinks fails unless every mapping has a column for the links to attachments.
func (s *Sink) CheckLinks(q couchflow.LinkQuery) error {
	if s.schema.isDocumentTable() {
		return nil
	}
	return s.schema.mappings.CheckLinks(q)
}

// Limits returns the batch size and the concurrency that suit the database. With a history
// table it also asks for every change. With that or a hook, it asks for occurrences.
func (s *Sink) Limits() couchflow.Limits {
	limits := s.db.Limits()
	limits.EveryChange = s.schema.keepsHistory()
	limits.Occurrences = s.schema.keepsHistory() || s.schema.opts.Hook != nil
	return limits
}

// HoldsState returns false if there is a history table, whose rows are events. A pipeline then
// backfills and repairs only when it is asked to.
func (s *Sink) HoldsState() bool { return !s.schema.keepsHistory() }

// Mirrors returns true, so a pipeline removes the documents that stop matching its filters.
func (s *Sink) Mirrors() bool { return true }

// IsEmpty reports whether none of the sink's tables has a row. A row of any origin counts,
// since finding the rows of one origin could take a scan. In the couch2pg layout, those of other sources do not.
func (s *Sink) IsEmpty(ctx context.Context) (bool, error) {
	targets, err := s.catalog.existingTargets(ctx)
	if err != nil {
		return false, s.db.wrap(err)
	}
	for _, t := range targets {
		if hasRows, err := s.schema.tableHasRows(ctx, s.db, t); hasRows || err != nil {
			return false, s.db.wrap(err)
		}
	}
	return true, nil
}

// Erase deletes every row of the documents in one transaction, whatever on_delete or SoftDelete say.
func (s *Sink) Erase(ctx context.Context, docs []couchflow.Change) (couchflow.Erasure, error) {
	erasure, err := s.erase(ctx, docs)
	return erasure, s.db.wrap(err)
}

// Warnings reports an account that cannot record who owns the tables, documents that stay in the
// tables because other jobs write there too, and tables without an index to find one origin by.
func (s *Sink) Warnings() []string {
	warnings := s.ownership.warnings()
	if more := s.indexWarnings.Load(); more != nil {
		warnings = append(warnings, *more...)
	}
	return warnings
}

// Close closes the connections, unless they are the caller's.
func (s *Sink) Close() error { return s.db.Close() }
