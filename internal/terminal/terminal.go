// Package terminal prints for people: text, colors, tables, a progress bar and prompts.
//
// Documents come from strangers, so everything that this package shows is escaped. The only
// control sequences that reach the terminal are the package's own.
package terminal

import (
	"io"
	"os"
	"sync"

	"golang.org/x/term"
)

// A Terminal is a program's three streams, each of which may be a terminal, a file or a pipe.
// Its writers are safe for concurrent use.
type Terminal struct {
	// Stdout is for results. Stderr is for progress, logs, prompts and errors.
	Stdout, Stderr *Writer

	stdin io.Reader

	mu  sync.Mutex // guards bar, and the writers that are on the screen
	bar string     // the progress bar that is on the screen, if any
}

// New returns the Terminal of the given streams. It reads NO_COLOR and TERM.
func New(stdin io.Reader, stdout, stderr io.Writer) *Terminal {
	t := &Terminal{stdin: stdin}
	t.Stdout = newWriter(t, stdout)
	t.Stderr = newWriter(t, stderr)
	return t
}

// Interactive reports whether a person can see a prompt and answer it.
func (t *Terminal) Interactive() bool {
	_, stdinIsTerminal := descriptorOf(t.stdin)
	return stdinIsTerminal && t.Stderr.isTerminal
}

// descriptorOf returns the file descriptor of a stream, if the stream is a terminal.
func descriptorOf(stream any) (fd int, isTerminal bool) {
	file, ok := stream.(*os.File)
	if !ok {
		return 0, false
	}
	fd = int(file.Fd())
	return fd, term.IsTerminal(fd)
}

const eraseLine = "\r\x1b[K"

// setBar replaces the progress bar. An empty bar removes it.
func (t *Terminal) setBar(bar string) {
	if !t.Stderr.canRedraw {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if bar == t.bar || t.Stderr.midLine {
		return
	}
	t.bar = bar
	_, _ = io.WriteString(t.Stderr.out, eraseLine+bar)
}

// StartLine makes the next text on Stderr start a clean line, even after an unanswered prompt,
// the progress bar or the terminal's echo of Ctrl-C.
func (t *Terminal) StartLine() {
	if !t.Stderr.isTerminal {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.bar = ""
	if t.Stderr.midLine || (t.Stdout.isTerminal && t.Stdout.midLine) {
		_ = t.Stderr.emit("\n")
	} else if t.Stderr.canRedraw {
		_, _ = io.WriteString(t.Stderr.out, eraseLine)
	}
}
