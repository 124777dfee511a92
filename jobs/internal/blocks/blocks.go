// Package blocks holds the keys that several blocks of a config have in common.
package blocks

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/jobs/driver"
)

// TLS holds the keys for the certificates to trust and the client's own certificate.
type TLS struct {
	AcceptSelfSigned bool   `json:"accept_self_signed_certs" is:"address" doc:"Trust any certificate. Prefer ca_file."`
	CAFile           string `json:"ca_file" is:"file,address" doc:"The PEM certificates to trust, in place of the system's."`
	CertFile         string `json:"cert_file" is:"file" doc:"A client certificate, in PEM."`
	KeyFile          string `json:"key_file" is:"file" doc:"The client certificate's private key, in PEM."`
}

// TLSConfig returns the TLS configuration, or nil if no key is set.
func (t TLS) TLSConfig() (*tls.Config, error) {
	if t == (TLS{}) {
		return nil, nil
	}
	config := &tls.Config{InsecureSkipVerify: t.AcceptSelfSigned}
	var v driverutil.Validator
	if t.CAFile != "" {
		roots, err := loadCertificates(t.CAFile)
		config.RootCAs = roots
		v.Add("CAFile", err)
		v.Refuse(t.AcceptSelfSigned, "CAFile", "it would not be checked with %s", errs.Field("AcceptSelfSigned"))
	}
	v.Refuse((t.CertFile == "") != (t.KeyFile == ""), "CertFile", "%s and %s go together", errs.Field("CertFile"), errs.Field("KeyFile"))
	if t.CertFile != "" && t.KeyFile != "" {
		pair, err := tls.LoadX509KeyPair(t.CertFile, t.KeyFile)
		config.Certificates = []tls.Certificate{pair}
		v.Add("CertFile", err)
	}
	return config, v.Err("tls")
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

// SplitList also splits the items of a list at commas and spaces, so that one
// environment variable can hold the whole list.
func SplitList(items []string) []string {
	return slices.Collect(strings.FieldsFuncSeq(strings.Join(items, ","), func(r rune) bool { return r == ',' || r == ' ' }))
}

// CheckMachineIdentity returns an error if a cloud driver may not log in with the process's
// own credentials. The error asks for the given fields, which hold other credentials.
// The format lists them, as in "%s or %s".
func CheckMachineIdentity(env driver.Env, hasOwnAddress bool, format string, fields ...any) error {
	var reason string
	switch {
	case !env.MachineIdentity:
		reason = "a job made through the API may not log in as this process, unless api.machine_identity allows it"
	case env.Untrusted && hasOwnAddress:
		reason = "this process's own credentials are not sent to an address given through the API"
	default:
		return nil
	}
	return driverutil.FieldErrorf(fmt.Sprint(fields[0]), "set "+format+": "+reason, fields...)
}

// IgnoreIn returns an Ignore function for the keys of a nested block.
func IgnoreIn(env driver.Env, block string) func(reason string, keys ...string) {
	return func(reason string, keys ...string) {
		for _, key := range keys {
			env.Ignore(reason, block+"."+key)
		}
	}
}
