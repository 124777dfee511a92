package couch

import (
	"context"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/couchflow/couchflow/internal/protocol/httpx"
)

// fileQuirks are the part of a dialect that is about attachments and write-backs.
type fileQuirks struct {
	// path leads to a document, or with a name to one of its files.
	path func(id string, name ...string) string
	// storedEncoding is the Accept-Encoding that gives files as they are stored.
	storedEncoding string
	// newReply reads a document that is followed by its files.
	newReply func(id, contentType string, body io.Reader) fileReply
	// bulkIsDecisive is set if a bulk read gives each file that a revision has. On Sync
	// Gateway, one file that is missing hides all the others.
	bulkIsDecisive bool
	// blobsOnly and expires are those of [attachsource.Features].
	blobsOnly, expires bool

	// read returns a document with its conflicts and expiry, or no text. It is given a
	// revision that the caller has seen, if any.
	read  func(s *Source, ctx context.Context, id, seenRev string) (string, error)
	write func(s *Source, ctx context.Context, doc string, expires time.Time) error
	// purgeNeeds is empty if it cannot purge.
	purgeNeeds   string
	purgesLeaves bool
}

func couchDBQuirks() fileQuirks {
	return fileQuirks{
		path: couchDBPath, storedEncoding: "gzip", newReply: newCouchDBReply, bulkIsDecisive: true,
		read: (*Source).readFromQuorum, write: (*Source).writeInBulk,
		purgeNeeds: "a server admin", purgesLeaves: true,
	}
}

func gatewayQuirks() fileQuirks {
	return fileQuirks{
		path: gatewayPath, storedEncoding: "identity", newReply: newGatewayReply, expires: true,
		read: (*Source).readFromGateway, write: (*Source).writeInBulk,
		purgeNeeds: "its admin port",
	}
}

func edgeQuirks() fileQuirks {
	return fileQuirks{path: edgePath, storedEncoding: "identity", blobsOnly: true, expires: true, read: (*Source).readWithGet, write: (*Source).writeSingly}
}

func joinEscaped(segments []string, escape func(string) string) string {
	escaped := make([]string, len(segments))
	for i, segment := range segments {
		escaped[i] = escape(segment)
	}
	return strings.Join(escaped, "/")
}

// escapeSegment also escapes the dots that a proxy would take for a way up.
func escapeSegment(s string) string {
	if isDots(s) {
		return strings.Repeat("%2E", len(s))
	}
	return httpx.Escape(s)
}

func isDots(s string) bool { return s == "." || s == ".." }

// couchDBPath leaves the slash of a design document, or CouchDB would redirect.
func couchDBPath(id string, name ...string) string {
	segments := []string{id}
	if isDesignDoc(id) {
		segments = strings.SplitN(id, "/", 2)
	}
	return joinEscaped(append(segments, name...), escapeSegment)
}

// gatewayPath escapes twice where it must. Sync Gateway decodes a path twice unless
// that has an escaped slash, and redirects one with dots for a segment.
func gatewayPath(id string, name ...string) string {
	segments := append([]string{id}, name...)
	if !slices.ContainsFunc(segments, func(s string) bool { return strings.Contains(s, "%") || isDots(s) }) {
		return joinEscaped(segments, httpx.Escape)
	}
	return joinEscaped(segments, func(s string) string { return httpx.Escape(escapeSegment(s)) })
}

// edgePath leads to the property that holds a blob, to which its name points.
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
