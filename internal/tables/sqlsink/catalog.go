package sqlsink

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/state/statedb"
	"github.com/couchflow/couchflow/internal/tables/rowmap"
)

// cacheTTL is how long the catalog relies on what it has read about a table.
const cacheTTL = time.Minute

var errNoEffect = couchflow.Fatal(errors.New("the statement had no effect"))

// A catalog reads, checks and creates the user's tables.
type catalog struct {
	db     client
	schema *schema
	// cache has a target for each table of the schema, once that table is known to be compatible.
	cache []atomic.Pointer[target]
}

// inspect reads a table, and compares it with the wanted table. parent is as for [schema.createTable].
func (c *catalog) inspect(ctx context.Context, t *rowmap.Table, parent *target) (*tableDiff, error) {
	s := c.schema
	source := s.sourceOf(ctx)
	for _, name := range s.nameVariants(t.Name) {
		info, err := c.db.Describe(ctx, s.name(), name)
		if err != nil {
			return nil, tableError(t.Name, err)
		}
		if info != nil {
			diff := newTableDiff(s, &target{Table: t, quoted: s.Qualified(s.name(), name), info: info, readAt: time.Now(), source: source})
			if couchflow.EnvFrom(ctx).ManyOrigins {
				diff.requireOriginIndex()
			}
			return diff, nil
		}
	}
	return &tableDiff{target: &target{Table: t}, schema: s, missing: []string{"it does not exist"}, ddl: s.createTable(t, parent)}, nil
}

// inspectEach inspects the tables, parents first. If visit changes a table, it must update the diff.
func (c *catalog) inspectEach(ctx context.Context, visit func(diff *tableDiff, parent *target) error) error {
	parents := map[*rowmap.Table]*target{}
	for _, t := range c.schema.tables {
		var parent *target
		if t.ForeignKey != nil {
			parent = parents[t.ForeignKey.Parent]
		}
		diff, err := c.inspect(ctx, t, parent)
		if err != nil {
			return err
		}
		if err := visit(diff, parent); err != nil {
			return err
		}
		// A foreign key copies the types of its parent's key, if that has them.
		hasNoType := func(column *Column) bool { return column.Type.Name == "" }
		if diff.info != nil && !slices.ContainsFunc(diff.columnsAt(t.Key), hasNoType) {
			parents[t] = diff.target
		}
	}
	return nil
}

// pendingDDL returns the statements that would create what is missing.
func (c *catalog) pendingDDL(ctx context.Context) (statements []string, err error) {
	var targets []*target
	err = c.inspectEach(ctx, func(diff *tableDiff, _ *target) error {
		statements = append(statements, diff.ddl...)
		targets = append(targets, diff.target)
		return nil
	})
	if err != nil {
		return nil, err
	}
	needed, err := c.neededInternalTables(ctx, targets)
	if err != nil {
		return nil, err
	}
	for _, table := range needed {
		exists, err := table.exists(ctx, c.db)
		if err != nil {
			return nil, err
		}
		if !exists && !slices.Contains(statements, table.scriptSQL) {
			statements = append(statements, table.scriptSQL)
		}
	}
	if c.schema.opts.Couch2pg {
		return c.pendingCouch2pgDDL(ctx, statements)
	}
	return statements, nil
}

// neededInternalTables returns the tables that the sink keeps for itself beside the targets. Only a
// job under a lease needs epochsTable. A schema that no sink has used yet gets it in any case,
// since a person may ask for the script outside the job that will have the lease.
func (c *catalog) neededInternalTables(ctx context.Context, targets []*target) ([]internalTable, error) {
	owners := newOwnerTable(c.db, c.schema, targets[0]).internalTable
	isInUse, err := owners.exists(ctx, c.db)
	tables := []internalTable{owners}
	if !isInUse || couchflow.EnvFrom(ctx).Lease.Duration != 0 {
		tables = append(tables, newFence(c.db, c.schema).epochs)
	}
	for _, t := range targets {
		if t.Stamp != "" {
			tables = append(tables, newStampRow(c.schema, t).internalTable)
		}
	}
	if c.schema.opts.Hook != nil {
		tables = append(tables, newEffectTable(c.schema, targets[0]).internalTable)
	}
	return tables, err
}

// prepare creates what it may, and reports all the incompatible tables together. It returns
// the tables that are ready, which is all of them except in a dry run.
func (c *catalog) prepare(ctx context.Context) ([]*target, error) {
	env := couchflow.EnvFrom(ctx)
	var ready []*target
	var incompatible []error
	err := c.inspectEach(ctx, func(diff *tableDiff, parent *target) error {
		mayCreate := c.mayCreate(diff)
		if mayCreate && !env.DryRun && len(incompatible) == 0 {
			if err := c.createMissing(ctx, diff, parent); err != nil {
				return err
			}
		}
		if err := diff.err(ctx, mayCreate); err != nil {
			incompatible = append(incompatible, err)
			return nil
		}
		if len(diff.missing) > 0 {
			return nil
		}
		if len(diff.ddl) > 0 && !mayCreate && diff.ddl[0] != diff.originIndexDDL {
			env.Logger.WarnContext(ctx, "every write will scan a whole table, since an index is missing", "table", diff.Name, "remedy", diff.ddl[0])
		}
		for _, statement := range diff.requiredStatements() {
			err := statement.Wrap(c.db.Probe(ctx, statement))
			if c.db.isPermanent(err) {
				incompatible = append(incompatible, err)
				return nil
			}
			if err != nil {
				return err
			}
		}
		ready = append(ready, diff.target)
		return c.store(ctx, diff.target)
	})
	if err != nil {
		return nil, err
	}
	return ready, errors.Join(incompatible...)
}

// mayCreate reports whether the sink creates what a table lacks.
func (c *catalog) mayCreate(diff *tableDiff) bool {
	return c.schema.opts.CreateTables || c.schema.isDocumentTable() && diff.info == nil
}

// createMissing runs the diff's DDL and updates the diff, unless the table has problems. If another
// process does the same at that moment, statements fail, so a failure counts only if nothing has changed.
func (c *catalog) createMissing(ctx context.Context, diff *tableDiff, parent *target) error {
	for len(diff.ddl) > 0 && len(diff.problems) == 0 {
		statement := diff.ddl[0]
		execErr := c.db.execDDL(ctx, statement)
		after, err := c.inspect(ctx, diff.Table, parent)
		if err != nil {
			return err
		}
		if slices.Contains(after.ddl, statement) {
			return ddlError(diff, statement, cmp.Or(execErr, errNoEffect))
		}
		if execErr == nil {
			couchflow.EnvFrom(ctx).Logger.InfoContext(ctx, "changed the schema", "statement", oneLine(statement))
		}
		*diff = *after
	}
	return nil
}

// store caches a compatible table, once the table can be written.
func (c *catalog) store(ctx context.Context, t *target) error {
	if t.updatedAt != nil {
		err := t.stampRow.ensure(ctx, c.db, t.updatedAt)
		if err == nil && c.schema.opts.Couch2pg {
			err = t.raiseStampAboveRows(ctx, c.db)
		}
		if err != nil {
			return tableError(stampsTable, fmt.Errorf("to keep %s in order, the sink selects, inserts and updates rows of this table: %w", t.updatedAt.Name, err))
		}
	}
	c.cache[t.Index].Store(t)
	return nil
}

// forget makes the next write read the table again.
func (c *catalog) forget(t *target) { c.cache[t.Index].Store(nil) }

// targets returns a target for each table, from the cache as long as that is fresh.
func (c *catalog) targets(ctx context.Context) ([]*target, error) {
	targets := make([]*target, len(c.schema.tables))
	for i, table := range c.schema.tables {
		t := c.cache[i].Load()
		if t == nil || time.Since(t.readAt) > cacheTTL {
			var err error
			if t, err = c.reload(ctx, table); err != nil {
				return nil, err
			}
		}
		targets[i] = t.withSource(c.schema.sourceOf(ctx))
	}
	return targets, nil
}

// reload reads a table again, since someone may have altered it while the sink was running.
func (c *catalog) reload(ctx context.Context, t *rowmap.Table) (*target, error) {
	diff, err := c.inspect(ctx, t, nil)
	if err != nil {
		return nil, err
	}
	if err := diff.err(ctx, false); err != nil {
		return nil, err
	}
	return diff.target, c.store(ctx, diff.target)
}

// existingTargets returns the tables that exist, parents first, whether or not they are compatible.
func (c *catalog) existingTargets(ctx context.Context) (targets []*target, err error) {
	err = c.inspectEach(statedb.DryRun(ctx), func(diff *tableDiff, _ *target) error {
		if diff.info != nil {
			targets = append(targets, diff.target)
		}
		return nil
	})
	return targets, err
}

// readableTargets returns a target for each table as it is now, and creates nothing. A table that
// does not exist has a target without real columns. It fails if a person must fix a table.
func (c *catalog) readableTargets(ctx context.Context) (targets []*target, err error) {
	err = c.inspectEach(statedb.DryRun(ctx), func(diff *tableDiff, _ *target) error {
		if diff.info == nil {
			targets = append(targets, newTableDiff(c.schema, &target{Table: diff.Table, info: &TableInfo{}, source: c.schema.sourceOf(ctx)}).target)
			return nil
		}
		targets = append(targets, diff.target)
		return diff.err(ctx, true)
	})
	return targets, err
}

// checkSerials fails if a column that the database numbers has no numbers left. It also
// fails, with a transient error, if it cannot find out yet.
func (c *catalog) checkSerials(ctx context.Context) error {
	for i := range c.cache {
		t := c.cache[i].Load()
		if t == nil {
			continue
		}
		for _, column := range t.info.Columns {
			if column.ExhaustedQuery == "" || hasColumn(t.columns, column.Name) {
				continue
			}
			isExhausted, err := hasRows(ctx, c.db, column.ExhaustedQuery)
			if err != nil && !c.db.isPermanent(err) {
				return tableError(t.Name, err)
			}
			if isExhausted {
				err := fmt.Errorf("the column %s, of type %s, has used up its numbers; give it a larger type", column.Name, column.Type.Name)
				return couchflow.Fatal(tableError(t.Name, err))
			}
		}
	}
	return nil
}
