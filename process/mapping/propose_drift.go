package mapping

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/engine/optional"
	"github.com/couchflow/couchflow/internal/tables/rowmap"
)

const maxRemainingPaths = 200

// readDrifted returns the documents that the drift names, and those of a sample that have drift, as the sink would get them.
func readDrifted(ctx context.Context, current *Set, source couchflow.Source, drift []couchflow.DriftPath, opts ProposeOptions) ([]couchflow.Change, error) {
	opts.Sample.Transformers = nil // The samples pass the transformers below, with the drift's documents.
	_, samples, err := sample(ctx, source, opts.Sample)
	if err != nil {
		return nil, err
	}
	docs, err := rereadExamples(ctx, source, drift)
	if err != nil {
		return nil, fmt.Errorf("mapping: read the documents that have drifted: %w", err)
	}
	isExample := map[couchflow.DocKey]bool{}
	for _, doc := range docs {
		isExample[doc.Key()] = true
	}
	for _, doc := range samples {
		if !isExample[doc.Key()] {
			docs = append(docs, doc)
		}
	}

	var drifted []couchflow.Change
	for _, doc := range docs {
		transformed, isKept, err := transformAll(ctx, opts.Transformers, doc)
		if err != nil {
			return nil, fmt.Errorf("mapping: transform a document of the sample: %w", err)
		}
		if isKept && (isExample[doc.Key()] && isMatched(current, transformed) || len(driftIn(current, transformed)) > 0) {
			drifted = append(drifted, transformed)
		}
	}
	return drifted, nil
}

func isMatched(set *Set, doc couchflow.Change) bool {
	m, _, _ := set.compiled().Match(&doc) // A document that is rejected has no mapping.
	return m != nil
}

// rereadExamples returns the documents of the drift that the source still has.
func rereadExamples(ctx context.Context, source couchflow.Source, drift []couchflow.DriftPath) (docs []couchflow.Change, err error) {
	many, hasManyOrigins := optional.As[couchflow.MultiSource](source)
	isRead := map[couchflow.DocKey]bool{}
	for _, path := range drift {
		for _, key := range path.Docs {
			if isRead[key] {
				continue
			}
			isRead[key] = true
			if hasManyOrigins {
				if source, err = many.SourceOf(key.Origin); err != nil {
					continue // The job no longer selects that origin.
				}
			}
			doc, isFound, err := rereadExample(ctx, source, key)
			isOriginUnreadable := hasManyOrigins && couchflow.ClassOf(err) == couchflow.ClassFatal
			if err != nil && !isOriginUnreadable {
				return nil, err
			}
			if isFound {
				docs = append(docs, doc)
			}
		}
	}
	return docs, nil
}

// rereadExample finds nothing if the source cannot read single documents, or rejects this one.
func rereadExample(ctx context.Context, source couchflow.Source, key couchflow.DocKey) (doc couchflow.Change, isFound bool, err error) {
	rereader, canReread := optional.As[couchflow.Rereader](source)
	if !canReread {
		return doc, false, nil
	}
	seen := couchflow.Change{ID: key.ID, Origin: key.Origin}
	if single, ok := optional.As[couchflow.SingleOrigin](source); ok {
		_, seen.Keyspace = single.Origin()
	}
	err = retrySampling(ctx, func() (err error) {
		doc, err = rereader.Reread(ctx, seen)
		return err
	})
	if couchflow.ClassOf(err) == couchflow.ClassRejected {
		return doc, false, nil
	}
	return doc, err == nil && doc.Op == couchflow.Upsert, err
}

// transformAll reports false for a document that a transformer skips or rejects.
func transformAll(ctx context.Context, transformers []couchflow.Transformer, doc couchflow.Change) (_ couchflow.Change, isKept bool, err error) {
	for _, t := range transformers {
		doc, err = t.Transform(ctx, doc)
		if errors.Is(err, couchflow.ErrSkip) || err != nil && couchflow.ClassOf(err) == couchflow.ClassRejected {
			return doc, false, nil
		}
		if err != nil {
			return doc, false, err
		}
	}
	return doc, doc.Op == couchflow.Upsert, nil
}

// A driftKey is a [couchflow.DriftPath] without its counts.
type driftKey struct {
	table, path, jsonType string
	isMisfit              bool
}

func keyOfDrift(p couchflow.DriftPath) driftKey { return driftKey{p.Table, p.Path, p.Type, p.IsMisfit} }

// withoutLastName returns the key that a pipeline shows if the last name's object has too many members.
func (k driftKey) withoutLastName() driftKey {
	if dot := strings.LastIndexByte(k.path, '.'); dot > 1 {
		k.path = k.path[:dot] + ".*"
	}
	return k
}

// driftIn returns the drift of the documents, in tables that have their declared types.
func driftIn(set *Set, docs ...couchflow.Change) map[driftKey]bool {
	found := map[driftKey]bool{}
	for _, doc := range docs {
		m, scope, _ := set.compiled().Match(&doc) // A document that is rejected has no drift.
		if m == nil {
			continue
		}
		if _, _, err := m.AppendRows(nil, scope, rowmap.DocumentLimit(0, doc.Doc), rowmap.DeclaredColumns); err == nil {
			set.compiled().Drift(m, scope, func(p couchflow.DriftPath) { found[keyOfDrift(p)] = true })
		}
	}
	return found
}

// remainingPaths returns the paths that the documents have after the extension, and those of the job's
// drift that they did not show before it. The latter are in no document that could be read, or do not
// fit a column that is narrower than declared.
func remainingPaths(drift []couchflow.DriftPath, before, after map[driftKey]bool) (paths []couchflow.DriftPath) {
	isSeen := maps.Clone(before)
	for key := range before {
		isSeen[key.withoutLastName()] = true
	}
	isListed, remaining := map[driftKey]bool{}, map[driftKey]bool{}
	for _, p := range drift {
		key := keyOfDrift(p)
		isListed[key] = true
		if !isSeen[key] {
			remaining[key] = true
		}
	}
	for key := range after {
		if isListed[key.withoutLastName()] {
			key = key.withoutLastName()
		}
		remaining[key] = true
	}
	for key := range remaining {
		paths = append(paths, couchflow.DriftPath{Table: key.table, Path: key.path, Type: key.jsonType, IsMisfit: key.isMisfit})
	}
	slices.SortFunc(paths, func(a, b couchflow.DriftPath) int {
		return cmp.Or(cmp.Compare(a.Table, b.Table), cmp.Compare(a.Path, b.Path), cmp.Compare(a.Type, b.Type))
	})
	return paths[:min(len(paths), maxRemainingPaths)]
}
