package blobprefix

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/objects/blobkey"
)

var errOtherOwner = errors.New("the prefix is taken")

func (p *Prefix) needsOwner() bool { return !p.AllowMixedOrigins && !p.Key.Has("origin") }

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
	_, err := p.claims.get(ctx, [2]string{namespace, c.Origin}, recheckAfter, func(bool) ([]string, error) {
		err := p.claimInStore(ctx, p.ownerMarker(values))
		if IsDeniedOrUnsupported(err) {
			p.warnOnce.Do(func() { couchflow.EnvFrom(ctx).Logger.WarnContext(ctx, p.unguardedWarning(ctx), "error", err) })
			err = p.claimInMemory(ctx, namespace, c.Origin)
		}
		return nil, err
	})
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

// ownerMarker returns the marker through which the change's origin owns its namespace.
func (p *Prefix) ownerMarker(values *blobkey.Values) marker {
	hash := sha256.Sum256([]byte(p.Key.Namespace(values)))
	return marker{
		prefix: fmt.Sprintf("%s%s_%.8x-", p.Key.Directory(values), markerDir, hash),
		name:   blobkey.Escape(values.Change.Origin, maxNameBytes),
	}
}

func (p *Prefix) claimInStore(ctx context.Context, own marker) error {
	if isOwner, err := p.checkOwner(ctx, own); err != nil || isOwner {
		return err
	}
	if err := p.Store.Put(ctx, blob.Object{Key: own.key()}); err != nil {
		return err
	}
	rivals, _, err := p.listMarkers(ctx, own)
	if err != nil || len(rivals) == 0 {
		return err
	}
	// The rival may have passed already. If this marker stays, checkOwner picks one of the two.
	_ = p.Store.Delete(ctx, own.key())
	return couchflow.Transient(fmt.Errorf("the origins %q and %q have claimed %s at the same moment", own.name, own.nameIn(rivals[0]), p.Key))
}

// checkOwner reports whether own makes its origin the owner, and fails if another origin is the owner.
// Of several markers it takes the first by name, so that every job decides alike.
func (p *Prefix) checkOwner(ctx context.Context, own marker) (isOwner bool, err error) {
	rivals, hasOwn, err := p.listMarkers(ctx, own)
	if err != nil || len(rivals) == 0 || hasOwn && own.key() < rivals[0] {
		return hasOwn, err
	}
	return false, couchflow.Fatal(fmt.Errorf("%w: the objects at %s belong to the origin %q, and those of %q would overwrite them; %s; "+
		"if both are this database, give the source its old %s; to hand the prefix over, stop the job of the owner and delete the object %q",
		errOtherOwner, p.Key, own.nameIn(rivals[0]), own.name, remedies(ctx), errs.SettingName(ctx, "Origin"), rivals[0]))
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
		own := p.ownerMarker(valuesOf(ctx, &docs[i]))
		if checked[own] {
			continue
		}
		checked[own] = true
		if _, err := p.checkOwner(ctx, own); err != nil && !IsDeniedOrUnsupported(err) {
			return err
		}
	}
	return nil
}

// CheckManyOrigins implements [couchflow.OriginChecker].
func (p *Prefix) CheckManyOrigins(ctx context.Context) error {
	if !p.needsOwner() {
		return nil
	}
	return couchflow.Fatal(fmt.Errorf("the job reads many databases, and equal ids would overwrite each other at %s; "+
		"put {origin} in the %s, or set %s if their ids never collide",
		p.Key, errs.SettingName(ctx, "Key"), errs.SettingName(ctx, "AllowMixedOrigins")))
}
