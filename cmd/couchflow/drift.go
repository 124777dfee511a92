package main

import (
	"context"
	"encoding/json"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/couchflow/couchflow/internal/terminal"
)

// A driftCommand does the work of "couchflow drift".
type driftCommand struct{ *app }

func newDriftCommand(app *app) *cobra.Command {
	var propose, accept bool
	cmd := &cobra.Command{
		Use:   "drift",
		Short: "List the fields that have no column, and add columns for them",
		Long: `List the paths of documents that had no column in the job's tables, or did not
fit their column. The job counts them as it runs.

With --propose, sample the database, and print the mapping with columns and
tables added, and their DDL. A proposal renames, retypes and removes nothing,
and asking for one changes nothing.

With --accept, confirm the proposal and save it in the job's mapping files. They
keep their comments, and a copy of each stays beside it. Every job that uses
those files takes the new mapping at its next start or reload, and then
backfills its old rows. A job that was made through the API takes it at once.`,
		Example: `  couchflow drift
  couchflow drift --propose
  couchflow drift --propose --json | jq -r .ddl > new-columns.sql
  couchflow drift --accept`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			ctx := cmd.Context()
			withAPI, work := app.withReportAPI, driftCommand{app}.showDrift
			switch {
			case accept:
				withAPI, work = app.withAPI, driftCommand{app}.acceptProposal
			case propose:
				work = driftCommand{app}.showProposal
			}
			return withAPI(ctx, func(api *apiClient) error {
				job, err := api.oneJob(ctx, app.job)
				if err != nil {
					return err
				}
				return work(ctx, api, job)
			})
		},
	}
	app.addJobFlag(cmd, "the job with this `NAME` or id; needed if there are several")
	cmd.Flags().BoolVar(&propose, "propose", false, "print the extended mapping and its DDL")
	cmd.Flags().BoolVar(&accept, "accept", false, "save the extended mapping")
	app.addYesFlag(cmd)
	app.addJSONFlag(cmd)
	return cmd
}

// A driftPath is one path in the API's replies. In a proposal it has no count and no time.
type driftPath struct {
	Table, Path, Type string
	Misfit            bool
	Count             int64
	FirstSeen         time.Time `json:"first_seen"`
}

func (p driftPath) cause() string {
	if p.Misfit {
		return "does not fit"
	}
	return "no column"
}

func (c driftCommand) showDrift(ctx context.Context, api *apiClient, job jobRef) error {
	var reply json.RawMessage
	if err := api.get(ctx, job.path("/drift"), &reply); err != nil {
		return err
	}
	if c.json {
		return c.printJSON(reply)
	}
	var drift struct {
		Paths     []driftPath
		Truncated bool
	}
	if err := json.Unmarshal(reply, &drift); err != nil {
		return err
	}
	if len(drift.Paths) == 0 {
		c.stdout.Printf("The job %q has counted no drift.\n", job.Name)
		return nil
	}
	table := c.stdout.Table("TABLE", "PATH", "TYPE", "CHANGES", "CAUSE", "FIRST SEEN")
	for _, p := range drift.Paths {
		table.Row(p.Table, p.Path, p.Type, terminal.Count(p.Count), p.cause(), localTime(p.FirstSeen))
	}
	table.Flush()
	if slices.ContainsFunc(drift.Paths, func(p driftPath) bool { return strings.Contains(p.Path, ".*") }) {
		c.stderr.Printf("A .* stands for member names that are not shown, since they may be values.\n")
	}
	if drift.Truncated {
		c.stdout.Printf("There are more such paths than these %d.\n", len(drift.Paths))
	}
	c.stderr.Printf("To see which columns can be added, run this command with --propose.\n")
	return nil
}
