package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"strings"

	"github.com/spf13/cobra"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/jobs"
)

// verifyFlags are the options of verify. Their JSON is the API's request.
type verifyFlags struct {
	Depth       string `json:"depth"`
	Origin      string `json:"origin,omitempty"`
	Repair      bool   `json:"repair"`
	RemoveExtra bool   `json:"remove_extra"`
	Force       bool   `json:"force"`
	listsAll    bool
}

var verifyDepths = []string{string(couchflow.DepthRevisions), string(couchflow.DepthContents)}

// A verifyCommand does the work of "couchflow verify".
type verifyCommand struct{ *app }

func newVerifyCommand(app *app) *cobra.Command {
	var flags verifyFlags
	cmd := &cobra.Command{
		Use:   "verify",
		Short: "Compare the copy with the source, and repair it",
		Long: `Compare each job's destination with its source, and list the documents that
differ. Without --repair, nothing is changed. A job that is not enabled is
skipped, unless --job names it.

The exit code is 0 for a true copy, also if it took a repair. It is 1 if a
difference remains, if a dead letter keeps a document out of the copy, or if a
job or a part of its copy could not be checked. Documents that the job is set to
leave out or to keep are counted, and are no differences.

A running job first catches up, and goes on following its source. For a job that
is not running, the changes that it has not read yet count as differences.

Documents that only the destination has may be the only copy, so --repair leaves
them. --remove-extra and --force ask for confirmation. Ctrl-C cancels the
verification, and what it has repaired stays repaired.`,
		Example: `  couchflow verify
  couchflow verify --depth contents --repair
  couchflow verify --job orders --repair --remove-extra
  couchflow verify --job users --origin userdb-616e6e
  couchflow verify --json | jq -r '.jobs[].differences[].doc_id'`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := flags.check(); err != nil {
				return err
			}
			return app.withAPI(cmd.Context(), func(api *apiClient) error { return verifyCommand{app}.verifyJobs(cmd.Context(), api, flags) })
		},
	}
	cmd.Flags().StringVar(&flags.Depth, "depth", verifyDepths[0], "compare at this `DEPTH`: revisions, or contents for every value and attachment")
	_ = cmd.RegisterFlagCompletionFunc("depth", cobra.FixedCompletions(verifyDepths, cobra.ShellCompDirectiveNoFileComp)) // The flag exists.
	cmd.Flags().BoolVar(&flags.Repair, "repair", false, "deliver the documents that are missing or stale")
	cmd.Flags().BoolVar(&flags.RemoveExtra, "remove-extra", false, "with --repair, remove the documents that only the destination has")
	cmd.Flags().BoolVar(&flags.Force, "force", false, "with --repair, go on after a reset of the source, and remove any number of documents")
	cmd.Flags().BoolVar(&flags.listsAll, "all", false, "list every document that differs, and not only the first ten")
	addOriginFlag(cmd, &flags.Origin, "compare only the database or collection with this `NAME`")
	app.addJobFlag(cmd, "only the job with this `NAME` or id")
	app.addJSONFlag(cmd)
	app.addYesFlag(cmd)
	return cmd
}

func (f verifyFlags) check() error {
	switch {
	case f.Depth != verifyDepths[0] && f.Depth != verifyDepths[1]:
		return usageErrorf("--depth must be revisions or contents, not %q%s", f.Depth, suggest(f.Depth, verifyDepths))
	case f.RemoveExtra && !f.Repair:
		return usageErrorf("--remove-extra needs --repair")
	case f.Force && !f.Repair:
		return usageErrorf("--force needs --repair")
	}
	return nil
}

// A verifyReport is the outcome of verifying one job.
type verifyReport struct {
	JobID       string                  `json:"job_id"`
	Name        string                  `json:"name"`
	IsTrueCopy  bool                    `json:"true_copy"`
	State       string                  `json:"state"`
	Error       *operationFailure       `json:"error"`
	Result      *couchflow.Verification `json:"result"`
	Differences []difference            `json:"differences"`
	// IsTruncated is set if there were more differences than a verification keeps.
	IsTruncated bool `json:"truncated"`

	howFar                 string
	hasNeverRun, isRunning bool
	hasManyOrigins         bool
	failingOrigins         []originStatus
}

type difference struct {
	DocID      string `json:"doc_id"`
	Origin     string `json:"origin"`
	Kind       string `json:"kind"`
	IsRepaired bool   `json:"repaired"`
}

func (c verifyCommand) verifyJobs(ctx context.Context, api *apiClient, flags verifyFlags) error {
	chosen, err := api.jobs(ctx, c.job)
	if err != nil {
		return err
	}
	if flags.Origin != "" && len(chosen) > 1 {
		return usageErrorf("--origin is for one job, so choose one with --job: %s", listNames(namesOf(chosen)))
	}
	chosen = c.skipDisabled(api, chosen)
	if len(chosen) == 0 {
		return errors.New("there is no job to verify")
	}
	if err := c.confirmRepair(ctx, api, chosen, flags); err != nil {
		return err
	}

	var reports []*verifyReport
	var outcome error
	for i, job := range chosen {
		report := &verifyReport{JobID: job.ID, Name: job.Name, Differences: []difference{}}
		if err := c.verifyJob(ctx, api, job, flags, report); err != nil {
			report.State = operationFailed
			report.Error = &operationFailure{Message: err.Error(), Class: couchflow.ClassFatal}
		}
		if !report.IsTrueCopy {
			outcome = errReported
		}
		if c.json {
			reports = append(reports, report)
			continue
		}
		if i > 0 {
			c.stdout.Printf("\n")
		}
		printer := verifyPrinter{app: c.app, flags: flags, report: report}
		if len(chosen) > 1 || c.job != "" {
			printer.jobFlag = job.Name
		}
		printer.print()
	}
	if c.json {
		if err := c.printJSON(map[string]any{"jobs": reports}); err != nil {
			return err
		}
	}
	return outcome
}

// confirmRepair asks before a repair that can destroy the only copy of a document.
func (c verifyCommand) confirmRepair(ctx context.Context, api *apiClient, chosen []jobRef, flags verifyFlags) error {
	if !flags.RemoveExtra && !flags.Force {
		return nil
	}
	switch {
	case flags.RemoveExtra && flags.Force:
		c.stderr.Printf("This removes every document that only the destination has, however many there are. They may be the only copy.\n")
	case flags.RemoveExtra:
		c.stderr.Printf("This removes the documents that only the destination has, if they are at most a tenth of it. They may be the only copy.\n")
	}
	if flags.Force {
		c.stderr.Printf("If the source was restored or replaced, its documents overwrite newer ones in the destination.\n")
	}
	c.stderr.Printf("To see the documents first, run: %s\n", c.commandLine(withOrigin("verify --all", flags.Origin), c.job))
	var names []string
	for _, job := range chosen {
		names = append(names, describeScope(job, flags.Origin))
		if flags.Force && flags.RemoveExtra {
			c.warnOfDeletedOrigins(ctx, api, job, flags.Origin)
		}
	}
	return c.confirm(ctx, fmt.Sprintf("Repair %s in this way?", strings.Join(names, ", ")))
}

// verifyJob verifies one job, and fills in its report.
func (c verifyCommand) verifyJob(ctx context.Context, api *apiClient, job jobRef, flags verifyFlags, report *verifyReport) error {
	lasting := context.WithoutCancel(ctx) // A verification that has finished is reported even after Ctrl-C.
	var checkpoint savedCheckpoint
	checkpointErr := api.get(ctx, job.path("/checkpoint"), &checkpoint) // The verification reports a store that is down.
	if ctx.Err() == nil {
		c.stderr.Printf("Verifying the %s of %s.\n", flags.Depth, describeScope(job, flags.Origin))
		c.warnOfOrigin(ctx, api, flags.Origin, job)
	}
	op, err := c.runOperation(ctx, api, job, "/verify", flags)
	if err != nil {
		return err
	}
	report.State = op.State
	report.Error = op.Error
	report.hasManyOrigins = api.hasManyOrigins(lasting, job)
	failing := url.Values{"origin": {flags.Origin}, "state": {string(couchflow.OriginFailing)}}
	report.failingOrigins, _ = api.origins(lasting, job, failing, maxBatchItems) // They only add to the advice.
	report.howFar = op.howFar()
	report.isRunning = api.status(job).State == jobs.StateRunning
	report.hasNeverRun = checkpointErr == nil && checkpoint.SavedAt == nil && !report.isRunning
	if op.State != operationSucceeded {
		return nil
	}
	if err := json.Unmarshal(op.Result, &report.Result); err != nil {
		return fmt.Errorf("read the verification's result: %w", err)
	}
	if err := readDifferences(lasting, api, op, report); err != nil {
		return fmt.Errorf("read the verification's differences: %w", err)
	}
	report.IsTrueCopy = report.Result.IsClean() && report.Result.Intended.DeadLettered == 0
	return nil
}

// readDifferences adds the differences to a report. An operation keeps only so many, which bounds the memory.
func readDifferences(ctx context.Context, api *apiClient, op *operation, report *verifyReport) error {
	for after := ""; ; {
		var page struct {
			Differences []difference `json:"differences"`
			IsTruncated bool         `json:"truncated"`
			Next        string       `json:"next"`
		}
		if err := api.get(ctx, fmt.Sprintf("%s/differences?limit=%d&after=%s", op.path(), maxBatchItems, after), &page); err != nil {
			return err
		}
		report.Differences = append(report.Differences, page.Differences...)
		report.IsTruncated = page.IsTruncated
		if page.Next == "" {
			sortDifferences(report.Differences)
			return nil
		}
		after = page.Next
	}
}
