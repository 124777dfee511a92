package couch

import (
	"slices"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/protocol/httpx"
)

// databasePath returns the path of the database that holds a keyspace.
func databasePath(k couchflow.Keyspace) string { return "/" + httpx.Escape(k.Database) + "/" }

func joinEscaped(segments []string, escape func(string) string) string {
	escaped := make([]string, len(segments))
	for i, segment := range segments {
		escaped[i] = escape(segment)
	}
	return strings.Join(escaped, "/")
}

// escapeSegment also escapes the dots that a proxy would resolve as a relative path.
func escapeSegment(s string) string {
	if isDots(s) {
		return strings.Repeat("%2E", len(s))
	}
	return httpx.Escape(s)
}

func isDots(s string) bool { return s == "." || s == ".." }

// couchDBPath does not escape the slash in the id of a design document, or CouchDB would redirect.
func couchDBPath(id string, name ...string) string {
	segments := []string{id}
	if isDesignDoc(id) {
		segments = strings.SplitN(id, "/", 2)
	}
	return joinEscaped(append(segments, name...), escapeSegment)
}

// gatewayPath escapes twice where it must. Sync Gateway decodes a path twice unless
// the path has an escaped slash, and redirects a path with a segment of dots.
func gatewayPath(id string, name ...string) string {
	segments := append([]string{id}, name...)
	if !slices.ContainsFunc(segments, func(s string) bool { return strings.Contains(s, "%") || isDots(s) }) {
		return joinEscaped(segments, httpx.Escape)
	}
	return joinEscaped(segments, func(s string) string { return httpx.Escape(escapeSegment(s)) })
}

// edgePath addresses a blob by the property that holds it. The blob's name is a JSON pointer
// to that property.
func edgePath(id string, name ...string) string {
	segments := []string{id}
	for _, name := range name {
		pointer, isBlob := strings.CutPrefix(name, "blob_/")
		if !isBlob {
			segments = append(segments, "_attachments", name)
			break
		}
		for property := range strings.SplitSeq(pointer, "/") {
			segments = append(segments, strings.NewReplacer("~1", "/", "~0", "~").Replace(property))
		}
	}
	return joinEscaped(segments, escapeSegment)
}
