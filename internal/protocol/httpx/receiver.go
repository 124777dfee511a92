package httpx

import (
	"context"
	"errors"
	"mime"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/metrics"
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

// These errors report a 404 that may have come from a proxy. Both are transient.
var (
	ErrOutage      = errors.New("a proxy seems to be answering while the service is down")
	ErrUnconfirmed = errors.New("nothing shows yet that this reply came from the service, and not from a proxy")
)

var unconfirmedDeletes = metrics.Counter{
	Name: "http_unconfirmed_deletes_total", Unit: "{delete}", Help: "Deletes whose 404 was believed without a sign that the service was up.",
}

// initCounter creates the series at 0, so that an alert can see its first increase.
func initCounter(ctx context.Context) { couchflow.EnvFrom(ctx).Metrics.Add(ctx, unconfirmedDeletes, 0) }

// A Receiver makes the writes and deletes for one HTTP service, and decides what a 404
// means. The service answers 404 for a resource that it lacks, but a proxy in front of it may
// answer 404 to everything while the service is down. The zero value is ready, and is
// safe for concurrent use.
type Receiver struct {
	// Requests are numbered from 1 as they start, since only a request that starts after a 404
	// has arrived can show that the service was up later.
	lastNumber atomic.Uint64

	mu sync.Mutex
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

// Write calls send, which stores the named resource. The name is empty for an address that
// all documents share. Write fails with [ErrOutage] for a 404 from a service that has
// accepted a request before, or in a job that has worked before. Otherwise it returns what send does.
func (r *Receiver) Write(ctx context.Context, name string, send func() (Reply, error)) (Reply, error) {
	initCounter(ctx)
	number := r.lastNumber.Add(1)
	reply, err := send()
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case err != nil:
		return reply, err
	case reply.isSuccess():
		r.noteUpLocked(number)
		r.hasAccepted = true
		r.lastStored = name
		delete(r.notFoundAfter, name) // The write has replaced a waiting delete.
	case reply.Status == http.StatusNotFound:
		r.waitBegan = time.Time{} // A 404 to a write shows an outage, so the wait starts again.
		if r.hasAccepted || couchflow.EnvFrom(ctx).Resumed {
			return reply, ErrOutage
		}
	}
	return reply, nil
}

// A Deletion holds the requests that deleting one resource may take.
type Deletion struct {
	// Name identifies the resource within the service.
	Name string
	// LogAttrs say in a warning what was deleted. Name is not logged, since an object's key
	// may hold values of a document.
	LogAttrs []any
	// Delete and Options each make one request for the resource's address.
	Delete, Options func() (Reply, error)
	// Head makes a request for another resource. It is nil if the service may not expect one.
	Head func(name string) (Reply, error)
}

// Delete returns the reply to d.Delete. It trusts a 404 only if the service was seen to be
// up since an earlier 404 for that name, in this call or a previous one. Otherwise it fails
// with a postponed [ErrUnconfirmed], until the time to wait has run out. It never sleeps.
func (r *Receiver) Delete(ctx context.Context, d Deletion) (Reply, error) {
	initCounter(ctx)
	reply, err := r.sendDelete(d)
	if errors.Is(err, ErrUnconfirmed) {
		r.probe(d, reply)
		if r.wasUpSinceNotFound(d.Name) {
			reply, err = r.sendDelete(d)
		}
	}
	if !errors.Is(err, ErrUnconfirmed) || ctx.Err() != nil {
		return reply, err
	}
	delay, isOver := r.nextDelay()
	if !isOver {
		return reply, errs.Postpone(err, delay)
	}
	r.mu.Lock()
	r.forgetLocked(d.Name)
	r.mu.Unlock()
	env := couchflow.EnvFrom(ctx)
	env.Metrics.Add(ctx, unconfirmedDeletes, 1)
	env.Logger.WarnContext(ctx, "taking the 404 to a delete for success, though nothing shows that the service is up; "+
		"have it answer 204 or 410 for what it lacks", d.LogAttrs...)
	return reply, nil
}

// sendDelete makes one request, and fails with [ErrUnconfirmed] for a 404 that is not trusted.
func (r *Receiver) sendDelete(d Deletion) (Reply, error) {
	wasUp := r.wasUpSinceNotFound(d.Name)
	number := r.lastNumber.Add(1)
	reply, err := d.Delete()
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case err != nil, Retryable(reply.Status):
		return reply, err
	case reply.Status == http.StatusNotFound && !wasUp:
		if r.notFoundAfter == nil {
			r.notFoundAfter = map[string]uint64{}
		}
		// A later attempt may overlap the only sign that comes, and must not cancel it.
		if _, isWaiting := r.notFoundAfter[d.Name]; !isWaiting {
			r.notFoundAfter[d.Name] = r.lastNumber.Load()
		}
		return reply, ErrUnconfirmed
	case reply.isSuccess(), reply.Status == http.StatusGone:
		r.noteUpLocked(number)
		r.hasAccepted = true
	}
	r.forgetLocked(d.Name)
	return reply, nil
}

// probe looks for a sign that the service is up, with requests that change nothing.
func (r *Receiver) probe(d Deletion, notFound Reply) {
	number := r.lastNumber.Add(1)
	reply, err := d.Options()
	isUp := err == nil && reply.showsService(notFound)
	r.mu.Lock()
	stored := r.lastStored
	r.mu.Unlock()
	if !isUp && d.Head != nil && stored != "" && stored != d.Name {
		reply, err = d.Head(stored)
		isCached := reply.Header.Get("Age") != ""
		isUp = err == nil && reply.isSuccess() && !isCached
	}
	if isUp {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.noteUpLocked(number)
	}
}

// noteUpLocked records that the request with this number was answered by the service itself.
func (r *Receiver) noteUpLocked(number uint64) {
	r.lastUpNumber = max(r.lastUpNumber, number)
	r.waitBegan = time.Time{}
}

// forgetLocked drops what is known about the named resource, once its delete has ended.
func (r *Receiver) forgetLocked(name string) {
	delete(r.notFoundAfter, name)
	if r.lastStored == name {
		r.lastStored = ""
	}
}

// wasUpSinceNotFound reports whether the named delete has had a 404, and the service was
// seen to be up after that.
func (r *Receiver) wasUpSinceNotFound(name string) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	number, isWaiting := r.notFoundAfter[name]
	return isWaiting && r.lastUpNumber > number
}

// nextDelay begins or continues the wait. It returns when to try a delete again, and
// whether the wait is over.
func (r *Receiver) nextDelay() (delay time.Duration, isOver bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	now := time.Now()
	if r.waitBegan.IsZero() || now.Sub(r.lastWaited) > maxPause {
		r.waitBegan = now
	}
	r.lastWaited = now
	limit := maxWait
	if r.lastUpNumber == 0 {
		limit = maxWaitAtStart
	}
	waited := now.Sub(r.waitBegan)
	return min(max(waited, minDelay), maxDelay), waited >= limit
}

// Receivers has a [Receiver] for each base address, since a proxy may route each to
// another service. The zero value is ready.
type Receivers struct{ byAddress sync.Map }

type receiversKey struct{}

// ContextWithReceivers makes the sink or store that is called with the returned context use
// r in place of its own Receivers. What is known of a service then survives the restart of a job.
func ContextWithReceivers(ctx context.Context, r *Receivers) context.Context {
	return context.WithValue(ctx, receiversKey{}, r)
}

// For returns the receiver for a base address, from the Receivers in ctx if it has any.
func (r *Receivers) For(ctx context.Context, address string) *Receiver {
	if shared, ok := ctx.Value(receiversKey{}).(*Receivers); ok {
		r = shared
	}
	receiver, known := r.byAddress.Load(address)
	if !known {
		receiver, _ = r.byAddress.LoadOrStore(address, &Receiver{})
	}
	return receiver.(*Receiver)
}

// A Reply is a response without its body, which may echo a document and so never
// goes into an error.
type Reply struct {
	Status int
	Header http.Header
}

func (r Reply) isSuccess() bool { return r.Status/100 == 2 }

func (r Reply) mediaType() string {
	mediaType, _, _ := mime.ParseMediaType(r.Header.Get("Content-Type")) // It is empty for a bad header.
	return mediaType
}

// showsService reports whether r, the reply to an OPTIONS, came from the service and
// not from a proxy. notFound is the 404 that a DELETE for the same address got.
func (r Reply) showsService(notFound Reply) bool {
	switch {
	case r.Status == http.StatusNotFound:
		// A proxy without its backend gives the same page for every method.
		return r.mediaType() != notFound.mediaType()
	case r.Status/100 == 3, r.Status == http.StatusForbidden, Retryable(r.Status):
		return false
	case r.Header.Get("Allow") != "":
		return true
	}
	// Proxies often answer CORS requests, and refuse methods with a page of their own.
	isCORS := r.Header.Get("Access-Control-Allow-Origin") != "" || r.Header.Get("Access-Control-Allow-Methods") != ""
	return !isCORS && r.mediaType() != "text/html"
}
