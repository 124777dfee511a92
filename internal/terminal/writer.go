package terminal

import (
	"fmt"
	"io"
	"os"
	"strings"
	"sync"
	"unicode/utf8"

	"golang.org/x/term"
)

// A Writer escapes what it writes, and writes it above the progress bar. It remembers its
// first error, so that a program can print freely and check [Writer.Err] once.
type Writer struct {
	terminal   *Terminal
	out        io.Writer
	fd         int
	isTerminal bool
	canRedraw  bool
	hasColor   bool

	// mu is the screen's lock if the stream is on it. A file or a pipe has a lock of its own,
	// so that a full pipe does not hold up the other stream.
	mu      *sync.Mutex
	partial []byte // the start of a character that the next Write completes
	midLine bool   // whether the last text did not end its line
	err     error
}

func newWriter(t *Terminal, out io.Writer) *Writer {
	w := &Writer{terminal: t, out: out, mu: new(sync.Mutex)}
	w.fd, w.isTerminal = descriptorOf(out)
	if w.isTerminal {
		w.mu = &t.mu
	}
	w.canRedraw = w.isTerminal && os.Getenv("TERM") != "dumb" && enableControlSequences(w.fd)
	w.hasColor = w.canRedraw && os.Getenv("NO_COLOR") == ""
	return w
}

// IsTerminal reports whether the stream is a terminal.
func (w *Writer) IsTerminal() bool { return w.isTerminal }

// Err returns the error of the first write that failed, or nil.
func (w *Writer) Err() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.err
}

// Write escapes text and writes it.
func (w *Writer) Write(text []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	pending := string(w.partial) + string(text)
	end := endOfWholeCharacters(pending)
	w.partial = []byte(pending[end:])
	if err := w.emit(Escape(pending[:end])); err != nil {
		return 0, err
	}
	return len(text), nil
}

// endOfWholeCharacters returns the length of text without an unfinished last character.
func endOfWholeCharacters(text string) int {
	for i := len(text) - 1; i >= max(len(text)-utf8.UTFMax, 0); i-- {
		if utf8.RuneStart(text[i]) && !utf8.FullRuneInString(text[i:]) {
			return i
		}
	}
	return len(text)
}

// Printf is like [fmt.Printf], but escapes the text and shows the style of a [Styled] argument.
// It does not support * as a width.
func (w *Writer) Printf(format string, args ...any) {
	escaped := make([]any, len(args))
	for i, arg := range args {
		escaped[i] = argument{arg, w}
	}
	w.writeEscaped(fmt.Sprintf(Escape(format), escaped...))
}

// PrintScript prints text for another program to run, whose meaning an escape would change.
// Only a terminal gets it escaped.
func (w *Writer) PrintScript(text string) {
	if w.isTerminal {
		text = Escape(text)
	}
	w.writeEscaped(text)
}

// An argument is a value that escapes itself when it is formatted.
type argument struct {
	value  any
	writer *Writer
}

func (a argument) Format(out fmt.State, verb rune) {
	text := Escape(fmt.Sprintf(fmt.FormatString(out, verb), a.value))
	_, _ = io.WriteString(out, a.writer.paint(text, a.value))
}

// writeEscaped writes text that is already escaped.
func (w *Writer) writeEscaped(escaped string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	_ = w.emit(escaped) // Err reports it.
}

// emit writes escaped text above the progress bar. The caller holds w.mu.
func (w *Writer) emit(escaped string) error {
	if escaped == "" {
		return nil
	}
	t := w.terminal
	coversBar := w.isTerminal && t.bar != ""
	if coversBar {
		_, _ = io.WriteString(t.Stderr.out, eraseLine)
	}
	_, err := io.WriteString(w.out, escaped)
	if w.err == nil {
		w.err = err
	}
	w.midLine = !strings.HasSuffix(escaped, "\n")
	if coversBar && w.midLine {
		t.bar = ""
	} else if coversBar {
		_, _ = io.WriteString(t.Stderr.out, t.bar)
	}
	return err
}

// width returns the number of the terminal's columns.
func (w *Writer) width() int {
	columns, _, err := term.GetSize(w.fd)
	if err != nil || columns <= 0 {
		return 80
	}
	return columns
}
