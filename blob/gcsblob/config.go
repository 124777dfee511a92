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
	// Endpoint is a private endpoint, or an emulator's such as "http://localhost:4443".
	// The variable STORAGE_EMULATOR_HOST also names an endpoint, and implies Anonymous.
	Endpoint string
	// TLS holds a private CA or a client certificate.
	TLS *tls.Config

	// CredentialsFile is the path of a service account's key, and CredentialsJSON is the content
	// of such a file. Without either, Application Default Credentials are used: the file
	// in GOOGLE_APPLICATION_CREDENTIALS, gcloud's, or the workload's own identity.
	CredentialsFile string
	CredentialsJSON []byte
	// Anonymous sends no credentials, as for an emulator.
	Anonymous bool

	// Client takes the place of the credentials, and the caller closes it.
	// Endpoint is then used only in the URLs of objects.
	Client *storage.Client

	// Project is billed if RequesterPays is set. GCS needs no project otherwise.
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
	v.Add("Metadata", blobkit.CheckMetadata(c.Metadata, blobkit.AllowHyphens))
	return v.Err("gcsblob")
}

func emulatorURL() string {
	host := strings.TrimRight(os.Getenv("STORAGE_EMULATOR_HOST"), "/")
	if host != "" && !strings.Contains(host, "://") {
		return "http://" + host
	}
	return host
}

func (s *Store) isAnonymous() bool { return s.cfg.Anonymous || emulatorURL() != "" }

func (s *Store) endpoint() string {
	return cmp.Or(s.cfg.Endpoint, emulatorURL(), "https://storage.googleapis.com")
}

// connect returns a handle of the bucket, with the SDK's retries turned off.
func (s *Store) connect(ctx context.Context) (*storage.BucketHandle, error) {
	client := s.cfg.Client
	if client == nil {
		var err error
		client, err = s.newClient(context.WithoutCancel(ctx))
		if err != nil {
			return nil, blobkit.LoginError(err)
		}
	}
	bucket := client.Bucket(s.cfg.Bucket).Retryer(storage.WithPolicy(storage.RetryNever))
	if s.cfg.RequesterPays {
		bucket = bucket.UserProject(s.cfg.Project)
	}
	return bucket, nil
}

// newClient always tells the SDK how to log in, or the SDK would search for credentials by itself.
func (s *Store) newClient(ctx context.Context) (*storage.Client, error) {
	client := *s.httpClient
	client.Transport = headerRecorder{client.Transport}
	login := option.WithoutAuthentication()
	if !s.isAnonymous() {
		found, err := s.findCredentials()
		if err != nil {
			return nil, err
		}
		s.hasPrivateKey.Store(holdsPrivateKey(found))
		found.TokenProvider = classifyingProvider{found.TokenProvider, &s.login}
		login = option.WithAuthCredentials(found)
		if err := httptransport.AddAuthorizationMiddleware(&client, found); err != nil {
			return nil, err
		}
	}
	return storage.NewClient(ctx, login, option.WithHTTPClient(&client), option.WithEndpoint(s.endpoint()+"/storage/v1/"))
}

func (s *Store) findCredentials() (*auth.Credentials, error) {
	options := &credentials.DetectOptions{Scopes: []string{"https://www.googleapis.com/auth/cloud-platform"}, Client: s.httpClient}
	if s.cfg.CredentialsFile != "" {
		return credentials.NewCredentialsFromFile(credentials.ServiceAccount, s.cfg.CredentialsFile, options)
	}
	if s.cfg.CredentialsJSON != nil {
		return credentials.NewCredentialsFromJSON(credentials.ServiceAccount, s.cfg.CredentialsJSON, options)
	}
	return credentials.DetectDefault(options)
}

// A classifyingProvider classifies the errors of a token provider.
type classifyingProvider struct {
	provider auth.TokenProvider
	login    *blobkit.LoginTracker
}

func (p classifyingProvider) Token(ctx context.Context) (*auth.Token, error) {
	token, err := p.provider.Token(ctx)
	status := 0
	if refusal, ok := errors.AsType[*auth.Error](err); ok && refusal.Response != nil {
		status = refusal.Response.StatusCode
	}
	return token, p.login.Classify(ctx, err, status, true) // findCredentials has chosen this provider.
}
