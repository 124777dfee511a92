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

// A console is the writer of the log. On a terminal, it keeps a progress line below the log.
type console struct {
	out        io.Writer
	isTerminal bool

	mu   sync.Mutex
	line string

	// The rate is measured at most once a second. Only showProgress uses these fields.
	rate        float64
	measuredAt  time.Time
	writtenThen int64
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

// show replaces the progress line. An empty line removes it.
func (c *console) show(line string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.isTerminal && line != c.line {
		c.line = line
		_, _ = io.WriteString(c.out, eraseLine+line)
	}
}

func (c *console) showProgress(statuses []jobs.Status) {
	var written, backlog int64
	var deadLetters int
	jobsIn := map[jobs.State]int{}
	for _, s := range statuses {
		jobsIn[s.State]++
		written += s.Pipeline.Counts.Written
		backlog += s.Pipeline.Backlog + int64(s.Pipeline.Pending)
		deadLetters += s.Pipeline.DeadLetters
	}
	if elapsed := time.Since(c.measuredAt); elapsed >= time.Second {
		c.rate = max(float64(written-c.writtenThen), 0) / elapsed.Seconds()
		c.measuredAt = time.Now()
		c.writtenThen = written
	}
	c.show(fmt.Sprintf("%d running, %d failed | %d written, %.0f/s, %d to go | %d dead",
		jobsIn[jobs.StateRunning], jobsIn[jobs.StateError], written, c.rate, backlog, deadLetters))
}
