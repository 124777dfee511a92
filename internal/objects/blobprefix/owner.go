package blobprefix

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/objects/blobkey"
)

// An origin owns a namespace (see [blobkey.Template.Namespace]) through a marker:
// an empty object whose key names both. A job writes
// its own marker and then lists them all, so if two jobs claim at once, at least one sees the
// other. That needs no conditional write, which not every store has.
const (
	// markerDir is in no document's key, since values have their ^ escaped. Query engines
	// skip names that start with a dot or an underscore, as this directory and its markers do.
	markerDir = ".couchflow^owner/"
	// maxOriginBytes is how long an origin can be in a marker's name before it is truncated.
	maxOriginBytes = 200
	// recheckAfter is how soon a running job restores a marker that has expired, or finds
	// that the prefix was handed over.
	recheckAfter = time.Minute
)

var errOtherOwner = errors.New("the prefix is taken")

func isMarker(key string) bool { return strings.Contains(key, markerDir) }

// A claim is what one process knows of one origin's right to a namespace.
type claim struct {
	checking *semaphore.Weighted
	// checked is nil until a check has passed.
	checked atomic.Pointer[time.Time]
}

func (c *claim) isFresh() bool {
	checked := c.checked.Load()
	return checked != nil && time.Since(*checked) < recheckAfter
}

func (p *Prefix) needsOwner() bool { return !p.AllowMixedOrigins && !p.Key.Has("origin") }

// ForgetMarkers forgets the cached markers, so that the next calls ask the store.
func (p *Prefix) ForgetMarkers() {
	p.claims.Clear()
	p.jobs.Clear()
}

// Warnings returns a warning if the store could have markers, but the account may not see them.
func (p *Prefix) Warnings(ctx context.Context) []string {
	if !p.needsOwner() || !p.CanList() || !IsDeniedOrUnsupported(p.TryListing(ctx)) {
		return nil
	}
	return []string{p.unguardedWarning(ctx)}
}

func (p *Prefix) unguardedWarning(ctx context.Context) string {
	return fmt.Sprintf("the account may not list or write the owner marker of %s, so another database that writes there would not be noticed; "+
		"grant those rights, or set %s",
		p.Key, errs.SettingName(ctx, "AllowMixedOrigins"))
}

// Claim makes the change's origin the owner of its keys' namespace, unless it has an owner.
// If another origin is the owner, Claim returns a fatal error.
func (p *Prefix) Claim(ctx context.Context, c *couchflow.Change) error {
	if !p.needsOwner() {
		return nil
	}
	values := valuesOf(ctx, c)
	namespace := p.Key.Namespace(values)
	if !p.CanList() {
		return p.claimInMemory(ctx, namespace, c.Origin)
	}
	id := [2]string{namespace, c.Origin}
	entry, isKnown := p.claims.Load(id)
	if !isKnown {
		entry, _ = p.claims.LoadOrStore(id, &claim{checking: semaphore.NewWeighted(1)})
	}
	state := entry.(*claim)
	if state.isFresh() {
		return nil
	}
	if err := state.checking.Acquire(ctx, 1); err != nil {
		return err
	}
	defer state.checking.Release(1)
	if state.isFresh() {
		return nil
	}

	err := p.claimInStore(ctx, p.markerOf(values))
	if IsDeniedOrUnsupported(err) {
		p.warnOnce.Do(func() { couchflow.EnvFrom(ctx).Logger.WarnContext(ctx, p.unguardedWarning(ctx), "error", err) })
		err = p.claimInMemory(ctx, namespace, c.Origin)
	}
	if err == nil {
		state.checked.Store(new(time.Now()))
	}
	return err
}

func (p *Prefix) claimInMemory(ctx context.Context, namespace, origin string) error {
	if err := p.inMemory.Admit(namespace, origin); err != nil {
		return fmt.Errorf("%w; %s", err, remedies(ctx))
	}
	return nil
}

func remedies(ctx context.Context) string {
	return fmt.Sprintf("use another %s, put {origin} in the %s, or set %s if no id is in both",
		errs.SettingName(ctx, "Prefix"), errs.SettingName(ctx, "Key"), errs.SettingName(ctx, "AllowMixedOrigins"))
}

// A marker is the key of an owner marker, in two parts.
type marker struct {
	// prefix is the same for all markers of a namespace.
	prefix string
	// origin is escaped.
	origin string
}

func (m marker) key() string { return m.prefix + m.origin }

func (p *Prefix) markerOf(values *blobkey.Values) marker {
	return marker{
		prefix: fmt.Sprintf("%s%s_%.8x-", p.Key.Directory(values), markerDir, sha256.Sum256([]byte(p.Key.Namespace(values)))),
		origin: blobkey.Escape(values.Change.Origin, maxOriginBytes),
	}
}

func (p *Prefix) claimInStore(ctx context.Context, own marker) error {
	owners, err := p.listOwners(ctx, own)
	if err != nil {
		return err
	}
	if len(owners) > 0 {
		return p.checkOwner(ctx, own, owners)
	}
	if err := p.Store.Put(ctx, blob.Object{Key: own.key()}); err != nil {
		return err
	}
	owners, err = p.listOwners(ctx, own)
	if err != nil {
		return err
	}
	rival := slices.IndexFunc(owners, func(origin string) bool { return origin != own.origin })
	if rival < 0 {
		return nil
	}
	// The rival may have passed already. If this marker stays, checkOwner picks one of the two.
	_ = p.Store.Delete(ctx, own.key())
	return couchflow.Transient(fmt.Errorf("the origins %q and %q have claimed %s at the same moment", own.origin, owners[rival], p.Key))
}

// listOwners returns the origins that have a marker for the same namespace as own.
func (p *Prefix) listOwners(ctx context.Context, own marker) ([]string, error) {
	var owners []string
	for entry, err := range p.list(ctx, own.prefix) {
		if err != nil {
			return nil, err
		}
		owners = append(owners, strings.TrimPrefix(entry.Key, own.prefix))
	}
	return owners, nil
}

// checkOwner fails if another origin is the owner. Of several owners it takes the first by name,
// so that every job decides alike.
func (p *Prefix) checkOwner(ctx context.Context, own marker, owners []string) error {
	if len(owners) == 0 || slices.Min(owners) == own.origin {
		return nil
	}
	owner := marker{prefix: own.prefix, origin: slices.Min(owners)}
	return couchflow.Fatal(fmt.Errorf("%w: the objects at %s belong to the origin %q, and those of %q would overwrite them; %s; "+
		"if both are this database, give the source its old %s; to hand the prefix over, stop the job of the owner and delete the object %q",
		errOtherOwner, p.Key, owner.origin, own.origin, remedies(ctx), errs.SettingName(ctx, "Origin"), owner.key()))
}

// Check fails if another origin owns the namespace of the calling job's keys. It passes where
// that namespace depends on more than the job and its origin.
func (p *Prefix) Check(ctx context.Context) error {
	origin := couchflow.EnvFrom(ctx).Origin
	if origin == "" || !p.CanList() || p.Key.HasKeyspace() {
		return nil
	}
	return p.checkOwners(ctx, []couchflow.Change{{Origin: origin}})
}

// checkOwners fails if another origin owns the namespace of one of the documents. It writes nothing.
func (p *Prefix) checkOwners(ctx context.Context, docs []couchflow.Change) error {
	if !p.needsOwner() {
		return nil
	}
	checked := map[marker]bool{}
	for i := range docs {
		own := p.markerOf(valuesOf(ctx, &docs[i]))
		if checked[own] {
			continue
		}
		checked[own] = true
		owners, err := p.listOwners(ctx, own)
		if err != nil && !IsDeniedOrUnsupported(err) {
			return err
		}
		if err := p.checkOwner(ctx, own, owners); err != nil {
			return err
		}
	}
	return nil
}
