package jobs

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/couchflow/couchflow/internal/engine/flow"
	"github.com/couchflow/couchflow/jobs/internal/config"
	"github.com/couchflow/couchflow/jobs/internal/store"
)

// A restartToken identifies the latest request to restart a job. A run that began under another token is outdated.
type restartToken struct {
	stored int64 // a generation of the desired state
	local  int64 // a version of the registry
}

// A target is one job as it should be, together with the runner that tracks how it is.
// A plan has the target of each job's part 0, from which [target.parts] derives the others.
type target struct {
	def    *definition
	part   part
	runner *runner
	// runners has the runner of each part that the job has had in this process, by index.
	runners   []*runner
	mode      store.Mode
	isOffline bool
	restart   restartToken
	// isRemoved marks a job or a part that is gone, but may still have to drain.
	isRemoved bool
}

// isPaused reports whether an operator has stopped the job, or taken all jobs offline.
func (t target) isPaused() bool { return t.mode.IsStopped() || t.isOffline && t.def.isEnabled }

// isWanted reports whether the job should run, here or in another process.
func (t target) isWanted() bool {
	return t.def.isEnabled && !t.isRemoved && !t.isOffline && t.mode == store.ModeStarted
}

// A plan is the desired state together with this process's own jobs. It never changes.
type plan struct {
	version int64
	desired store.Desired
	targets map[string]target
}

// find returns the job with the given ID, or [ErrNotFound].
func (p *plan) find(id string) (target, error) {
	job, ok := p.targets[id]
	if !ok || job.isRemoved {
		return target{}, ErrNotFound
	}
	return job, nil
}

// sorted returns the jobs in the order of their names.
func (p *plan) sorted() []target {
	jobs := slices.SortedFunc(maps.Values(p.targets), func(a, b target) int {
		return cmp.Or(cmp.Compare(a.def.name, b.def.name), cmp.Compare(a.def.id, b.def.id))
	})
	return slices.DeleteFunc(jobs, func(job target) bool { return job.isRemoved })
}

// idOf returns the ID of the job with the given ID or name, since logs and alerts show only the name.
func (p *plan) idOf(idOrName string) string {
	if _, err := p.find(idOrName); err == nil {
		return idOrName
	}
	for id, job := range p.targets {
		if job.def.name == idOrName && !job.isRemoved {
			return id
		}
	}
	return idOrName
}

// isStarted reports whether the desired state lets a job run, even if this process lacks the job.
func (p *plan) isStarted(id string) bool {
	mode := p.desired.Job(id).Mode
	if job, ok := p.targets[id]; ok {
		mode = job.mode
	}
	return mode == store.ModeStarted && !p.desired.IsOffline && !p.awaitsOperation(id)
}

// awaitsOperation reports whether a job must give way to an operation that needs its lease.
func (p *plan) awaitsOperation(id string) bool {
	return slices.ContainsFunc(p.desired.Operations, func(op store.Operation) bool {
		return op.JobID == id && operationKinds[op.Kind].takesLease
	})
}

// checkUnique refuses a definition whose ID or name belongs to a job that it does not replace.
func (p *plan) checkUnique(def *definition, replaces func(other *definition) bool) error {
	for _, job := range p.targets {
		other := job.def
		if !job.isRemoved && !replaces(other) && (other.id == def.id || other.name == def.name) {
			return nameTakenError(def.name, other.managedBy)
		}
	}
	return nil
}

func nameTakenError(name string, by managedBy) error {
	return refuse(codeNameTaken, "a job that is managed by %s already has the name or id of %q", by, name)
}

// A registry merges the jobs from code and config with the stored desired state into a [plan].
type registry struct {
	loader *config.Loader
	store  *store.Store
	plan   atomic.Pointer[plan]
	// changed wakes the reconciler.
	changed flow.Signal

	mu        sync.Mutex
	local     map[string]localJob    // the jobs from code and config
	documents map[string]*definition // the stored jobs, kept so that only changed ones are parsed
	// peers are the reports of the other processes. isReplica is false while this one only attends or catches up.
	peers     reports
	isReplica bool
}

type localJob struct {
	def     *definition
	version int64 // the version of the plan that last defined it
}

func newRegistry(loader *config.Loader, state *store.Store) *registry {
	r := &registry{loader: loader, store: state, changed: flow.NewSignal(), local: map[string]localJob{}}
	r.plan.Store(&plan{})
	return r
}

func (r *registry) current() *plan { return r.plan.Load() }

// add adds a job from code.
func (r *registry) add(def *definition) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if err := r.current().checkUnique(def, func(*definition) bool { return false }); err != nil {
		return err
	}
	r.local[def.id] = localJob{def: def, version: r.current().version + 1}
	r.publish(r.current().desired)
	return nil
}

// remove removes a job from code.
func (r *registry) remove(id string) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	job, err := r.current().find(id)
	if err != nil {
		return err
	}
	if job.def.managedBy != byCode {
		return job.def.readOnlyError()
	}
	delete(r.local, id)
	r.publish(r.current().desired)
	return nil
}

// removeConfigExcept removes the jobs from config that are not among kept, and returns their
// IDs. It changes nothing if a job from elsewhere has the name or ID of a kept one.
func (r *registry) removeConfigExcept(kept []*definition) (removed []string, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, def := range kept {
		if err := r.current().checkUnique(def, func(other *definition) bool { return other.managedBy == byConfig }); err != nil {
			return nil, err
		}
	}
	for id, job := range r.local {
		isKept := slices.ContainsFunc(kept, func(def *definition) bool { return def.id == id })
		if job.def.managedBy == byConfig && !isKept {
			delete(r.local, id)
			removed = append(removed, id)
		}
	}
	r.publish(r.current().desired)
	return removed, nil
}

// defineConfig adds or restarts the jobs from config that are new, have changed or have
// halted here, and returns their IDs.
func (r *registry) defineConfig(definitions []*definition) (changed []string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, def := range definitions {
		old, err := r.current().find(def.id)
		if err != nil || !old.def.runsLike(def) || old.hasHaltedHere() {
			r.local[def.id] = localJob{def: def, version: r.current().version + 1}
			changed = append(changed, def.id)
		}
	}
	r.publish(r.current().desired)
	return changed
}

// setDesired takes in a new reading of the desired state.
func (r *registry) setDesired(desired store.Desired) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.documents = r.parseDocuments(desired)
	r.publish(desired)
}

// setPeers takes in new reports, which may change the number of a job's parts.
func (r *registry) setPeers(peers reports, isReplica bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.peers = peers
	r.isReplica = isReplica
	for _, job := range r.current().targets {
		if !job.isRemoved && job.part.count != r.partCount(job.def) {
			r.publish(r.current().desired)
			return
		}
	}
}

// partCount returns the number of parts in which a job runs. While replicas differ, as in a rolling
// deploy, all use the lowest number that any asks for, so they never compete with different splits.
// The caller holds the lock.
func (r *registry) partCount(def *definition) int {
	if !def.canBeSplit(r.store) {
		return 1
	}
	own := max(def.parts, 1)
	lowest, isKnown := r.peers.lowestPartCount(def.id)
	switch {
	case !isKnown:
		return own
	case !r.isReplica || def.err != nil: // No part is placed on this process.
		return lowest
	}
	return min(own, lowest)
}

// definitionsWith returns the jobs that the registry would have under a desired state.
func (r *registry) definitionsWith(desired store.Desired) []*definition {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.merge(r.parseDocuments(desired))
}

// forget drops those of the given jobs that are still removed. The reconciler calls it once they have drained.
func (r *registry) forget(ids []string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	next := *r.current()
	next.targets = maps.Clone(next.targets)
	for _, id := range ids {
		if next.targets[id].isRemoved {
			delete(next.targets, id)
		}
	}
	r.plan.Store(&next)
}

func (r *registry) parseDocuments(desired store.Desired) map[string]*definition {
	documents := map[string]*definition{}
	for id, job := range desired.Jobs {
		if known := r.documents[id]; known != nil && known.record == job.Record {
			documents[id] = known
		} else if job.Record != "" {
			documents[id] = r.parseDocument(id, job)
		}
	}
	return documents
}

func (r *registry) parseDocument(id string, job store.Job) *definition {
	record := r.store.JobDocument(id, job)
	def := defineInDocument(r.loader, id, record.Body)
	def.record = job.Record
	if record.Err != nil {
		return def.withError(record.Err)
	}
	if def.err != nil {
		return def.withError(def.err)
	}
	return def
}

// merge returns the local jobs and the documents. A document that was copied into a config
// file, with its ID, runs from there. A document whose name is taken cannot be run.
func (r *registry) merge(documents map[string]*definition) []*definition {
	var all []*definition
	names := map[string]managedBy{}
	for _, id := range slices.Sorted(maps.Keys(r.local)) {
		def := r.local[id].def
		all = append(all, def)
		names[def.name] = def.managedBy
	}
	for _, id := range slices.Sorted(maps.Keys(documents)) {
		if _, isLocal := r.local[id]; isLocal {
			continue
		}
		def := documents[id]
		if by, isTaken := names[def.name]; isTaken {
			def = def.withError(fmt.Errorf("%w; rename one of them", nameTakenError(def.name, by)))
			def.name = id
		}
		all = append(all, def)
		names[def.name] = byAPI
	}
	return all
}

// publish replaces the plan, and wakes the reconciler. The caller holds the lock.
func (r *registry) publish(desired store.Desired) {
	old := r.current()
	next := &plan{version: old.version + 1, desired: desired, targets: map[string]target{}}
	for id, job := range old.targets {
		job.isRemoved = true
		next.targets[id] = job
	}
	for _, def := range r.merge(r.documents) {
		stored := desired.Job(def.id)
		job := target{
			def:       def,
			part:      part{count: r.partCount(def)},
			runners:   slices.Clip(old.targets[def.id].runners),
			mode:      stored.Mode,
			isOffline: desired.IsOffline,
			restart:   restartToken{stored: max(stored.RestartGeneration, desired.RestartGeneration), local: r.local[def.id].version},
		}
		for len(job.runners) < job.part.count {
			job.runners = append(job.runners, newRunner())
		}
		job.runner = job.runners[0]
		if job.mode == store.ModeNew && def.managedBy != byAPI {
			job.mode = store.ModeStarted
		}
		next.targets[def.id] = job
	}
	r.plan.Store(next)
	r.changed.Raise()
}
