package jobs

import (
	"errors"
	"slices"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/jobs/internal/store"
)

// A venue is where an operation runs in this process.
type venue struct {
	runner *runner
	def    *definition
	part   part
	// pipeline and scope are those of the job's run. They are nil if the operation runs without one.
	pipeline *pipeline
	scope    *runScope
}

// hasLostPipeline reports whether the run on which an operation has failed is over, or has lost the job's lease.
func (v venue) hasLostPipeline(err error) bool {
	if v.pipeline == nil {
		return false
	}
	run := v.runner.snapshot()
	return errors.Is(err, couchflow.ErrNotRunning) || errors.Is(err, couchflow.ErrLeaseHeld) ||
		v.scope.hasEnded() || run.deliveringPipeline() != v.pipeline
}

// An operationQueue decides which of a plan's operations this process runs, and where. It does no I/O.
type operationQueue struct {
	plan    *plan
	self    string
	isGuest bool
	peers   reports
	// overview gives the status of a whole job, and partOverview that of one part.
	overview, partOverview func(target) snapshot
}

// underWay returns a job's unfinished operations that a live process runs or will run, oldest
// first. The others wait until a process has the job, and hold up no guest.
func (q operationQueue) underWay(jobID string) []store.Operation {
	var operations []store.Operation
	for _, op := range q.plan.desired.Operations {
		if op.JobID != jobID || q.isOrphan(op) {
			continue
		}
		if !q.isGuest || q.isLive(op.Process) || q.isLive(guestOf(op)) || q.peers.haveJob(jobID) {
			operations = append(operations, op)
		}
	}
	return operations
}

func (q operationQueue) isLive(process string) bool {
	_, isPeer := q.peers[process]
	return isPeer || process == q.self
}

// isOrphan reports whether a guest has died while an operation was its own to run. Nobody
// takes such an operation over, since its outcome would come as a surprise.
func (q operationQueue) isOrphan(op store.Operation) bool {
	return op.Process != anyProcess && !q.isLive(op.Process) && op.Process == guestOf(op)
}

// targetOf returns the part of its job whose turn it is in an operation.
func (q operationQueue) targetOf(op store.Operation) (target, error) {
	job, err := q.plan.find(op.JobID)
	if err != nil || job.part == wholeJob {
		return job, err
	}
	return job.partAt(requestOf(op).currentPart(job.part.count).index), nil
}

// venueOf returns where this process can run an operation now, if it can.
func (q operationQueue) venueOf(op store.Operation) (at venue, canRun bool) {
	job, err := q.targetOf(op)
	if err != nil || q.isGuest && q.peers.haveJob(op.JobID) {
		return venue{}, false
	}
	kind := operationKinds[op.Kind]
	run := job.runner.snapshot()
	if delivering := run.deliveringPipeline(); delivering != nil && !kind.takesLease && run.part == job.part {
		at = venue{runner: job.runner, def: run.def, part: job.part, pipeline: delivering, scope: run.scope}
		return at, !kind.isResumable || !q.followsItsKind(op)
	}

	at = venue{runner: job.runner, def: job.def, part: job.part}
	status := q.partOverview(job)
	if kind.isResumable {
		return at, !status.isActive() && !job.isOffline && q.isNextWithoutRun(op)
	}
	isJobInTheWay := status.State == StateRunning
	if kind.takesLease { // The job drains for such an operation.
		isJobInTheWay = len(q.overview(job).processes) > 0
	}
	return at, !isJobInTheWay && !q.hasOtherRunning(op)
}

// failureHoldingBack returns the transient failure after which this process waits to restart a
// resumable operation's job, if it would otherwise be the operation's turn.
func (q operationQueue) failureHoldingBack(op store.Operation) error {
	job, err := q.targetOf(op)
	if err != nil || !operationKinds[op.Kind].isResumable || q.followsItsKind(op) {
		return nil //nolint:nilerr // A job that is not here has no failure here.
	}
	run := job.runner.snapshot()
	if run.restartAt.IsZero() {
		return nil
	}
	return run.err
}

// followsItsKind reports whether the job was asked for another operation of the same kind first.
func (q operationQueue) followsItsKind(op store.Operation) bool {
	operations := q.underWay(op.JobID)
	first := slices.IndexFunc(operations, func(other store.Operation) bool { return other.Kind == op.Kind && !isUnasked(other) })
	return first >= 0 && operations[first].ID != op.ID
}

// isNextWithoutRun reports whether it is a resumable operation's turn on a job that is not running.
// Such operations go one at a time, and give way to the other kinds, whose callers are waiting.
func (q operationQueue) isNextWithoutRun(op store.Operation) bool {
	next := ""
	for _, other := range q.underWay(op.JobID) {
		switch {
		case isUnasked(other):
		case !operationKinds[other.Kind].isResumable:
			return false
		case next == "":
			next = other.ID
		}
	}
	return next == op.ID
}

// hasOtherRunning reports whether an operation without a pipeline must wait for another that a
// live process is running on the job: for a resumable one, and for that of a guest, which holds the lease.
func (q operationQueue) hasOtherRunning(op store.Operation) bool {
	return slices.ContainsFunc(q.underWay(op.JobID), func(other store.Operation) bool {
		isExclusive := operationKinds[other.Kind].isResumable || guestOf(other) != ""
		return other.ID != op.ID && isExclusive && other.State == store.Running && q.isLive(other.Process)
	})
}

func (q operationQueue) belongsToPeer(op store.Operation) bool {
	_, isPeer := q.peers[op.Process]
	return isPeer
}

// hasJob reports whether this process or a peer has a job.
func (q operationQueue) hasJob(id string) bool {
	_, err := q.plan.find(id)
	return err == nil || q.peers.haveJob(id)
}

// mustHandOn reports whether an operation that this process cannot run now should be left to any process.
func (q operationQueue) mustHandOn(op store.Operation) bool {
	job, err := q.targetOf(op)
	if err != nil || op.Process != q.self {
		return false
	}
	if q.isGuest {
		return q.peers.haveJob(op.JobID)
	}
	status := q.partOverview(job)
	hasJobMoved := status.State == StateRunning && !slices.Contains(status.processes, q.self)
	return hasJobMoved || operationKinds[op.Kind].isResumable
}

// mustInterrupt reports whether the operation of an attempt has ended, was taken over, or must go on elsewhere.
func (q operationQueue) mustInterrupt(id string, a *attempt) bool {
	if q.plan.desired.Generation < a.generation {
		return false
	}
	index := slices.IndexFunc(q.plan.desired.Operations, func(op store.Operation) bool { return op.ID == id })
	if index < 0 {
		return true
	}
	op := q.plan.desired.Operations[index]
	if !operationKinds[op.Kind].isResumable || a.venue.def == nil {
		return false
	}
	at, canRun := q.venueOf(op)
	return !canRun || q.belongsToPeer(op) || at.scope != a.venue.scope || at.part != a.venue.part || !at.def.runsLike(a.venue.def)
}
