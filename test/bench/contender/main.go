// Contender does the one testbench.Task that is its argument, and prints the Result.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"runtime/pprof"
	"sync/atomic"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testproc"
	testbench "github.com/couchflow/couchflow/test/bench"
)

// A runner does one task, and measures it.
type runner struct {
	testbench.Task
	discarded, sum atomic.Uint64
	verification   couchflow.Verification
	began          time.Time
	baseline       testbench.Result // the usage when the clock was started
}

func main() {
	ctx, stop := context.WithCancel(context.Background())
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		stop()
	}()
	if err := run(ctx); err != nil {
		fmt.Fprintln(os.Stderr, "contender:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context) error {
	c := &runner{}
	if err := json.Unmarshal([]byte(os.Args[len(os.Args)-1]), &c.Task); err != nil {
		return err
	}
	work, ok := map[string]func(context.Context) error{
		// These contenders use couchflow.
		"discard": c.discard, "sql": c.catchUpSQL, "sql-state": c.catchUpWithSQLState,
		"follow": c.followSQL, "objects": c.objects, "attachments": c.attachments,
		"backfill": c.followAndBackfill, "revisions": c.verify, "contents": c.verify, "lookups": c.lookups,
		// These contenders are the baselines, written without couchflow.
		"decode": c.decode, "page": c.page, "upserts": c.upserts, "transactions": c.transactions, "puts": c.puts, "pipes": c.pipes,
	}[c.Contender]
	if !ok {
		return fmt.Errorf("there is no contender %q", c.Contender)
	}
	endProfile, err := c.startProfile()
	if err = errors.Join(err, c.startClock()); err != nil {
		return err
	}
	if err := work(ctx); err != nil {
		return err
	}
	result, err := usage()
	result.Elapsed = time.Since(c.began)
	result.Discarded = c.discarded.Load()
	result.Sum = c.sum.Load()
	result.Checked = c.verification.Checked
	result.Differences = c.verification.Unrepaired
	result.CPU -= c.baseline.CPU
	result.MachineCPU -= c.baseline.MachineCPU
	result.Allocations -= c.baseline.Allocations
	return errors.Join(err, endProfile(), json.NewEncoder(os.Stdout).Encode(result))
}

// startClock may be called again, to leave out a preparation.
func (c *runner) startClock() (err error) {
	c.baseline, err = usage()
	c.began = time.Now()
	return err
}

func usage() (testbench.Result, error) {
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	cpu, cpuErr := testproc.CPU(os.Getpid())
	machine, machineErr := testproc.MachineCPU()
	peak, peakErr := testproc.PeakMiB(os.Getpid())
	return testbench.Result{CPU: cpu, MachineCPU: machine, Allocations: memory.Mallocs, PeakMiB: peak}, errors.Join(cpuErr, machineErr, peakErr)
}

func (c *runner) startProfile() (end func() error, err error) {
	if c.Profile == "" {
		return func() error { return nil }, nil
	}
	cpu, cpuErr := os.Create(c.Profile + ".cpu")
	heap, heapErr := os.Create(c.Profile + ".heap")
	return func() error {
		pprof.StopCPUProfile()
		runtime.GC() // The profile has only what a collection has seen.
		return errors.Join(pprof.WriteHeapProfile(heap), heap.Close(), cpu.Close())
	}, errors.Join(cpuErr, heapErr, pprof.StartCPUProfile(cpu))
}
