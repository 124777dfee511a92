package sqlsink

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
)

// Every transaction first reads the owners of its tables under a shared lock. If they are
// not what it claims, it starts again, locks them exclusively and changes them. It may
// take a table from another database only if that table is empty. Either lock lasts until
// the rows are committed, so of two databases that find a table empty, one gets it.

// errNotRecorded ends a transaction whose claims are not yet in ownersTable.
var errNotRecorded = errors.New("the job is not recorded as an owner of its tables")

// An ownerTableError is a failure of a statement on ownersTable.
type ownerTableError struct{ cause error }

func (e ownerTableError) Error() string { return tableError(ownersTable, e.cause).Error() }
func (e ownerTableError) Unwrap() error { return e.cause }

// ownedWork is the work of a transaction. otherJobs has, by origin, the other jobs that
// write documents of that origin to any of the tables.
type ownedWork func(ctx context.Context, tx Tx, otherJobs map[string][]string) error

// transactAsOwner runs work in a transaction, unless the tables are another database's.
func (w *Writer) transactAsOwner(ctx context.Context, claims []claim, work ownedWork) error {
	known := w.owners.Load()
	if known != nil {
		err := w.transactWithOwners(ctx, *known, claims, work)
		if _, onOwners := errors.AsType[ownerTableError](err); !onOwners || !w.isRefusal(err) {
			return err
		}
	}
	// Start has not run, or since then the table was dropped or a grant was revoked.
	owners, err := w.openOwnerTable(ctx, firstTargetOf(claims))
	if err != nil {
		return err
	}
	if owners.warning != "" {
		couchflow.EnvFrom(ctx).Logger.WarnContext(ctx, "the sink needs attention", "warning", owners.warning)
	}
	return w.transactWithOwners(ctx, owners, claims, work)
}

// firstTargetOf returns the table beside which ownersTable is kept.
func firstTargetOf(claims []claim) *target {
	return slices.MinFunc(claims, func(a, b claim) int { return a.target.Index - b.target.Index }).target
}

func (w *Writer) transactWithOwners(ctx context.Context, owners ownerTable, claims []claim, work ownedWork) error {
	if owners.warning != "" {
		if err := w.admitOrigins(ctx, &w.unrecordedOrigin, claims); err != nil {
			return err
		}
		return w.transact(ctx, func(ctx context.Context, tx Tx) error { return work(ctx, tx, nil) })
	}
	// The origins of one batch are compared here, since none may be recorded yet.
	if err := w.admitOrigins(ctx, &driverutil.OriginGuard{}, claims); err != nil {
		return err
	}
	transactAfter := func(getOwners func(context.Context, Tx, ownerTable, []claim) (map[string]owner, error)) error {
		return w.transact(ctx, func(ctx context.Context, tx Tx) error {
			current, err := getOwners(ctx, tx, owners, claims)
			if err != nil {
				return err
			}
			return work(ctx, tx, otherJobsByOrigin(claims, current))
		})
	}
	if err := transactAfter(w.confirmClaims); !errors.Is(err, errNotRecorded) {
		return err
	}
	if err := w.ensureOwnerRows(ctx, owners, claims); err != nil {
		return ownerTableError{err}
	}
	return transactAfter(w.recordClaims)
}

// admitOrigins keeps the tables that take one origin to the first that guard has seen.
func (w *Writer) admitOrigins(ctx context.Context, guard *driverutil.OriginGuard, claims []claim) error {
	for _, c := range claims {
		if !w.takesOneOrigin(c.target.Table) {
			continue
		}
		if err := guard.Admit(c.origin); err != nil {
			return tableError(c.target.Name, fmt.Errorf("%w; %s", err, w.originRemedies(ctx)))
		}
	}
	return nil
}

// confirmClaims returns the owners, or errNotRecorded if a claim would change one.
func (w *Writer) confirmClaims(ctx context.Context, tx Tx, owners ownerTable, claims []claim) (map[string]owner, error) {
	if w.MustWriteFirst {
		if err := owners.touch(ctx, tx, "1 = 0"); err != nil {
			return nil, ownerTableError{err}
		}
	}
	current, err := owners.read(ctx, tx, claims, w.SharedRowLock)
	if err != nil {
		return nil, ownerTableError{err}
	}
	if slices.ContainsFunc(claims, func(c claim) bool { return !c.isRecordedIn(current[c.key]) }) {
		return nil, errNotRecorded
	}
	return current, nil
}

// ensureOwnerRows gives each claim a row that recordClaims can lock.
func (w *Writer) ensureOwnerRows(ctx context.Context, owners ownerTable, claims []claim) error {
	current, err := owners.read(ctx, w.db, claims, "")
	if err != nil {
		return err
	}
	for _, c := range claims {
		if _, exists := current[c.key]; exists {
			continue
		}
		refusal := w.db.Transact(ctx, func(tx Tx) error { return owners.insertNobody(ctx, tx, c) })
		if refusal == nil {
			continue
		}
		// Another writer may have inserted the row at the same moment.
		inserted, err := owners.read(ctx, w.db, []claim{c}, "")
		if err != nil {
			return err
		}
		if len(inserted) == 0 {
			return w.retryIfRejected(refusal)
		}
	}
	return nil
}

// recordClaims locks the owners, refuses a claim on another database's rows, and returns
// the owners as it has changed them.
func (w *Writer) recordClaims(ctx context.Context, tx Tx, owners ownerTable, claims []claim) (map[string]owner, error) {
	for _, c := range claims {
		if err := owners.touch(ctx, tx, owners.hasKey(c)); err != nil {
			return nil, ownerTableError{err}
		}
	}
	current, err := owners.read(ctx, tx, claims, "")
	if err != nil {
		return nil, ownerTableError{err}
	}
	if len(current) < len(claims) {
		return nil, tableError(ownersTable, errors.New("a row was deleted, and will be inserted again"))
	}
	occupied, err := w.occupiedTables(ctx, tx, claims)
	if err != nil {
		return nil, err
	}
	for _, c := range claims {
		former := current[c.key]
		if c.conflictsWith(former) && occupied[c.target] {
			return nil, w.conflictError(ctx, owners, c, former)
		}
		// Jobs that share some tables stay recorded in an empty one, or each would evict the other.
		if c.conflictsWith(former) || len(occupied) == 0 {
			former = owner{}
		}
		current[c.key] = c.addedTo(former)
		if err := owners.update(ctx, tx, c, current[c.key]); err != nil {
			return nil, ownerTableError{err}
		}
	}
	return current, nil
}

// occupiedTables returns the set of the claimed tables that have a row.
func (w *Writer) occupiedTables(ctx context.Context, db selector, claims []claim) (map[*target]bool, error) {
	occupied := map[*target]bool{}
	for _, c := range claims {
		if occupied[c.target] {
			continue
		}
		hasRows, err := w.tableHasRows(ctx, db, c.target)
		if err != nil {
			return nil, err
		}
		if hasRows {
			occupied[c.target] = true
		}
	}
	return occupied, nil
}

func otherJobsByOrigin(claims []claim, owners map[string]owner) map[string][]string {
	byOrigin := map[string][]string{}
	for _, c := range claims {
		if jobs := c.otherJobs(owners[c.key]); len(jobs) > 0 {
			byOrigin[c.origin] = jobs
		}
	}
	return byOrigin
}

// checkOwners refuses existing tables that hold the rows of another origin than the
// job's, if that is known before the first change. It writes nothing.
func (w *Writer) checkOwners(ctx context.Context, targets []*target) error {
	origin := couchflow.EnvFrom(ctx).Origin
	if origin == "" || len(targets) == 0 {
		return nil
	}
	owners := w.ownerTableBeside(targets[0])
	claims := w.newClaims(ctx, targets, []string{origin}, "")
	current, err := w.peekOwners(ctx, owners, claims)
	if err != nil {
		return err
	}
	if err := w.noteOtherJobs(ctx, owners, claims, current); err != nil {
		return err
	}
	conflicting := slices.DeleteFunc(claims, func(c claim) bool { return !c.conflictsWith(current[c.key]) })
	occupied, err := w.occupiedTables(ctx, w.db, conflicting)
	if err != nil {
		return err
	}
	for _, c := range conflicting {
		if occupied[c.target] {
			return w.conflictError(ctx, owners, c, current[c.key])
		}
	}
	return nil
}

// Warnings implements [couchflow.Warner].
func (w *Writer) Warnings() []string {
	var warnings []string
	if owners := w.owners.Load(); owners != nil && owners.warning != "" {
		warnings = append(warnings, owners.warning)
	}
	if warning := w.otherJobsWarning.Load(); warning != nil {
		warnings = append(warnings, *warning)
	}
	return warnings
}
