// Package blocks holds the keys that several blocks of a config have in common.
package blocks

import (
	"cmp"
	"context"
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
		pem, err := os.ReadFile(t.CAFile)
		if config.RootCAs = x509.NewCertPool(); err != nil || !config.RootCAs.AppendCertsFromPEM(pem) {
			mistakes = append(mistakes, fmt.Errorf("CAFile: %w", cmp.Or(err, errors.New("the file holds no PEM certificate"))))
		}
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

// Auth is a login at an HTTP server.
type Auth struct {
	Method        string `json:"method" as:"Session" enum:"none,basic,session,bearer" is:"main" doc:"By default it follows from the other keys."`
	Username      string `json:"username" alias:"user" is:"main" doc:"For basic and session."`
	Password      string `json:"password" is:"main,secret" doc:"For basic and session."`
	SessionCookie string `json:"session_cookie" is:"secret" doc:"The cookie of a login made elsewhere."`
	BearerToken   string `json:"bearer_token" as:"Token" is:"main,secret" doc:"For bearer."`
}

// Resolve returns a with its method, and without what that has no use for, which it
// passes to ignore. Its error is for a method that lacks its credentials.
func (a Auth) Resolve(ignore func(reason string, keys ...string)) (Auth, error) {
	switch {
	case a.Method != "":
	case a.BearerToken != "":
		a.Method = "bearer"
	case a.SessionCookie != "":
		a.Method = "session"
	default:
		return a, nil
	}
	reason, used := "the method of logging in is "+a.Method, Auth{Method: a.Method}
	if a.Method == "basic" || a.Method == "session" {
		used.Username, used.Password = a.Username, a.Password
	} else {
		ignore(reason, "username", "user", "password")
	}
	if a.Method == "session" {
		used.SessionCookie = a.SessionCookie
	} else {
		ignore(reason, "session_cookie")
	}
	if a.Method != "bearer" {
		ignore(reason, "bearer_token")
	} else if used.BearerToken = a.BearerToken; a.BearerToken == "" {
		return used, errors.New("Token is required for the method bearer")
	}
	return used, nil
}

// Token returns nil if there is none.
func (a Auth) Token() func(context.Context) (string, error) {
	if a.BearerToken == "" {
		return nil
	}
	return func(context.Context) (string, error) { return a.BearerToken, nil }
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
