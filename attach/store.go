package attach

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/engine/optional"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/objects/blobkey"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
	"github.com/couchflow/couchflow/internal/objects/blobprefix"
	"github.com/couchflow/couchflow/internal/protocol/httpx"
)

// The names in an object's metadata. They are read after upgrades, so they must not change.
// They have only letters: nginx drops a header with an underscore, and Azure refuses a hyphen.
const (
	metaDigest     = "couchflowdigest"
	metaSize       = "couchflowsize"
	metaOwner      = blobprefix.MetaOwner
	metaUploadedAt = blobprefix.MetaUploadedAt
	metaUnverified = "couchflowunverified"
	// metaCopy shows that no write-back has relied on the object, so DeleteCopies may delete it.
	metaCopy = "couchflowcopy"
)

func isMarkedAsCopy(info blob.Info) bool { return info.Metadata[metaCopy] != "" }

// An objectStore makes all calls to Config.Store. It limits their time, classifies their
// errors, and learns whether the store's "not found" can be trusted.
type objectStore struct {
	cfg    *Config
	key    *blobkey.Template
	prefix *blobprefix.Prefix
	// statTrust is one of the stat constants.
	statTrust     atomic.Int32
	logShortLived sync.Once
	location      atomic.Value // the store's, as a string, once Start has run
}

const (
	statUntested int32 = iota
	statReliable
	// statUnreliable is for a store that denies having an object that it was just given, as
	// many upload endpoints do. Its "not found" means nothing.
	statUnreliable
)

var errStalled = errors.New("stalled")

// call runs a request about a key, for at most UploadTimeout.
func (s *objectStore) call(ctx context.Context, key string, request func(context.Context) error) error {
	return s.callWithTimer(ctx, key, func(ctx context.Context, _ *time.Timer) error { return request(ctx) })
}

// callWithTimer is like call, but lets the request reset the timer that cancels it.
func (s *objectStore) callWithTimer(ctx context.Context, key string, request func(context.Context, *time.Timer) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	timer := time.AfterFunc(s.cfg.UploadTimeout, func() { cancel(errStalled) })
	defer timer.Stop()
	err := request(errs.WithinField(ctx, "Store"), timer)
	if err != nil && errors.Is(context.Cause(ctx), errStalled) {
		return couchflow.Transient(fmt.Errorf("the store needed over %v for a request or a part; on a slow link, raise %s or lower %s",
			s.cfg.UploadTimeout, errs.SettingName(ctx, "UploadTimeout"), errs.SettingName(ctx, "Fetch.Overall")))
	}
	failure, isStoreError := errors.AsType[*blob.Error](err)
	if isStoreError && slices.Contains(s.cfg.RetryStatuses, failure.Status) && !httpx.Retryable(failure.Status) {
		err = couchflow.Transient(err)
	}
	return blobkit.Classify(s.key.RedactKey(key, err))
}

// put uploads an object. Each read of the body restarts the timeout, and the time inside a
// read does not count. A limit on the whole upload would never let a large file through.
func (s *objectStore) put(ctx context.Context, object blob.Object) error {
	body := object.Body
	return s.callWithTimer(ctx, object.Key, func(ctx context.Context, timer *time.Timer) error {
		object.Body = readerFunc(func(buffer []byte) (int, error) {
			timer.Stop()
			defer timer.Reset(s.cfg.UploadTimeout)
			return body.Read(buffer)
		})
		return s.cfg.Store.Put(ctx, object)
	})
}

func (s *objectStore) stat(ctx context.Context, key string) (blob.Info, error) {
	var info blob.Info
	err := s.call(ctx, key, func(ctx context.Context) (err error) {
		info, err = s.prefix.Stat(ctx, key)
		return err
	})
	return info, err
}

// get passes an object's content to consume. Each read restarts the timeout, as in put.
func (s *objectStore) get(ctx context.Context, key string, consume func(io.Reader) error) error {
	return s.callWithTimer(ctx, key, func(ctx context.Context, timer *time.Timer) error {
		content, _, err := s.prefix.Get(ctx, key)
		if err != nil {
			return err
		}
		defer func() { _ = content.Close() }()
		err = consume(readerFunc(func(buffer []byte) (int, error) {
			timer.Reset(s.cfg.UploadTimeout)
			return content.Read(buffer)
		}))
		if err != nil {
			return blobkit.ClassifyNoReply(ctx, err)
		}
		return nil
	})
}

// isAbsenceCertain reports whether the store's "not found" is enough to report a file as missing.
// A store that wants whole bodies may be an upload endpoint, so it must first have shown an object.
func (s *objectStore) isAbsenceCertain() bool {
	if trust := s.statTrust.Load(); trust != statUntested {
		return trust == statReliable
	}
	store, ok := optional.As[blob.WholeBodyStore](s.cfg.Store)
	return !ok || !store.WantsWholeBodies()
}

func (s *objectStore) delete(ctx context.Context, key string) error {
	return s.call(ctx, key, func(ctx context.Context) error { return s.cfg.Store.Delete(ctx, key) })
}

// claimPrefix fails if another origin owns the keys of the change's files.
func (s *objectStore) claimPrefix(ctx context.Context, c *couchflow.Change) error {
	err := s.call(ctx, s.key.String(), func(ctx context.Context) error { return s.prefix.Claim(ctx, c) })
	if err != nil {
		return fmt.Errorf("attach: %w", err)
	}
	return nil
}

// testStat sets statTrust by asking for an object that was just stored, unless the answer is known.
func (s *objectStore) testStat(ctx context.Context, key string) {
	if s.statTrust.Load() != statUntested {
		return
	}
	_, err := s.stat(ctx, key)
	switch {
	case err == nil:
		s.statTrust.Store(statReliable)
	case errors.Is(err, blob.ErrNotFound) || blobprefix.IsDeniedOrUnsupported(err):
		s.statTrust.Store(statUnreliable)
	}
}

// withURL returns l with the permanent URL of its key.
func (s *objectStore) withURL(ctx context.Context, l link) (link, error) {
	err := s.call(ctx, l.Key, func(ctx context.Context) (err error) {
		l.URL, err = s.cfg.Store.URL(ctx, l.Key)
		return err
	})
	return l, err
}

// isTargetOf reports whether a link points into this store.
func (s *objectStore) isTargetOf(ctx context.Context, l link) bool {
	url, err := s.cfg.Store.URL(ctx, l.Key)
	return err == nil && url == l.permanentURL()
}

// markStored links f to the object at key, and sets its state to stored.
func (s *objectStore) markStored(ctx context.Context, f *file, key string, info blob.Info, isVerified bool) (err error) {
	f.link, err = s.linkTo(ctx, f, key, info)
	if err != nil {
		return err
	}
	f.sinkLink, err = s.sign(ctx, f.link)
	if err != nil {
		return err
	}
	f.state = stored
	f.hasVerifiedCopy = isVerified && info.Metadata[metaUnverified] == ""
	return nil
}

// linkTo returns the unsigned link from f to the object at key.
func (s *objectStore) linkTo(ctx context.Context, f *file, key string, info blob.Info) (link, error) {
	l := link{
		Key: key, ContentType: cmp.Or(f.ContentType, unknownType),
		Length: info.Size, Digest: f.Digest, UploadedAt: info.Metadata[metaUploadedAt],
	}
	if info.Size < 0 {
		l.Length = f.Length
	}
	return s.withURL(ctx, l)
}

// deleteCreated tries to delete the objects that this attempt created for files, unless doc links
// to them. An object that existed before stays, since an earlier revision may link to it.
func (s *objectStore) deleteCreated(ctx context.Context, docID string, doc *document, files []*file) {
	linkedKeys := map[string]bool{}
	for _, l := range doc.links {
		linkedKeys[l.Key] = true
	}
	for _, f := range files {
		if !f.keyWasFree || s.statTrust.Load() != statReliable || linkedKeys[f.Key] {
			continue
		}
		if err := s.delete(ctx, f.Key); err != nil {
			warn(ctx, docID, "an object that is not needed could not be deleted", "attachment", f.Name, "error", err)
		}
	}
}
