package attach

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/engine/optional"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/objects/blobprefix"
)

// A signedURL lets anyone read an object for a while. It goes only into the sink's copy of
// a document: in the source it would reach every replica, and expire there.
type signedURL struct {
	url string
	// expires is the time until which url is sure to work, or zero if that is unknown.
	expires time.Time
}

// sign returns the zero signedURL unless SignFor is set.
func (h *Handler) sign(ctx context.Context, key string) (signedURL, error) {
	if h.cfg.SignFor == 0 {
		return signedURL{}, nil
	}
	signer, _ := optional.As[blob.Signer](h.cfg.Store) // New has checked.
	signed := signedURL{expires: time.Now().Add(h.cfg.SignFor)}
	err := h.callStore(ctx, key, func(ctx context.Context, _ *patience) (err error) {
		// The expiry comes first, since credentials that are renewed in between only end later.
		if limited, ok := optional.As[blob.LimitedSigner](h.cfg.Store); ok {
			signed.expires, err = limited.SignedURLExpiry(ctx, h.cfg.SignFor)
			if err != nil {
				return err
			}
		}
		signed.url, err = signer.SignedURL(ctx, key, h.cfg.SignFor)
		return err
	})
	if err != nil {
		return signedURL{}, err
	}
	h.warnIfShortLived(ctx, signed)
	return signed, nil
}

// warnIfShortLived warns once of a URL that may last much less than was asked for.
func (h *Handler) warnIfShortLived(ctx context.Context, signed signedURL) {
	tolerance := max(h.cfg.SignFor/10, time.Minute)
	if !signed.expires.IsZero() && time.Until(signed.expires) >= h.cfg.SignFor-tolerance {
		return
	}
	h.shortLivedOnce.Do(func() {
		message := fmt.Sprintf("signed links may stop working before %s has passed, since the store's credentials are temporary", errs.SettingName(ctx, "SignFor"))
		couchflow.EnvFrom(ctx).Logger.WarnContext(ctx, message)
	})
}

// signMovedOut signs the links of the files that an earlier write-back took out of the
// document. Without that, the sink would lose its signed links when that write comes back.
func (j *job) signMovedOut(ctx context.Context) error {
	if j.cfg.SignFor == 0 || j.dryRun || !j.cfg.WriteBack.has(DeleteAttachments) {
		return nil
	}
	listed := byIdentity(j.doc.files)
	var movedOut []*file
	for name, l := range j.doc.links {
		if listed[identity{name, l.Digest}] == nil && !j.withheld[name] {
			movedOut = append(movedOut, &file{Attachment: couchflow.Attachment{Name: name}, link: l})
		}
	}
	j.each(ctx, movedOut, func(f *file) error { return j.signIfOwned(ctx, f) })

	j.resigned = map[string]link{}
	for _, f := range movedOut {
		if f.err != nil {
			return fmt.Errorf("attach: sign the link to %q: %w", f.Name, f.err)
		}
		if f.signed.url != "" {
			j.resigned[f.Name] = f.link.signedWith(f.signed)
		}
	}
	return nil
}

// signIfOwned signs f's link if its object shows that it belongs to the document. Anyone
// can write a link, and a signature would let them read any object in the store.
func (j *job) signIfOwned(ctx context.Context, f *file) error {
	info, err := j.stat(ctx, f.link.Key)
	switch {
	case errors.Is(err, blob.ErrNotFound) || blobprefix.IsRefusal(err):
		return nil
	case err != nil:
		return err
	case info.Metadata[metaOwner] != j.owner() || !j.isInStore(ctx, f.link):
		return nil
	}
	f.signed, err = j.sign(ctx, f.link.Key)
	return err
}
