package replicas

import (
	"cmp"
	"maps"
	"slices"
)

// A Member is what placing needs to know of a replica.
type Member struct {
	ID string
	// Holds has the epoch of each job that it has taken, which is 0 without a lease.
	Holds map[string]int64
	// Has are the jobs that it can run.
	Has map[string]bool
}

// Place gives each job of any member, unless it is unwanted, to one that has it. A job stays
// where it is, unless that member would keep two more than another. Replicas with the same
// view agree, whichever jobs they have themselves.
func Place(members []Member, isUnwanted func(job string) bool) (placed map[string]string) {
	var jobs []string
	for _, m := range members {
		jobs = slices.AppendSeq(jobs, maps.Keys(m.Has))
	}
	slices.Sort(jobs)
	jobs = slices.DeleteFunc(slices.Compact(jobs), isUnwanted)
	members = slices.SortedFunc(slices.Values(members), func(a, b Member) int { return cmp.Compare(a.ID, b.ID) })
	placed, loads := map[string]string{}, map[string]int{}
	put := func(job, member string) {
		loads[placed[job]]--
		placed[job] = member
		loads[member]++
	}
	// first returns the first of the members that have the job and the highest rank, unless that is negative.
	first := func(job string, rank func(Member) int64) (id string) {
		best := int64(-1)
		for _, m := range members {
			if r := rank(m); r > best && m.Has[job] {
				id, best = m.ID, r
			}
		}
		return id
	}
	room := func(m Member) int64 { return int64(len(jobs) - loads[m.ID]) }
	for _, job := range jobs {
		holder := first(job, func(m Member) int64 {
			if epoch, holds := m.Holds[job]; holds {
				return epoch
			}
			return -1
		})
		if holder != "" {
			put(job, holder)
		}
	}
	for _, job := range jobs {
		if idlest := first(job, room); placed[job] == "" && idlest != "" {
			put(job, idlest)
		}
	}
	// Taking from the busiest first moves the fewest.
	for {
		var move, to string
		for _, job := range jobs {
			if idlest := first(job, room); idlest != "" && loads[placed[job]] > loads[idlest]+1 && (move == "" || loads[placed[job]] >= loads[placed[move]]) {
				move, to = job, idlest
			}
		}
		if move == "" {
			return placed
		}
		put(move, to)
	}
}
