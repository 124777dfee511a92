package reconcile

import (
	"cmp"
	"maps"
	"slices"
)

// A Process is what placement needs to know about one live process.
type Process struct {
	ID string
	// CanRun has the jobs that may be placed on the process. Processes can differ in their code and config files.
	CanRun map[string]bool
	// Holds has the jobs that the process has taken, each with the epoch of its lease, or 0 while it has none.
	Holds map[string]int64
}

// place returns the process of each job that any process can run, except the excluded jobs.
// A job stays where it is, unless its process would keep two more jobs than another. The parts
// of one job count as jobs, and are first of all kept apart.
// The result does not depend on the order of the processes, so all of them agree on it.
func place(processes []Process, isExcluded func(job string) bool) map[string]string {
	var jobs []string
	for _, process := range processes {
		jobs = slices.AppendSeq(jobs, maps.Keys(process.CanRun))
	}
	slices.Sort(jobs)
	jobs = slices.DeleteFunc(slices.Compact(jobs), isExcluded)

	byID := func(a, b Process) int { return cmp.Compare(a.ID, b.ID) }
	p := placement{
		processes: slices.SortedFunc(slices.Values(processes), byID),
		owners:    map[string]string{}, loads: map[string]int{}, parts: map[jobInProcess]int{},
	}
	for _, job := range jobs {
		if holder := p.latestHolder(job); holder != "" {
			p.assign(job, holder)
		}
	}
	for _, job := range jobs {
		if p.owners[job] == "" {
			p.assign(job, p.leastLoaded(job))
		}
	}
	for job := p.nextToMove(jobs); job != ""; job = p.nextToMove(jobs) {
		p.assign(job, p.leastLoaded(job))
	}
	return p.owners
}

type placement struct {
	processes []Process
	owners    map[string]string    // the process of each job
	loads     map[string]int       // the number of jobs of each process
	parts     map[jobInProcess]int // the number of a job's parts that a process has
}

type jobInProcess struct{ job, process string }

func (p *placement) assign(job, process string) {
	p.loads[p.owners[job]]--
	p.parts[jobInProcess{JobOf(job), p.owners[job]}]--
	p.owners[job] = process
	p.loads[process]++
	p.parts[jobInProcess{JobOf(job), process}]++
}

// siblings returns the number of other parts of the same job that a process has.
func (p *placement) siblings(job, process string) int {
	count := p.parts[jobInProcess{JobOf(job), process}]
	if p.owners[job] == process {
		count--
	}
	return count
}

// latestHolder returns the process that holds a job with the highest epoch, or "" if none holds it.
func (p *placement) latestHolder(job string) string {
	holder := ""
	highest := int64(-1)
	for _, process := range p.processes {
		if epoch, holds := process.Holds[job]; holds && process.CanRun[job] && epoch > highest {
			holder = process.ID
			highest = epoch
		}
	}
	return holder
}

// leastLoaded returns the process with the fewest siblings of a job, and then with the
// fewest jobs, among those that can run the job.
func (p *placement) leastLoaded(job string) string {
	best := ""
	for _, process := range p.processes {
		if !process.CanRun[job] {
			continue
		}
		order := cmp.Or(cmp.Compare(p.siblings(job, process.ID), p.siblings(job, best)), cmp.Compare(p.loads[process.ID], p.loads[best]))
		if best == "" || order < 0 {
			best = process.ID
		}
	}
	return best
}

// nextToMove returns a job whose move would even out the load, or "" if there is none.
// Taking jobs from the busiest process first moves the fewest.
func (p *placement) nextToMove(jobs []string) string {
	chosen := ""
	highest := 0
	for _, job := range jobs {
		load := p.loads[p.owners[job]]
		if load >= highest && p.gainsByMoving(job) {
			chosen = job
			highest = load
		}
	}
	return chosen
}

func (p *placement) gainsByMoving(job string) bool {
	from := p.owners[job]
	to := p.leastLoaded(job)
	return p.siblings(job, to) < p.siblings(job, from) || p.loads[from] > p.loads[to]+1
}
