package testenv

import (
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testserver"
)

// Nginx starts a real nginx in front of the servers at the given addresses, or skips
// the test. The directives name them as http://backend. It returns the first address
// with the proxy as its host.
func Nginx(t testing.TB, directives string, addresses ...string) string {
	t.Helper()
	kind := testserver.Nginx(directives)
	if !kind.Installed() {
		t.Skip("needs nginx: run make test, which installs it")
	}
	var hosts []string
	for _, address := range addresses {
		hosts = append(hosts, parseURL(t, address).Host)
	}
	proxy, err := testserver.Start(t.Context(), kind, strings.Join(hosts, " "))
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, proxy.Close()) })

	proxied := parseURL(t, addresses[0])
	proxied.Host = parseURL(t, proxy.URL).Host
	return proxied.String()
}

// NginxSetups are ways in which people configure nginx in front of a database, by name.
// Each passes WebSockets on, and buffers replies, as nginx does by default.
func NginxSetups() map[string]string {
	const (
		common   = `proxy_http_version 1.1; proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection $http_connection; `
		pass     = common + `proxy_pass http://backend; `
		compress = `gzip on; gzip_types *; gzip_proxied any; gzip_min_length 0; `
		blank    = `proxy_set_header Accept-Encoding ""; `
	)
	return map[string]string{
		"buffers":                     pass,
		"compresses":                  pass + compress,
		"blanks Accept-Encoding":      pass + blank,
		"decompresses and compresses": pass + blank + compress,
		"asks for gzip and unpacks":   pass + `proxy_set_header Accept-Encoding gzip; gunzip on; `,
		// With a path in proxy_pass, nginx decodes the request's path and resolves its dots.
		"decodes paths": common + `proxy_pass http://backend/; `,
	}
}

func parseURL(t testing.TB, address string) *url.URL {
	t.Helper()
	u, err := url.Parse(address)
	require.NoError(t, err)
	return u
}
