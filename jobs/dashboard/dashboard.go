// Package dashboard is the web interface of package jobs. Its files are embedded in the
// program that imports it. The page loads nothing from other sites, uses only the
// control API, and works under any path prefix.
package dashboard

import (
	"embed"
	"net/http"
	"path"
	"strings"
)

//go:embed ui
var files embed.FS

// contentSecurityPolicy lets the page load only its own files, and forbids turning text into markup.
const contentSecurityPolicy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
	"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"

// contentTypes is used instead of the system's MIME table, which may list scripts as
// plain text. Browsers refuse to run such a script.
var contentTypes = map[string]string{".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}

// New returns a handler that serves the dashboard's files. Use it as the Dashboard
// field of a jobs.HandlerConfig.
func New() http.Handler { return http.HandlerFunc(serve) }

func serve(w http.ResponseWriter, r *http.Request) {
	name := strings.TrimPrefix(r.URL.Path, "/")
	if name == "" {
		name = "ui/index.html"
	}
	content, err := files.ReadFile(name)
	switch {
	case err != nil:
		http.NotFound(w, r)
	case r.Method != http.MethodGet && r.Method != http.MethodHead:
		w.Header().Set("Allow", "GET, HEAD")
		http.Error(w, "the dashboard's files can only be read", http.StatusMethodNotAllowed)
	default:
		w.Header().Set("Content-Type", contentTypes[path.Ext(name)]+"; charset=utf-8")
		w.Header().Set("Content-Security-Policy", contentSecurityPolicy)
		w.Header().Set("Referrer-Policy", "same-origin")
		_, _ = w.Write(content) // An error means that the client has disconnected.
	}
}
