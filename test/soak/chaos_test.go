package testsoak_test

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// A fault returns once it is over, without waiting for the worker to recover.
type fault struct {
	name string
	do   func()
}

type chaos struct {
	t      *testing.T
	worker *worker
	random *rand.Rand
	done   map[string]int
	total  int
}

// inject causes the nth fault of a series. Each round of the series has every fault once, in random order.
func (c *chaos) inject(faults []fault, n int) {
	if n%len(faults) == 0 {
		c.random.Shuffle(len(faults), func(i, j int) { faults[i], faults[j] = faults[j], faults[i] })
	}
	f := faults[n%len(faults)]
	c.pause(0, 500)
	f.do()
	c.total++
	c.done[f.name]++
	c.worker.requireNoHalt("after " + f.name)
}

// pause waits a random number of milliseconds. The delay is part of a fault, not a wait for a result.
func (c *chaos) pause(least, most int) {
	<-time.After(time.Duration(least+c.random.IntN(most-least)) * time.Millisecond)
}

func (c *chaos) workerFaults(w *worker, servers []*server) []fault {
	kill := fault{"kill the worker", func() { w.kill(); w.start() }}
	faults := []fault{kill, kill, {"stop the worker", func() { w.stop(); w.start() }}}
	for _, s := range servers {
		// The worker dies with work in progress, and its last requests arrive afterwards.
		faults = append(faults, fault{"kill the worker while stalling " + s.name, func() {
			s.link.Flow.Lock()
			c.pause(300, 900)
			w.kill()
			s.link.Flow.Unlock()
			w.start()
		}})
	}
	return faults
}

func (c *chaos) serverFaults(servers []*server) (faults []fault) {
	for _, s := range servers {
		l := s.link
		faults = append(faults,
			fault{"crash " + s.name, func() {
				s.Crash()
				require.NoError(c.t, s.Resume(c.t.Context()))
			}},
			fault{"cut " + s.name, l.Cut},
			fault{"tear " + s.name, func() { // Each cut is in the middle of a message.
				for range 5 {
					l.CutIn.Store(1 + c.random.Int64N(4000))
					c.pause(20, 100)
				}
				l.CutIn.Store(0)
			}},
			fault{"stall " + s.name, func() { // Some stalls outlast the worker's timeouts.
				l.Flow.Lock()
				defer l.Flow.Unlock()
				c.pause(100, 1600)
				if c.random.IntN(2) == 0 {
					l.Cut()
				}
			}},
			fault{"slow " + s.name, func() {
				l.IsSlow.Store(true)
				c.pause(200, 800)
				l.IsSlow.Store(false)
			}},
		)
	}
	return faults
}
