package httpx

import (
	"context"
	"errors"
	"mime"
	"net/http"
	"sync"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/metrics"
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
type Receiver struct{ state serviceState }

// Write calls send, which stores the named resource. The name is empty for an address that
// all documents share. Write fails with [ErrOutage] for a 404 from a service that has
// accepted a request before, or in a job that has worked before. Otherwise it returns what send does.
func (r *Receiver) Write(ctx context.Context, name string, send func() (Reply, error)) (Reply, error) {
	initCounter(ctx)
	number := r.state.startRequest()
	reply, err := send()
	switch {
	case err != nil:
		return reply, err
	case reply.isSuccess():
		r.state.noteStored(number, name)
	case reply.Status == http.StatusNotFound:
		hasAccepted := r.state.noteWriteNotFound()
		if hasAccepted || couchflow.EnvFrom(ctx).Resumed {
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
		if r.state.wasUpSinceNotFound(d.Name) {
			reply, err = r.sendDelete(d)
		}
	}
	if !errors.Is(err, ErrUnconfirmed) || ctx.Err() != nil {
		return reply, err
	}
	delay, isOver := r.state.nextDelay()
	if !isOver {
		return reply, errs.Postpone(err, delay)
	}
	r.state.forget(d.Name)
	env := couchflow.EnvFrom(ctx)
	env.Metrics.Add(ctx, unconfirmedDeletes, 1)
	env.Logger.WarnContext(ctx, "taking the 404 to a delete for success, though nothing shows that the service is up; "+
		"have it answer 204 or 410 for what it lacks", d.LogAttrs...)
	return reply, nil
}

// sendDelete makes one request, and fails with [ErrUnconfirmed] for a 404 that is not trusted.
func (r *Receiver) sendDelete(d Deletion) (Reply, error) {
	wasUp := r.state.wasUpSinceNotFound(d.Name)
	number := r.state.startRequest()
	reply, err := d.Delete()
	switch {
	case err != nil, Retryable(reply.Status):
		return reply, err
	case reply.Status == http.StatusNotFound && !wasUp:
		r.state.noteDeleteNotFound(d.Name)
		return reply, ErrUnconfirmed
	case reply.isSuccess(), reply.Status == http.StatusGone:
		r.state.noteAccepted(number)
	}
	r.state.forget(d.Name)
	return reply, nil
}

// probe looks for a sign that the service is up, with requests that change nothing.
func (r *Receiver) probe(d Deletion, notFound Reply) {
	number := r.state.startRequest()
	reply, err := d.Options()
	if err == nil && reply.showsService(notFound) {
		r.state.noteUp(number)
		return
	}
	stored := r.state.lastStoredName()
	if d.Head == nil || stored == "" || stored == d.Name {
		return
	}
	reply, err = d.Head(stored)
	isCached := reply.Header.Get("Age") != ""
	if err == nil && reply.isSuccess() && !isCached {
		r.state.noteUp(number)
	}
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
