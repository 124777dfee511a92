package jobs

import (
	"context"
	"net/http"
	"strings"
	"time"
)

// Routes returns those of a handler, as "METHOD /path".
func Routes(h http.Handler) (routes []string) {
	for pattern, methods := range h.(*handler).methods {
		for _, method := range methods {
			routes = append(routes, method+" "+strings.TrimSuffix(pattern, "{$}"))
		}
	}
	return routes
}

// StayLate lets a replica stay some times before its next beat, as if the last were long ago.
func (m *Manager) StayLate(ctx context.Context, times int) (hasDroppedOut bool) {
	m.replica.beating.Lock()
	defer m.replica.beating.Unlock()
	m.stay(ctx)
	m.update(func() { m.replica.heardAt = time.Time{} })
	for range times {
		m.stay(ctx)
	}
	m.update(func() { hasDroppedOut, m.replica.heardAt = m.replica.hasDroppedOut, time.Now() })
	return hasDroppedOut
}
