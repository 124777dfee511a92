package main

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/terminal"
	"github.com/couchflow/couchflow/jobs/worker"
)

// A checkCommand does the work of "couchflow check".
type checkCommand struct{ *app }

func newCheckCommand(app *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "check",
		Short: "Test the config, logins, grants, tables and stores",
		Long: `Test the config and the state, and each enabled job's source, destination and
store for attachments. Print what passed, and every problem with its remedy.
Servers are tested once the config itself is valid.

The check writes nothing, so it is safe beside a running job. For the same
reason it cannot prove that a bucket or a webhook accepts writes.

The exit code is 1 if there is a problem. Warnings do not change it.`,
		Example: `  couchflow check
  couchflow check --json`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			path, err := app.findConfigOrState()
			if err != nil {
				return err
			}
			report := worker.Check(cmd.Context(), worker.Config{Path: path, Drivers: app.drivers})
			if err := cmd.Context().Err(); err != nil {
				return err
			}
			return checkCommand{app}.printCheck(viewCheck(report))
		},
	}
	app.addJSONFlag(cmd)
	return cmd
}

// A checkView is the result of "check". Its own outcome is that of the config and the state,
// but its status also covers the jobs.
type checkView struct {
	checkOutcome
	Jobs []jobCheckView `json:"jobs"`
}

type jobCheckView struct {
	ID   string `json:"job_id"`
	Name string `json:"name"`
	checkOutcome
}

// A checkOutcome has the members of the API's reply to a test, and the stages that passed.
type checkOutcome struct {
	Status   string         `json:"status"`
	Passed   []string       `json:"passed"`
	Failures []checkFailure `json:"failures"`
	Warnings []string       `json:"warnings"`
}

type checkFailure struct {
	Stage string `json:"stage"`
	Error string `json:"error"`
}

const checkFailed = "failed"

func newCheckOutcome(warnings []string) checkOutcome {
	return checkOutcome{Status: "ok", Passed: []string{}, Failures: []checkFailure{}, Warnings: append([]string{}, warnings...)}
}

// add records a stage's result. Each line of err is a failure, unless it is indented.
func (o *checkOutcome) add(stage string, err error) {
	if err == nil {
		o.Passed = append(o.Passed, stage)
		return
	}
	o.Status = checkFailed
	for line := range strings.SplitSeq(strings.ReplaceAll(err.Error(), "\n\t", " "), "\n") {
		o.Failures = append(o.Failures, checkFailure{Stage: stage, Error: line})
	}
}

func viewCheck(report worker.Report) checkView {
	view := checkView{checkOutcome: newCheckOutcome(report.Warnings), Jobs: []jobCheckView{}}
	view.add("config", report.ConfigErr)
	if report.ConfigErr == nil || report.StateErr != nil {
		view.add("state", report.StateErr)
	}
	for _, result := range report.Jobs {
		job := jobCheckView{ID: result.ID, Name: result.Name, checkOutcome: newCheckOutcome(result.Warnings)}
		for _, stage := range result.Passed {
			isInState := stage == couchflow.StageCheckpoint || stage == couchflow.StageDLQ
			if !isInState || report.StateErr == nil {
				job.add(string(stage), nil)
			}
		}
		for _, failure := range result.Failures {
			if staged, ok := errors.AsType[*couchflow.Error](failure); ok {
				job.add(string(staged.Stage), staged.Err)
			} else {
				job.add("config", failure)
			}
		}
		if job.Status == checkFailed {
			view.Status = checkFailed
		}
		view.Jobs = append(view.Jobs, job)
	}
	return view
}

// printCheck returns errReported if the check has failed.
func (c checkCommand) printCheck(view checkView) error {
	if !c.json {
		c.printCheckText(view)
	} else if err := c.printJSON(view); err != nil {
		return err
	}
	if view.Status == checkFailed {
		return errReported
	}
	return nil
}

func (c checkCommand) printCheckText(view checkView) {
	c.printCheckOutcome(view.checkOutcome, "")
	problems := len(view.Failures)
	for _, job := range view.Jobs {
		c.stdout.Printf("\n%s\n", terminal.Bold("Job "+terminal.Line(job.Name)))
		c.printCheckOutcome(job.checkOutcome, "  ")
		problems += len(job.Failures)
	}
	switch {
	case problems == 0:
		c.stdout.Printf("\nNo problems found.\n")
	case !slices.Contains(view.Passed, "config") && len(view.Jobs) == 0:
		c.stdout.Printf("\nFound %s. The servers are tested once the config is valid.\n", countOf(problems, "problem"))
	default:
		c.stdout.Printf("\nFound %s.\n", countOf(problems, "problem"))
	}
}

func (c checkCommand) printCheckOutcome(outcome checkOutcome, indent string) {
	printLine := func(verdict terminal.Styled, text string) {
		c.stdout.Printf("%s%-7s  %s\n", indent, verdict, terminal.Line(text))
	}
	var passed []string
	for _, stage := range outcome.Passed {
		passed = append(passed, stageInWords(stage))
	}
	if len(passed) > 0 {
		printLine(terminal.Green("ok"), strings.Join(passed, ", "))
	}
	for _, failure := range outcome.Failures {
		printLine(terminal.Red("PROBLEM"), fmt.Sprintf("%s: %s", stageInWords(failure.Stage), failure.Error))
	}
	for _, warning := range outcome.Warnings {
		printLine(terminal.Yellow("warning"), warning)
	}
}

func stageInWords(stage string) string {
	switch couchflow.Stage(stage) {
	case couchflow.StageSink:
		return "destination"
	case couchflow.StageDLQ:
		return "dead letters"
	default:
		return stage
	}
}
