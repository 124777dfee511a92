package mapping

import (
	"fmt"
	"slices"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// HiddenPaths returns the paths that the tables keep out: those that an overflow column excepts,
// and those that a mapping stores only through a transform. To infer other tables that keep
// them out too, pass them in [InferOptions.Except]. A Set with JSON output has none.
func (s *Set) HiddenPaths() []string {
	origin := s.origin()
	e, err := newExtension(origin.mappings, origin.options)
	if err != nil { // The mappings have been compiled before, so they have no tables.
		return nil
	}
	return slices.DeleteFunc(e.hiddenInNewKinds(-1), isStoredInEveryTable)
}

// isStoredInEveryTable reports whether a path has a column in each inferred table for documents.
func isStoredInEveryTable(path string) bool { return path == "$['_id']" || path == "$['_rev']" }

// parseExcept reads [InferOptions.Except]. With an error, it returns the paths before the invalid one.
func parseExcept(texts []string) (paths []rawjson.Path, err error) {
	for _, text := range texts {
		var path rawjson.Path
		if text != "$" {
			path, err = rawjson.Parse(text)
		}
		if err != nil {
			return paths, fmt.Errorf("mapping: a path to leave out: %w", err)
		}
		if isStoredInEveryTable(path.String()) {
			return paths, fmt.Errorf("mapping: %s cannot be left out, since the tables need each document's id and revision", text)
		}
		paths = append(paths, path)
	}
	return paths, nil
}

func isWithinAny(path rawjson.Path, others []rawjson.Path) bool {
	return slices.ContainsFunc(others, func(other rawjson.Path) bool { return isWithin(path, other) })
}
