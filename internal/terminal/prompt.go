package terminal

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"golang.org/x/term"
)

// ErrNoAnswer is the error of a prompt that was ended with Ctrl-C or Ctrl-D, or by its context.
var ErrNoAnswer = errors.New("the question was not answered")

// Confirm asks a question, and reports whether the answer is yes. The default is no.
func (t *Terminal) Confirm(ctx context.Context, question string) (bool, error) {
	for {
		answer, err := t.prompt(ctx, question+" [y/N] ", false)
		if err != nil {
			return false, err
		}
		switch strings.ToLower(strings.TrimSpace(answer)) {
		case "y", "yes":
			return true, nil
		case "", "n", "no":
			return false, nil
		}
		t.Stderr.Printf("Answer y or n.\n")
	}
}

// Ask shows "label: " and returns the answer, without the spaces around it. If fallback is not
// empty, it is shown too, and stands for an empty answer.
func (t *Terminal) Ask(ctx context.Context, label, fallback string) (string, error) {
	if fallback != "" {
		label += " [" + fallback + "]"
	}
	answer, err := t.prompt(ctx, label+": ", false)
	if err != nil {
		return "", err
	}
	answer = strings.TrimSpace(answer)
	if answer == "" {
		return fallback, nil
	}
	return answer, nil
}

// AskPassword shows "label: " and returns the exact answer, which it does not show.
func (t *Terminal) AskPassword(ctx context.Context, label string) (string, error) {
	return t.prompt(ctx, label+": ", true)
}

// prompt shows a question and reads one line. If ctx ends first, the read is abandoned.
func (t *Terminal) prompt(ctx context.Context, question string, secret bool) (string, error) {
	if !t.Interactive() {
		return "", fmt.Errorf("cannot ask %q without a terminal", strings.TrimSpace(question))
	}
	if ctx.Err() != nil {
		return "", ErrNoAnswer
	}
	read := t.readLine
	if secret {
		// Raw mode begins before the question shows, so that no fast answer is echoed.
		fd, _ := descriptorOf(t.stdin)
		state, err := term.MakeRaw(fd)
		if err != nil {
			return "", fmt.Errorf("turn off the terminal's echo: %w", err)
		}
		defer t.Stderr.Printf("\n")
		defer func() { _ = term.Restore(fd, state) }()
		read = t.readRawLine
	}
	t.Stderr.Printf("%s", question)

	type result struct {
		line string
		err  error
	}
	results := make(chan result, 1)
	go func() {
		line, err := read()
		results <- result{line, err}
	}()
	select {
	case <-ctx.Done():
		return "", ErrNoAnswer
	case r := <-results:
		if errors.Is(r.err, io.EOF) {
			return "", ErrNoAnswer
		}
		if r.err == nil && !secret {
			t.noteEchoedLine()
		}
		return r.line, r.err
	}
}

// noteEchoedLine records that the terminal's echo of an answer has ended the question's line.
func (t *Terminal) noteEchoedLine() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.Stderr.midLine = false
}

// readLine reads a byte at a time, which leaves later lines for later questions.
func (t *Terminal) readLine() (string, error) {
	var line []byte
	for next := make([]byte, 1); ; line = append(line, next[0]) {
		if _, err := io.ReadFull(t.stdin, next); err != nil {
			return "", err
		}
		if next[0] == '\n' {
			return string(line), nil
		}
	}
}

// readRawLine reads a line in raw mode, with the usual editing keys. Ctrl-C gives [io.EOF].
func (t *Terminal) readRawLine() (string, error) {
	keyboard := struct {
		io.Reader
		io.Writer
	}{t.stdin, io.Discard}
	return term.NewTerminal(keyboard, "").ReadPassword("")
}
