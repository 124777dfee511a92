package couchflow

import (
	"cmp"
	"maps"
	"slices"
	"strings"
)

// These bound the drift, which is saved with each checkpoint.
const (
	maxDriftPaths     = 100
	maxDriftPathBytes = 200
	maxDriftDocs      = 3
	maxDriftIDBytes   = 250
	// maxDriftMembers is how many members of a nested object may lack a column before their names are taken for values.
	maxDriftMembers = 20
)

// A driftKey is what tells one [DriftPath] from another.
type driftKey struct {
	table, path, jsonType string
	isMisfit              bool
}

func (p DriftPath) key() driftKey { return driftKey{p.Table, p.Path, p.Type, p.IsMisfit} }

func (k driftKey) shortened() driftKey {
	if len(k.path) > maxDriftPathBytes {
		k.path = strings.ToValidUTF8(k.path[:maxDriftPathBytes], "") + "…"
	}
	return k
}

func sortedDriftKeys[V any](paths map[driftKey]V) []driftKey {
	return slices.SortedFunc(maps.Keys(paths), func(a, b driftKey) int {
		return cmp.Or(strings.Compare(a.table, b.table), strings.Compare(a.path, b.path),
			strings.Compare(a.jsonType, b.jsonType), cmp.Compare(oneIf(a.isMisfit), oneIf(b.isMisfit)))
	})
}

// A nestedObject is an object inside a document, other than an element of a collection.
type nestedObject struct{ table, path string }

// member splits a path that ends in a member of a nested object. A misfit is
// no such member, since the mapping has its name.
func (k driftKey) member() (object nestedObject, name string, ok bool) {
	dot := strings.LastIndexByte(k.path, '.')
	if dot < 0 || k.isMisfit || strings.HasSuffix(k.path, "]") {
		return nestedObject{}, "", false
	}
	parent := k.path[:dot]
	isRecord := parent == "$" || strings.HasSuffix(parent, "[*]") || strings.HasSuffix(parent, ".*")
	return nestedObject{k.table, parent}, k.path[dot+1:], !isRecord
}

// memberNames has, for each nested object, the names of its members that lack a column. One name
// cannot show that it is a person's and no field's, but many names can.
type memberNames map[nestedObject]map[string]bool

func (m memberNames) add(key driftKey) {
	object, name, ok := key.member()
	if !ok {
		return
	}
	if m[object] == nil {
		m[object] = map[string]bool{}
	}
	m[object][name] = true
}

// fold replaces the key's last name with *, if its object has values for names.
func (m memberNames) fold(key driftKey) driftKey {
	if object, _, ok := key.member(); ok && (m[object]["*"] || len(m[object]) > maxDriftMembers) {
		key.path = object.path + ".*"
	}
	return key
}

// A driftTally is a [Drift] that is being changed. It shares no memory with the Drift that it was made from.
type driftTally struct {
	paths       map[driftKey]*DriftPath
	isTruncated bool
}

// newDriftTally joins the paths that names folds into one. That has the highest of their
// counts, since one change may have had several of them.
func newDriftTally(d Drift, names memberNames) *driftTally {
	t := &driftTally{paths: make(map[driftKey]*DriftPath, len(d.Paths)), isTruncated: d.IsTruncated}
	for _, p := range d.Paths {
		key := names.fold(p.key())
		if joined := t.paths[key]; joined != nil {
			joined.Count = max(joined.Count, p.Count)
			joined.FirstSeen = earliest(joined.FirstSeen, p.FirstSeen)
			continue
		}
		p.Path = key.path
		p.Docs = slices.Clone(p.Docs)
		t.paths[key] = &p
	}
	return t
}

// forget drops documents from the examples of all paths.
func (t *driftTally) forget(isForgotten func(DocKey) bool) {
	for _, p := range t.paths {
		p.Docs = slices.DeleteFunc(p.Docs, isForgotten)
	}
}

// add adds the count and the examples of a path. A new path counts at least once.
func (t *driftTally) add(more DriftPath) {
	p := t.paths[more.key()]
	if p == nil && len(t.paths) >= maxDriftPaths {
		t.isTruncated = true
		return
	}
	if p == nil {
		// The texts may be parts of a page of changes, which they must not keep in memory.
		p = &DriftPath{Table: more.Table, Path: strings.Clone(more.Path), Type: more.Type, IsMisfit: more.IsMisfit, FirstSeen: more.FirstSeen}
		t.paths[p.key()] = p
	}
	p.Count = max(p.Count+more.Count, 1)
	for _, doc := range more.Docs {
		if len(p.Docs) < maxDriftDocs && len(doc.ID) <= maxDriftIDBytes {
			p.Docs = append(p.Docs, DocKey{Origin: doc.Origin, ID: strings.Clone(doc.ID)})
		}
	}
}

func (t *driftTally) drift() Drift {
	d := Drift{IsTruncated: t.isTruncated}
	for _, key := range sortedDriftKeys(t.paths) {
		d.Paths = append(d.Paths, *t.paths[key])
	}
	return d
}

// withoutExamples returns the drift without the documents among its examples.
func (d Drift) withoutExamples(docs []Change) Drift {
	tally := newDriftTally(d, nil)
	tally.forget(func(key DocKey) bool {
		return slices.ContainsFunc(docs, func(doc Change) bool { return doc.Key() == key })
	})
	return tally.drift()
}

// pathsSince returns the paths that an earlier drift lacks, each with only one of its types.
func (d Drift) pathsSince(earlier Drift) (added []DriftPath) {
	isKnown := make(map[driftKey]bool, len(d.Paths))
	for _, p := range earlier.Paths {
		isKnown[driftKey{table: p.Table, path: p.Path}] = true
	}
	for _, p := range d.Paths {
		if key := (driftKey{table: p.Table, path: p.Path}); !isKnown[key] {
			isKnown[key] = true
			added = append(added, p)
		}
	}
	return added
}
