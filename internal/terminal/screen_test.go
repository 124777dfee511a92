//go:build unix

package terminal

import (
	"context"
	"io"
	"os"
	"strings"
	"testing"

	"github.com/creack/pty"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/term"
)

// A screen is the person's side of a pseudo-terminal.
type screen struct {
	t      *testing.T
	device *os.File
}

func newScreen(t *testing.T, variables ...string) (*Terminal, screen) {
	for _, variable := range append([]string{"TERM=xterm", "NO_COLOR="}, variables...) {
		name, value, _ := strings.Cut(variable, "=")
		t.Setenv(name, value)
	}
	device, tty, err := pty.Open()
	require.NoError(t, err)
	t.Cleanup(func() {
		_ = device.Close()
		_ = tty.Close()
	})
	return New(tty, tty, tty), screen{t, device}
}

// readThrough returns what the screen receives, up to and including end.
func (s screen) readThrough(end string) string {
	var text []byte
	for next := make([]byte, 1); !strings.HasSuffix(string(text), end); text = append(text, next[0]) {
		if _, err := io.ReadFull(s.device, next); !assert.NoError(s.t, err) {
			break
		}
	}
	return strings.ReplaceAll(string(text), "\r\n", "\n")
}

// answer types keys once the question has shown.
func (s screen) answer(question, keys string) {
	s.readThrough(question)
	_, err := s.device.WriteString(keys)
	assert.NoError(s.t, err)
}

func TestColorFollowsTheEnvironment(t *testing.T) {
	for variable, want := range map[string]string{"TERM=xterm": "\x1b[31mbad \x1b[0m.", "NO_COLOR=1": "bad .", "TERM=dumb": "bad ."} {
		terminal, screen := newScreen(t, variable)
		terminal.Stdout.Printf("%-4s.", Red("bad"))
		require.Equal(t, want, screen.readThrough("."), variable)
	}
}

func TestBarStaysBelowBothStreams(t *testing.T) {
	terminal, screen := newScreen(t)
	bar := terminal.Bar()
	bar.Update(Progress{Label: "job", Done: 1})
	terminal.Stderr.Printf("log\n")
	terminal.Stdout.Printf("result\n")
	bar.Clear()
	terminal.Stdout.Printf("end.")
	want := strings.ReplaceAll("|job: 1|log\njob: 1|result\njob: 1|end.", "|", eraseLine)
	require.Equal(t, want, screen.readThrough("end."))
}

func TestDumbTerminalGetsNoControlSequence(t *testing.T) {
	terminal, screen := newScreen(t, "TERM=dumb")
	terminal.Bar().Update(Progress{Label: "job", Done: 1})
	terminal.StartLine()
	terminal.Stdout.Printf("end.")
	require.Equal(t, "end.", screen.readThrough("end."))
}

func TestConfirmNeedsAYes(t *testing.T) {
	for keys, want := range map[string]bool{"y\r": true, "YES\r": true, "\r": false, "n\r": false, "yo\rn\r": false, "yo\ry\r": true} {
		terminal, screen := newScreen(t)
		go screen.answer("Erase? [y/N] ", keys)
		agreed, err := terminal.Confirm(t.Context(), "Erase?")
		require.NoError(t, err)
		require.Equal(t, want, agreed, "%q", keys)
	}
}

func TestAsk(t *testing.T) {
	for want, keys := range map[string]string{"é.db": " é.db \r", "shop.db": "\r"} {
		terminal, screen := newScreen(t)
		go screen.answer("Destination [shop.db]: ", keys)
		answer, err := terminal.Ask(t.Context(), "Destination", "shop.db")
		require.NoError(t, err)
		require.Equal(t, want, answer)
	}
}

func TestPasswordIsExactAndNotShown(t *testing.T) {
	terminal, screen := newScreen(t)
	shown := make(chan string)
	go func() {
		screen.answer("Password: ", " sécret!x\x7f\r")
		shown <- screen.readThrough("\n")
	}()
	password, err := terminal.AskPassword(t.Context(), "Password")
	require.NoError(t, err)
	require.Equal(t, " sécret!", password)
	require.Equal(t, "\n", <-shown)
}

func TestPromptEndsWithoutAnAnswerAndRestoresTheTerminal(t *testing.T) {
	for name, keys := range map[string]string{"Ctrl-C": "ab\x03", "Ctrl-D": "\x04", "signal": ""} {
		terminal, screen := newScreen(t)
		before, err := term.GetState(terminal.Stderr.fd)
		require.NoError(t, err)
		ctx, cancel := context.WithCancel(t.Context())
		go func() {
			screen.answer("Password: ", keys)
			if keys == "" {
				cancel()
			}
		}()
		_, err = terminal.AskPassword(ctx, "Password")
		cancel()
		require.ErrorIs(t, err, ErrNoAnswer, name)
		after, err := term.GetState(terminal.Stderr.fd)
		require.NoError(t, err)
		require.Equal(t, before, after, name)
	}
}
