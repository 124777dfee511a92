package sqlsink

import (
	"context"
	"fmt"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/errs"
)

// A client is a Database that can classify its errors, and that keeps to a quota of connections.
type client struct {
	Database
	dialect *Dialect
	quota   *quota
}

func (c client) classify(err error) error { return c.dialect.Classify(errs.Unfold(err)) }

// wrap classifies err and names the sink in it. It returns nil for nil.
func (c client) wrap(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", c.dialect.Name, c.classify(err))
}

// explain is like wrap, but adds a remedy to each failure in err.
func (c client) explain(err error) error {
	return c.wrap(errs.WithRemedies(errs.Unfold(err), c.remedy))
}

// remedy returns what a person can do about err, or "".
func (c client) remedy(err error) string {
	if c.dialect.Remedy == nil {
		return ""
	}
	return c.dialect.Remedy(err)
}

// isPermanent reports whether a retry would meet err again.
func (c client) isPermanent(err error) bool {
	return err != nil && couchflow.ClassOf(c.classify(err)) != couchflow.ClassTransient
}

// isRejection reports whether the database refused a row.
func (c client) isRejection(err error) bool {
	return err != nil && couchflow.ClassOf(c.classify(err)) == couchflow.ClassRejected
}

func hasRows(ctx context.Context, db querier, query string) (bool, error) {
	rows, err := db.Query(ctx, query)
	return len(rows) > 0, err
}

func (d *Dialect) tableHasRows(ctx context.Context, db querier, t *target) (bool, error) {
	if t.source != "" {
		return t.hasRowsOfSource(ctx, db)
	}
	found, err := hasRows(ctx, db, "SELECT 1 FROM "+t.quoted+d.FirstRowOnly)
	return found, tableError(t.Name, err)
}

// tableError names a table in err. It returns nil for nil.
func tableError(table string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("table %s: %w", table, err)
}
