package s3blob

import (
	"context"
	"fmt"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/credentials/ec2rolecreds"
	"github.com/aws/aws-sdk-go-v2/service/s3"

	"github.com/couchflow/couchflow/internal/objects/blobkit"
)

// SignedURL returns a URL that lasts up to 7 days, but no longer than temporary credentials do.
func (s *Store) SignedURL(ctx context.Context, key string, lifetime time.Duration) (string, error) {
	var address string
	err := s.conn.Do(ctx, "sign", key, func(client *s3.Client) error {
		if err := blobkit.CheckLifetime(lifetime); err != nil {
			return err
		}
		input := &s3.GetObjectInput{Bucket: &s.cfg.Bucket, Key: &key}
		signed, err := s3.NewPresignClient(client).PresignGetObject(ctx, input, s3.WithPresignExpires(lifetime))
		if err != nil {
			return classify(ctx, err)
		}
		address = signed.URL
		return nil
	})
	return address, err
}

// SignedURLExpiry returns the end of lifetime, or of temporary credentials if that is sooner.
// It returns the zero time for a session token that came without its expiry, as a token in
// Config or in the environment does.
func (s *Store) SignedURLExpiry(ctx context.Context, lifetime time.Duration) (time.Time, error) {
	expiry := time.Now().Add(lifetime.Truncate(time.Second))
	found, err := s.credentials(ctx)
	if err != nil {
		return time.Time{}, fmt.Errorf("%s: sign: %w", s.conn.Store, err)
	}
	// The SDK's cache states the time of renewal. The credentials last for renewalWindow after
	// that, except for a Config.Client, and at times for an instance's role.
	if s.cfg.Client == nil && found.Source != ec2rolecreds.ProviderName {
		found.Expires = found.Expires.Add(renewalWindow)
	}
	switch {
	case found.CanExpire && found.Expires.Before(expiry):
		return found.Expires, nil
	case !found.CanExpire && found.SessionToken != "":
		return time.Time{}, nil
	}
	return expiry, nil
}

func (s *Store) credentials(ctx context.Context) (aws.Credentials, error) {
	client, err := s.conn.Client(ctx)
	if err != nil {
		return aws.Credentials{}, err
	}
	provider := client.Options().Credentials
	if provider == nil { // The client is anonymous.
		return aws.Credentials{}, nil
	}
	found, err := provider.Retrieve(ctx)
	if err != nil {
		return aws.Credentials{}, blobkit.ClassifyNoReply(ctx, err)
	}
	return found, nil
}
