package gcsblob

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"maps"
	"os"
	"strings"

	"cloud.google.com/go/auth"
	"cloud.google.com/go/auth/credentials"
	"cloud.google.com/go/auth/httptransport"
	"cloud.google.com/go/storage"
	"google.golang.org/api/option"

	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
)

// Config says which bucket to use, and how. Only Bucket is required.
type Config struct {
	Bucket string
	// Endpoint is a private one, or an emulator's such as "http://localhost:4443".
	// The variable STORAGE_EMULATOR_HOST also names one, and implies Anonymous.
	Endpoint string
	// TLS holds a private CA or a client certificate.
	TLS *tls.Config

	// CredentialsFile is a service account's key, and CredentialsJSON the content
	// of one. Without either, Application Default Credentials are used: the file
	// in GOOGLE_APPLICATION_CREDENTIALS, gcloud's, or the workload's own identity.
	CredentialsFile string
	CredentialsJSON []byte
	// Anonymous sends no credentials, as for an emulator.
	Anonymous bool

	// Client takes the place of the credentials, and stays the caller's to close.
	// Endpoint then only goes into URLs.
	Client *storage.Client

	// Project is billed if RequesterPays is set. GCS needs none otherwise.
	Project       string
	RequesterPays bool
	// StorageClass is such as "NEARLINE". The default is the bucket's.
	StorageClass string
	// KMSKeyName is the key to encrypt with, in place of the bucket's.
	KMSKeyName string
	// Metadata is given to every object.
	Metadata map[string]string
}

// resolve normalizes and validates c.
func (c *Config) resolve() error {
	c.StorageClass = strings.ToUpper(c.StorageClass)
	c.Metadata = maps.Clone(c.Metadata)
	c.Endpoint = strings.TrimSuffix(strings.TrimRight(c.Endpoint, "/"), "/storage/v1")
	logins := 0
	for _, isSet := range []bool{c.CredentialsFile != "", c.CredentialsJSON != nil, c.Anonymous, c.Client != nil} {
		if isSet {
			logins++
		}
	}

	var v driverutil.Validator
	v.Refuse(c.Bucket == "" || strings.ContainsAny(c.Bucket, "/ "), "Bucket",
		"it must be the name of a bucket, without gs:// or a directory")
	v.Add("Endpoint", blobkit.CheckEndpoint(c.Endpoint))
	v.Refuse(logins > 1, "CredentialsFile", "set only one of %s, %s, %s and %s",
		errs.Field("CredentialsFile"), errs.Field("CredentialsJSON"), errs.Field("Anonymous"), errs.Field("Client"))
	v.Refuse(strings.Contains(c.CredentialsFile, "{"), "CredentialsFile",
		"it is a path; the key itself goes in %s", errs.Field("CredentialsJSON"))
	v.Refuse(c.Client != nil && c.TLS != nil, "Client", "it cannot be combined with %s, since it has its own", errs.Field("TLS"))
	v.Refuse(c.RequesterPays && c.Project == "", "RequesterPays", "it needs a %s", errs.Field("Project"))
	v.Add("Metadata", blobkit.CheckMetadata(c.Metadata, true))
	return v.Err("gcsblob")
}

func emulator() string {
	host := strings.TrimRight(os.Getenv("STORAGE_EMULATOR_HOST"), "/")
	if host != "" && !strings.Contains(host, "://") {
		return "http://" + host
	}
	return host
}

func (s *Store) anonymous() bool { return s.cfg.Anonymous || emulator() != "" }

func (s *Store) root() string {
	return cmp.Or(s.cfg.Endpoint, emulator(), "https://storage.googleapis.com")
}

func (s *Store) bucket(ctx context.Context) (*storage.BucketHandle, error) {
	return s.lazy.Get(ctx, func(ctx context.Context) (_ *storage.BucketHandle, err error) {
		client := s.cfg.Client
		if client == nil {
			if client, err = s.newClient(context.WithoutCancel(ctx)); err != nil {
				return nil, blobkit.LoginError(err)
			}
		}
		bucket := client.Bucket(s.cfg.Bucket).Retryer(storage.WithPolicy(storage.RetryNever))
		if s.cfg.RequesterPays {
			bucket = bucket.UserProject(s.cfg.Project)
		}
		return bucket, nil
	})
}

// newClient always says how to log in, or the SDK would search by itself.
func (s *Store) newClient(ctx context.Context) (*storage.Client, error) {
	client, login := *s.own, option.WithoutAuthentication()
	client.Transport = headerRecorder{client.Transport}
	if !s.anonymous() {
		found, err := s.findCredentials()
		if err != nil {
			return nil, err
		}
		s.hasPrivateKey.Store(holdsPrivateKey(found))
		found.TokenProvider, login = judged{found.TokenProvider, &s.login}, option.WithAuthCredentials(found)
		if err := httptransport.AddAuthorizationMiddleware(&client, found); err != nil {
			return nil, err
		}
	}
	return storage.NewClient(ctx, login, option.WithHTTPClient(&client), option.WithEndpoint(s.root()+"/storage/v1/"))
}

func (s *Store) findCredentials() (*auth.Credentials, error) {
	options := &credentials.DetectOptions{Scopes: []string{"https://www.googleapis.com/auth/cloud-platform"}, Client: s.own}
	if s.cfg.CredentialsFile != "" {
		return credentials.NewCredentialsFromFile(credentials.ServiceAccount, s.cfg.CredentialsFile, options)
	} else if s.cfg.CredentialsJSON != nil {
		return credentials.NewCredentialsFromJSON(credentials.ServiceAccount, s.cfg.CredentialsJSON, options)
	}
	return credentials.DetectDefault(options)
}

type judged struct {
	provider auth.TokenProvider
	login    *blobkit.Login
}

func (j judged) Token(ctx context.Context) (*auth.Token, error) {
	token, err := j.provider.Token(ctx)
	status := 0
	if refusal, ok := errors.AsType[*auth.Error](err); ok && refusal.Response != nil {
		status = refusal.Response.StatusCode
	}
	return token, j.login.Judge(ctx, err, status, true) // The search has found what to ask.
}
