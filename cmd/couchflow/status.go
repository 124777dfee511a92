package main

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/terminal"
	"github.com/couchflow/couchflow/jobs"
)

func newStatusCommand(app *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show each job's state, backlog, dead letters and last error",
		Long: `Show each job's state, backlog, dead letters, last verification and last error,
with its warnings, the operations under way, and its id if that is not its name.

The figures of a running job come from its process, and are about a second old.
For any other job they come from the state database, and the source is asked for
the backlog. That counts the database's changes, even those that a filter will
leave out. The last error of a run is shown until a later run works.

Status changes nothing. It exits 0 whatever state the jobs are in.`,
		Example: `  couchflow status
  couchflow status --job orders --json`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return app.withReportAPI(cmd.Context(), func(api *apiClient) error { return app.showStatus(cmd.Context(), api) })
		},
	}
	app.addJobFlag(cmd, "only the job with this `NAME` or id")
	app.addJSONFlag(cmd)
	return cmd
}

func (a *app) showStatus(ctx context.Context, api *apiClient) error {
	chosen, err := api.jobs(ctx, a.job)
	if err != nil {
		return err
	}
	states := make([]json.RawMessage, len(chosen))
	var readers errgroup.Group // A source that does not answer must not hold up the other jobs.
	readers.SetLimit(16)
	for i, job := range chosen {
		readers.Go(func() error { return api.get(ctx, job.path("/state"), &states[i]) })
	}
	if err := cmp.Or(readers.Wait(), ctx.Err()); err != nil {
		return err
	}
	if a.json {
		return a.printJSON(map[string]any{"jobs": states})
	}
	if len(states) == 0 {
		a.stdout.Printf("There are no jobs.\n")
	}
	for i, text := range states {
		var state jobStatus
		if err := json.Unmarshal(text, &state); err != nil {
			return err
		}
		if i > 0 {
			a.stdout.Printf("\n")
		}
		state.isEnabled = api.status(chosen[i]).Enabled
		state.print(a.stdout)
	}
	return nil
}

// A jobStatus is the part of a job's state in the API that status prints.
type jobStatus struct {
	JobID            string                  `json:"job_id"`
	Name             string                  `json:"name"`
	Status           jobs.State              `json:"status"`
	Phase            couchflow.State         `json:"phase"`
	Replicas         []string                `json:"replicas"`
	RestartAt        time.Time               `json:"restart_at"`
	Backlog          *int64                  `json:"backlog"`
	DeadLetters      *int64                  `json:"dead_letters"`
	LastVerification *couchflow.Verification `json:"last_verification"`
	Error            *jobFailure             `json:"error"`
	LastUpdated      time.Time               `json:"last_updated"`
	LastError        *jobFailure             `json:"last_error"`
	LastErrorAt      time.Time               `json:"last_error_at"`
	// Warnings include the doubts, and the need for a backfill.
	Warnings   []string            `json:"warnings"`
	Operations []operationUnderWay `json:"operations"`

	isEnabled bool
}

type jobFailure struct {
	Message string `json:"message"`
	Stage   string `json:"stage"`
}

type operationUnderWay struct {
	Kind     string             `json:"kind"`
	State    string             `json:"state"`
	Progress couchflow.Progress `json:"progress"`
	Error    *jobFailure        `json:"error"`
}

func (s jobStatus) print(w *terminal.Writer) {
	w.Printf("%s\n", terminal.Bold(terminal.Line(s.Name)))
	table := w.Table()
	if s.JobID != s.Name {
		table.Row("  Job id", s.JobID)
	}
	table.Row("  State", s.describeState())
	if len(s.Replicas) > 0 {
		table.Row("  Process", strings.Join(s.Replicas, ", "))
	}
	table.Row("  Backlog", countOrUnknown(s.Backlog))
	if s.DeadLetters != nil && *s.DeadLetters > 0 {
		table.Row("  Dead letters", terminal.Yellow(terminal.Count(*s.DeadLetters)))
	} else {
		table.Row("  Dead letters", countOrUnknown(s.DeadLetters))
	}
	table.Row("  Last verification", s.describeVerification())
	table.Row("  Last error", s.describeLastError())
	for _, op := range s.Operations {
		table.Row("  Operation", op.describe())
	}
	for _, warning := range s.Warnings {
		table.Row("  Warning", terminal.Yellow(warning))
	}
	table.Flush()
}

func (s jobStatus) describeState() any {
	phase := strings.ReplaceAll(string(s.Phase), "_", " ")
	switch {
	case s.Status == jobs.StateRunning && s.Phase == couchflow.StateRetrying:
		return terminal.Yellow("running, retrying")
	case s.Status == jobs.StateRunning && s.Phase == couchflow.StateIdle:
		return terminal.Green("running, starting")
	case s.Status == jobs.StateRunning:
		return terminal.Green("running, " + phase)
	case s.Status == jobs.StateError && s.RestartAt.IsZero():
		return terminal.Red("halted")
	case s.Status == jobs.StateError:
		return terminal.Red("failed, restarts at " + localTime(s.RestartAt))
	case !s.isEnabled:
		return "not enabled"
	case s.Status == jobs.StateIdle:
		return "never run"
	}
	return "stopped"
}

func (s jobStatus) describeVerification() any {
	v := s.LastVerification
	if v == nil {
		return "none"
	}
	text := fmt.Sprintf("%s, %s: %s checked", localTime(v.FinishedAt), v.Depth, terminal.Count(v.Checked))
	if v.Repaired > 0 {
		text += ", " + terminal.Count(v.Repaired) + " repaired"
	}
	switch {
	case v.Unrepaired > 0:
		return terminal.Red(text + ", " + terminal.Count(v.Unrepaired) + " different")
	case v.Intended.DeadLettered > 0:
		return terminal.Yellow(text + ", " + terminal.Count(v.Intended.DeadLettered) + " kept out of the copy as dead letters")
	case !v.IsClean():
		return terminal.Yellow(text + ", but not the whole copy")
	case v.Repaired > 0:
		return text
	}
	return text + ", no differences"
}

func (s jobStatus) describeLastError() any {
	switch {
	case s.Error != nil:
		return terminal.Red(s.Error.describeAt(s.LastUpdated))
	case s.LastError != nil:
		return s.LastError.describeAt(s.LastErrorAt)
	}
	return "none"
}

func (f *jobFailure) describeAt(at time.Time) string {
	if f.Stage == "" {
		return localTime(at) + ": " + f.Message
	}
	return localTime(at) + ", " + f.Stage + ": " + f.Message
}

func (op operationUnderWay) describe() string {
	text := op.Kind + ", " + op.State
	switch progress := op.Progress; {
	case progress.Total > 0:
		text += ", " + terminal.Count(progress.Done) + " of " + terminal.Count(progress.Total)
	case progress.Done > 0:
		text += ", " + terminal.Count(progress.Done) + " done"
	}
	if op.Progress.Reason != "" {
		text += " (" + op.Progress.Reason + ")"
	}
	if op.Error != nil {
		text += "; its last attempt failed: " + op.Error.Message
	}
	return text
}

func countOrUnknown(count *int64) string {
	if count == nil {
		return "unknown"
	}
	return terminal.Count(*count)
}

func localTime(t time.Time) string { return t.Local().Format("2006-01-02 15:04:05 MST") }
