package object

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
	"github.com/couchflow/couchflow/internal/objects/blobprefix"
)

const (
	// headBytes is how much of an object is read at first. Most bodies have their id and revision there.
	headBytes = 64 << 10
	// maxBodyBytes is how far the search for a revision goes. No source sends a larger document by default.
	maxBodyBytes = 32 << 20
	readTimeout  = 5 * time.Minute
)

// A storedObject is what a verification has learned about the object at a key.
type storedObject struct {
	// At most one of these is set. An object is unreadable if it is archived, or the account may not read it.
	isAbsent, isUnreadable bool
	// isAttachment is set for a file that package attach has stored.
	isAttachment bool
	// owner is the owner metadata, or empty.
	owner string
	// id and rev are the body's _id and _rev. They are empty if the body lacks them.
	id, rev     string
	isTombstone bool
	// isMalformed is set if the whole content was read, and cannot be a body.
	isMalformed bool
	// hasWantedBody is set if the content is the body that the reader was asked to compare it with.
	hasWantedBody bool
}

// fromMetadata returns what an object's metadata tells, whatever its content is.
func fromMetadata(metadata map[string]string) storedObject {
	return storedObject{owner: metadata[blobprefix.MetaOwner], isAttachment: metadata[blobprefix.MetaUploadedAt] != ""}
}

// An objectReader reads objects for a verification. It is safe for concurrent use.
type objectReader struct {
	prefix *blobprefix.Prefix
	// expectsJSON is set if the sink's content type is JSON.
	expectsJSON bool
	// searching lets one object at a time be held whole, to find its revision.
	searching sync.Mutex
}

// read describes the object at a key. If want is not nil, it also compares the content with that body.
func (r *objectReader) read(ctx context.Context, key string, want *wantedBody) (storedObject, error) {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	content, info, err := r.prefix.Get(ctx, key)
	switch {
	case errors.Is(err, blob.ErrNotFound):
		return storedObject{isAbsent: true}, nil
	case blobprefix.IsDeniedOrUnsupported(err):
		return storedObject{isUnreadable: true}, nil
	case err != nil:
		return storedObject{}, fmt.Errorf("object: %w", blobkit.Classify(err))
	}
	defer func() { _ = content.Close() }()

	stored := fromMetadata(info.Metadata)
	if stored.isAttachment {
		return stored, nil
	}
	if err := r.readContent(&stored, content, want); err != nil {
		return storedObject{}, fmt.Errorf("object: read %.200q: %w", key, blobkit.ClassifyNoReply(ctx, err))
	}
	return stored, nil
}

func (r *objectReader) readContent(stored *storedObject, content io.Reader, want *wantedBody) error {
	limit := int64(headBytes)
	if want != nil {
		limit = max(limit, want.maxSize()+1)
	}
	head, err := io.ReadAll(io.LimitReader(content, limit))
	if err != nil {
		return err
	}
	isWhole := int64(len(head)) < limit
	stored.describe(head)
	if want != nil {
		stored.hasWantedBody = isWhole && want.matches(head)
		return nil
	}
	stored.isMalformed = isWhole && r.isMalformed(head)
	if isWhole || stored.id != "" && stored.rev != "" {
		return nil
	}
	r.searching.Lock()
	defer r.searching.Unlock()
	rest, err := io.ReadAll(io.LimitReader(content, maxBodyBytes))
	body := slices.Concat(head, rest)
	stored.describe(body)
	stored.isMalformed = len(rest) < maxBodyBytes && r.isMalformed(body)
	return err
}

// isMalformed reports whether a body is empty, or should be a JSON object and is not.
func (r *objectReader) isMalformed(body []byte) bool {
	if !r.expectsJSON {
		return len(body) == 0
	}
	return !isJSONObject(body)
}

func isJSONObject(body []byte) bool {
	return bytes.HasPrefix(bytes.TrimSpace(body), []byte("{")) && json.Valid(body)
}

// describe sets the fields that come from the body, which may be cut short or damaged.
func (o *storedObject) describe(body []byte) {
	o.id = strings.Clone(gjson.GetBytes(body, "_id").Str)
	o.rev = strings.Clone(gjson.GetBytes(body, "_rev").Str)
	o.isTombstone = isTombstone(body)
}

// isTombstone reports whether a body has the form that [tombstone] gives it.
func isTombstone(body []byte) bool {
	return gjson.GetBytes(body, "_deleted").Type == gjson.True && gjson.GetBytes(body, "deleted_at").Exists()
}
