package couch

import (
	"fmt"
	"sync"
	"time"

	"github.com/couchflow/couchflow"
)

// The longest wait is above the five minutes for which CouchDB locks an account out.
const (
	firstLockoutWait   = 5 * time.Second
	longestLockoutWait = 6 * time.Minute
)

// A lockout keeps all of a client's requests back while the server has locked its account
// out. The wait doubles with each refusal, so it outlasts even a lockout that every
// request starts again.
type lockout struct {
	mu      sync.Mutex
	refusal error
	wait    time.Duration // zero unless the last answer was a refusal
	until   time.Time
}

// begin notes the server's refusal, and returns the error for it.
func (l *lockout) begin(refusal error) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !time.Now().Before(l.until) { // Otherwise the request was already on its way.
		l.refusal = refusal
		l.wait = min(max(2*l.wait, firstLockoutWait), longestLockoutWait)
		l.until = time.Now().Add(l.wait)
	}
	return l.errorLocked()
}

// check returns an error if no request may be made yet.
func (l *lockout) check() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if time.Now().Before(l.until) {
		return l.errorLocked()
	}
	return nil
}

// end notes that the server has accepted a request.
func (l *lockout) end() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.wait = 0
}

func (l *lockout) errorLocked() error {
	err := fmt.Errorf("%w; a client at this address has used a wrong password for the account, and the lockout will pass", l.refusal)
	return couchflow.RetryAfter(err, time.Until(l.until))
}
