package jobs

import (
	"crypto/sha256"
	"crypto/subtle"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
)

// admit returns nil if the caller may use the API.
func (h *handler) admit(w http.ResponseWriter, r *http.Request) error {
	// The check lets other sites read. Posing as a POST refuses that too, except for a link to the dashboard.
	unsafe := *r
	if r.URL.Path != "/" {
		unsafe.Method = http.MethodPost
	}
	switch {
	case new(http.CrossOriginProtection).Check(&unsafe) != nil:
		return refuse(codeForbidden, "requests from the pages of other sites are refused")
	case h.cfg.Token != "" && hasToken(r, h.cfg.Token), h.cfg.Authorize != nil && h.cfg.Authorize(r) == nil:
		return nil
	case h.cfg.Token != "":
		w.Header().Set("WWW-Authenticate", "Bearer")
		return refuse(codeUnauthorized, "send the API's token as Authorization: Bearer TOKEN")
	case h.cfg.Authorize != nil:
		return refuse(codeUnauthorized, "the request is not authorized")
	case !isLocal(r):
		return refuse(codeForbidden, "without a token, the API serves only this machine, as localhost and without a proxy")
	}
	return nil
}

func hasToken(r *http.Request, token string) bool {
	scheme, sent, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	got := sha256.Sum256([]byte(strings.TrimSpace(sent)))
	want := sha256.Sum256([]byte(token))
	return strings.EqualFold(scheme, "Bearer") && subtle.ConstantTimeCompare(got[:], want[:]) == 1
}

// isLocal looks at the Host too, since any site can point a name of its own at this
// machine, and at the headers of a proxy, which may be on this machine while its caller is not.
func isLocal(r *http.Request) bool {
	proxyHeaders := []string{"Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Real-Ip", "Via"}
	isProxied := slices.ContainsFunc(proxyHeaders, func(name string) bool { return r.Header[name] != nil })
	return !isProxied && isLoopback(hostOf(r.RemoteAddr)) && (isLoopback(hostOf(r.Host)) || strings.EqualFold(hostOf(r.Host), "localhost"))
}

func hostOf(address string) string {
	if host, _, err := net.SplitHostPort(address); err == nil {
		return host
	}
	return strings.Trim(address, "[]")
}

func isLoopback(host string) bool {
	ip, err := netip.ParseAddr(host)
	return err == nil && ip.IsLoopback()
}
