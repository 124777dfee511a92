package jobs

import (
	"net/http"
	"strings"
)

// Routes returns the routes of a handler, as "METHOD /path".
func Routes(h http.Handler) (routes []string) {
	for pattern, methods := range h.(*handler).methods {
		for _, method := range methods {
			routes = append(routes, method+" "+strings.TrimSuffix(pattern, "{$}"))
		}
	}
	return routes
}
