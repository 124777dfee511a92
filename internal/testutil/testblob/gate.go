package testblob

import (
	"io"
	"net/http"
	"sync/atomic"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

// The faults that are not plain statuses.
const (
	// cut ends the connection before the server sees the request.
	cut = iota + 1
	// lostReply ends the connection after the server has carried the request out.
	lostReply
	// busyForASecond and busyForAnHour answer 503 with that Retry-After.
	busyForASecond
	busyForAnHour
)

// A faultFunc is given a request and its number, from 1. It returns a status, a
// fault, or 0 to let the request pass.
type faultFunc func(number int64, r *http.Request) int

// A Gate injects faults into the requests on their way to a server.
type Gate struct {
	fault    atomic.Pointer[faultFunc]
	requests atomic.Int64
}

func (g *Gate) set(fault faultFunc) {
	g.requests.Store(0)
	g.fault.Store(&fault)
}

// failRequest fails only the request with the given number.
func (g *Gate) failRequest(failing int64, fault int) {
	g.set(func(number int64, _ *http.Request) int {
		if number == failing {
			return fault
		}
		return 0
	})
}

// cutOff answers every request as a proxy without its backend does, until restore is called.
func (g *Gate) cutOff() (restore func()) {
	g.set(func(int64, *http.Request) int { return http.StatusBadGateway })
	return func() { g.fault.Store(nil) }
}

// Serve is for testenv.Proxy.
func (g *Gate) Serve(w http.ResponseWriter, r *http.Request, server http.Handler) {
	fault := 0
	if choose := g.fault.Load(); choose != nil {
		fault = (*choose)(g.requests.Add(1), r)
	}
	switch fault {
	case 0:
		server.ServeHTTP(w, r)
	case lostReply:
		testenv.Answer(server, r)
		panic(http.ErrAbortHandler)
	case cut:
		panic(http.ErrAbortHandler)
	case busyForASecond:
		w.Header().Set("Retry-After", "1")
		refuse(w, r, http.StatusServiceUnavailable)
	case busyForAnHour:
		w.Header().Set("Retry-After", "3600")
		refuse(w, r, http.StatusServiceUnavailable)
	default:
		refuse(w, r, fault)
	}
}

func refuse(w http.ResponseWriter, r *http.Request, status int) {
	_, _ = io.Copy(io.Discard, r.Body)
	w.WriteHeader(status)
}
