package attach

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach/attachsource"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
	"github.com/couchflow/couchflow/internal/protocol/httpx"
)

// receive takes one file from the server to the store.
func (j *job) receive(ctx context.Context, f *file, content attachsource.Content, began time.Time) error {
	download := j.verify(f, content)
	download.ended = func(err error) { countDownload(ctx, download.stored.n, began, err) }
	switch {
	case j.spool != nil && f.size() > max(j.cfg.Spool.MaxBytes, j.cfg.Spool.Threshold):
		return couchflow.Reject(fmt.Errorf("its %d bytes are more than %s", f.size(), errs.SettingName(ctx, "Spool.MaxBytes")))
	case j.dryRun:
		return j.upload(ctx, f, download, 0)
	case j.spool == nil && (content.Gzipped || j.cfg.Fetch.SkipLength):
		return j.upload(ctx, f, download, 0) // What the stub says may be the compressed size.
	case j.spool == nil:
		return j.upload(ctx, f, download, max(f.Length, 0))
	case f.size() < 0 || f.size() > j.cfg.Spool.Threshold:
		return j.uploadFromSpool(ctx, f, download)
	}
	var held bytes.Buffer
	held.Grow(int(f.size()))
	size, err := download.saveTo(&held, roomFor(f.size()))
	if err != nil {
		return err
	}
	return j.upload(ctx, f, j.verify(f, attachsource.Content{Body: &held, Gzipped: content.Gzipped}), size)
}

// roomFor allows for gzip, which makes some files a little larger.
func roomFor(size int64) int64 { return size + size/512 + 1024 }

// spoolName starts with the owner, by which an erasure finds the file.
func (j *job) spoolName(f *file) string {
	return j.owner() + "-" + hashOf(f.Name, f.Digest)
}

// uploadFromSpool first puts download there, or if that is nil, checks the file that
// an earlier attempt left. One that no longer matches leaves f pending.
func (j *job) uploadFromSpool(ctx context.Context, f *file, download *verifier) error {
	const unknownSize = 64 << 20 // Only Couchbase leaves it out, whose files have up to 20 MiB.
	room := roomFor(f.size())
	if f.size() < 0 {
		room = unknownSize
	}
	slot, err := j.spool.take(ctx, j.spoolName(f), min(room, j.cfg.Spool.MaxBytes))
	if err != nil {
		return err
	}
	defer slot.release()
	var size int64
	if download != nil {
		if size, err = slot.fill(ctx, download); err != nil {
			return err
		}
	} else if size, err = slot.reopen(func(c attachsource.Content) io.Reader { return j.verify(f, c) }); err != nil {
		return nil // It is downloaded anew.
	}
	err = j.upload(ctx, f, j.verify(f, slot.content()), size)
	slot.keep = f.state != stored && !errors.Is(err, errDamaged)
	return err
}

// upload stores a file, of that size if it is not 0. The body withdraws the object
// by failing at its end.
func (j *job) upload(ctx context.Context, f *file, body *verifier, size int64) error {
	if j.dryRun {
		_, err := io.Copy(io.Discard, body)
		f.state = verified
		return err
	}
	began := time.Now()
	object := blob.Object{Key: f.Key, Size: size, ContentType: cmp.Or(f.ContentType, unknownType), Metadata: j.metadataOf(f, size, body.checksDigest(), began)}
	if _, _, err := blobkit.Headers(object, nil, false); err != nil { // The link still has the type.
		object.ContentType = unknownType
	}
	err := j.callStore(ctx, f.Key, func(ctx context.Context, patience *patience) error {
		object.Body = patience.watch(body)
		return j.cfg.Store.Put(ctx, object)
	})
	switch {
	case body.err != nil && body.err != io.EOF: //nolint:errorlint // Only io.EOF itself is a good end.
		return body.err
	case err == nil && body.err == nil:
		return couchflow.Fatal(errors.New("the store reported success before it had read the whole file"))
	case err != nil:
		countFailure(ctx, uploadErrors)
		return err
	}
	countUpload(ctx, body.plain.n, began)
	j.learnSight(ctx, f.Key)
	return j.adopt(ctx, f, f.Key, blob.Info{Size: body.plain.n, Metadata: object.Metadata}, body.checksDigest())
}

var errStalled = errors.New("stalled")

// patience ends a call to the store that neither returns nor reads on. A limit on
// the whole would never let a large file through.
type patience struct {
	timer *time.Timer
	limit time.Duration
}

// callStore makes one call about a key.
func (h *Handler) callStore(ctx context.Context, key string, call func(context.Context, *patience) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	p := &patience{time.AfterFunc(h.cfg.UploadTimeout, func() { cancel(errStalled) }), h.cfg.UploadTimeout}
	defer p.timer.Stop()
	err := call(errs.WithinField(ctx, "Store"), p)
	if err != nil && errors.Is(context.Cause(ctx), errStalled) {
		return couchflow.Transient(fmt.Errorf("the store needed over %v for a request or a part; on a slow link, raise %s or lower %s",
			p.limit, errs.SettingName(ctx, "UploadTimeout"), errs.SettingName(ctx, "Fetch.Overall")))
	}
	if failure, ok := errors.AsType[*blob.Error](err); ok && slices.Contains(h.cfg.RetryStatuses, failure.Status) && !httpx.Retryable(failure.Status) {
		err = couchflow.Transient(err)
	}
	return blobkit.Classify(h.key.Hide(key, err))
}

// watch takes each read of body for progress, and does not count the time that it takes.
func (p *patience) watch(body io.Reader) io.Reader {
	return readerFunc(func(buffer []byte) (int, error) {
		p.timer.Stop()
		defer p.timer.Reset(p.limit)
		return body.Read(buffer)
	})
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }
