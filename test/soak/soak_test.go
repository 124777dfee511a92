// Package testsoak_test runs the worker between real servers under live writes, breaks
// whatever it can, and then compares every document and file with the source.
package testsoak_test

import (
	"flag"
	"math/rand/v2"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testblob"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

var (
	duration   = flag.Duration("for", 0, "go on for at least this long")
	faultCount = flag.Int("faults", 0, "go on for at least this many faults; each kind comes at least once")
	seed       = flag.Uint64("seed", 1, "chooses the faults and the writes, though not their timing")
)

func TestMain(m *testing.M) {
	testblob.KeepOffClouds()
	m.Run()
}

func TestSoak(t *testing.T) {
	testenv.FullOnly(t)
	if runtime.GOOS != "linux" {
		t.Skip("needs Linux, to count descriptors")
	}
	t.Parallel()
	s := newFixture(t)
	w := newWorker(t, s)
	c := &chaos{t: t, worker: w, random: rand.New(rand.NewPCG(*seed, 1)), done: map[string]int{}}
	writes := newWriter(t, s.source, rand.New(rand.NewPCG(*seed, 2)))
	// phase takes a share of the faults and the time, and ends with everything compared.
	phase := func(share float64, least int, faults []fault) {
		began, stop := time.Now(), writes.start()
		for n := 0; n < least || float64(n) < share*float64(*faultCount) || time.Since(began).Seconds() < share*duration.Seconds(); n++ {
			c.inject(faults, n)
		}
		stop()
		t.Logf("after %d faults and %d writes: %s", c.total, writes.count, s.awaitEqual(w, writes))
	}

	all := append(c.serverFaults(s.servers()), c.workerFaults(w, s.servers())...)
	phase(0.5, len(all), all)
	// Growth shows only in a process that is not restarted.
	phase(0.05, 2, c.serverFaults(s.servers()))
	before := w.awaitIdle(s, writes, nil)
	phase(0.45, 6, c.serverFaults(s.servers()))
	after := w.awaitIdle(s, writes, &before)
	writes.addFile() // Without a fault, no sweep should be needed.
	s.awaitEqual(w, writes)
	require.Zero(t, w.usage().SpoolFiles)
	w.requireCleanVerifications()
	w.stop()
	t.Logf("faults: %v", c.done)
	t.Logf("when idle, from %+v to %+v", before, after)
}
