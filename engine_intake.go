package couchflow

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/couchflow/couchflow/internal/engine/flow"
)

// An intake is how other goroutines reach the scheduler: they submit pages, wait for
// what was submitted to be done, and hold documents.
type intake struct {
	budget         *budget
	feedPages      chan *page
	requestPages   chan *page
	waits          chan *wait
	holds          chan *hold
	releases       chan *hold
	sourceAnswered chan struct{} // closed once the source has answered from the checkpoint
	// lastLiveChange is when the reader last got a change after it had caught up.
	lastLiveChange *atomic.Pointer[time.Time]

	drops  chan *origin // takes an origin whose unfinished changes are to be dropped
	origin *origin      // set in the intake of one origin
}

// A wait asks the scheduler to close done once it has finished with some changes.
type wait struct {
	keys      []DocKey // each of these documents must have had no unfinished change at some moment
	untilIdle bool     // all submitted pages must be done
	isEndless bool     // the wait only keeps batches from waiting, until it is abandoned
	// untilDelivered asks for the changes that the feed has submitted before the wait to be done, except those of stuck origins.
	untilDelivered bool
	lastOrdinal    uint64 // of those changes; the scheduler sets it
	done           chan struct{}
	abandoned      <-chan struct{} // closed once the caller has stopped waiting
}

func newIntake(memoryBudget int) *intake {
	return &intake{
		budget:         newBudget(memoryBudget),
		feedPages:      make(chan *page),
		requestPages:   make(chan *page),
		waits:          make(chan *wait),
		holds:          make(chan *hold),
		releases:       make(chan *hold),
		sourceAnswered: make(chan struct{}),
		lastLiveChange: new(atomic.Pointer[time.Time]),
		drops:          make(chan *origin),
	}
}

// forOrigin returns an intake of the same scheduler, whose pages belong to one origin.
func (in *intake) forOrigin(o *origin) *intake {
	own := *in
	own.origin = o
	return &own
}

// submit hands a page to the scheduler, and charges it to the budget.
func (in *intake) submit(ctx context.Context, p *page) error {
	pages := in.feedPages
	if p.request != nil {
		pages = in.requestPages
	}
	in.budget.charge(p.size)
	p.origin = in.origin
	if p.origin != nil {
		p.origin.holdPage(p)
	}
	if err := flow.Send(ctx, pages, p); err != nil {
		in.budget.release(p.size)
		if p.origin != nil {
			p.origin.releasePage(p, resumePoint{})
		}
		return err
	}
	return nil
}

// await returns once the wait is over.
func (in *intake) await(ctx context.Context, w *wait) error {
	w.done = make(chan struct{})
	w.abandoned = ctx.Done()
	if err := flow.Send(ctx, in.waits, w); err != nil {
		return err
	}
	return flow.Await(ctx, w.done)
}

// liveWindow is how long after a live change the next one is expected.
const liveWindow = 5 * time.Second

// expectsLiveChanges reports whether other work would be likely to delay a live change.
func (in *intake) expectsLiveChanges() bool {
	last := in.lastLiveChange.Load()
	return last != nil && time.Since(*last) < liveWindow
}
