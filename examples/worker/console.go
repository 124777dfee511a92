package main

import (
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"golang.org/x/term"

	"github.com/couchflow/couchflow/jobs"
)

// A console keeps a line of progress below the log, if it is a terminal.
type console struct {
	out        io.Writer
	isTerminal bool

	mu   sync.Mutex
	line string

	// The count at the last measuring of the rate.
	written    int64
	measuredAt time.Time
	rate       float64
}

func newConsole(out *os.File) *console {
	return &console{out: out, isTerminal: term.IsTerminal(int(out.Fd()))}
}

const eraseLine = "\r\x1b[K"

func (c *console) Write(text []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.line == "" {
		return c.out.Write(text)
	}
	_, err := fmt.Fprintf(c.out, "%s%s%s", eraseLine, text, c.line)
	return len(text), err
}

func (c *console) show(line string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.isTerminal && line != c.line {
		c.line = line
		_, _ = io.WriteString(c.out, eraseLine+line)
	}
}

func (c *console) showProgress(states []jobs.Status) {
	var written, backlog int64
	count, letters := map[jobs.State]int{}, 0
	for _, s := range states {
		count[s.State]++
		written, backlog, letters = written+s.Pipeline.Counts.Written, backlog+s.Pipeline.Backlog+int64(s.Pipeline.Pending), letters+s.Pipeline.DeadLetters
	}
	if elapsed := time.Since(c.measuredAt); elapsed >= time.Second {
		c.rate, c.written, c.measuredAt = max(float64(written-c.written), 0)/elapsed.Seconds(), written, time.Now()
	}
	c.show(fmt.Sprintf("%d running, %d failed | %d written, %.0f/s, %d to go | %d dead", count[jobs.StateRunning], count[jobs.StateError], written, c.rate, backlog, letters))
}
