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
// A job stays where it is, unless its process would keep two more jobs than another.
// The result does not depend on the order of the processes, so all of them agree on it.
func place(processes []Process, isExcluded func(job string) bool) map[string]string {
	var jobs []string
	for _, process := range processes {
		jobs = slices.AppendSeq(jobs, maps.Keys(process.CanRun))
	}
	slices.Sort(jobs)
	jobs = slices.DeleteFunc(slices.Compact(jobs), isExcluded)

	byID := func(a, b Process) int { return cmp.Compare(a.ID, b.ID) }
	p := placement{processes: slices.SortedFunc(slices.Values(processes), byID), owners: map[string]string{}, loads: map[string]int{}}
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
	owners    map[string]string // the process of each job
	loads     map[string]int    // the number of jobs of each process
}

func (p *placement) assign(job, process string) {
	p.loads[p.owners[job]]--
	p.owners[job] = process
	p.loads[process]++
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

// leastLoaded returns the process with the fewest jobs among those that can run a job.
func (p *placement) leastLoaded(job string) string {
	best := ""
	for _, process := range p.processes {
		if process.CanRun[job] && (best == "" || p.loads[process.ID] < p.loads[best]) {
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
		if load >= highest && load > p.loads[p.leastLoaded(job)]+1 {
			chosen = job
			highest = load
		}
	}
	return chosen
}
