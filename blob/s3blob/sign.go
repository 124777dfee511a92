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

// SignedURL lasts up to 7 days, but no longer than temporary credentials do.
func (s *Store) SignedURL(ctx context.Context, key string, lifetime time.Duration) (string, error) {
	return with(ctx, s, "sign", key, func(client *s3.Client) (string, error) {
		if err := blobkit.CheckLifetime(lifetime); err != nil {
			return "", err
		}
		signed, err := s3.NewPresignClient(client).PresignGetObject(ctx, &s3.GetObjectInput{Bucket: &s.cfg.Bucket, Key: &key}, s3.WithPresignExpires(lifetime))
		if err != nil {
			return "", classify(ctx, err)
		}
		return signed.URL, nil
	})
}

// SignedURLExpiry returns the end of lifetime, or of temporary credentials if that is sooner.
// It returns the zero time for a session token that came without its expiry, as one in
// Config or in the environment does.
func (s *Store) SignedURLExpiry(ctx context.Context, lifetime time.Duration) (time.Time, error) {
	expiry := time.Now().Add(lifetime.Truncate(time.Second))
	found, err := s.credentials(ctx)
	switch {
	case err != nil:
		return time.Time{}, fmt.Errorf("%s: sign: %w", s.name, err)
	case found.CanExpire:
		return blobkit.Earlier(expiry, s.endOf(found)), nil
	case found.SessionToken != "":
		return time.Time{}, nil
	}
	return expiry, nil
}

func (s *Store) credentials(ctx context.Context) (aws.Credentials, error) {
	client, err := s.client(ctx)
	if err != nil {
		return aws.Credentials{}, err
	}
	provider := client.Options().Credentials
	if provider == nil { // The client is anonymous.
		return aws.Credentials{}, nil
	}
	found, err := provider.Retrieve(ctx)
	if err != nil {
		return aws.Credentials{}, blobkit.NoReply(ctx, err)
	}
	return found, nil
}

// endOf returns the time until which temporary credentials are sure to last. The SDK's
// cache states the time of their renewal instead. That is renewalWindow earlier, except
// in a caller's client, and at times for an instance's role.
func (s *Store) endOf(found aws.Credentials) time.Time {
	if s.cfg.Client != nil || found.Source == ec2rolecreds.ProviderName {
		return found.Expires
	}
	return found.Expires.Add(renewalWindow)
}
