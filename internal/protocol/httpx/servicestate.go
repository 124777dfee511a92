package httpx

import (
	"sync"
	"time"
)

const (
	// maxWait is how long deletes get 404, with no sign of the service, before the 404 is trusted.
	// maxWaitAtStart takes its place until the first sign. docs/sinks.md states both.
	maxWait        = 10 * time.Minute
	maxWaitAtStart = time.Minute
	// The delay between the attempts of a waiting delete grows from minDelay to maxDelay.
	minDelay = 250 * time.Millisecond
	maxDelay = 15 * time.Second
	// maxPause is the longest gap between the 404s of one wait. A job that was stopped or
	// idle for longer starts a new wait.
	maxPause = 4 * maxDelay
)

// serviceState is what the replies of one service have shown so far.
type serviceState struct {
	mu sync.Mutex
	// Requests are numbered from 1 as they start, since only a request that starts after a 404
	// has arrived can show that the service was up later.
	lastNumber uint64
	// lastUpNumber is the number of the latest request that showed the service to be up.
	lastUpNumber uint64
	// notFoundAfter has, for each waiting delete, the lastNumber when its first 404 arrived.
	notFoundAfter map[string]uint64

	hasAccepted bool   // a write or a delete has succeeded
	lastStored  string // the name of a resource that should exist

	// All deletes share one wait, or a long run of them would wait again and again.
	// waitBegan is zero while there is none.
	waitBegan, lastWaited time.Time
}

func (s *serviceState) startRequest() (number uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.lastNumber++
	return s.lastNumber
}

// noteUp records that the request with this number was answered by the service itself.
func (s *serviceState) noteUp(number uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.lastUpNumber = max(s.lastUpNumber, number)
	s.waitBegan = time.Time{}
}

func (s *serviceState) noteAccepted(number uint64) {
	s.noteUp(number)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.hasAccepted = true
}

func (s *serviceState) noteStored(number uint64, name string) {
	s.noteAccepted(number)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.lastStored = name
	delete(s.notFoundAfter, name) // The write has replaced a waiting delete.
}

// noteWriteNotFound restarts the wait, since a 404 to a write shows an outage. It
// reports whether the service has ever accepted a request.
func (s *serviceState) noteWriteNotFound() (hasAccepted bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.waitBegan = time.Time{}
	return s.hasAccepted
}

func (s *serviceState) noteDeleteNotFound(name string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.notFoundAfter == nil {
		s.notFoundAfter = map[string]uint64{}
	}
	// A later attempt may overlap the only sign that comes, and must not cancel it.
	if _, isWaiting := s.notFoundAfter[name]; !isWaiting {
		s.notFoundAfter[name] = s.lastNumber
	}
}

// forget drops what is known about the named resource, once its delete has ended.
func (s *serviceState) forget(name string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.notFoundAfter, name)
	if s.lastStored == name {
		s.lastStored = ""
	}
}

// wasUpSinceNotFound reports whether the named delete has had a 404, and the service was
// seen to be up after that.
func (s *serviceState) wasUpSinceNotFound(name string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	number, isWaiting := s.notFoundAfter[name]
	return isWaiting && s.lastUpNumber > number
}

func (s *serviceState) lastStoredName() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.lastStored
}

// nextDelay begins or continues the wait. It returns when to try a delete again, and
// whether the wait is over.
func (s *serviceState) nextDelay() (delay time.Duration, isOver bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	now := time.Now()
	if s.waitBegan.IsZero() || now.Sub(s.lastWaited) > maxPause {
		s.waitBegan = now
	}
	s.lastWaited = now
	limit := maxWait
	if s.lastUpNumber == 0 {
		limit = maxWaitAtStart
	}
	waited := now.Sub(s.waitBegan)
	return min(max(waited, minDelay), maxDelay), waited >= limit
}
