package couchflow

import (
	"context"
	"sync"
	"time"

	"github.com/couchflow/couchflow/internal/engine/flow"
)

// A hold takes a turn in the order of each of some documents' changes, so that a verification
// can look at them while nothing writes them. Their later changes wait for the release.
type hold struct {
	keys []DocKey
	// isBusy is set for a document that had a change under way, and so is not held. After the
	// release it is also set for a document that got a change meanwhile.
	isBusy   []bool
	answered chan struct{}
	// interrupt asks the holder to release the hold, once a change has waited for maxHoldUp.
	interrupt func()
	deadline  *time.Timer // nil until a change waits
}

// maxHoldUp is how long a hold may keep a change waiting.
const maxHoldUp = time.Second

// noteWaiting is called by the scheduler when a change arrives for a document of the hold.
func (h *hold) noteWaiting() {
	if h.deadline == nil {
		h.deadline = time.AfterFunc(maxHoldUp, h.interrupt)
	}
}

// hold returns a hold, which the caller must release.
func (in *intake) hold(ctx context.Context, keys []DocKey, interrupt func()) (*hold, error) {
	h := &hold{keys: keys, interrupt: interrupt, isBusy: make([]bool, len(keys)), answered: make(chan struct{}, 1)}
	if err := flow.Send(ctx, in.holds, h); err != nil {
		return nil, err
	}
	<-h.answered
	return h, nil
}

// release ends a hold. The scheduler does not return before that.
func (in *intake) release(h *hold) {
	in.releases <- h
	<-h.answered
}

func (s *scheduler) grantHold(h *hold) {
	s.holds++
	unstarted := map[DocKey]bool{}
	for _, it := range s.unstarted {
		unstarted[it.change.Key()] = true
	}
	for i, key := range h.keys {
		h.isBusy[i] = s.docs[key] != nil || unstarted[key]
		if !h.isBusy[i] {
			s.docs[key] = &docQueue{key: key, isInTask: true, hold: h}
		}
	}
	h.answered <- struct{}{}
}

func (s *scheduler) releaseHold(h *hold) {
	s.holds--
	if h.deadline != nil {
		h.deadline.Stop()
	}
	for i, key := range h.keys {
		if h.isBusy[i] {
			continue
		}
		d := s.docs[key]
		d.isInTask = false
		d.hold = nil
		h.isBusy[i] = len(d.waiting) > 0
		s.startWaiting(d)
	}
	h.answered <- struct{}{}
}

// A feedBarrier lets other goroutines wait until the reader has submitted all that the source has
// now. A feed shows only that it has sent what the source had when the feed was opened, so the
// reader opens a new feed for them.
type feedBarrier struct {
	mu        sync.Mutex
	asked     chan struct{}      // for those who wait for a new feed; nil if nobody does
	reopened  chan struct{}      // for those who wait for the end of the present feed
	interrupt context.CancelFunc // ends the reader's wait for a change
}

func (b *feedBarrier) await(ctx context.Context) error {
	b.mu.Lock()
	if b.asked == nil {
		b.asked = make(chan struct{})
	}
	passed := b.asked
	if b.interrupt != nil {
		b.interrupt()
	}
	b.mu.Unlock()
	return flow.Await(ctx, passed)
}

// untilAsked returns a context that ends once someone waits for a new feed.
func (b *feedBarrier) untilAsked(ctx context.Context) (context.Context, context.CancelFunc) {
	b.mu.Lock()
	defer b.mu.Unlock()
	ctx, b.interrupt = context.WithCancel(ctx)
	if b.asked != nil {
		b.interrupt()
	}
	return ctx, b.interrupt
}

func (b *feedBarrier) noteReopening() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.reopened = b.asked
	b.asked = nil
}

func (b *feedBarrier) noteCaughtUp() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.reopened != nil {
		close(b.reopened)
		b.reopened = nil
	}
}
