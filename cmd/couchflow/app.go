package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"sync/atomic"

	"github.com/spf13/cobra"

	"github.com/couchflow/couchflow/internal/terminal"
	"github.com/couchflow/couchflow/jobs"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/driver/alldrivers"
)

// An app is what all commands share.
type app struct {
	terminal       *terminal.Terminal
	stdout, stderr *terminal.Writer
	drivers        []driver.Driver

	// These fields are the flags that several commands have.
	configFlag string
	job        string
	json       bool
	yes        bool

	// jsonLogger is set by a command whose logs are JSON, so that every line of stderr is.
	jsonLogger atomic.Pointer[slog.Logger]
}

func newApp(stdin io.Reader, stdout, stderr io.Writer) *app {
	t := terminal.New(stdin, stdout, stderr)
	if t.Stdout.IsTerminal() {
		stdout = t.Stdout // A file or a pipe gets the exact bytes of the stdout output.
	}
	return &app{terminal: t, stdout: t.Stdout, stderr: t.Stderr, drivers: alldrivers.New(stdout)}
}

// notify tells the user what the process is doing.
func (a *app) notify(message string) {
	if logger := a.jsonLogger.Load(); logger != nil {
		logger.Info(message)
		return
	}
	a.stderr.Printf("%s\n", message)
}

// The names of the config that commands look for in the current directory.
const (
	configName      = "couchflow.jsonc"
	plainConfigName = "couchflow.json"
)

var errNoConfig = errors.New(`this directory has no couchflow.jsonc; create one with "couchflow init", or name a config with --config FILE`)

// findConfig returns the path of the config, or errNoConfig.
func (a *app) findConfig() (string, error) {
	if info, err := os.Stat(a.configFlag); err == nil && info.IsDir() {
		return "", usageErrorf("--config takes a file, and %s is a directory; did you mean %q?", a.configFlag, filepath.Join(a.configFlag, configName))
	}
	if a.configFlag != "" {
		return a.configFlag, nil
	}
	var found []string
	for _, name := range []string{configName, plainConfigName} {
		if _, err := os.Lstat(name); !errors.Is(err, fs.ErrNotExist) {
			found = append(found, name)
		}
	}
	switch len(found) {
	case 0:
		return "", errNoConfig
	case 1:
		return found[0], nil
	}
	return "", fmt.Errorf("this directory has both %s and %s; remove one, or choose with --config FILE", configName, plainConfigName)
}

// loadConfig finds the config and reads it.
func (a *app) loadConfig() (*jobs.File, error) {
	path, err := a.findConfig()
	if err != nil {
		return nil, err
	}
	return jobs.Load(path, a.drivers)
}

// addJSONFlag gives cmd the flag --json, which sets a.json.
func (a *app) addJSONFlag(cmd *cobra.Command) {
	cmd.Flags().BoolVar(&a.json, "json", false, "print the result as JSON")
}

// printJSON prints a command's result as one JSON value.
func (a *app) printJSON(result any) error {
	encoder := json.NewEncoder(a.stdout)
	encoder.SetEscapeHTML(false)
	if a.stdout != a.stderr { // Among the messages on stderr, the value is one line.
		encoder.SetIndent("", "  ")
	}
	return encoder.Encode(result)
}

// yieldStdout sends the command's result to stderr if one of the jobs writes its documents to stdout.
func (a *app) yieldStdout(api *apiClient, jobs ...jobRef) {
	for _, job := range jobs {
		if status, err := api.manager.Status(job.ID); err == nil && status.Output == "stdout" {
			a.stdout = a.stderr
		}
	}
}

// addJobFlag gives cmd the flag --job, which sets a.job. The usage should have `NAME` in it.
func (a *app) addJobFlag(cmd *cobra.Command, usage string) {
	cmd.Flags().StringVar(&a.job, "job", "", usage)
	_ = cmd.RegisterFlagCompletionFunc("job", a.completeJob) // The flag exists.
}

// completeJob offers the jobs of the config. It opens no database, so that it answers at once.
func (a *app) completeJob(*cobra.Command, []string, string) ([]string, cobra.ShellCompDirective) {
	config, err := a.loadConfig()
	if err != nil {
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	return config.Jobs, cobra.ShellCompDirectiveNoFileComp
}

// addYesFlag gives cmd the flag --yes, which answers [app.confirm].
func (a *app) addYesFlag(cmd *cobra.Command) {
	cmd.Flags().BoolVarP(&a.yes, "yes", "y", false, "do not ask for confirmation; required without a terminal")
}

var errDeclined = errors.New("canceled; nothing was changed")

// confirm returns nil if the user agrees to a question, such as "Discard 3 dead letters?".
func (a *app) confirm(ctx context.Context, question string) error {
	if a.yes {
		return nil
	}
	if !a.terminal.Interactive() {
		return usageErrorf("there is no terminal to confirm on, so add --yes to answer this:\n%s", question)
	}
	agreed, err := a.terminal.Confirm(ctx, question)
	if errors.Is(err, terminal.ErrNoAnswer) {
		return errDeclined
	}
	if err != nil {
		return err
	}
	if !agreed {
		return errDeclined
	}
	return nil
}
