package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/terminal"
	"github.com/couchflow/couchflow/jobs"
)

// A statusCommand does the work of "couchflow status".
type statusCommand struct {
	*app
	listsAll bool
	origin   string
}

func newStatusCommand(app *app) *cobra.Command {
	c := &statusCommand{app: app}
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show each job's state, backlog, dead letters and last error",
		Long: `Show each job's state, backlog, dead letters, last verification and last error,
with its warnings, the operations under way, and its id if that is not its name.

The figures of a running job come from its process, and are about a second old.
For any other job they come from the state database, and the source is asked for
the backlog. That counts the database's changes, even those that a filter will
leave out. The last error of a run is shown until a later run works.

For a job with many databases or collections, status counts these origins by
their state, and lists the first ten that fail, with the cause. With --json,
origin_list has all that fail.

Status changes nothing. It exits 0 whatever state the jobs are in.`,
		Example: `  couchflow status
  couchflow status --job orders --json
  couchflow status --job users --all`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return app.withReportAPI(cmd.Context(), func(api *apiClient) error { return c.show(cmd.Context(), api) })
		},
	}
	cmd.Flags().BoolVar(&c.listsAll, "all", false, "list every origin of a job that has many, and not only those that fail")
	addOriginFlag(cmd, &c.origin, "list only the database or collection with this `NAME`, whatever its state")
	app.addJobFlag(cmd, "only the job with this `NAME` or id")
	app.addJSONFlag(cmd)
	return cmd
}

func (c *statusCommand) show(ctx context.Context, api *apiClient) error {
	chosen, err := api.jobs(ctx, c.job)
	if err != nil {
		return err
	}
	states := make([]jobStatus, len(chosen))
	var readers errgroup.Group // A source that does not answer must not hold up the other jobs.
	readers.SetLimit(16)
	for i, job := range chosen {
		readers.Go(func() error { return c.read(ctx, api, job, &states[i]) })
	}
	if err := cmp.Or(readers.Wait(), ctx.Err()); err != nil {
		return err
	}
	if c.origin != "" && !slices.ContainsFunc(states, func(s jobStatus) bool { return len(s.originList) > 0 }) {
		return fmt.Errorf("no job has seen the origin %q; to list the origins, run: %s", c.origin, c.commandLine("status --all", c.job))
	}
	if c.json {
		views := []map[string]any{}
		for _, state := range states {
			views = append(views, state.view())
		}
		return c.printJSON(map[string]any{"jobs": views})
	}
	if len(states) == 0 {
		c.stdout.Printf("There are no jobs.\n")
	}
	for i, state := range states {
		if i > 0 {
			c.stdout.Printf("\n")
		}
		state.print(c.stdout)
		jobFlag := c.job
		if len(chosen) > 1 {
			jobFlag = chosen[i].Name
		}
		c.printOriginList(state, jobFlag)
	}
	return nil
}

// read fills in the state of one job.
func (c *statusCommand) read(ctx context.Context, api *apiClient, job jobRef, state *jobStatus) error {
	var text json.RawMessage
	if err := api.get(ctx, job.path("/state"), &text); err != nil {
		return err
	}
	if err := errors.Join(json.Unmarshal(text, state), json.Unmarshal(text, &state.members)); err != nil {
		return err
	}
	state.isEnabled = api.status(job).Enabled
	if state.Origins == nil {
		return nil
	}
	query, limit := url.Values{"origin": {c.origin}}, 0
	if c.origin == "" && !c.listsAll {
		query.Set("state", string(couchflow.OriginFailing))
		if !c.json {
			limit = listedForPeople
		}
	}
	var err error
	state.originList, err = api.origins(ctx, job, query, limit)
	if hasCode(err, "no_checkpoints") { // Its warnings name the origins that fail.
		return nil
	}
	return err
}

func (c *statusCommand) printOriginList(state jobStatus, jobFlag string) {
	if len(state.originList) == 0 {
		return
	}
	c.stdout.Printf("\n")
	printOrigins(c.stdout, state.originList)
	if more := state.Origins.Failing - len(state.originList); more > 0 && c.origin == "" && !c.listsAll {
		c.stdout.Printf("  and %s more; --all or --json lists them\n", terminal.Count(more))
	}
	c.adviseResets(c.stdout, state.originList, jobFlag)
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
	// Origins is nil unless the job has many.
	Origins *couchflow.OriginSummary `json:"origins"`
	// Parts is 0 unless the job is split.
	Parts int `json:"parts"`

	isEnabled bool
	// members are all those of the API's reply.
	members    map[string]json.RawMessage
	originList []originStatus
}

// view returns the state for --json.
func (s jobStatus) view() map[string]any {
	view := map[string]any{}
	for name, value := range s.members {
		view[name] = value
	}
	if s.originList != nil {
		view["origin_list"] = s.originList
	}
	return view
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
	if s.Parts > 0 {
		table.Row("  Parts", terminal.Count(s.Parts))
	}
	if s.Origins != nil {
		table.Row("  Origins", s.describeOrigins())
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

func (s jobStatus) describeOrigins() any {
	text := describeOrigins(*s.Origins)
	if s.Status != jobs.StateRunning && countOrigins(*s.Origins) > 0 {
		text += ", when the job last ran"
	}
	if s.Origins.Failing > 0 {
		return terminal.Red(text)
	}
	return text
}

func (s jobStatus) describeVerification() any {
	v := s.LastVerification
	if v == nil {
		return "none"
	}
	text := fmt.Sprintf("%s, %s: %s checked", localTime(v.FinishedAt), v.Depth, terminal.Count(v.Checked))
	if v.Origin != "" {
		text += " in " + v.Origin
	}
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
