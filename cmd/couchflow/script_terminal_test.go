package main

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/creack/pty"
)

// terminalMain is the scripts' program "terminal", which runs another on a pseudo-terminal:
//
//	terminal [REGEXP ANSWER]... -- PROGRAM [ARG...]
//
// It waits for each REGEXP in turn, and types its ANSWER and Enter. The answers ^C and ^D
// are those keys. All that the screen received becomes stdout, with \n to end lines. The
// exit code is the program's, or 99 if a REGEXP never showed.
func terminalMain() {
	code, err := runOnTerminal(os.Args[1:])
	if err != nil {
		fmt.Fprintln(os.Stderr, "terminal:", err)
		os.Exit(99)
	}
	os.Exit(code)
}

func runOnTerminal(args []string) (code int, err error) {
	split := slices.Index(args, "--")
	if split%2 != 0 || split == len(args)-1 {
		return 0, fmt.Errorf("usage: terminal [REGEXP ANSWER]... -- PROGRAM [ARG...]")
	}
	dialog := args[:split]
	program := exec.Command(args[split+1], args[split+2:]...)
	device, err := pty.StartWithSize(program, &pty.Winsize{Rows: 24, Cols: 100})
	if err != nil {
		return 0, err
	}
	time.AfterFunc(90*time.Second, func() { _ = program.Process.Kill() })

	var screen []byte
	answered := 0
	for chunk := make([]byte, 4096); ; {
		n, err := device.Read(chunk)
		if err != nil {
			break // The program has closed the terminal.
		}
		screen = append(screen, chunk[:n]...)
		for len(dialog) > 0 {
			match := regexp.MustCompile(dialog[0]).FindIndex(screen[answered:])
			if match == nil {
				break
			}
			answered += match[1]
			_, _ = device.WriteString(keysOf(dialog[1]))
			dialog = dialog[2:]
		}
	}
	_ = program.Wait() // The exit code tells.
	_, _ = os.Stdout.WriteString(strings.ReplaceAll(string(screen), "\r\n", "\n"))
	if len(dialog) > 0 {
		return 0, fmt.Errorf("the screen never showed %q", dialog[0])
	}
	return program.ProcessState.ExitCode(), nil
}

func keysOf(answer string) string {
	switch answer {
	case "^C":
		return "\x03"
	case "^D":
		return "\x04"
	}
	return answer + "\r"
}
