package jobs

import (
	"net/http"
	"strings"
	"time"
)

// SetMaxStall changes how long an operation may keep failing without progress. The manager must not be running.
func SetMaxStall(m *Manager, limit time.Duration) { m.builder.maxStall = limit }

// Routes returns the routes of a handler, as "METHOD /path".
func Routes(h http.Handler) (routes []string) {
	for pattern, methods := range h.(*handler).methods {
		for _, method := range methods {
			routes = append(routes, method+" "+strings.TrimSuffix(pattern, "{$}"))
		}
	}
	return routes
}
