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
// now. The reader serves them in rounds. Each round asks the source anew, for those who came
// before it began.
type feedBarrier struct {
	mu        sync.Mutex
	nextRound chan struct{} // closed at the end of the next round; nil if nobody waits for it
	round     chan struct{} // closed at the end of the present round; nil between rounds
	interrupt func()        // ends the reader's wait for a change; nil unless it may be waiting
}

func (b *feedBarrier) await(ctx context.Context) error { return flow.Await(ctx, b.ask()) }

func (b *feedBarrier) ask() <-chan struct{} {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.nextRound == nil {
		b.nextRound = make(chan struct{})
		if b.interrupt != nil {
			b.interrupt()
		}
	}
	return b.nextRound
}

// onAsk calls interrupt once someone waits for the next round. No call follows that of stop.
func (b *feedBarrier) onAsk(interrupt func()) (stop func()) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.nextRound != nil {
		interrupt()
	}
	b.interrupt = interrupt
	return func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.interrupt = nil
	}
}

// beginRound begins a round if someone waits for one, and reports whether it did.
func (b *feedBarrier) beginRound() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.round = b.nextRound
	b.nextRound = nil
	return b.round != nil
}

func (b *feedBarrier) isInRound() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.round != nil
}

func (b *feedBarrier) endRound() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.round != nil {
		close(b.round)
		b.round = nil
	}
}
