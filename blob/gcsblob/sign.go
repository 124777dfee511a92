package gcsblob

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"time"

	"cloud.google.com/go/auth"
	"cloud.google.com/go/storage"

	"github.com/couchflow/couchflow/internal/objects/blobkit"
)

// iamSignatureLifetime is how long a signature by IAM is sure to last. After that, Google
// may have replaced the key that made it.
const iamSignatureLifetime = 12 * time.Hour

// SignedURL returns a URL that lasts up to 7 days. Without a service account's key it asks IAM
// to sign, for which the account needs the role Token Creator on itself.
func (s *Store) SignedURL(ctx context.Context, key string, lifetime time.Duration) (string, error) {
	var signed string
	err := s.conn.Do(ctx, "sign", key, func(bucket *storage.BucketHandle) (err error) {
		if err := blobkit.CheckLifetime(lifetime); err != nil {
			return err
		}
		if s.isAnonymous() { // The SDK would look for a metadata server.
			return blobkit.ConfigError(errors.New("there are no credentials to sign with"))
		}
		signed, err = bucket.SignedURL(key, &storage.SignedURLOptions{
			Method: http.MethodGet, Scheme: storage.SigningSchemeV4,
			Expires: time.Now().Add(lifetime), Insecure: strings.HasPrefix(s.endpoint(), "http:"),
		})
		if _, wasSent := errors.AsType[*url.Error](err); err != nil && !wasSent && statusOf(err) == 0 {
			return blobkit.ConfigError(err)
		}
		return classify(ctx, err)
	})
	return signed, err
}

// SignedURLExpiry returns the end of lifetime, or at most 12 hours from now if IAM signs.
// It assumes that IAM signs for a Config.Client, which does not show its credentials.
func (s *Store) SignedURLExpiry(ctx context.Context, lifetime time.Duration) (time.Time, error) {
	if _, err := s.conn.Client(ctx); err != nil { // This finds the credentials.
		return time.Time{}, fmt.Errorf("%s: sign: %w", s.conn.Store, err)
	}
	if !s.hasPrivateKey.Load() {
		lifetime = min(lifetime, iamSignatureLifetime)
	}
	// The SDK rounds down both the time of signing and what is left of lifetime by then.
	return time.Now().Add(lifetime.Truncate(time.Second) - time.Second), nil
}

// holdsPrivateKey reports whether the SDK can sign with credentials by itself.
func holdsPrivateKey(credentials *auth.Credentials) bool {
	var account struct {
		PrivateKey string `json:"private_key"`
	}
	err := json.Unmarshal(credentials.JSON(), &account)
	return err == nil && account.PrivateKey != ""
}
