package httpx

import (
	"hash/crc32"
	"sync"
	"time"
)

// docs/sinks.md states these limits.
const (
	// shortHold and longHold are how long 404s go on before they are believed without proof.
	shortHold = time.Minute
	longHold  = 10 * time.Minute
	// quietPeriod is the gap that separates two bursts of requests.
	quietPeriod = 10 * time.Second
	// outageMemory is how long a 404 to a write shows an outage. It exceeds the default
	// delays between that write's attempts.
	outageMemory = 2 * time.Minute
	// storedSlots is how many recently stored resources are remembered at most.
	storedSlots = 1024
)

// A proof is how a service was seen to be up.
type proof int

const (
	noProof proof = iota
	provedByOptions
	provedByHead
	// provedByTraffic means that it accepted another write or delete.
	provedByTraffic
)

// A verdict is what to make of a 404 for which there is no proof.
type verdict int

const (
	undecided verdict = iota
	outage
	believed
	// believedAfterHold is for the first 404 that is believed because time has run out.
	believedAfterHold
)

// A streak is a run of 404s to deletes, with no sign of the service among them.
type streak struct {
	last         time.Time
	length       time.Duration // without long pauses, as when the job was stopped
	followsQuiet bool
	isBelieved   bool
}

// evidence is what the replies of one service have shown so far.
type evidence struct {
	mu sync.Mutex
	// Requests are numbered as they start. Only one that starts after a 404 has
	// arrived can show that the service was up later.
	lastNumber, lastSuccessNumber uint64
	// news is closed at the next success, or the next 404 to a write.
	news chan struct{}

	succeededAt     time.Time // zero until the service has accepted a request
	writeNotFoundAt time.Time // zero again after the next success
	streak          *streak

	answersOptions, answersHead bool
	// knownStyle is that of the service's own 404, once one has been believed.
	knownStyle string

	lastStored string
	stored     [storedSlots]uint32 // checksums of names
}

func (e *evidence) nextNumber() uint64 {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.lastNumber++
	return e.lastNumber
}

func (e *evidence) hasSuccessAfter(number uint64) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.lastSuccessNumber > number
}

func (e *evidence) lastStoredName() string {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.lastStored
}

func (e *evidence) noteStored(number uint64, name string) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.noteSuccessLocked(number)
	e.lastStored = name
	slot, sum := e.slotLocked(name)
	*slot = sum
}

func (e *evidence) noteDeleted(number uint64, name string) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.noteSuccessLocked(number)
	e.forgetLocked(name)
}

// noteWriteNotFound reports whether the service has ever accepted a request.
func (e *evidence) noteWriteNotFound() (hasWorked bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.writeNotFoundAt = time.Now()
	e.announceLocked()
	return !e.succeededAt.IsZero()
}

// noteConfirmed records a 404 that came both before and after the given proof.
func (e *evidence) noteConfirmed(name string, notFound Reply, found proof) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.answersOptions = e.answersOptions || found == provedByOptions
	e.answersHead = e.answersHead || found == provedByHead
	if found == provedByTraffic {
		e.knownStyle = notFound.style()
	}
	e.streak = nil
	e.forgetLocked(name)
}

// restartHold keeps the time of another kind of outage from counting towards a hold.
func (e *evidence) restartHold() {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.streak = nil
}

// judge decides on a 404 to the delete of the named resource, for which the probes found no
// proof. Requests after the given number are later than that 404. If the verdict is
// undecided, news is closed as soon as that may have changed.
func (e *evidence) judge(name string, notFound Reply, number uint64) (_ verdict, news <-chan struct{}) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.news == nil {
		e.news = make(chan struct{})
	}
	news = e.news
	now := time.Now()
	switch {
	case e.lastSuccessNumber > number:
		e.announceLocked()
		return undecided, news
	case e.answersOptions, now.Sub(e.writeNotFoundAt) < outageMemory:
		e.streak = nil
		return outage, nil
	case e.streak == nil, e.streak.isBelieved && now.Sub(e.streak.last) > quietPeriod:
		e.streak = &streak{last: now, followsQuiet: !e.succeededAt.IsZero() && now.Sub(e.succeededAt) > quietPeriod}
	}
	e.streak.length += min(now.Sub(e.streak.last), outageMemory)
	e.streak.last = now
	limit := e.holdLimit(name, notFound)
	if e.streak.length < limit {
		return undecided, news
	}
	e.knownStyle = notFound.style()
	e.forgetLocked(name)
	isFirst := !e.streak.isBelieved
	e.streak.isBelieved = true
	if isFirst && limit > 0 {
		return believedAfterHold, nil
	}
	return believed, nil
}

// holdLimit returns how long the streak must have lasted for a 404 to be believed. That is
// long where an outage is the likelier cause, and short during a load, which may be
// full of tombstones that the service never knew. The caller holds the lock.
func (e *evidence) holdLimit(name string, notFound Reply) time.Duration {
	slot, sum := e.slotLocked(name)
	wasStored := *slot == sum
	isSuspect := e.streak.followsQuiet || e.answersHead
	isFamiliar := notFound.style() == e.knownStyle
	switch {
	case wasStored:
		return longHold
	case isFamiliar && !isSuspect && !e.succeededAt.IsZero():
		return 0
	case isFamiliar, e.knownStyle == "" && !isSuspect:
		return shortHold
	}
	return longHold
}

func (e *evidence) noteSuccessLocked(number uint64) {
	e.lastSuccessNumber = max(e.lastSuccessNumber, number)
	e.succeededAt = time.Now()
	e.writeNotFoundAt = time.Time{}
	e.streak = nil
	e.announceLocked()
}

func (e *evidence) announceLocked() {
	if e.news != nil {
		close(e.news)
		e.news = nil
	}
}

// slotLocked returns the place for a name among the stored ones, and the value that stands for it.
func (e *evidence) slotLocked(name string) (slot *uint32, sum uint32) {
	sum = crc32.ChecksumIEEE([]byte(name))
	return &e.stored[sum%storedSlots], sum
}

func (e *evidence) forgetLocked(name string) {
	if slot, sum := e.slotLocked(name); *slot == sum {
		*slot = 0
	}
	if e.lastStored == name {
		e.lastStored = ""
	}
}
