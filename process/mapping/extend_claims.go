package mapping

import (
	"slices"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// A claim says that a mapping already deals with a path, which starts at the document.
type claim struct {
	path rawjson.Path
	kind claimKind
	// form identifies the documents for which the claim holds, or is "" for all.
	form string
}

type claimKind int

const (
	// takesScalar is for a typed column, which leaves an object or array to others.
	takesScalar claimKind = iota
	// takesAll is for a column that holds whatever lies at its path.
	takesAll
	// takesElements is for the array of a child table.
	takesElements
	// hides is for a path that is excepted, or stored only through a transform.
	hides
	// keepsForChild is for a part of the document whose fields belong in a child table.
	keepsForChild
)

// A coverage sums up the claims on one path.
type coverage struct {
	// isTaken is set if nothing at or below the path needs a column.
	isTaken bool
	// hasColumn is set if a scalar at the path has a column.
	hasColumn bool
	// hasParts is set if something below the path is claimed, and hidden has the parts to leave out.
	hasParts bool
	hidden   []rawjson.Path
}

// coverageOf sums up the claims on a path for a table. Only a child table may take what is kept for children.
func coverageOf(claims []claim, path rawjson.Path, form string, isChild bool) (c coverage) {
	for _, claim := range claims {
		if form != "" && claim.form != "" && claim.form != form || isChild && claim.kind == keepsForChild {
			continue
		}
		below, above, overlaps := alignPaths(claim.path, path)
		switch {
		case !overlaps:
		case len(below) > 0:
			c.hasParts = true
			if claim.kind == hides {
				c.hidden = append(c.hidden, below)
			}
		case claim.kind == takesScalar:
			c.hasColumn = c.hasColumn || len(above) == 0
		case claim.kind == takesElements:
			c.isTaken = c.isTaken || len(above) == 0
		default:
			c.isTaken = true
		}
	}
	return c
}

// alignPaths follows a claimed path and the path of a field until one ends, and returns the rest
// of each. It reports false if they part before that. A name passes through an array.
func alignPaths(claimed, path rawjson.Path) (claimedRest, pathRest rawjson.Path, overlaps bool) {
	for len(claimed) > 0 && len(path) > 0 {
		a, b := claimed[0], path[0]
		switch {
		case a.Kind == rawjson.ByName && b.Kind == rawjson.ByName && a.Name != b.Name:
			return nil, nil, false
		case a.Kind == rawjson.ByName && b.Kind == rawjson.EachElement:
			path = path[1:]
		case (a.Kind == rawjson.EachElement || a.Kind == rawjson.ByIndex) && b.Kind == rawjson.ByName:
			claimed = claimed[1:]
		default:
			claimed, path = claimed[1:], path[1:]
		}
	}
	return claimed, path, true
}

// isWithin reports whether a path leads to a claimed path, or to a part of it.
func isWithin(path, claimed rawjson.Path) bool {
	below, _, overlaps := alignPaths(claimed, path)
	return overlaps && len(below) == 0
}

func childPath(path rawjson.Path, name string) rawjson.Path {
	return append(slices.Clip(path), rawjson.Step{Kind: rawjson.ByName, Name: name})
}

func elementPath(array rawjson.Path) rawjson.Path {
	return append(slices.Clip(array), rawjson.Step{Kind: rawjson.EachElement})
}

// containerPath returns a path without the indexes and wildcards at its end.
func containerPath(path rawjson.Path) rawjson.Path {
	for len(path) > 0 && path[len(path)-1].Kind != rawjson.ByName {
		path = path[:len(path)-1]
	}
	return path
}

// formatPaths writes each of the paths once, in order.
func formatPaths(paths []rawjson.Path) (texts []string) {
	for _, path := range paths {
		texts = append(texts, path.String())
	}
	slices.Sort(texts)
	return slices.Compact(texts)
}
