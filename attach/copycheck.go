package attach

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"io"
	"strconv"
	"strings"

	"github.com/couchflow/couchflow/attach/attachsource"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/objects/blobprefix"
)

// A condition is what a check has found at a key.
type condition int

const (
	// copyUnknown is for a store that cannot be asked, and for content with nothing to compare it to.
	copyUnknown condition = iota
	copyIntact
	copyAbsent
	copyDamaged
)

func (c condition) isLost() bool { return c == copyAbsent || c == copyDamaged }

// A copyCheck compares stored objects with one file, by their content. It writes nothing.
type copyCheck struct {
	attempt *attempt
	file    *file
	// size is the length of the file's original bytes, or -1 while that is unknown. A stub may state the compressed size.
	size int64

	hasAskedSource bool
	// sourceSum is the SHA-256 of the source's file, or nil if the source has not given it.
	sourceSum []byte
	// sourceLacks is set if the source does not have the file either.
	sourceLacks bool
}

func newCopyCheck(a *attempt, f *file) *copyCheck { return &copyCheck{attempt: a, file: f, size: -1} }

// storedContent describes an object that was read to its end.
type storedContent struct {
	info blob.Info
	// condition is copyIntact or copyAbsent if that is settled.
	condition condition
	// sum is the SHA-256 of the content, or nil if it could not be read.
	sum []byte
}

// run returns the condition of the object at a key, for a file that the source lists.
func (c *copyCheck) run(ctx context.Context, key string) (condition, error) {
	stored, err := c.readStored(ctx, key)
	owner := stored.info.Metadata[metaOwner]
	switch {
	case err != nil || stored.condition != copyUnknown:
		return stored.condition, err
	case owner != "" && owner != c.attempt.owner: // A repair must not replace another document's file.
		return copyUnknown, nil
	case stored.sum == nil:
		return c.byMetadata(stored.info), nil
	}
	// CouchDB's digest of a text file covers its gzip form, so only the source can show that the copy differs.
	if err := c.askSource(ctx); err != nil || c.sourceSum == nil {
		return copyUnknown, err
	}
	if bytes.Equal(stored.sum, c.sourceSum) {
		return copyIntact, nil
	}
	return copyDamaged, nil
}

// runForLink returns the condition of the object at a key, for a file of which only a link is left.
func (c *copyCheck) runForLink(ctx context.Context, key string) (condition, error) {
	stored, err := c.readStored(ctx, key)
	switch {
	case err != nil || stored.condition != copyUnknown:
		return stored.condition, err
	case stored.info.Size >= 0 && stored.info.Size != c.file.Length:
		return copyDamaged, nil
	case stored.sum == nil || newHash(c.file.Digest) == nil || c.mayHaveDigestOfGzip(stored.info):
		return c.byMetadata(stored.info), nil
	}
	return copyDamaged, nil
}

// mayHaveDigestOfGzip reports whether the file has a type that CouchDB compresses by default, or was
// uploaded without a size, as a compressed download is.
func (c *copyCheck) mayHaveDigestOfGzip(info blob.Info) bool {
	kind := mediaType(c.file.ContentType)
	isText := strings.HasPrefix(kind, "text/") || kind == "application/json" || kind == "application/javascript" || kind == "application/xml"
	wasGzipped := info.Metadata[metaDigest] != "" && info.Metadata[metaSize] == ""
	return algorithmOf(c.file.Digest) == "md5" && (isText || wasGzipped)
}

// byMetadata judges an object whose content cannot be compared, by the digest and size that its upload recorded.
func (c *copyCheck) byMetadata(info blob.Info) condition {
	digest, statedSize := info.Metadata[metaDigest], info.Metadata[metaSize]
	switch {
	case digest == "":
		return copyUnknown
	case digest != c.file.Digest, info.Size >= 0 && statedSize != "" && statedSize != strconv.FormatInt(info.Size, 10):
		return copyDamaged
	}
	c.size = info.Size
	return copyIntact
}

// readStored describes and hashes the object at a key.
func (c *copyCheck) readStored(ctx context.Context, key string) (storedContent, error) {
	store := c.attempt.store
	info, err := store.stat(ctx, key)
	switch {
	case errors.Is(err, blob.ErrNotFound) && store.isAbsenceCertain():
		return storedContent{condition: copyAbsent}, nil
	case errors.Is(err, blob.ErrNotFound) || blobprefix.IsDeniedOrUnsupported(err):
		return storedContent{info: blob.Info{Size: -1}}, nil
	case err != nil:
		return storedContent{}, err
	}
	stored := storedContent{info: info}
	sum := sha256.New()
	stated := &measuringReader{hash: newHash(c.file.Digest)}
	err = c.attempt.transfers.run(ctx, []*file{c.file}, func() error {
		return store.get(ctx, key, func(content io.Reader) error {
			stated.source = content
			_, err := io.Copy(sum, stated)
			return err
		})
	})
	switch {
	case errors.Is(err, blob.ErrNotFound) || blobprefix.IsDeniedOrUnsupported(err):
		return stored, nil
	case err != nil:
		return stored, err
	}
	stored.sum = sum.Sum(nil)
	stored.info.Size = stated.size
	if stated.hash != nil && matchesDigest(stated.hash, c.file.Digest) {
		store.statTrust.CompareAndSwap(statUntested, statReliable)
		stored.condition = copyIntact
		c.size = stated.size
	}
	return stored, nil
}

// askSource reads the source's file once, by the same routes as a copy does.
func (c *copyCheck) askSource(ctx context.Context) error {
	if c.hasAskedSource {
		return nil
	}
	c.hasAskedSource = true
	f, server := c.file, c.attempt.server
	if f.inline != nil {
		if err := c.hashSource(attachsource.Content{Body: bytes.NewReader(f.inline), Gzipped: f.inlineGzipped}); err == nil {
			return nil
		}
	}
	if f.location == inBlob && !server.BlobsOnly { // The content never left the Couchbase Lite device.
		c.sourceLacks = true
		return nil
	}
	err := c.download(ctx, attachsource.Individual)
	if errors.Is(err, errDamaged) && (!server.BlobsOnly || c.attempt.cfg.Fetch.Upstream != nil) {
		err = c.download(ctx, attachsource.Bulk)
	} else {
		c.sourceLacks = err == nil && c.sourceSum == nil
	}
	if errors.Is(err, errDamaged) {
		return nil
	}
	return err
}

func (c *copyCheck) download(ctx context.Context, mode attachsource.Mode) error {
	a := c.attempt
	query := attachsource.Query{ID: a.change.ID, Rev: a.doc.rev, Names: []string{c.file.Name}, Mode: mode, Timeout: a.cfg.Fetch.Timeout}
	return a.transfers.run(ctx, []*file{c.file}, func() error {
		serverCtx, server := a.fileServer(ctx)
		return server.ReadAttachments(serverCtx, query, func(content attachsource.Content) error {
			if content.Name != c.file.Name {
				return nil
			}
			return c.hashSource(content)
		})
	})
}

func (c *copyCheck) hashSource(content attachsource.Content) error {
	sum := sha256.New()
	size, err := io.Copy(sum, newVerifier(c.file, content, &c.attempt.cfg.Fetch))
	if err != nil {
		return err
	}
	c.sourceSum = sum.Sum(nil)
	c.size = size
	return nil
}
