package attach

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"strconv"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach/attachsource"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
)

// receive uploads a file, by way of the spool if there is one. Its download began at the given time.
func (a *attempt) receive(ctx context.Context, f *file, content attachsource.Content, began time.Time) error {
	download := newVerifier(f, content, &a.cfg.Fetch)
	download.onEnd = func(err error) { countDownload(ctx, download.received.size, began, err) }
	switch {
	case a.spool != nil && f.size() > max(a.spool.MaxBytes, a.spool.Threshold):
		return couchflow.Reject(fmt.Errorf("its %d bytes are more than %s", f.size(), errs.SettingName(ctx, "Spool.MaxBytes")))
	case a.dryRun:
		return a.upload(ctx, f, download, 0)
	case a.spool == nil && (content.Gzipped || a.cfg.Fetch.SkipLength):
		return a.upload(ctx, f, download, 0) // The stub may state the compressed size.
	case a.spool == nil:
		return a.upload(ctx, f, download, max(f.Length, 0))
	case f.size() < 0 || f.size() > a.spool.Threshold:
		return a.uploadViaSpool(ctx, f, download)
	}
	var buffer bytes.Buffer
	buffer.Grow(int(f.size()))
	size, err := download.saveTo(&buffer, withGzipOverhead(f.size()))
	if err != nil {
		return err
	}
	body := newVerifier(f, attachsource.Content{Body: &buffer, Gzipped: content.Gzipped}, &a.cfg.Fetch)
	return a.upload(ctx, f, body, size)
}

// withGzipOverhead returns the most bytes that a file can take, since gzip makes some files larger.
func withGzipOverhead(size int64) int64 { return size + size/512 + 1024 }

// spoolName returns f's name in the spool. It starts with the owner, by which an erasure finds the file.
func (a *attempt) spoolName(f *file) string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%d:%s%d:%s", len(f.Name), f.Name, len(f.Digest), f.Digest))
	return fmt.Sprintf("%s-%.20x", a.owner, sum)
}

// isSpooled reports whether an earlier attempt left f in the spool.
func (a *attempt) isSpooled(f *file) bool {
	return a.spool != nil && !a.dryRun && f.Digest != "" && a.spool.has(a.spoolName(f))
}

// uploadViaSpool saves a download in the spool, and uploads it from there. If download is nil,
// it uploads the file that an earlier attempt left, or leaves f pending if that fails verification.
func (a *attempt) uploadViaSpool(ctx context.Context, f *file, download *verifier) error {
	maxSize := withGzipOverhead(f.size())
	if f.size() < 0 {
		maxSize = 64 << 20 // Only Couchbase leaves out the size, and its files have up to 20 MiB.
	}
	slot, err := a.spool.reserve(ctx, a.spoolName(f), min(maxSize, a.spool.MaxBytes))
	if err != nil {
		return err
	}
	defer slot.release()

	var size int64
	if download != nil {
		size, err = slot.fill(ctx, download)
		if err != nil {
			return err
		}
	} else {
		if !slot.reopen() {
			return nil
		}
		size, err = io.Copy(io.Discard, newVerifier(f, slot.content(), &a.cfg.Fetch))
		if err != nil {
			return nil // The file is downloaded again.
		}
	}
	err = a.upload(ctx, f, newVerifier(f, slot.content(), &a.cfg.Fetch), size)
	slot.keep = f.state != stored && !errors.Is(err, errDamaged)
	return err
}

// upload stores a file, or in a dry run only verifies it. A size of 0 means unknown. A body that
// fails verification returns an error at its end, so the object never appears.
func (a *attempt) upload(ctx context.Context, f *file, body *verifier, size int64) error {
	if a.dryRun {
		_, err := io.Copy(io.Discard, body)
		f.state = verified
		return err
	}
	began := time.Now()
	object := blob.Object{
		Key: f.Key, Body: body, Size: size, ContentType: f.ContentType,
		Metadata: a.metadataOf(f, size, body.checksDigest(), began),
	}
	if f.ContentType == "" || !blobkit.IsHeaderText(f.ContentType) { // The link still has the stub's type.
		object.ContentType = unknownType
	}
	err := a.store.put(ctx, object)
	switch {
	case body.err != nil && body.err != io.EOF: //nolint:errorlint // Only io.EOF itself means success.
		return body.err
	case err == nil && body.err == nil:
		return couchflow.Fatal(errors.New("the store reported success before it had read the whole file"))
	case err != nil:
		countFailure(ctx, uploadErrors)
		return err
	}
	count(ctx, uploads, 1)
	count(ctx, bytesUploaded, body.decoded.size)
	couchflow.EnvFrom(ctx).Metrics.Observe(ctx, uploadTime, time.Since(began).Seconds())
	a.store.testStat(ctx, f.Key)
	return a.store.markStored(ctx, f, f.Key, blob.Info{Size: body.decoded.size, Metadata: object.Metadata}, body.checksDigest())
}

func (a *attempt) metadataOf(f *file, size int64, isVerified bool, uploadedAt time.Time) map[string]string {
	metadata := map[string]string{metaOwner: a.owner, metaUploadedAt: timestamp(uploadedAt)}
	if size > 0 {
		metadata[metaSize] = strconv.FormatInt(size, 10)
	}
	if f.Digest != "" && blobkit.IsHeaderText(f.Digest) {
		metadata[metaDigest] = f.Digest
	}
	if a.marksAsCopy(f) {
		metadata[metaCopy] = "true"
	}
	if !isVerified {
		metadata[metaUnverified] = "true"
	}
	return metadata
}

// marksAsCopy reports whether the object that is about to be uploaded for f gets metaCopy.
func (a *attempt) marksAsCopy(f *file) bool {
	switch {
	case a.cfg.WriteBack.removes():
		return false
	case !hasDigest(a.store.key): // No action that removes anything can use such a key.
		return true
	}
	// The mark costs another upload if the file is moved out later, so it is made only on request.
	// An unmarked object that is being replaced may have been moved out, and stays unmarked.
	return a.cfg.DeleteCopies && (f.keyWasFree || f.keyHadCopy)
}
