package testsoak_test

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// A fault returns once it is over, without waiting for the worker to get over it.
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

// inject does the nth of a series, which has each fault once in each round.
func (c *chaos) inject(faults []fault, n int) {
	if n%len(faults) == 0 {
		c.random.Shuffle(len(faults), func(i, j int) { faults[i], faults[j] = faults[j], faults[i] })
	}
	f := faults[n%len(faults)]
	c.lapse(0, 500)
	f.do()
	c.total++
	c.done[f.name]++
	c.worker.requireNoHalt("after " + f.name)
}

// lapse lets some milliseconds go by. They are a part of the fault, and wait for nothing.
func (c *chaos) lapse(least, most int) {
	<-time.After(time.Duration(least+c.random.IntN(most-least)) * time.Millisecond)
}

func (c *chaos) workerFaults(site *site) []fault {
	w := c.worker
	kill := fault{"kill the worker", func() { w.kill(); w.start() }}
	faults := []fault{kill, kill, {"stop the worker", func() { w.stop(); w.start() }}}
	for _, s := range site.servers() {
		// It dies with work in hand, and its last requests arrive after its death.
		faults = append(faults, fault{"kill the worker while stalling " + s.name, func() {
			s.link.Flow.Lock()
			c.lapse(300, 900)
			w.kill()
			s.link.Flow.Unlock()
			w.start()
		}})
	}
	return faults
}

func (c *chaos) serverFaults(site *site) (faults []fault) {
	for _, s := range site.servers() {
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
					c.lapse(20, 100)
				}
				l.CutIn.Store(0)
			}},
			fault{"stall " + s.name, func() { // Some outlast the worker's patience.
				l.Flow.Lock()
				defer l.Flow.Unlock()
				if c.lapse(100, 1600); c.random.IntN(2) == 0 {
					l.Cut()
				}
			}},
			fault{"slow " + s.name, func() {
				l.IsSlow.Store(true)
				c.lapse(200, 800)
				l.IsSlow.Store(false)
			}},
		)
	}
	return faults
}
