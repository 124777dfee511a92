// Package reconcile decides which jobs a process starts and stops. Deciding is a pure function
// of the desired state, the live processes and the process's own jobs.
//
// Nothing here decides who may write. If two processes briefly disagree, the job's lease does.
package reconcile

// An Action is the next step for one job.
type Action int

// The actions. Each is safe to repeat.
const (
	// None leaves the job as it is.
	None Action = iota
	// Start takes the job, and begins a run of it.
	Start
	// Drain ends the job's run but keeps the job, so that a later decision starts it here again.
	Drain
	// Stop drains the job's run, and gives the job up.
	Stop
	// Kill is Stop without the drain.
	Kill
	// Release gives up a job that has no run, and should have none here.
	Release
)

// A Job is one job of this process: what is desired of it, and what it is doing.
// Each part of a job that is split is a Job of its own.
type Job struct {
	// ID is the name of the part, see [JobOf].
	ID string

	// IsEnabled is false if the job's definition is disabled, or was removed.
	IsEnabled bool
	// SkipsDrain is true if an operator has killed the job.
	SkipsDrain bool
	// RunsEverywhere is true for a job that needs no lease: a dry run, or a worker of a shared source.
	RunsEverywhere bool
	// CannotBeBuilt is true if this process has failed to build the job's present definition.
	CannotBeBuilt bool

	// IsHeld is true from Start until Stop, Kill or Release, even if the run has ended by itself.
	IsHeld bool
	// IsActive is true until the run has ended. A run that waits to retry is active.
	IsActive bool
	// IsBuilding is true from Start until the run has its pipeline.
	IsBuilding bool
	// IsOutdated is true if the latest run must be replaced, for example because a restart was requested.
	IsOutdated bool
	// Epoch is the epoch of the run's lease, or 0 if it has none.
	Epoch int64
}

// Input is all that a decision depends on.
type Input struct {
	// Self is the ID of this process.
	Self string
	Jobs []Job
	// Peers are the other live processes.
	Peers []Process
	// IsStarted reports whether the desired state lets a job run. It is also asked about jobs that only peers have.
	IsStarted func(job string) bool

	// SharesJobs is true if the jobs are spread over the processes. Otherwise this process takes all of its jobs.
	SharesJobs bool
	// IsCutOff is true if the process has not reached the state for so long that its peers count it as dead.
	IsCutOff bool
	// IsShuttingDown is true once the process has been told to stop.
	IsShuttingDown bool
}

// A Decision says what this process does next.
type Decision struct {
	// Actions has the action for each of the process's jobs.
	Actions map[string]Action
	// Pending has the jobs that will not match the desired state until their run has begun or ended.
	// It names whole jobs, and not their parts.
	Pending map[string]bool
	// Owners has the process of each job that is placed on one.
	Owners map[string]string
	// Self is this process as its peers should see it.
	Self Process
}

// Decide compares the desired state with what this process runs.
func Decide(in Input) Decision {
	decision := Decision{Actions: make(map[string]Action, len(in.Jobs)), Pending: map[string]bool{}, Self: in.self()}
	if in.SharesJobs {
		processes := append([]Process{decision.Self}, in.Peers...)
		decision.Owners = place(processes, func(job string) bool { return !in.IsStarted(JobOf(job)) })
	}
	for _, job := range in.Jobs {
		action := in.action(job, in.shouldRun(job, decision.Owners[job.ID]))
		decision.Actions[job.ID] = action
		if action != None && action != Release || job.IsBuilding {
			decision.Pending[JobOf(job.ID)] = true
		}
	}
	return decision
}

func (in Input) self() Process {
	self := Process{ID: in.Self, CanRun: map[string]bool{}, Holds: map[string]int64{}}
	if !in.SharesJobs || in.IsShuttingDown {
		return self
	}
	for _, job := range in.Jobs {
		if job.IsEnabled && !job.RunsEverywhere && !job.CannotBeBuilt {
			self.CanRun[job.ID] = true
		}
		if job.IsHeld {
			self.Holds[job.ID] = job.Epoch
		}
	}
	return self
}

// shouldRun reports whether a job should run in this process.
func (in Input) shouldRun(job Job, owner string) bool {
	switch {
	case in.IsShuttingDown || !job.IsEnabled || !in.IsStarted(JobOf(job.ID)):
		return false
	case !in.SharesJobs || job.RunsEverywhere:
		return true
	case in.IsCutOff:
		return false
	case owner == "":
		return job.CannotBeBuilt // No process can build the job, so each one tries, and shows its error.
	}
	return owner == in.Self
}

func (in Input) action(job Job, shouldRun bool) Action {
	switch {
	case shouldRun && job.IsHeld && !job.IsOutdated:
		return None // This includes a job that has halted, which waits for an operator.
	case shouldRun && job.IsHeld && job.IsActive:
		return Drain
	case job.IsActive && job.SkipsDrain:
		return Kill
	case job.IsActive:
		return Stop
	case shouldRun:
		return Start
	case in.IsShuttingDown:
		return None // The job keeps its last status, for the caller of Run to read.
	}
	return Release
}
