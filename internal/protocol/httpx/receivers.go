package httpx

import (
	"context"
	"sync"
)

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
