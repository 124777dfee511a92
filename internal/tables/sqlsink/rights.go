package sqlsink

import (
	"context"
	"slices"

	"github.com/couchflow/couchflow"
)

// A RightsChecker is a [Database] that can tell, without writing, whether the sink will be allowed
// to do what [Database.Probe] does not cover.
type RightsChecker interface {
	// CheckRights fails if the database cannot be written, or one of the changes would be refused.
	CheckRights(ctx context.Context, changes []SchemaChange) error
}

// A SchemaChange is the first statement that Start would run to create or alter a table.
type SchemaChange struct {
	// Schema is empty for the connection's schema.
	Schema string
	// Existing is the quoted name of the table to alter, or empty if the table is to be created.
	Existing  string
	Statement string
}

// pendingChanges returns a change for each table that Start would create or alter.
func (c *catalog) pendingChanges(ctx context.Context) (changes []SchemaChange, err error) {
	if c.schema.opts.Couch2pg { // That layout also creates its schema.
		return nil, nil
	}
	err = c.inspectEach(ctx, func(diff *tableDiff, _ *target) error {
		if len(diff.ddl) > 0 && c.mayCreate(diff) {
			changes = append(changes, SchemaChange{Schema: c.schema.name(), Existing: diff.quoted, Statement: diff.ddl[0]})
		}
		if diff.Stamp == "" {
			return nil
		}
		stamps := newStampRow(c.schema, diff.target)
		exists, err := stamps.exists(ctx, c.db)
		change := SchemaChange{Schema: stamps.schema, Statement: stamps.createSQL}
		if !exists && !slices.Contains(changes, change) {
			changes = append(changes, change)
		}
		return err
	})
	return changes, err
}

// warnOfAlterations logs each existing table that Start would alter, since a mistake in a mapping looks the same.
func warnOfAlterations(ctx context.Context, changes []SchemaChange) {
	for _, change := range changes {
		if change.Existing != "" {
			couchflow.EnvFrom(ctx).Logger.WarnContext(ctx, "the next start will alter a table", "first_statement", oneLine(change.Statement))
		}
	}
}
