// Package attachsource has the types that package attach and a source exchange. It is for the
// authors of sources. Other programs need only its [Mode] constants.
package attachsource

import (
	"encoding/json"
	"errors"
	"io"
	"time"

	"github.com/couchflow/couchflow"
)

// Features says what a source reads, and what its server can do with attachments.
type Features struct {
	// Name is the name of the server product, for messages.
	Name     string
	Origin   string
	Keyspace couchflow.Keyspace
	// BlobsOnly is set if the server gives files only one at a time, as properties of a document.
	BlobsOnly bool
	// Expiry is set if documents can expire.
	Expiry bool
}

// A Mode is a way to download the attachments of a document.
type Mode string

// The modes.
const (
	// Individual makes a request for each file.
	Individual Mode = "individual"
	// Bulk gets all files from _bulk_get.
	Bulk Mode = "bulk"
	// Multipart gets all files with the document, as multipart/related.
	Multipart Mode = "multipart"
)

// A Query asks for files of one revision.
type Query struct {
	ID, Rev string
	Names   []string
	Mode    Mode
	// Timeout is how long the server may be silent. Zero means the source's own timeout.
	Timeout time.Duration
}

// Content is a file as the server stores it. The file's digest covers these bytes.
type Content struct {
	Name string
	Body io.Reader
	// Gzipped is set if Body must be decompressed to give the original file.
	Gzipped bool
}

// A Revision is the winning revision of a document.
type Revision struct {
	// Doc has _id, _rev and the stubs of its attachments, and can be written back
	// as it is. It is nil if the document is deleted, unknown or not visible to the account.
	Doc json.RawMessage
	// Conflicted is set if the document has other live revisions.
	Conflicted bool
	// Expires is zero if the document does not expire, or the server does not say.
	Expires time.Time
}

// ErrConflict reports a write to a revision that is not the winning revision.
var ErrConflict = errors.New("the document has changed")
