package main

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/terminal"
)

// A backfillCommand does the work of "couchflow backfill".
type backfillCommand struct{ *app }

func newBackfillCommand(app *app) *cobra.Command {
	var documents documentFlags
	cmd := &cobra.Command{
		Use:   "backfill [ID...]",
		Short: "Deliver all documents again, or the given ones",
		Long: `Read documents from the source again, and deliver them like any other change.
Without ids, all documents are delivered, or all those of --origin. A running job
goes on following its source meanwhile.

A backfill leaves the checkpoint alone, and removes only the documents that the
job no longer selects. A webhook, a stream or Kafka receives each document again.

The exit code is 1 if a document was dead-lettered, if the source lacks one that
was named, or if one of many origins has failed. Ctrl-C cancels the backfill, and
what it has delivered stays.

If the job's output is stdout, the result goes to stderr, apart from the documents.`,
		Example: `  couchflow backfill
  couchflow backfill --job orders order:17 order:18
  couchflow backfill --from-file ids.txt
  couchflow backfill --job users --origin userdb-616e6e`,
		Args:              cobra.ArbitraryArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, args []string) error {
			ids, err := documents.readIDs(cmd, args)
			if err != nil {
				return err
			}
			return app.withAPI(cmd.Context(), func(api *apiClient) error { return backfillCommand{app}.backfill(cmd.Context(), api, documents, ids) })
		},
	}
	documents.register(cmd)
	app.addJobFlag(cmd, "the job with this `NAME` or id; needed if there are several")
	app.addJSONFlag(cmd)
	return cmd
}

// backfill delivers the documents with the given IDs, or all documents if there are none.
func (c backfillCommand) backfill(ctx context.Context, api *apiClient, documents documentFlags, ids []string) error {
	job, err := api.oneJob(ctx, c.job)
	if err != nil {
		return err
	}
	c.warnOfJobsAmongIDs(ids, job)
	c.yieldStdout(api, job)
	c.warnOfOrigin(ctx, api, documents.origin, job)
	var total couchflow.BackfillResult
	if len(ids) == 0 {
		c.stderr.Printf("Backfilling all documents of %s.\n", describeScope(job, documents.origin))
		body := map[string]string{}
		if documents.origin != "" {
			body["origin"] = documents.origin
		}
		if err := c.runBackfill(ctx, api, job, body, &total); err != nil {
			return err
		}
	} else {
		c.stderr.Printf("Backfilling %s of %s.\n", countOf(len(ids), "document"), describeScope(job, documents.origin))
	}
	done := 0
	var notFound []string
	for batch := range idBatches(ids) {
		notFoundBefore := total.NotFound
		err := documents.explain(c.runBackfill(ctx, api, job, documents.body(batch), &total))
		if err != nil && done > 0 {
			return fmt.Errorf("the first %s of %s were done, and then: %w", terminal.Count(done), countOf(len(ids), "id"), err)
		}
		if err != nil {
			return err
		}
		done += len(batch)
		if total.NotFound-notFoundBefore == int64(len(batch)) {
			notFound = append(notFound, batch...)
		}
	}
	if len(notFound) > 0 {
		c.stderr.Printf("Not found in the source:\n")
		printIDs(c.stderr, notFound)
	}

	if !c.json {
		c.printBackfill(describeScope(job, documents.origin), total)
	} else if err := c.printJSON(total); err != nil {
		return err
	}
	if total.DeadLettered > 0 || total.Unfinished != "" || total.NotFound > 0 && len(ids) > 0 {
		return errReported
	}
	return nil
}

// runBackfill runs one operation, and adds its result to total.
func (c backfillCommand) runBackfill(ctx context.Context, api *apiClient, job jobRef, body any, total *couchflow.BackfillResult) error {
	op, err := c.runOperation(ctx, api, job, "/backfill", body)
	if err != nil {
		return err
	}
	switch op.State {
	case operationFailed:
		return fmt.Errorf("the backfill has failed: %w", op.Error)
	case operationCanceled:
		return fmt.Errorf("the backfill was canceled %s; what it has delivered stays, and the rest needs another backfill", op.howFar())
	}
	var result couchflow.BackfillResult
	if err := json.Unmarshal(op.Result, &result); err != nil {
		return fmt.Errorf("read the backfill's result: %w", err)
	}
	total.Delivered += result.Delivered
	total.Removed += result.Removed
	total.Skipped += result.Skipped
	total.DeadLettered += result.DeadLettered
	total.NotFound += result.NotFound
	total.Unfinished = cmp.Or(total.Unfinished, result.Unfinished)
	return nil
}

func (c backfillCommand) printBackfill(scope string, result couchflow.BackfillResult) {
	c.stdout.Printf("%s: delivered %s\n", terminal.Bold(scope), countOf(result.Delivered, "document"))
	table := c.stdout.Table()
	addRow := func(name string, count int64, meaning string) {
		if count > 0 {
			table.Row("  "+name, terminal.Count(count), meaning)
		}
	}
	addRow("removed", result.Removed, "the job does not select them")
	addRow("skipped", result.Skipped, "the job is set to skip them")
	addRow("not found", result.NotFound, "the source lacks or hides them; the destination keeps what it has of them")
	addRow("dead-lettered", result.DeadLettered, "they failed; see "+c.commandLine("dlq list", c.job))
	table.Flush()
	if result.Unfinished != "" {
		c.stdout.Printf("%s %s\n", terminal.Red("Not finished:"), terminal.Line(result.Unfinished))
	}
}
