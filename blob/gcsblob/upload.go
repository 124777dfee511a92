package gcsblob

import (
	"cmp"
	"context"
	"errors"
	"hash/crc32"
	"io"
	"math"
	"net/http"
	"sync/atomic"
	"time"

	"cloud.google.com/go/storage"
	"github.com/googleapis/gax-go/v2"
	"google.golang.org/api/googleapi"

	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
)

// Put implements [blob.Store]. It sends a body of over 8 MiB in chunks, and sends a chunk again
// after a transient failure. GCS discards the chunks of a failed upload by itself.
func (s *Store) Put(ctx context.Context, o blob.Object) error {
	return s.conn.Do(ctx, "put", o.Key, func(bucket *storage.BucketHandle) error { return s.upload(ctx, bucket, o) })
}

func (s *Store) upload(ctx context.Context, bucket *storage.BucketHandle, o blob.Object) error {
	contentType, metadata, err := blobkit.Headers(o, s.cfg.Metadata, blobkit.AllowHyphens)
	if err != nil {
		return err
	}
	body := blobkit.NewBody(ctx, o)
	first, isWhole, err := body.ReadPart(nil, blobkit.PartSize)
	if err != nil {
		return err
	}

	// Closing a writer commits whatever it was given, unless its context has ended.
	writing, abort := context.WithCancel(ctx)
	defer abort()
	var w *storage.Writer
	if isWhole {
		w = newWholeWriter(writing, bucket.Object(o.Key), first)
	} else {
		w = newChunkWriter(writing, bucket.Object(o.Key), &blobkit.Retrier{Provider: s.Provider()})
	}
	w.ContentType = contentType
	w.Metadata = metadata
	w.StorageClass = s.cfg.StorageClass
	w.KMSKeyName = s.cfg.KMSKeyName

	_, err = w.Write(first)
	if err == nil && !isWhole {
		_, err = io.Copy(w, body)
	}
	if err != nil {
		abort()
	}
	closeErr := w.Close()
	err = cmp.Or(err, closeErr)
	switch {
	case body.Err() != nil:
		return body.Err()
	case err != nil && errors.Is(ctx.Err(), context.Canceled):
		return ctx.Err()
	case !isWhole && statusOf(err) == http.StatusNotFound:
		return classifyNotFound(ctx, bucket, err)
	}
	return classify(ctx, err)
}

// classifyNotFound tells a missing bucket from an upload that GCS has forgotten.
// Both give 404, but only the first needs a person.
func classifyNotFound(ctx context.Context, bucket *storage.BucketHandle, err error) error {
	if listErr := listOne(ctx, bucket); blobkit.ReasonOf(listErr) == blob.ReasonNoBucket {
		return listErr
	}
	return blobkit.Reply{Status: http.StatusNotFound, Detail: "the upload is no longer known", UploadLost: true}.Classify(err)
}

// newWholeWriter returns a writer that sends data in one request, with a checksum
// that the server verifies before it stores the object.
func newWholeWriter(ctx context.Context, object *storage.ObjectHandle, data []byte) *storage.Writer {
	w := object.NewWriter(ctx)
	w.ChunkSize = 0
	w.CRC32C = crc32.Checksum(data, crc32.MakeTable(crc32.Castagnoli))
	w.SendCRC32C = true
	return w
}

// newChunkWriter returns a writer for a resumable upload. Only the SDK can send a
// chunk again, so its retries are on, but retrier sets their number and their waits.
func newChunkWriter(ctx context.Context, object *storage.ObjectHandle, retrier *blobkit.Retrier) *storage.Writer {
	var lastHeader atomic.Pointer[http.Header]
	shouldRetry := func(err error) bool {
		header := lastHeader.Load()
		if refusal, ok := errors.AsType[*googleapi.Error](err); ok && header != nil {
			refusal.Header = *header
		}
		return retrier.Wait(ctx, classify(ctx, err))
	}
	object = object.Retryer(
		storage.WithPolicy(storage.RetryAlways),
		storage.WithErrorFunc(shouldRetry),
		storage.WithMaxAttempts(math.MaxInt),
		storage.WithBackoff(gax.Backoff{Initial: time.Nanosecond, Max: time.Nanosecond}),
	)
	w := object.NewWriter(context.WithValue(ctx, lastHeaderKey{}, &lastHeader))
	w.ChunkSize = blobkit.PartSize
	w.ChunkRetryDeadline = time.Hour // The default, 32 seconds, can pass during one attempt.
	w.ProgressFunc = func(int64) { retrier.Reset() }
	return w
}

type lastHeaderKey struct{}

// A headerRecorder keeps the header of each reply for the request's chunk writer. The
// SDK shows a writer only the status of an error response, and not its Retry-After.
type headerRecorder struct{ next http.RoundTripper }

func (r headerRecorder) RoundTrip(req *http.Request) (*http.Response, error) {
	resp, err := r.next.RoundTrip(req)
	lastHeader, ok := req.Context().Value(lastHeaderKey{}).(*atomic.Pointer[http.Header])
	if ok && err == nil {
		lastHeader.Store(&resp.Header)
	}
	return resp, err
}
