// Package blocks holds the keys that several blocks of a config have in common.
package blocks

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/http"
	"os"

	"github.com/couchflow/couchflow/jobs/driver"
)

// TLS says whom to trust, and how to identify ourselves.
type TLS struct {
	AcceptSelfSigned bool   `json:"accept_self_signed_certs" is:"address" doc:"Trust any certificate. Prefer ca_file."`
	CAFile           string `json:"ca_file" is:"file,address" doc:"The PEM certificates to trust, in place of the system's."`
	CertFile         string `json:"cert_file" is:"file" doc:"A client certificate, in PEM."`
	KeyFile          string `json:"key_file" is:"file" doc:"Its key."`
}

// Config returns nil if no key is set.
func (t TLS) Config() (*tls.Config, error) {
	if t == (TLS{}) {
		return nil, nil
	}
	config := &tls.Config{InsecureSkipVerify: t.AcceptSelfSigned}
	var mistakes []error
	if t.CAFile != "" {
		roots, err := loadCertificates(t.CAFile)
		if err != nil {
			mistakes = append(mistakes, fmt.Errorf("CAFile: %w", err))
		}
		config.RootCAs = roots
		if t.AcceptSelfSigned {
			mistakes = append(mistakes, errors.New("CAFile would not be checked with AcceptSelfSigned"))
		}
	}
	if (t.CertFile == "") != (t.KeyFile == "") {
		mistakes = append(mistakes, errors.New("CertFile and KeyFile go together"))
	} else if t.CertFile != "" {
		pair, err := tls.LoadX509KeyPair(t.CertFile, t.KeyFile)
		if config.Certificates = []tls.Certificate{pair}; err != nil {
			mistakes = append(mistakes, fmt.Errorf("CertFile: %w", err))
		}
	}
	return config, errors.Join(mistakes...)
}

// loadCertificates returns the certificates in a PEM file.
func loadCertificates(path string) (*x509.CertPool, error) {
	pem, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	pool := x509.NewCertPool()
	if !pool.AppendCertsFromPEM(pem) {
		return nil, errors.New("the file holds no PEM certificate")
	}
	return pool, nil
}

// Header turns the headers of a block into HTTP's.
func Header(values map[string]string) http.Header {
	header := http.Header{}
	for name, value := range values {
		header.Set(name, value)
	}
	return header
}

// CheckIdentity refuses a cloud driver the process's own credentials, unless it may
// use them there. keys are those that would give it others.
func CheckIdentity(env driver.Env, hasOwnAddress bool, keys string) error {
	switch {
	case !env.MachineIdentity:
		return fmt.Errorf("set %s: a job made through the API may not log in as this process, unless that allows it with api.machine_identity", keys)
	case env.Untrusted && hasOwnAddress:
		return fmt.Errorf("set %s: this process's own credentials are not sent to an address given through the API", keys)
	}
	return nil
}
