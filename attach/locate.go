package attach

import (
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

// A match says how the object at a key compares with a file.
type match int

const (
	// matchUnknown is for a store that cannot be asked, or does not keep enough metadata to tell.
	matchUnknown match = iota
	matchAbsent
	matchDifferent
	matchSame
)

// locate marks f as stored if the store has it, and otherwise leaves f pending.
func (a *attempt) locate(ctx context.Context, f *file) error {
	isOwnWrite := a.doc.isOwnWrite()
	mayReuse := !a.cfg.Recopy || isOwnWrite
	oldLink, isLinked := a.usableLink(ctx, f)
	// Another file may have had the name since the link was written, and taken the key.
	mayBeOverwritten := !hasDigest(a.store.key) && (f.RevPos == 0 || f.RevPos > oldLink.Generation)
	// An unconfirmed link is enough to save an upload, but not to remove anything from the source.
	trustsLink := isLinked && (isOwnWrite || !a.cfg.WriteBack.removes() && !mayBeOverwritten)
	for _, key := range keysToTry(f, oldLink, isLinked) {
		match, info, err := a.inspect(ctx, f, key)
		if err == nil && a.isRepair {
			match, err = a.recheck(ctx, f, key, match, info)
		}
		f.keyHadCopy = key == f.Key && isMarkedAsCopy(info)
		f.keyWasFree = key == f.Key && match == matchAbsent
		switch {
		case err != nil:
			countFailure(ctx, uploadErrors)
			return err
		case mayReuse && match == matchSame:
			a.countAlreadyStored(ctx)
			return a.store.markStored(ctx, f, key, info, newHash(f.Digest) != nil)
		case mayReuse && match == matchUnknown && trustsLink && key == oldLink.Key:
			a.countAlreadyStored(ctx)
			return a.reuseLink(ctx, f, oldLink)
		case key == f.Key: // A repair may have given f the link's key.
			return nil
		}
	}
	return nil
}

// keysToTry returns the keys at which the store may have f, the likeliest first.
func keysToTry(f *file, old link, isLinked bool) []string {
	if isLinked && old.Key != f.Key {
		return []string{old.Key, f.Key}
	}
	return []string{f.Key}
}

// recheck corrects a match by the object's content, for a repair. If a link leads to a copy that is
// lost, it gives f the link's key, since the source and the sink's history keep that link.
func (a *attempt) recheck(ctx context.Context, f *file, key string, byMetadata match, info blob.Info) (match, error) {
	found, err := newCopyCheck(a, f).run(ctx, key)
	if err != nil || !found.isLost() {
		return byMetadata, err
	}
	values := &blobkey.Values{Change: &a.change, Job: couchflow.EnvFrom(ctx).Job, File: &f.Attachment}
	// Anyone can write a link, so its key must be this file's, and must not hold an older file that was moved out.
	holdsNoOtherFile := found == copyAbsent || !hasDigest(a.store.key) || info.Metadata[metaDigest] == f.Digest
	if holdsNoOtherFile && a.store.key.Matches(key, values) {
		f.Key = key
	}
	if found == copyAbsent {
		return matchAbsent, nil
	}
	return matchDifferent, nil
}

// countAlreadyStored leaves out retries, which find the uploads of the previous attempt.
func (a *attempt) countAlreadyStored(ctx context.Context) {
	if !a.isRetry {
		count(ctx, alreadyStored, 1)
	}
}

// usableLink returns the document's link under f's name, and whether it leads to f's content in
// this store. The link may have a key other than f's only if the template gives a new key each time.
func (a *attempt) usableLink(ctx context.Context, f *file) (link, bool) {
	old, isLinked := a.doc.links[f.Name]
	keysChange := slices.ContainsFunc(a.store.key.Volatile(), func(name string) bool {
		return !blobkey.IsField(name) && !slices.Contains([]string{"digest", "digest_hex", "length", "content_type"}, name)
	})
	if !isLinked || old.Digest != f.Digest || old.Key != f.Key && !keysChange {
		return old, false
	}
	return old, a.store.isTargetOf(ctx, old)
}

// inspect compares f with the object at a key, which is either f's own or taken from a link.
// Anyone can write a link, so a linked object must show that it belongs to this document.
func (a *attempt) inspect(ctx context.Context, f *file, key string) (match, blob.Info, error) {
	info, err := a.store.stat(ctx, key)
	owner := info.Metadata[metaOwner]
	isOwnKey := key == f.Key
	keyHasDigest := hasDigest(a.store.key)
	switch {
	case errors.Is(err, blob.ErrNotFound) && a.store.statTrust.Load() != statUnreliable:
		return matchAbsent, info, nil
	case errors.Is(err, blob.ErrNotFound) || blobprefix.IsDeniedOrUnsupported(err):
		return matchUnknown, info, nil
	case err != nil:
		return matchUnknown, info, err
	case owner == "" && isOwnKey && keyHasDigest && f.Digest != "" && f.Length >= 0 && info.Size == f.Length:
		return matchSame, info, nil
	case owner == "":
		return matchUnknown, info, nil
	case owner != a.owner && isOwnKey && !keyHasDigest:
		return matchUnknown, info, couchflow.Fatal(fmt.Errorf(
			"its key holds a file from another origin; put {origin} in the %s, or if that was this database, give the source its old %s",
			errs.SettingName(errs.WithinField(ctx, "Store"), "Key"), errs.SettingName(ctx, "Origin")))
	case owner != a.owner && !isOwnKey, a.needsUpload(f, info):
		return matchDifferent, info, nil
	}
	return matchSame, info, nil
}

// needsUpload reports whether an object's metadata rules it out as the copy of f.
func (a *attempt) needsUpload(f *file, info blob.Info) bool {
	statedSize := info.Metadata[metaSize]
	switch {
	case f.Digest == "" || info.Metadata[metaDigest] != f.Digest:
		return true
	case info.Size >= 0 && statedSize != "" && statedSize != strconv.FormatInt(info.Size, 10):
		return true // An HTTP server kept half an upload.
	case info.Metadata[metaUnverified] != "" && !a.cfg.Fetch.SkipDigest && newHash(f.Digest) != nil:
		return true
	case isMarkedAsCopy(info): // It must lose metaCopy before the source may lose the file.
		return a.cfg.WriteBack.removes()
	}
	return a.cfg.DeleteCopies && !hasDigest(a.store.key) // It must gain metaCopy.
}

// reuseLink marks f as stored on the word of a link that the store cannot confirm. Anyone can
// write a link, so it is signed only if it names f's own key.
func (a *attempt) reuseLink(ctx context.Context, f *file, old link) (err error) {
	f.state = stored
	f.link = old.unsigned()
	f.sinkLink = f.link
	if old.Key == f.Key {
		f.sinkLink, err = a.store.sign(ctx, f.link)
	}
	return err
}
