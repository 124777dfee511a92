// Package azuredriver makes Azure Blob Storage reachable from config.
package azuredriver

import (
	"errors"
	"os"

	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/blob/azureblob"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/internal/blocks"
)

// New returns the driver of azure, an output mode and a destination of attachments.
func New() driver.Driver {
	return driver.Driver{Name: "azure", Store: func() driver.Store { return &settings{} }, Addresses: addresses()}
}

type settings struct {
	Container        string            `json:"container" is:"required"`
	AccountName      string            `json:"account_name" is:"main,address" doc:"In a file, by default AZURE_STORAGE_ACCOUNT, or the account in AZURE_STORAGE_CONNECTION_STRING."`
	AccountURL       string            `json:"account_url" is:"address" doc:"By default https://NAME.blob.core.windows.net."`
	ConnectionString string            `json:"connection_string" is:"main,secret" doc:"The first choice of login. Without this, account_key or sas_token, DefaultAzureCredential is used."`
	AccountKey       string            `json:"account_key" is:"main,secret" doc:"The second choice of login."`
	SASToken         string            `json:"sas_token" is:"secret" doc:"The third choice of login."`
	AccessTier       string            `json:"access_tier" doc:"Hot, Cool, Cold or Archive."`
	EncryptionScope  string            `json:"encryption_scope" doc:"The key to encrypt with, in place of the container's."`
	Metadata         map[string]string `json:"metadata" doc:"Given to every blob."`
	blocks.TLS
}

// withEnvironment returns the settings with the account that the environment names, if they name none.
func (s settings) withEnvironment() settings {
	if s.AccountName == "" && s.AccountURL == "" && s.ConnectionString == "" {
		s.AccountName = os.Getenv("AZURE_STORAGE_ACCOUNT")
		if s.AccountKey == "" && s.SASToken == "" {
			s.ConnectionString = os.Getenv("AZURE_STORAGE_CONNECTION_STRING")
		}
	}
	return s
}

func (s settings) Open(env driver.Env) (blob.Store, error) {
	if !env.Untrusted {
		s = s.withEnvironment()
	}
	tlsConfig, err := s.TLSConfig()
	switch {
	case s.ConnectionString != "":
		env.Ignore("connection_string comes first", "account_name", "account_url", "account_key", "sas_token")
	case s.AccountKey != "":
		env.Ignore("account_key comes first", "sas_token")
	case s.SASToken == "":
		err = errors.Join(err, blocks.CheckMachineIdentity(env, s.AccountURL != "" || s.TLS != blocks.TLS{},
			"%s, %s or %s", errs.Field("ConnectionString"), errs.Field("AccountKey"), errs.Field("SASToken")))
	}
	store, storeErr := azureblob.New(azureblob.Config{
		Container: s.Container, AccountName: s.AccountName, AccountURL: s.AccountURL, TLS: tlsConfig,
		ConnectionString: s.ConnectionString, AccountKey: s.AccountKey, SASToken: s.SASToken,
		AccessTier: s.AccessTier, EncryptionScope: s.EncryptionScope, Metadata: s.Metadata,
	})
	return store, errors.Join(storeErr, err)
}
