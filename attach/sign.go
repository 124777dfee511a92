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

// sign returns a signed URL for a key, or the zero signedURL unless SignFor is set.
func (s *objectStore) sign(ctx context.Context, key string) (signedURL, error) {
	if s.cfg.SignFor == 0 {
		return signedURL{}, nil
	}
	signer, _ := optional.As[blob.Signer](s.cfg.Store) // New has checked.
	signed := signedURL{expires: time.Now().Add(s.cfg.SignFor)}
	err := s.call(ctx, key, func(ctx context.Context) (err error) {
		// The expiry comes first, since credentials that are renewed in between only end later.
		if limited, ok := optional.As[blob.LimitedSigner](s.cfg.Store); ok {
			signed.expires, err = limited.SignedURLExpiry(ctx, s.cfg.SignFor)
			if err != nil {
				return err
			}
		}
		signed.url, err = signer.SignedURL(ctx, key, s.cfg.SignFor)
		return err
	})
	if err != nil {
		return signedURL{}, err
	}
	s.warnIfShortLived(ctx, signed)
	return signed, nil
}

// warnIfShortLived warns once of a URL that may last much less than was asked for.
func (s *objectStore) warnIfShortLived(ctx context.Context, signed signedURL) {
	tolerance := max(s.cfg.SignFor/10, time.Minute)
	if !signed.expires.IsZero() && time.Until(signed.expires) >= s.cfg.SignFor-tolerance {
		return
	}
	s.logShortLived.Do(func() {
		message := fmt.Sprintf("signed links may stop working before %s has passed, since the store's credentials are temporary",
			errs.SettingName(ctx, "SignFor"))
		couchflow.EnvFrom(ctx).Logger.WarnContext(ctx, message)
	})
}

// signIfOwned signs a link if its object belongs to the given owner, and otherwise returns the zero
// signedURL. Anyone can write a link, and a signature would let them read any object in the store.
func (s *objectStore) signIfOwned(ctx context.Context, l link, owner string) (signedURL, error) {
	info, err := s.stat(ctx, l.Key)
	switch {
	case errors.Is(err, blob.ErrNotFound) || blobprefix.IsDeniedOrUnsupported(err):
		return signedURL{}, nil
	case err != nil:
		return signedURL{}, err
	case info.Metadata[metaOwner] != owner || !s.isTargetOf(ctx, l):
		return signedURL{}, nil
	}
	return s.sign(ctx, l.Key)
}
