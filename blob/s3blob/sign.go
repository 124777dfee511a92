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
	switch {
	case err != nil:
		return time.Time{}, fmt.Errorf("%s: sign: %w", s.conn.Store, err)
	case found.CanExpire:
		return blobkit.Earlier(expiry, s.expiryOf(found)), nil
	case found.SessionToken != "":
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

// expiryOf returns the time until which temporary credentials are sure to last. The SDK's
// cache states the time of their renewal instead. That is renewalWindow earlier, except
// for a Config.Client, and at times for an instance's role.
func (s *Store) expiryOf(found aws.Credentials) time.Time {
	if s.cfg.Client != nil || found.Source == ec2rolecreds.ProviderName {
		return found.Expires
	}
	return found.Expires.Add(renewalWindow)
}
