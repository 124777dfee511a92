// Package dashboard is the web page of package jobs. It is embedded in the program
// that imports it, loads nothing from elsewhere, and works through the control API
// alone, under any prefix.
package dashboard

import (
	"embed"
	"net/http"
	"path"
	"strings"
)

//go:embed ui
var files embed.FS

// policy lets the page run its own files and nothing else, and make no markup of text.
const policy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
	"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"

// New returns the value for the Dashboard of a jobs.HandlerConfig.
func New() http.Handler { return http.HandlerFunc(serve) }

func serve(w http.ResponseWriter, r *http.Request) {
	name := strings.TrimPrefix(r.URL.Path, "/")
	if name == "" {
		name = "ui/index.html"
	}
	// The system's own table of types may call a script text, which browsers then refuse.
	kind := map[string]string{".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}[path.Ext(name)]
	switch content, err := files.ReadFile(name); {
	case err != nil:
		http.NotFound(w, r)
	case r.Method != http.MethodGet && r.Method != http.MethodHead:
		w.Header().Set("Allow", "GET, HEAD")
		http.Error(w, "the dashboard's files can only be read", http.StatusMethodNotAllowed)
	default:
		w.Header().Set("Content-Type", kind+"; charset=utf-8")
		w.Header().Set("Content-Security-Policy", policy)
		w.Header().Set("Referrer-Policy", "same-origin")
		_, _ = w.Write(content) // A caller that has gone cannot be told.
	}
}
