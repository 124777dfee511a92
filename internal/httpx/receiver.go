package httpx

import (
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/backoff"
)

// The delays between the attempts of a delete that is held.
const (
	minHoldDelay = 250 * time.Millisecond
	maxHoldDelay = 5 * time.Second
)

// The errors for a 404 that is not believed. Both are transient.
var (
	ErrOutage      = errors.New("a proxy seems to be answering while the service is down")
	ErrUnconfirmed = errors.New("nothing shows yet that this reply came from the service, and not from a proxy")
)

// A Receiver makes the writes and deletes for one HTTP service, and decides what a 404
// means. The service sends one for a resource that it lacks, but a proxy in front of it may
// send one for everything while the service is down. The zero value is ready, and is
// safe for concurrent use.
type Receiver struct{ evidence evidence }

// Write calls send, which stores the named resource. The name is empty for an address that
// all documents share. Write fails with [ErrOutage] for a 404 from a service that has
// accepted a request before. Otherwise it returns what send does.
func (r *Receiver) Write(name string, send func() (Reply, error)) (Reply, error) {
	number := r.evidence.nextNumber()
	reply, err := send()
	switch {
	case err != nil:
		return reply, err
	case reply.isSuccess():
		r.evidence.noteStored(number, name)
	case reply.Status == http.StatusNotFound:
		if hasWorked := r.evidence.noteWriteNotFound(); hasWorked {
			return reply, ErrOutage
		}
	}
	return reply, nil
}

// A Deletion holds the requests that deleting one resource may take.
type Deletion struct {
	Name string
	// Delete and Options each make one request for the resource's address.
	Delete, Options func() (Reply, error)
	// Head makes a request for another resource. It is nil if the service may not expect one.
	Head func(name string) (Reply, error)
}

// Delete returns the reply to d.Delete, but a 404 only if that is to be believed.
//
// It believes a 404 that comes again after the service was seen to be up. It fails with
// [ErrOutage] while the service is seen to be down. Without evidence either way it repeats
// the request, and believes the 404 in the end; see [evidence.holdLimit]. One call holds for
// about a minute at most, and then fails with [ErrUnconfirmed].
func (r *Receiver) Delete(ctx context.Context, d Deletion) (Reply, error) {
	began := time.Now()
	reply, err := r.sendDelete(d)
	for round := 1; err == nil && reply.Status == http.StatusNotFound; round++ {
		var isBelieved bool
		reply, isBelieved, err = r.checkNotFound(ctx, d, reply, round)
		if isBelieved {
			break
		}
		if err == nil && reply.Status == http.StatusNotFound && time.Since(began) > shortHold+2*maxHoldDelay {
			return reply, ErrUnconfirmed
		}
	}
	return reply, err
}

// checkNotFound looks for evidence about a 404. Unless that decides, it repeats the
// delete, and returns the new reply.
func (r *Receiver) checkNotFound(ctx context.Context, d Deletion, notFound Reply, round int) (_ Reply, isBelieved bool, _ error) {
	latest := r.evidence.nextNumber()
	found := r.probe(d, notFound)
	if ctx.Err() != nil {
		return notFound, false, ctx.Err()
	}
	if found == noProof && !r.evidence.hasSuccessAfter(latest) {
		switch verdict, news := r.evidence.judge(d.Name, notFound, latest); verdict {
		case outage:
			return notFound, false, ErrOutage
		case believed:
			return notFound, true, nil
		case believedAfterHold:
			couchflow.EnvFrom(ctx).Logger.WarnContext(ctx, "taking 404s to deletes for success, though nothing shows that the service is up; "+
				"have it answer 204 or 410 for what it lacks")
			return notFound, true, nil
		case undecided:
			if err := wait(ctx, news, round); err != nil {
				return notFound, false, err
			}
		}
	}
	if found == noProof && r.evidence.hasSuccessAfter(latest) {
		found = provedByTraffic
	}

	repeated, err := r.sendDelete(d)
	if err != nil || repeated.Status != http.StatusNotFound || found == noProof {
		return repeated, false, err
	}
	if repeated.style() != notFound.style() { // One of the two was a proxy's.
		return repeated, false, wait(ctx, nil, round)
	}
	r.evidence.noteConfirmed(d.Name, repeated, found)
	return repeated, true, nil
}

func (r *Receiver) sendDelete(d Deletion) (Reply, error) {
	number := r.evidence.nextNumber()
	reply, err := d.Delete()
	switch {
	case err == nil && (reply.isSuccess() || reply.Status == http.StatusGone):
		r.evidence.noteDeleted(number, d.Name)
	case err != nil, Retryable(reply.Status):
		r.evidence.restartHold()
	}
	return reply, err
}

// probe asks whether the service is up, with requests that change nothing. One that
// fails proves nothing.
func (r *Receiver) probe(d Deletion, notFound Reply) proof {
	reply, err := d.Options()
	if err == nil && reply.showsService(notFound) {
		return provedByOptions
	}
	stored := r.evidence.lastStoredName()
	if d.Head == nil || stored == "" || stored == d.Name {
		return noProof
	}
	reply, err = d.Head(stored)
	isCached := reply.Header.Get("Age") != ""
	if err == nil && reply.isSuccess() && !isCached {
		return provedByHead
	}
	return noProof
}

// wait returns after the delay of the given round, or as soon as news is closed.
func wait(ctx context.Context, news <-chan struct{}, round int) error {
	select {
	case <-time.After(backoff.Delay(round, minHoldDelay, maxHoldDelay)):
	case <-news:
	case <-ctx.Done():
	}
	return ctx.Err()
}
