package checkpoint

import (
	"maps"
	"slices"

	"github.com/couchflow/couchflow"
)

// An originIndex finds the origins of each job, for the stores that have no database to do so.
// V leads to an origin's record. The zero value is empty.
type originIndex[V any] struct {
	jobs map[string]*jobOrigins[V]
}

type jobOrigins[V any] struct {
	entries map[string]originEntry[V]
	sorted  []string // nil after an origin is added
	summary couchflow.OriginSummary
}

type originEntry[V any] struct {
	state   couchflow.OriginState
	backlog int64
	value   V
}

// put returns the value that it replaces, which is zero for a new origin.
func (x *originIndex[V]) put(h originHeader, value V) V {
	if x.jobs == nil {
		x.jobs = map[string]*jobOrigins[V]{}
	}
	j := x.jobs[h.Job]
	if j == nil {
		j = &jobOrigins[V]{entries: map[string]originEntry[V]{}}
		x.jobs[h.Job] = j
	}
	old, isKnown := j.entries[h.Origin]
	if isKnown {
		addToSummary(&j.summary, old.state, -1, -old.backlog)
	} else {
		j.sorted = nil
	}
	j.entries[h.Origin] = originEntry[V]{state: h.State, backlog: h.Backlog, value: value}
	addToSummary(&j.summary, h.State, 1, h.Backlog)
	return old.value
}

func (x *originIndex[V]) summary(job string) couchflow.OriginSummary {
	if j := x.jobs[job]; j != nil {
		return j.summary
	}
	return couchflow.OriginSummary{}
}

// list returns the checkpoints that q selects. read returns the encoded record of an entry.
func (x *originIndex[V]) list(q couchflow.OriginQuery, read func(V) ([]byte, error)) ([]couchflow.OriginCheckpoint, error) {
	j := x.jobs[q.Job]
	if j == nil {
		return nil, nil
	}
	names := []string{q.Origin}
	if q.Origin == "" {
		if j.sorted == nil {
			j.sorted = slices.Sorted(maps.Keys(j.entries))
		}
		names = j.sorted
	}
	first, found := slices.BinarySearch(names, q.After)
	if found {
		first++
	}
	var origins []couchflow.OriginCheckpoint
	for _, name := range names[first:] {
		entry, exists := j.entries[name]
		if !exists || q.State != "" && entry.state != q.State {
			continue
		}
		data, err := read(entry.value)
		if err != nil {
			return nil, err
		}
		origin, err := decodeOrigin(data)
		if err != nil {
			return nil, err
		}
		origins = append(origins, origin)
		if len(origins) == q.Limit {
			break
		}
	}
	return origins, nil
}
