package mysql

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"

	"github.com/go-sql-driver/mysql"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/errs"
)

// An sslMode is a value of MySQL's ssl-mode. The modes are in order of strictness.
type sslMode int

const (
	modeUnset sslMode = iota
	modeDisabled
	modePreferred
	modeRequired
	modeVerifyCA
	modeVerifyIdentity
)

// driverModes has the mode for each value of the driver's own parameter, tls.
var driverModes = map[string]sslMode{
	"": modeUnset, "false": modeDisabled, "preferred": modePreferred, "skip-verify": modeRequired, "true": modeVerifyIdentity,
}

// takeSSLParams removes from params the ssl-mode and ssl-ca of MySQL's own clients. The driver
// does not know them, so it would log in without TLS, and then send them to the server as variables.
func takeSSLParams(params map[string]string) (mode sslMode, caFile string, err error) {
	for name, value := range params {
		// Clients write ssl-mode, ssl_mode or sslMode.
		plainName := strings.NewReplacer("-", "", "_", "").Replace(strings.ToLower(name))
		switch {
		case plainName == "sslmode":
			names := []string{"DISABLED", "PREFERRED", "REQUIRED", "VERIFY_CA", "VERIFY_IDENTITY"}
			i := slices.Index(names, strings.ToUpper(value))
			if i < 0 {
				return 0, "", fmt.Errorf("the URL's %s must be one of %s", name, strings.Join(names, ", "))
			}
			mode = max(mode, modeDisabled+sslMode(i))
		case plainName == "sslca":
			caFile = value
		case strings.HasPrefix(plainName, "ssl"), strings.HasSuffix(plainName, "ssl"), strings.HasPrefix(plainName, "tls"):
			return 0, "", fmt.Errorf("the URL's parameter %s is not supported; choose TLS with ssl-mode and ssl-ca", name)
		default:
			continue
		}
		delete(params, name)
	}
	return mode, caFile, nil
}

// configureTLS applies the URL's ssl-mode and ssl-ca, and the caFile of the Config.
// If the URL also has the driver's parameter tls, the stricter of the two holds.
// With none of these, a connection over TCP is PREFERRED.
func configureTLS(config *mysql.Config, caFile string) error {
	urlMode, urlCAFile, err := takeSSLParams(config.Params)
	if err != nil {
		return err
	}
	isCAFromURL := caFile == ""
	if isCAFromURL {
		caFile = urlCAFile
	}
	if urlMode == modeUnset && caFile == "" {
		if config.TLSConfig != "" || config.Net == "unix" {
			return nil
		}
		urlMode = modePreferred
	}
	driverMode, known := driverModes[config.TLSConfig]
	if !known {
		return errors.New("the URL's tls names a registered configuration, which cannot be combined with ssl-mode or a CA file")
	}
	mode := cmp.Or(max(urlMode, driverMode), modeVerifyIdentity)
	switch {
	case mode == modeDisabled && caFile != "":
		return errors.New("the URL turns TLS off, so a CA file cannot be used")
	case mode == modeVerifyCA && caFile == "":
		return errs.Errorf("ssl-mode=VERIFY_CA needs %s, or ssl-ca in the URL", errs.Field("CAFile"))
	case caFile != "":
		mode = max(mode, modeVerifyCA)
	}
	roots, err := loadRoots(caFile)
	if err != nil && isCAFromURL {
		return fmt.Errorf("the URL's ssl-ca: %w", err)
	}
	if err != nil {
		return &couchflow.FieldError{Field: "CAFile", Err: err}
	}
	config.TLSConfig = ""
	config.TLS = newTLSConfig(mode, roots)
	config.AllowFallbackToPlaintext = mode == modePreferred
	return nil
}

// mayLeaveHostUnencrypted reports whether a connection could go to another machine in clear text.
func mayLeaveHostUnencrypted(config *mysql.Config) bool {
	requiresTLS := config.TLS != nil && !config.AllowFallbackToPlaintext
	if requiresTLS || config.Net == "unix" {
		return false
	}
	host, _, _ := net.SplitHostPort(config.Addr) // The driver has added the port.
	return !strings.EqualFold(host, "localhost") && !net.ParseIP(host).IsLoopback()
}

// loadRoots returns nil, which stands for the system's certificates, if there is no file.
func loadRoots(caFile string) (*x509.CertPool, error) {
	if caFile == "" {
		return nil, nil
	}
	pem, err := os.ReadFile(caFile)
	if err != nil {
		return nil, err
	}
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM(pem) {
		return nil, errors.New("the file holds no PEM certificate")
	}
	return roots, nil
}

func newTLSConfig(mode sslMode, roots *x509.CertPool) *tls.Config {
	switch mode {
	case modeDisabled:
		return nil
	case modePreferred, modeRequired:
		return &tls.Config{InsecureSkipVerify: true}
	case modeVerifyCA: // The standard verification cannot leave out the name.
		verify := func(state tls.ConnectionState) error { return verifyChain(state.PeerCertificates, roots) }
		return &tls.Config{InsecureSkipVerify: true, VerifyConnection: verify}
	}
	return &tls.Config{RootCAs: roots} // The driver fills in the host's name.
}

// verifyChain verifies a server's certificates, whatever names they are for.
func verifyChain(certificates []*x509.Certificate, roots *x509.CertPool) error {
	intermediates := x509.NewCertPool()
	for _, certificate := range certificates[1:] {
		intermediates.AddCert(certificate)
	}
	if _, err := certificates[0].Verify(x509.VerifyOptions{Roots: roots, Intermediates: intermediates}); err != nil {
		return &tls.CertificateVerificationError{UnverifiedCertificates: certificates, Err: err}
	}
	return nil
}
