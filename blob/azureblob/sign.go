package azureblob

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/bloberror"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/sas"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/service"

	"github.com/couchflow/couchflow/internal/objects/blobkit"
)

// A delegation caches the key with which an identity signs URLs.
type delegation struct {
	mu    sync.Mutex
	key   *service.UserDelegationCredential
	until time.Time
}

// SignedURL returns a SAS of up to 7 days. An account key can sign a SAS, and so
// can an identity with the role Storage Blob Delegator, but another SAS cannot.
func (s *Store) SignedURL(ctx context.Context, key string, lifetime time.Duration) (string, error) {
	return blobkit.Get(s.name, "sign", key, func() (string, error) {
		query, _, err := s.sign(ctx, key, lifetime)
		if err != nil {
			return "", err
		}
		return s.address(key) + "?" + query, nil
	})
}

// SignedURLExpiry returns the end of lifetime, or of an identity's delegation key if that is sooner.
func (s *Store) SignedURLExpiry(ctx context.Context, lifetime time.Duration) (time.Time, error) {
	// The SDK shows the end of a delegation key only in a SAS, and any blob's will do.
	_, expiry, err := s.sign(ctx, "any", lifetime)
	if err != nil {
		return time.Time{}, fmt.Errorf("%s: sign: %w", s.name, err)
	}
	return expiry, nil
}

// sign returns a SAS that reads one blob, and the time when it stops working.
func (s *Store) sign(ctx context.Context, key string, lifetime time.Duration) (query string, expiry time.Time, err error) {
	if err := blobkit.CheckLifetime(lifetime); err != nil {
		return "", time.Time{}, err
	}
	if strings.Contains(s.container.URL(), "?") {
		return "", time.Time{}, blobkit.ConfigError(errors.New("a SAS cannot sign another; use an account key or an identity"))
	}
	expiry = time.Now().UTC().Add(lifetime).Truncate(time.Second)
	read := sas.BlobPermissions{Read: true}
	signed, err := s.container.NewBlobClient(key).GetSASURL(read, expiry, nil)
	if !errors.Is(err, bloberror.MissingSharedKeyCredential) {
		_, query, _ = strings.Cut(signed, "?")
		return query, expiry, err
	}

	delegated, err := s.delegationKey(ctx, expiry)
	if err != nil {
		return "", time.Time{}, classify(ctx, err)
	}
	values := sas.BlobSignatureValues{ExpiryTime: expiry, Permissions: read.String(), ContainerName: s.cfg.Container, BlobName: key}
	parameters, err := values.SignWithUserDelegation(delegated)
	if err != nil {
		return "", time.Time{}, err
	}
	if parameters.SignedExpiry().Before(expiry) {
		expiry = parameters.SignedExpiry()
	}
	return parameters.Encode(), expiry, nil
}

// delegationKey returns a key that is valid until about the needed time, and gets a new key if necessary.
func (s *Store) delegationKey(ctx context.Context, needed time.Time) (*service.UserDelegationCredential, error) {
	d := &s.delegated
	d.mu.Lock()
	defer d.mu.Unlock()
	// A key lasts 7 days at most, so a SAS for that long may end some minutes early.
	const slack = 10 * time.Minute
	endsFarTooEarly := d.until.Add(2 * slack).Before(needed)
	isOverADayOld := time.Until(d.until) < 6*24*time.Hour
	if endsFarTooEarly || d.until.Before(needed) && isOverADayOld {
		start := time.Now().UTC().Add(-slack)
		until := start.Add(7 * 24 * time.Hour)
		validity := service.KeyInfo{Start: new(start.Format(sas.TimeFormat)), Expiry: new(until.Format(sas.TimeFormat))}
		key, err := s.account.GetUserDelegationCredential(withoutRetries(ctx), validity, nil)
		if err != nil {
			return nil, err
		}
		d.key = key
		d.until = until
	}
	return d.key, nil
}
