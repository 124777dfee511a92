package sqlsink

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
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
	fence  fence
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

// An ownerTableError is a failure of a statement on ownersTable.
type ownerTableError struct{ cause error }

func (e ownerTableError) Error() string { return tableError(ownersTable, e.cause).Error() }
func (e ownerTableError) Unwrap() error { return e.cause }

// ownedWork is the work of a transaction whose claims have been granted.
type ownedWork func(ctx context.Context, tx Tx, others otherJobs) error

// takesOneOrigin reports whether a table must be kept to the documents of one origin.
func (o *ownership) takesOneOrigin(t *target) bool {
	return len(t.DocKey) == 1 && !o.schema.opts.AllowMixedOrigins
}

// newClaims returns the calling job's claims, in the order in which their rows are locked.
func (o *ownership) newClaims(ctx context.Context, targets []*target, origins []string, instance string) []claim {
	job := couchflow.EnvFrom(ctx).Job
	var claims []claim
	for _, t := range targets {
		for _, origin := range origins {
			c := claim{target: t, job: job, origin: origin, instance: instance, allowsMixing: o.schema.opts.AllowMixedOrigins}
			name := c.tableName()
			if !o.takesOneOrigin(t) {
				name += "\x00" + origin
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
	table := newOwnerTable(o.schema, targets[0])
	claims := o.newClaims(ctx, targets, []string{env.Origin}, "")
	owners, err := table.peek(ctx, o.db, claims)
	if err != nil {
		return err
	}
	if err := o.updateOtherJobsWarning(ctx, table, claims, owners); err != nil {
		return err
	}
	conflicting := slices.DeleteFunc(claims, func(c claim) bool { return !c.conflictsWith(owners[c.key]) })
	nonEmpty, err := o.nonEmptyTables(ctx, o.db, conflicting)
	if err != nil {
		return err
	}
	for _, c := range conflicting {
		if nonEmpty[c.target] {
			return o.conflictError(ctx, table, c, owners[c.key])
		}
	}
	return nil
}

// openTable creates ownersTable beside t if it is missing, and remembers it for the writes.
// If the account cannot use the table, that is no error, and the result has a warning.
func (o *ownership) openTable(ctx context.Context, t *target) (ownerTable, error) {
	table := newOwnerTable(o.schema, t)
	err := table.ensure(ctx, o.db)
	if o.db.isPermanent(err) {
		table.warning = fmt.Sprintf("%s: the sink cannot record who owns its tables, "+
			"so it will not notice another job that overwrites or removes their rows; "+
			"create %s, grant SELECT, INSERT and UPDATE on it, and restart the job: %v", o.schema.Name, ownersTable, o.db.classify(err))
	} else if err != nil {
		return ownerTable{}, tableError(ownersTable, err)
	}
	o.table.Store(&table)
	return table, nil
}

// transact runs work in a fenced transaction, unless the tables belong to another database.
func (o *ownership) transact(ctx context.Context, claims []claim, work ownedWork) error {
	if opened := o.table.Load(); opened != nil {
		err := o.transactWith(ctx, *opened, claims, work)
		if _, isFromOwnerTable := errors.AsType[ownerTableError](err); !isFromOwnerTable || !o.db.isPermanent(err) {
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

func (o *ownership) transactWith(ctx context.Context, table ownerTable, claims []claim, work ownedWork) error {
	if table.warning != "" {
		if err := o.admitOrigins(ctx, &o.fallback, claims); err != nil {
			return err
		}
		return o.fence.transact(ctx, func(ctx context.Context, tx Tx) error { return work(ctx, tx, nil) })
	}
	// The origins of one batch are compared here, since none of them may be recorded yet.
	if err := o.admitOrigins(ctx, &driverutil.OriginGuard{}, claims); err != nil {
		return err
	}
	transactAfter := func(lockOwners func(context.Context, Tx, ownerTable, []claim) (map[string]owner, error)) error {
		return o.fence.transact(ctx, func(ctx context.Context, tx Tx) error {
			owners, err := lockOwners(ctx, tx, table, claims)
			if err != nil {
				return err
			}
			return work(ctx, tx, newOtherJobs(claims, owners))
		})
	}
	if err := transactAfter(o.confirmClaims); !errors.Is(err, errNotRecorded) {
		return err
	}
	if err := table.ensureRows(ctx, o.db, claims); err != nil {
		return ownerTableError{err}
	}
	return transactAfter(o.recordClaims)
}

// admitOrigins keeps the tables that take one origin to the first origin that guard has seen.
func (o *ownership) admitOrigins(ctx context.Context, guard *driverutil.OriginGuard, claims []claim) error {
	for _, c := range claims {
		if !o.takesOneOrigin(c.target) {
			continue
		}
		if err := guard.Admit(c.origin); err != nil {
			return tableError(c.target.Name, fmt.Errorf("%w; %s", err, o.remedies(ctx)))
		}
	}
	return nil
}

// confirmClaims returns the owners, or errNotRecorded if a claim would change an owner.
func (o *ownership) confirmClaims(ctx context.Context, tx Tx, table ownerTable, claims []claim) (map[string]owner, error) {
	if o.schema.MustWriteFirst {
		if err := table.lock(ctx, tx, "1 = 0"); err != nil {
			return nil, ownerTableError{err}
		}
	}
	owners, err := table.read(ctx, tx, claims, o.schema.SharedRowLock)
	if err != nil {
		return nil, ownerTableError{err}
	}
	if slices.ContainsFunc(claims, func(c claim) bool { return !c.isRecordedIn(owners[c.key]) }) {
		return nil, errNotRecorded
	}
	return owners, nil
}

// recordClaims locks the owners, refuses a claim on another database's rows, and returns
// the owners as it has changed them.
func (o *ownership) recordClaims(ctx context.Context, tx Tx, table ownerTable, claims []claim) (map[string]owner, error) {
	for _, c := range claims {
		if err := table.lock(ctx, tx, table.hasKey(c)); err != nil {
			return nil, ownerTableError{err}
		}
	}
	owners, err := table.read(ctx, tx, claims, "")
	if err != nil {
		return nil, ownerTableError{err}
	}
	if len(owners) < len(claims) {
		return nil, tableError(ownersTable, errors.New("a row was deleted, and will be inserted again"))
	}
	nonEmpty, err := o.nonEmptyTables(ctx, tx, claims)
	if err != nil {
		return nil, err
	}
	for _, c := range claims {
		former := owners[c.key]
		if c.conflictsWith(former) && nonEmpty[c.target] {
			return nil, o.conflictError(ctx, table, c, former)
		}
		// Jobs that share some tables stay recorded in an empty table, or each would evict the other.
		if c.conflictsWith(former) || len(nonEmpty) == 0 {
			former = owner{}
		}
		owners[c.key] = c.addedTo(former)
		if err := table.update(ctx, tx, c, owners[c.key]); err != nil {
			return nil, ownerTableError{err}
		}
	}
	return owners, nil
}

// nonEmptyTables returns the set of the claimed tables that have a row.
func (o *ownership) nonEmptyTables(ctx context.Context, db querier, claims []claim) (map[*target]bool, error) {
	nonEmpty := map[*target]bool{}
	for _, c := range claims {
		if nonEmpty[c.target] {
			continue
		}
		hasRows, err := o.schema.tableHasRows(ctx, db, c.target)
		if err != nil {
			return nil, err
		}
		if hasRows {
			nonEmpty[c.target] = true
		}
	}
	return nonEmpty, nil
}

// conflictError returns the error for a claim that conflicts with the table's owner.
func (o *ownership) conflictError(ctx context.Context, table ownerTable, c claim, current owner) error {
	problem := fmt.Sprintf("it holds the documents of %q, from the jobs %q, and those of %q, from the job %q, are another database's",
		current.Origin, current.Jobs, c.origin, c.job)
	remedies := o.remedies(ctx)
	if current.Origin == c.origin {
		problem = fmt.Sprintf("the jobs %q wrote it from a database named %q, and the job %q reads another database of that name",
			current.Jobs, current.Origin, c.job)
		remedies = "give each source an origin of its own, and then " + remedies
	}
	err := fmt.Errorf("%s, so equal ids would overwrite each other; %s; or, to hand the table over, stop its jobs and run: %s",
		problem, remedies, table.releaseSQL(c))
	return couchflow.Fatal(tableError(c.target.Name, err))
}

// remedies says how several databases can be written without a conflict.
func (o *ownership) remedies(ctx context.Context) string {
	keyByOrigin := "map $._origin in every table"
	if o.schema.isDocumentTable() {
		keyByOrigin = "set " + errs.SettingName(ctx, "KeyByOrigin")
	}
	return fmt.Sprintf("%s, or give each database its own tables, or set %s if their ids never collide",
		keyByOrigin, errs.SettingName(ctx, "AllowMixedOrigins"))
}

// updateOtherJobsWarning sets the warning for a job that starts, if its removals will be skipped.
func (o *ownership) updateOtherJobsWarning(ctx context.Context, table ownerTable, claims []claim, owners map[string]owner) error {
	i := slices.IndexFunc(claims, func(c claim) bool {
		return owners[c.key].Origin == c.origin && len(c.otherJobs(owners[c.key])) > 0
	})
	if i < 0 || couchflow.EnvFrom(ctx).Unmatched != "" {
		o.otherJobsWarning.Store(nil)
		return nil
	}
	contested := claims[i]
	recorded := owners[contested.key]
	nonEmpty, err := o.nonEmptyTables(ctx, o.db, claims)
	if err != nil {
		return err
	}
	if len(nonEmpty) == 0 && !contested.isRecordedIn(recorded) { // The job's first write will forget the other jobs.
		o.otherJobsWarning.Store(nil)
		return nil
	}
	warning := fmt.Sprintf("%s; if the jobs %q are gone, run: %s", keptForOtherJobs, contested.otherJobs(recorded), table.releaseSQL(contested))
	o.otherJobsWarning.Store(&warning)
	return nil
}

// keepsUnmatched reports whether any of the changes must be skipped, because it would remove
// a document that another job may have stored. It logs that once for each job.
func (o *ownership) keepsUnmatched(ctx context.Context, changes []couchflow.Change, others otherJobs) bool {
	i := slices.IndexFunc(changes, func(c couchflow.Change) bool { return others.mayHaveStored(&c) })
	env := couchflow.EnvFrom(ctx)
	if i < 0 || env.Unmatched == couchflow.RemoveUnmatched {
		return false
	}
	if _, hasWarned := o.warnedJobs.LoadOrStore(env.Job, true); !hasWarned {
		env.Logger.WarnContext(ctx, keptForOtherJobs,
			"other_jobs", others[changes[i].Origin], "remedy", "if those jobs are gone, delete the tables' rows from "+ownersTable)
	}
	return true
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
