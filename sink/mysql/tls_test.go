package mysql_test

import (
	"bytes"
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"log/slog"
	"net"
	"net/url"
	"strings"
	"testing"
	"time"

	driver "github.com/go-sql-driver/mysql"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testserver"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/sink/mysql"
)

// addCertificate gives the server the files of a self-signed certificate for 127.0.0.1.
func addCertificate(t *testing.T, server *testserver.Server, name string) (certFile, keyFile string) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	require.NoError(t, err)
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: name}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(time.Hour), IsCA: true, BasicConstraintsValid: true,
	}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	require.NoError(t, err)
	keyBytes, err := x509.MarshalPKCS8PrivateKey(key)
	require.NoError(t, err)
	certFile, err = server.AddFile(name+".pem", pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate}))
	require.NoError(t, err)
	keyFile, err = server.AddFile(name+".key", pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyBytes}))
	require.NoError(t, err)
	return certFile, keyFile
}

func TestSSLModes(t *testing.T) {
	testenv.FullOnly(t)
	server := testenv.Private(t, testserver.MySQL)
	address := testsql.EmptyDatabase(t, server.URL)
	admin := testsql.OpenMySQL(t, address, nil)
	ca, key := addCertificate(t, server, "ours")
	otherCA, _ := addCertificate(t, server, "other")
	testsql.Exec(t, admin, "SET GLOBAL ssl_ca = '"+ca+"', GLOBAL ssl_cert = '"+ca+"', GLOBAL ssl_key = '"+key+"'", "ALTER INSTANCE RELOAD TLS")
	otherName := strings.Replace(address, "127.0.0.1", "localhost", 1)
	u, err := url.Parse(address)
	require.NoError(t, err)

	// connect returns "encrypted", "clear", or the error, and the log.
	connect := func(cfg mysql.Config) (outcome, log string) {
		sink := newSink(t, cfg)
		var logs bytes.Buffer
		ctx := couchflow.ContextWithEnv(t.Context(), couchflow.Env{Logger: slog.New(slog.NewTextHandler(&logs, nil))})
		if err := sink.Check(ctx); err != nil {
			require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err), err)
			return err.Error(), logs.String()
		}
		if testsql.Table(t, sink.DB(), "SHOW SESSION STATUS LIKE 'Ssl_cipher'")[0] == "Ssl_cipher|" {
			return "clear", logs.String()
		}
		return "encrypted", logs.String()
	}
	const untrusted, misnamed = "unknown authority", "localhost"
	for _, tt := range []struct{ url, caFile, want string }{
		{address, "", "encrypted"},
		{"root@tcp(" + u.Host + ")" + u.Path, "", "encrypted"},
		{address + "?tls=false", "", "clear"},
		{address + "?ssl-mode=DISABLED", "", "clear"},
		{address + "?ssl-mode=PREFERRED", "", "encrypted"},
		{address + "?ssl-mode=REQUIRED", "", "encrypted"},
		{address + "?sslMode=required", "", "encrypted"},
		{"root@tcp(" + u.Host + ")" + u.Path + "?ssl-mode=REQUIRED", "", "encrypted"},
		{address + "?ssl-mode=REQUIRED&tls=false", "", "encrypted"},
		{address + "?ssl-mode=REQUIRED&tls=true", "", untrusted},
		{address + "?ssl-mode=REQUIRED", otherCA, untrusted},
		{otherName + "?ssl-mode=VERIFY_CA", ca, "encrypted"},
		{otherName + "?ssl-mode=VERIFY_CA&ssl-ca=" + url.QueryEscape(ca), "", "encrypted"},
		{address + "?ssl-mode=VERIFY_CA", otherCA, untrusted},
		{address + "?ssl-mode=VERIFY_IDENTITY", ca, "encrypted"},
		{address + "?ssl-mode=VERIFY_IDENTITY", "", untrusted},
		{otherName + "?ssl-mode=VERIFY_IDENTITY", ca, misnamed},
		{address, ca, "encrypted"},
		{otherName, ca, misnamed},
	} {
		outcome, log := connect(mysql.Config{URL: tt.url, CAFile: tt.caFile})
		require.Contains(t, outcome, tt.want, tt)
		require.Empty(t, log, tt)
	}

	// Without a certificate that it can load, the server offers no TLS.
	testsql.Exec(t, admin, "SET GLOBAL ssl_cert = 'missing.pem'", "ALTER INSTANCE RELOAD TLS NO ROLLBACK ON ERROR")
	outcome, log := connect(mysql.Config{URL: address + "?ssl-mode=PREFERRED"})
	require.Equal(t, "clear", outcome)
	require.Empty(t, log, "the host is loopback")

	// The driver reaches the same server on loopback under the name of another host.
	driver.RegisterDialContext("tcp6", func(ctx context.Context, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "tcp", u.Host)
	})
	defer driver.DeregisterDialContext("tcp6")
	for _, query := range []string{"", "?ssl-mode=DISABLED"} {
		outcome, log = connect(mysql.Config{URL: "root@tcp6(db.invalid:3306)" + u.Path + query})
		require.Equal(t, "clear", outcome)
		require.Contains(t, log, "not encrypted")
	}
	outcome, _ = connect(mysql.Config{URL: address + "?ssl-mode=REQUIRED&allowFallbackToPlaintext=true"})
	require.Contains(t, outcome, "server does not support TLS")
}

func TestTLSSettingsThatCannotBeHonouredAreRefused(t *testing.T) {
	const address = "mysql://u@127.0.0.1:1/db"
	for want, cfg := range map[string]mysql.Config{
		"must be one of DISABLED, PREFERRED": {URL: address + "?ssl-mode=yes"},
		"useSSL is not supported":            {URL: address + "?useSSL=true"},
		"ssl-cert is not supported":          {URL: address + "?ssl-cert=client.pem"},
		"VERIFY_CA needs CAFile":             {URL: address + "?ssl-mode=VERIFY_CA"},
		"turns TLS off":                      {URL: address + "?ssl-mode=DISABLED", CAFile: "ca.pem"},
		"no such file":                       {URL: address, CAFile: "missing.pem"},
		"holds no PEM certificate":           {URL: address, CAFile: "tls_test.go"},
		"CAFile: goes with URL":              {DB: testsql.OpenMySQL(t, address, nil), CAFile: "ca.pem"},
	} {
		_, err := mysql.New(cfg)
		require.ErrorContains(t, err, want)
	}
}
