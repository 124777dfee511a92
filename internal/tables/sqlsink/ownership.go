package sqlsink

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/engine/flow"
	"github.com/couchflow/couchflow/internal/errs"
)

// An ownership keeps each table to the documents of one source database.
//
// Every transaction first reads the owners of its tables under a shared lock. If they are
// not what it claims, it starts again, locks them exclusively and changes them. It may
// take a table from another database only if that table is empty. Either lock lasts until
// the rows are committed, so of two databases that find a table empty, only one gets it.
type ownership struct {
	db     client
	schema *schema
	fence  *fence
	// table is set once the account has tried to use ownersTable.
	table atomic.Pointer[ownerTable]
	// fallback remembers the origin in memory, where the account cannot use ownersTable.
	fallback driverutil.OriginGuard
	// warnedJobs has the ids of the jobs that have logged keptForOtherJobs.
	warnedJobs sync.Map
	// otherJobsWarning is nil unless the latest start found that removals will be skipped.
	otherJobsWarning atomic.Pointer[string]
}

const keptForOtherJobs = "documents that stop matching stay in the tables, since other jobs write the same database there"

// errNotRecorded ends a transaction whose claims are not yet in ownersTable.
var errNotRecorded = errors.New("the job is not recorded as an owner of its tables")

// takesOneOrigin reports whether a table must be kept to the documents of one origin.
func (o *ownership) takesOneOrigin(t *target) bool {
	return !t.HasOrigin() && !o.schema.opts.AllowMixedOrigins
}

// newClaims returns the calling job's claims, in the order in which their rows are locked. In a write
// with many origins, each has its own instance in place of the given one.
func (o *ownership) newClaims(ctx context.Context, targets []*target, origins []string, instance string) []claim {
	job := couchflow.EnvFrom(ctx).Job
	instances := flow.Instances(ctx)
	var claims []claim
	for _, t := range targets {
		for _, origin := range origins {
			c := claim{target: t, job: job, origin: origin, allowsMixing: o.schema.opts.AllowMixedOrigins}
			c.instance = cmp.Or(instances[origin], instance)
			name := c.tableName()
			if !o.takesOneOrigin(t) {
				name += "\x00" + cmp.Or(t.source, origin)
			}
			c.key = internalKey(name)
			claims = append(claims, c)
		}
	}
	slices.SortFunc(claims, func(a, b claim) int { return strings.Compare(a.key, b.key) })
	return claims
}

// prepare opens ownersTable, except in a dry run. If the job's origin is known before the
// first change, it also refuses tables that hold another database's rows.
func (o *ownership) prepare(ctx context.Context, targets []*target) error {
	env := couchflow.EnvFrom(ctx)
	if !env.DryRun {
		if _, err := o.openTable(ctx, targets[0]); err != nil {
			return err
		}
	}
	if env.Origin == "" || len(targets) == 0 {
		return nil
	}
	table := newOwnerTable(o.db, o.schema, targets[0])
	claims := o.newClaims(ctx, targets, []string{env.Origin}, "")
	if err := table.peek(ctx, claims); err != nil {
		return err
	}
	o.otherJobsWarning.Store(nil)
	if !slices.ContainsFunc(claims, func(c claim) bool { return c.hasRow }) {
		return nil
	}
	allEmpty, err := o.checkConflicts(ctx, o.db, table, claims)
	if err != nil {
		return err
	}
	i := slices.IndexFunc(claims, func(c claim) bool { return c.owner.Origin == c.origin && len(c.otherJobs()) > 0 })
	if i < 0 || env.Unmatched != "" {
		return nil
	}
	// If the tables are empty, a write that changes their owner forgets the other jobs.
	if shared := claims[i]; !allEmpty || !shared.changesOwner() {
		warning := fmt.Sprintf("%s; if the jobs %q are gone, run: %s", keptForOtherJobs, shared.otherJobs(), table.releaseSQL(shared))
		o.otherJobsWarning.Store(&warning)
	}
	return nil
}

// openTable creates ownersTable beside t if it is missing, and remembers it for the writes.
// If the account cannot use the table, that is no error, and the result has a warning.
func (o *ownership) openTable(ctx context.Context, t *target) (*ownerTable, error) {
	table := newOwnerTable(o.db, o.schema, t)
	err := table.ensure(ctx)
	if o.db.isPermanent(err) {
		table.warning = fmt.Sprintf("%s: the sink cannot record who owns its tables, "+
			"so it will not notice another job that overwrites or removes their rows; "+
			"create %s, grant SELECT, INSERT and UPDATE on it, and restart the job: %v", o.schema.Name, ownersTable, o.db.classify(err))
	} else if err != nil {
		return nil, ownerTableError(err)
	}
	o.table.Store(table)
	return table, nil
}

// transact runs work in a fenced transaction, unless the tables belong to another database.
// When work runs, each claim has its present owner.
func (o *ownership) transact(ctx context.Context, claims []claim, work func(context.Context, Tx) error) error {
	if opened := o.table.Load(); opened != nil {
		err := o.transactWith(ctx, opened, claims, work)
		if !errors.Is(err, errOwnerTable) || !o.db.isPermanent(err) {
			return err
		}
	}
	// Start has not run, or since then ownersTable was dropped or a grant was revoked.
	first := slices.MinFunc(claims, func(a, b claim) int { return a.target.Index - b.target.Index })
	table, err := o.openTable(ctx, first.target)
	if err != nil {
		return err
	}
	if table.warning != "" {
		couchflow.EnvFrom(ctx).Logger.WarnContext(ctx, "the sink needs attention", "warning", table.warning)
	}
	return o.transactWith(ctx, table, claims, work)
}

func (o *ownership) transactWith(ctx context.Context, table *ownerTable, claims []claim, work func(context.Context, Tx) error) error {
	// The origins of one batch are compared here, since none of them may be recorded yet.
	guard := &driverutil.OriginGuard{}
	if table.warning != "" {
		guard = &o.fallback
	}
	for _, c := range claims {
		if !o.takesOneOrigin(c.target) {
			continue
		}
		if err := guard.Admit(c.origin); err != nil {
			return tableError(c.target.Name, fmt.Errorf("%w; %s", err, o.remedies(ctx)))
		}
	}
	if table.warning != "" {
		return o.fence.transact(ctx, work)
	}
	transactAfter := func(lockOwners func(context.Context, Tx, *ownerTable, []claim) error) error {
		return o.fence.transact(ctx, func(ctx context.Context, tx Tx) error {
			if err := lockOwners(ctx, tx, table, claims); err != nil {
				return err
			}
			return work(ctx, tx)
		})
	}
	if err := transactAfter(o.confirmClaims); !errors.Is(err, errNotRecorded) {
		return err
	}
	if couchflow.EnvFrom(ctx).ManyOrigins {
		if err := o.recordOrigins(ctx, table, claims); err != nil {
			return err
		}
		return transactAfter(o.confirmClaims) // errNotRecorded is transient.
	}
	for _, c := range claims {
		if err := table.ensureRow(ctx, c); err != nil {
			return ownerTableError(err)
		}
	}
	return transactAfter(o.recordClaims)
}

// confirmClaims reads the owners, and returns errNotRecorded if a claim would change an owner.
func (o *ownership) confirmClaims(ctx context.Context, tx Tx, table *ownerTable, claims []claim) error {
	if o.schema.MustWriteFirst {
		if err := table.lock(ctx, tx, "1 = 0"); err != nil {
			return ownerTableError(err)
		}
	}
	err := table.read(ctx, tx, claims, o.schema.SharedRowLock)
	if err == nil && slices.ContainsFunc(claims, claim.changesOwner) {
		return errNotRecorded
	}
	return err
}

// recordClaims locks the owners and grants the claims, unless a table holds another database's rows.
func (o *ownership) recordClaims(ctx context.Context, tx Tx, table *ownerTable, claims []claim) error {
	for _, c := range claims {
		if err := table.lock(ctx, tx, table.hasKey(c)); err != nil {
			return ownerTableError(err)
		}
	}
	if err := o.grantClaims(ctx, tx, table, claims); err != nil {
		return err
	}
	for _, c := range claims {
		if err := table.update(ctx, tx, c); err != nil {
			return ownerTableError(err)
		}
	}
	return nil
}

// grantClaims reads the owners, which the caller has locked, and gives each claim the owner to store.
func (o *ownership) grantClaims(ctx context.Context, tx Tx, table *ownerTable, claims []claim) error {
	if err := table.read(ctx, tx, claims, ""); err != nil {
		return err
	}
	if slices.ContainsFunc(claims, func(c claim) bool { return !c.hasRow }) {
		return ownerTableError(errors.New("a row was deleted, and will be inserted again"))
	}
	allEmpty, err := o.checkConflicts(ctx, tx, table, claims)
	if err != nil {
		return err
	}
	for i := range claims {
		c := &claims[i]
		// Jobs that share some tables stay recorded in an empty table, or each would evict the other.
		if c.conflicts() || allEmpty {
			c.owner = owner{}
		}
		c.grant()
	}
	return nil
}

// checkConflicts refuses a claim on a table that holds another database's rows. It reports
// whether all the claimed tables are empty.
func (o *ownership) checkConflicts(ctx context.Context, db querier, table *ownerTable, claims []claim) (bool, error) {
	allEmpty := true
	isEmpty := map[*target]bool{} // A table has a claim for each origin.
	for _, c := range claims {
		if isEmpty[c.target] || !allEmpty && !c.conflicts() {
			continue
		}
		hasRows, err := o.schema.tableHasRows(ctx, db, c.target)
		if err != nil {
			return false, err
		}
		if hasRows && c.conflicts() {
			return false, o.conflictError(ctx, table, c)
		}
		isEmpty[c.target] = !hasRows
		allEmpty = allEmpty && !hasRows
	}
	return allEmpty, nil
}

// conflictError returns the error for a claim that conflicts with the table's owner.
func (o *ownership) conflictError(ctx context.Context, table *ownerTable, c claim) error {
	problem := fmt.Sprintf("it holds the documents of %q, from the jobs %q, and those of %q, from the job %q, are another database's",
		c.owner.Origin, c.owner.Jobs, c.origin, c.job)
	remedies := o.remedies(ctx)
	if c.owner.Origin == c.origin {
		problem = fmt.Sprintf("the jobs %q wrote it from a database named %q, and the job %q reads another database of that name",
			c.owner.Jobs, c.owner.Origin, c.job)
		switch {
		case couchflow.EnvFrom(ctx).ManyOrigins: // Its origins are the names of its databases, and cannot be set.
			remedies = fmt.Sprintf("give each server its own tables, or set %s if their ids never collide", errs.SettingName(ctx, "AllowMixedOrigins"))
		case !o.schema.opts.Couch2pg:
			remedies = "give each source an origin of its own, and then " + remedies
		}
	}
	err := fmt.Errorf("%s, so equal ids would overwrite each other; %s; or, to hand the table over, stop its jobs and run: %s",
		problem, remedies, table.releaseSQL(c))
	return couchflow.Fatal(tableError(c.target.Name, err))
}

// remedies says how several databases can be written without a conflict.
func (o *ownership) remedies(ctx context.Context) string {
	if o.schema.opts.Couch2pg {
		return "give each database its own " + errs.SettingName(ctx, "SourceName")
	}
	keyByOrigin := "map $._origin in every table"
	if o.schema.isDocumentTable() {
		keyByOrigin = "set " + errs.SettingName(ctx, "KeyByOrigin")
	}
	return fmt.Sprintf("%s, or give each database its own tables, or set %s if their ids never collide",
		keyByOrigin, errs.SettingName(ctx, "AllowMixedOrigins"))
}

// logKeptRows says, once for each job, that rows stay for the sake of other jobs.
func (o *ownership) logKeptRows(ctx context.Context, keep keepRule) {
	env := couchflow.EnvFrom(ctx)
	if _, hasWarned := o.warnedJobs.LoadOrStore(env.Job, true); hasWarned {
		return
	}
	others := slices.Concat(slices.Collect(maps.Values(keep.otherJobs))...)
	slices.Sort(others)
	env.Logger.WarnContext(ctx, keptForOtherJobs,
		"other_jobs", slices.Compact(others), "remedy", "if those jobs are gone, delete the tables' rows from "+ownersTable)
}

func (o *ownership) warnings() (warnings []string) {
	if table := o.table.Load(); table != nil && table.warning != "" {
		warnings = append(warnings, table.warning)
	}
	if warning := o.otherJobsWarning.Load(); warning != nil {
		warnings = append(warnings, *warning)
	}
	return warnings
}
