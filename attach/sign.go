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

// sign returns a link with a URL that lets anyone read its object for a while. Without SignFor
// it returns the link unchanged.
func (s *objectStore) sign(ctx context.Context, l link) (link, error) {
	if s.cfg.SignFor == 0 {
		return l, nil
	}
	l = l.unsigned()
	l.LastingURL = l.URL
	signer, _ := optional.As[blob.Signer](s.cfg.Store) // New has checked.
	expires := time.Now().Add(s.cfg.SignFor)
	err := s.call(ctx, l.Key, func(ctx context.Context) (err error) {
		// The expiry comes first, since credentials that are renewed in between only end later.
		if limited, ok := optional.As[blob.LimitedSigner](s.cfg.Store); ok {
			expires, err = limited.SignedURLExpiry(ctx, s.cfg.SignFor)
			if err != nil {
				return err
			}
		}
		l.URL, err = signer.SignedURL(ctx, l.Key, s.cfg.SignFor)
		return err
	})
	if err != nil {
		return link{}, err
	}
	if !expires.IsZero() {
		l.URLExpiresAt = timestamp(expires)
	}
	tolerance := max(s.cfg.SignFor/10, time.Minute)
	if expires.IsZero() || time.Until(expires) < s.cfg.SignFor-tolerance {
		s.logShortLived.Do(func() {
			message := fmt.Sprintf("signed links may stop working before %s has passed, since the store's credentials are temporary",
				errs.SettingName(ctx, "SignFor"))
			couchflow.EnvFrom(ctx).Logger.WarnContext(ctx, message)
		})
	}
	return l, nil
}

// signIfOwned signs f's link and marks f as stored, if the link's object belongs to the given
// owner. Anyone can write a link, and a signature would let them read any object in the store.
func (s *objectStore) signIfOwned(ctx context.Context, f *file, owner string) error {
	info, err := s.stat(ctx, f.link.Key)
	switch {
	case errors.Is(err, blob.ErrNotFound) || blobprefix.IsDeniedOrUnsupported(err):
		return nil
	case err == nil && info.Metadata[metaOwner] == owner && s.isTargetOf(ctx, f.link):
		f.state = stored
		f.sinkLink, err = s.sign(ctx, f.link)
	}
	return err
}
