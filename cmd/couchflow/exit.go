package main

import (
	"context"
	"errors"
	"fmt"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/couchflow/couchflow/internal/terminal"
)

const (
	exitSuccess = 0
	exitFailure = 1 // also differences, and problems found
	exitUsage   = 2
)

// errReported makes a command exit with 1 and no message. A command returns it when its
// result already shows the differences or problems.
var errReported = errors.New("the command found problems")

// A usageError is a mistake in the command line.
type usageError struct{ error }

func usageErrorf(format string, args ...any) error {
	return usageError{fmt.Errorf(format, args...)}
}

// execute runs a command line, reports its error, and returns the exit code.
func (a *app) execute(ctx context.Context, args []string) int {
	root := newRootCommand(a)
	root.SetOut(a.stdout)
	root.SetErr(a.stderr)
	cmd, err := executeCommand(ctx, root, args)
	if writeErr := a.stdout.Err(); writeErr != nil && (err == nil || errors.Is(err, errReported)) {
		err = fmt.Errorf("write the result: %w", writeErr)
	}
	if err == nil {
		return exitSuccess
	}
	if ctx.Err() != nil && errors.Is(err, context.Canceled) {
		err = errors.New("interrupted before the work was done")
	}
	a.reportError(cmd, err)
	if errors.As(err, new(usageError)) {
		return exitUsage
	}
	return exitFailure
}

func (a *app) reportError(cmd *cobra.Command, err error) {
	readerHasLeft := errors.Is(err, syscall.EPIPE) && errors.Is(a.stdout.Err(), syscall.EPIPE)
	if readerHasLeft || errors.Is(err, errReported) {
		return
	}
	if logger := a.jsonLogger.Load(); logger != nil {
		logger.Error("the command has failed", "error", err)
		return
	}
	a.terminal.StartLine()
	a.stderr.Printf("%s %v\n", terminal.Red("Error:"), err)
	if errors.As(err, new(usageError)) && cmd.Name() != "help" {
		a.stderr.Printf("Run \"%s --help\" for usage.\n", cmd.CommandPath())
	}
}
