// Package gcsdriver makes Google Cloud Storage reachable from config.
package gcsdriver

import (
	"errors"

	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/blob/gcsblob"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/internal/blocks"
)

// New returns the driver of gcs, an output mode and a destination of attachments.
func New() driver.Driver {
	return driver.Driver{Name: "gcs", Store: func() driver.Store { return &settings{} }, Addresses: addresses()}
}

type settings struct {
	Bucket          string            `json:"bucket" is:"required"`
	Endpoint        string            `json:"endpoint_url" is:"address" doc:"A private address, or an emulator's."`
	CredentialsFile string            `json:"credentials_json" is:"main,file" doc:"The file of a service account's key. Without a key, Application Default Credentials are used."`
	CredentialsJSON string            `json:"service_account_key" is:"secret" doc:"The content of such a file, as a string."`
	Anonymous       bool              `json:"anonymous" doc:"Send no credentials, as to an emulator."`
	Project         string            `json:"project" doc:"The project to bill, with requester_pays."`
	RequesterPays   bool              `json:"requester_pays"`
	StorageClass    string            `json:"storage_class" doc:"Such as NEARLINE."`
	KMSKeyName      string            `json:"kms_key_name" doc:"The key to encrypt with, in place of the bucket's."`
	Metadata        map[string]string `json:"metadata" doc:"Given to every object."`
	blocks.TLS
}

func (s *settings) Open(env driver.Env) (blob.Store, error) {
	tlsConfig, err := s.TLSConfig()
	if s.CredentialsFile+s.CredentialsJSON == "" && !s.Anonymous {
		err = errors.Join(err, blocks.CheckMachineIdentity(env, s.Endpoint != "" || s.TLS != blocks.TLS{}, "%s", errs.Field("CredentialsJSON")))
	}
	if !s.RequesterPays {
		env.Ignore("GCS needs a project only with requester_pays", "project")
	}
	cfg := gcsblob.Config{
		Bucket: s.Bucket, Endpoint: s.Endpoint, TLS: tlsConfig, CredentialsFile: s.CredentialsFile, Anonymous: s.Anonymous,
		Project: s.Project, RequesterPays: s.RequesterPays, StorageClass: s.StorageClass, KMSKeyName: s.KMSKeyName, Metadata: s.Metadata,
	}
	if s.CredentialsJSON != "" {
		cfg.CredentialsJSON = []byte(s.CredentialsJSON)
	}
	store, storeErr := gcsblob.New(cfg)
	return store, errors.Join(storeErr, err)
}
