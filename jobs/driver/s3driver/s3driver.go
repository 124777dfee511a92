// Package s3driver makes S3 reachable from config.
package s3driver

import (
	"errors"
	"strings"

	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/blob/s3blob"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/internal/blocks"
)

// New returns the driver of s3, an output mode and a destination of attachments.
func New() driver.Driver {
	return driver.Driver{Name: "s3", Store: func() driver.Store { return &settings{} }, Addresses: addresses()}
}

type settings struct {
	Bucket          string            `json:"bucket" is:"required"`
	Region          string            `json:"region" is:"main" doc:"By default the environment's, or else us-east-1."`
	Endpoint        string            `json:"endpoint_url" is:"main,address" doc:"The address of a compatible store, such as MinIO."`
	VirtualHost     bool              `json:"virtual_host" is:"address" doc:"Put the bucket in the endpoint's host name, and not in its path."`
	AccessKeyID     string            `json:"access_key_id" is:"main" doc:"Without it, the SDK's default chain finds credentials."`
	SecretAccessKey string            `json:"secret_access_key" is:"main,secret"`
	SessionToken    string            `json:"session_token" is:"secret" doc:"For temporary credentials."`
	StorageClass    string            `json:"storage_class" doc:"Such as STANDARD_IA."`
	Encryption      string            `json:"server_side_encryption" doc:"AES256, aws:kms or aws:kms:dsse."`
	KMSKeyID        string            `json:"kms_key_id" doc:"The key for aws:kms."`
	Metadata        map[string]string `json:"metadata" doc:"Given to every object."`
	blocks.TLS
}

func (s *settings) Open(env driver.Env) (blob.Store, error) {
	tlsConfig, err := s.TLSConfig()
	if strings.TrimSpace(s.AccessKeyID) == "" { // The store trims it too.
		err = errors.Join(err, blocks.CheckMachineIdentity(env, s.Endpoint != "" || s.TLS != blocks.TLS{},
			"%s and %s", errs.Field("AccessKeyID"), errs.Field("SecretAccessKey")))
	}
	store, storeErr := s3blob.New(s3blob.Config{
		Bucket: s.Bucket, Region: s.Region, Endpoint: s.Endpoint, VirtualHost: s.VirtualHost, TLS: tlsConfig,
		AccessKeyID: s.AccessKeyID, SecretAccessKey: s.SecretAccessKey, SessionToken: s.SessionToken,
		StorageClass: s.StorageClass, Encryption: s.Encryption, KMSKeyID: s.KMSKeyID, Metadata: s.Metadata,
	})
	return store, errors.Join(storeErr, err)
}
