package couchtest

import (
	"io"
	"net/http"
)

// A Fault is a kind of trouble that real deployments have. See [Server.Inject].
type Fault int

const (
	// NodeDown answers with the 412 that a CouchDB cluster gives while a node stops.
	NodeDown Fault = iota
	// Lockout answers with the 403 that CouchDB 3.4 gives after five wrong passwords.
	Lockout
	// ProxyNotFound answers with the plain-text 404 of a proxy that has no backend.
	ProxyNotFound
	// ProxyPage answers with a proxy's maintenance page, and the status 200.
	ProxyPage
	// ProxyRedirect answers with a redirect to a proxy's maintenance page.
	ProxyRedirect
	// ProxyDecompresses drops Accept-Encoding, so that CouchDB sends text attachments
	// decompressed, and they no longer match their digests.
	ProxyDecompresses
	// SlowQuery makes each request that waits for changes time out before its first
	// row, as Sync Gateway does during a slow backfill. A normal request succeeds.
	SlowQuery
	// BusyChannel leaves each request with request_plus unanswered, as Sync Gateway does
	// while there are constant writes to channels that the request does not read.
	BusyChannel
	// NotAdmin refuses _all_dbs, _dbs_info and _db_updates with the 401 that CouchDB gives
	// to an account that is not a server admin.
	NotAdmin

	faultCount
)

// Inject makes the server show a fault until end is called. It applies to new
// requests, except those for Sync Gateway's admin API. The methods of [DB] still work.
func (s *Server) Inject(fault Fault) (end func()) {
	s.faults[fault].Store(true)
	return func() { s.faults[fault].Store(false) }
}

func (s *Server) has(fault Fault) bool { return s.faults[fault].Load() }

// withFaults answers in place of next while a fault that replaces the reply is on.
func (s *Server) withFaults(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if s.has(ProxyDecompresses) {
			r.Header.Del("Accept-Encoding")
		}
		switch {
		case s.has(ProxyNotFound):
			http.NotFound(w, r)
		case s.has(ProxyPage):
			w.Header().Set("Content-Type", "text/html")
			_, _ = io.WriteString(w, "<html><body>Back soon</body></html>")
		case s.has(ProxyRedirect):
			http.Redirect(w, r, "/maintenance.html", http.StatusFound)
		case s.has(NodeDown):
			s.newCall(w, r).replyError(&apiError{http.StatusPreconditionFailed, "nodedown", "progress not possible"})
		case s.has(Lockout):
			s.newCall(w, r).replyError(&apiError{http.StatusForbidden, "forbidden", "Account is temporarily locked due to multiple authentication failures"})
		default:
			next.ServeHTTP(w, r)
		}
	})
}
