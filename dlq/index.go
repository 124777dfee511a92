package dlq

import (
	"cmp"
	"maps"
	"slices"
	"sort"
	"strings"

	"github.com/couchflow/couchflow"
)

// An index finds the entries of each job, for the queues that have no database
// to do so. The zero value is empty.
type index[V any] struct {
	jobs map[string]*jobIndex[V]
}

type jobIndex[V any] struct {
	entries map[couchflow.DocKey]V
	// sorted is nil after a key is added. Removed keys may stay in it,
	// so that a replay, which deletes as it pages, does not sort for each page.
	sorted []couchflow.DocKey
}

func compareKeys(a, b couchflow.DocKey) int {
	return cmp.Or(strings.Compare(a.Origin, b.Origin), strings.Compare(a.ID, b.ID))
}

func (x *index[V]) entries(job string) map[couchflow.DocKey]V {
	if j := x.jobs[job]; j != nil {
		return j.entries
	}
	return nil
}

func (x *index[V]) put(job string, key couchflow.DocKey, entry V) {
	if x.jobs == nil {
		x.jobs = map[string]*jobIndex[V]{}
	}
	j := x.jobs[job]
	if j == nil {
		j = &jobIndex[V]{entries: map[couchflow.DocKey]V{}}
		x.jobs[job] = j
	}
	if _, known := j.entries[key]; !known {
		j.sorted = nil
	}
	j.entries[key] = entry
}

func (x *index[V]) remove(job string, key couchflow.DocKey) {
	entries := x.entries(job)
	delete(entries, key)
	if len(entries) == 0 {
		delete(x.jobs, job)
	}
}

// list returns the dead letters that q selects. read returns the encoded record of an entry.
func (x *index[V]) list(q couchflow.DLQQuery, read func(V) ([]byte, error)) (deadLetters []couchflow.DeadLetter, err error) {
	j := x.jobs[q.Job]
	if j == nil {
		return nil, nil
	}
	keys := []couchflow.DocKey{q.Key}
	if q.Key.ID == "" {
		if j.sorted == nil {
			j.sorted = slices.SortedFunc(maps.Keys(j.entries), compareKeys)
		}
		keys = j.sorted
	}
	if q.Origin != "" {
		keys = keysOfOrigin(keys, q.Origin)
	}
	first, found := slices.BinarySearchFunc(keys, q.After, compareKeys)
	if found {
		first++
	}
	for _, key := range keys[first:] {
		entry, present := j.entries[key]
		if !present {
			continue
		}
		data, err := read(entry)
		if err != nil {
			return nil, err
		}
		deadLetter, err := decode(data, q.OmitBodies)
		if err != nil {
			return nil, err
		}
		deadLetters = append(deadLetters, deadLetter)
		if len(deadLetters) == q.Limit {
			break
		}
	}
	return deadLetters, nil
}

// keysOfOrigin returns those of the sorted keys that have the origin.
func keysOfOrigin(keys []couchflow.DocKey, origin string) []couchflow.DocKey {
	first := sort.Search(len(keys), func(i int) bool { return keys[i].Origin >= origin })
	end := sort.Search(len(keys), func(i int) bool { return keys[i].Origin > origin })
	return keys[first:end]
}
