package attach

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/objects/blobkey"
	"github.com/couchflow/couchflow/internal/objects/blobprefix"
)

// A sighting is what the store says of a file's key.
type sighting int

const (
	// unknown is from a store that cannot be asked, or does not keep enough to tell.
	unknown sighting = iota
	absent
	otherContent
	sameContent
)

// locate settles a file that is in the store already.
func (j *job) locate(ctx context.Context, f *file) error {
	_, isOwnWrite := j.doc.ownWrite()
	reuse := !j.cfg.Recopy || isOwnWrite
	old, isLinked := j.usableLink(ctx, f)
	// Other bytes may have had the name since, and taken the key.
	mayBeOverwritten := !hasDigest(j.key) && (f.RevPos == 0 || f.RevPos > old.Generation)
	keys := []string{f.Key}
	if isLinked && old.Key != f.Key {
		keys = []string{old.Key, f.Key}
	}
	for _, key := range keys {
		seen, info, err := j.look(ctx, f, key)
		f.wasCopy = isCopy(info) && key == f.Key
		switch f.wasAbsent = seen == absent && key == f.Key; {
		case err != nil:
			countFailure(ctx, uploadErrors)
			return err
		case reuse && seen == sameContent:
			j.countStored(ctx)
			return j.adopt(ctx, f, key, info, newHash(f.Digest) != nil)
		// The link is good enough to spare an upload, but not to remove anything.
		case reuse && seen == unknown && isLinked && key == old.Key && (isOwnWrite || !j.cfg.WriteBack.removes() && !mayBeOverwritten):
			j.countStored(ctx)
			return j.adoptLink(ctx, f, old)
		}
	}
	return nil
}

// countStored leaves out retries, which find the uploads of the last attempt.
func (j *job) countStored(ctx context.Context) {
	if !j.isRetry {
		count(ctx, alreadyStored, 1)
	}
}

// usableLink returns the document's link to this very file in this store. Its key
// may be another only where the template gives a new one each time.
func (j *job) usableLink(ctx context.Context, f *file) (_ link, ok bool) {
	old, ok := j.doc.links[f.Name]
	_, drifts := j.key.Uses(func(name string, p blobkey.Placeholder) bool {
		return p.Moves && !blobkey.IsField(name) && !slices.Contains([]string{"digest", "digest_hex", "length", "content_type"}, name)
	})
	if !ok || old.Digest != f.Digest || old.Key != f.Key && !drifts {
		return old, false
	}
	return old, j.isInStore(ctx, old)
}

// isInStore reports whether a link's address is that of its key in this store.
func (h *Handler) isInStore(ctx context.Context, l link) bool {
	address, err := h.cfg.Store.URL(ctx, l.Key)
	return err == nil && address == l.address()
}

// look asks the store about f's own key, or one that a link names. Anyone can write
// a link, so that object must show that it belongs to this document.
func (j *job) look(ctx context.Context, f *file, key string) (sighting, blob.Info, error) {
	info, err := j.stat(ctx, key)
	owner, isOwnKey := info.Metadata[metaOwner], key == f.Key
	switch {
	case errors.Is(err, blob.ErrNotFound) && j.sight.Load() != blind:
		return absent, info, nil
	case errors.Is(err, blob.ErrNotFound) || blobprefix.IsRefusal(err):
		return unknown, info, nil
	case err != nil:
		return unknown, info, err
	case owner == "" && isOwnKey && hasDigest(j.key) && f.Digest != "" && f.Length >= 0 && info.Size == f.Length:
		return sameContent, info, nil
	case owner == "":
		return unknown, info, nil
	case owner != j.owner() && isOwnKey && !hasDigest(j.key):
		return unknown, info, couchflow.Fatal(fmt.Errorf("its key holds a file from another origin; put {origin} in the %s, or if that was this database, give the source its old %s",
			errs.SettingName(errs.WithinField(ctx, "Store"), "Key"), errs.SettingName(ctx, "Origin")))
	case owner != j.owner() && !isOwnKey, f.Digest == "", info.Metadata[metaDigest] != f.Digest:
		return otherContent, info, nil
	case info.Size >= 0 && info.Metadata[metaSize] != "" && info.Metadata[metaSize] != strconv.FormatInt(info.Size, 10): // An HTTP server kept half an upload.
		return otherContent, info, nil
	case info.Metadata[metaUnverified] != "" && !j.cfg.Fetch.SkipDigest && newHash(f.Digest) != nil:
		return otherContent, info, nil
	case j.hasWrongMark(info):
		return otherContent, info, nil
	}
	return sameContent, info, nil
}

func (h *Handler) stat(ctx context.Context, key string) (info blob.Info, _ error) {
	err := h.callStore(ctx, key, func(ctx context.Context, _ *patience) (err error) {
		info, err = h.cfg.Store.Stat(ctx, key)
		return err
	})
	info.Metadata = withCurrentNames(info.Metadata)
	return info, err
}

// The values of Handler.sight.
const (
	untried int32 = iota
	sighted
	// blind is a store that denies having what it was just given, as many endpoints
	// for uploads do. That an object is absent there means nothing.
	blind
)

// learnSight asks for an object that was just stored, until there is an answer.
func (h *Handler) learnSight(ctx context.Context, key string) {
	if h.sight.Load() != untried {
		return
	}
	if _, err := h.stat(ctx, key); err == nil {
		h.sight.Store(sighted)
	} else if errors.Is(err, blob.ErrNotFound) || blobprefix.IsRefusal(err) {
		h.sight.Store(blind)
	}
}

// adopt settles a file as the object at key.
func (j *job) adopt(ctx context.Context, f *file, key string, info blob.Info, isVerified bool) error {
	address, signed, err := j.urlsOf(ctx, key)
	if err != nil {
		return err
	}
	f.link = link{
		URL: address, Key: key, ContentType: cmp.Or(f.ContentType, unknownType),
		Length: info.Size, Digest: f.Digest, UploadedAt: info.Metadata[metaUploadedAt],
	}
	if info.Size < 0 {
		f.link.Length = f.Length
	}
	f.state, f.signed = stored, signed
	f.proved = isVerified && info.Metadata[metaUnverified] == ""
	return nil
}

// adoptLink settles a file by the document's link to it, which the store cannot confirm.
// Anyone can write a link, so it is signed only if it names the file's own key.
func (j *job) adoptLink(ctx context.Context, f *file, old link) (err error) {
	if old.Key == f.Key {
		f.signed, err = j.sign(ctx, f.Key)
		if err != nil {
			return err
		}
	}
	f.state, f.link = stored, old.lasting()
	return nil
}

// urlsOf returns the lasting address of a key, and with SignFor a signed URL too.
func (h *Handler) urlsOf(ctx context.Context, key string) (address string, _ signedURL, _ error) {
	err := h.callStore(ctx, key, func(ctx context.Context, _ *patience) (err error) {
		address, err = h.cfg.Store.URL(ctx, key)
		return err
	})
	if err != nil {
		return "", signedURL{}, err
	}
	signed, err := h.sign(ctx, key)
	return address, signed, err
}

// discard deletes, as far as it can, those of the files' objects that this attempt
// created. Any other, an earlier revision may link to.
func (j *job) discard(ctx context.Context, d *document, files []*file) {
	linked := map[string]bool{}
	for _, l := range d.links {
		linked[l.Key] = true
	}
	for _, f := range files {
		if !f.wasAbsent || j.sight.Load() != sighted || linked[f.Key] {
			continue
		}
		if err := j.callStore(ctx, f.Key, func(ctx context.Context, _ *patience) error { return j.cfg.Store.Delete(ctx, f.Key) }); err != nil {
			j.warn(ctx, "an object that is not needed could not be deleted", "attachment", f.Name, "error", err)
		}
	}
}
