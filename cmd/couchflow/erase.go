package main

import (
	"context"
	"fmt"
	"net/http"

	"github.com/spf13/cobra"

	"github.com/couchflow/couchflow/internal/terminal"
)

// An eraseCommand does the work of "couchflow erase".
type eraseCommand struct{ *app }

func newEraseCommand(app *app) *cobra.Command {
	var documents documentFlags
	var erasesAll bool
	cmd := &cobra.Command{
		Use:   "erase ID...",
		Short: "Remove all that a job has stored of some documents",
		Long: `Remove documents from all that a job has stored: rows, soft-deleted rows, history,
objects, copied attachments and dead letters. This cannot be undone, and the
command asks for confirmation.

The source is never changed, so delete the documents there first. The result
names those that the source still has, which the job can deliver again, and each
place that erasing cannot reach, such as a server's backups. Neither changes the
exit code. Nor does the warning about ids of which nothing was stored. It names
each among up to ten ids; in a longer list, such an id can go unnoticed.

A job with many databases or collections needs --origin. With --all in place of
ids, every document of that origin is erased, also after its database was deleted.

--from-file takes any number of ids, in UTF-8 or in UTF-16 with a byte order
mark, and skips blank lines. After an error or Ctrl-C, run the command again.`,
		Example: `  couchflow erase patient:17 visit:204
  couchflow erase --job patients --from-file requests.txt --yes
  couchflow erase --job users --origin userdb-616e6e --all`,
		Args:              cobra.ArbitraryArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, args []string) error {
			ids, err := documents.readIDs(cmd, args)
			if err != nil {
				return err
			}
			switch {
			case erasesAll && (documents.origin == "" || len(ids) > 0):
				return usageErrorf("--all needs --origin, and takes no document ids")
			case erasesAll:
				return app.withAPI(cmd.Context(), func(api *apiClient) error { return eraseCommand{app}.eraseOrigin(cmd.Context(), api, documents.origin) })
			case len(ids) == 0 && documents.origin != "":
				return usageErrorf("name the documents to erase, or add --all for every document of the origin")
			case len(ids) == 0:
				return usageErrorf("name the documents to erase, as arguments or with --from-file")
			}
			return app.withAPI(cmd.Context(), func(api *apiClient) error { return eraseCommand{app}.erase(cmd.Context(), api, documents, ids) })
		},
	}
	documents.register(cmd)
	cmd.Flags().BoolVar(&erasesAll, "all", false, "erase every document of --origin")
	app.addJobFlag(cmd, "the job with this `NAME` or id; needed if there are several")
	app.addJSONFlag(cmd)
	app.addYesFlag(cmd)
	return cmd
}

// An erasure is the outcome of erasing, as the API shows it.
type erasure struct {
	Status        string   `json:"status"`
	JobID         string   `json:"job_id"`
	Rows          int      `json:"rows"`
	Objects       int      `json:"objects"`
	Files         int      `json:"files"`
	DeadLetters   int      `json:"dead_letters"`
	Unreachable   []string `json:"unreachable"`
	StillInSource []string `json:"still_in_source"`
}

func (e *erasure) add(other erasure) {
	e.Rows += other.Rows
	e.Objects += other.Objects
	e.Files += other.Files
	e.DeadLetters += other.DeadLetters
	e.Unreachable = distinct(append(e.Unreachable, other.Unreachable...))
	e.StillInSource = append(e.StillInSource, other.StillInSource...)
}

func (e *erasure) count() int { return e.Rows + e.Objects + e.Files + e.DeadLetters }

func (e *erasure) removed() string {
	return fmt.Sprintf("%s, %s, %s and %s",
		countOf(e.Rows, "row"), countOf(e.Objects, "object"), countOf(e.Files, "file"), countOf(e.DeadLetters, "dead letter"))
}

func (c eraseCommand) erase(ctx context.Context, api *apiClient, documents documentFlags, ids []string) error {
	job, err := api.oneJob(ctx, c.job)
	if err != nil {
		return err
	}
	listsOrigins := api.get(ctx, job.path("/origins?limit=1"), nil) == nil // The erasure reports any other error.
	if documents.origin == "" && listsOrigins {
		return usageErrorf("the job reads many databases or collections, so set the origin with --origin")
	}
	c.warnOfJobsAmongIDs(ids, job)
	c.stderr.Printf("This removes for good the rows, objects, copied files and dead letters of:\n")
	printIDs(c.stderr, ids)
	if err := c.confirmErasure(ctx, countOf(len(ids), "document"), describeScope(job, documents.origin)); err != nil {
		return err
	}

	total := erasure{Status: "ok", JobID: job.ID, StillInSource: []string{}}
	bar := c.terminal.Bar()
	defer bar.Clear()
	progress := terminal.Progress{Label: job.Name, Total: int64(len(ids)), Note: "erasing"}
	var notStored []string
	for batch := range idBatches(ids) {
		if ctx.Err() != nil {
			return fmt.Errorf("interrupted after %s of %s, having removed %s; run the command again for the rest",
				terminal.Count(progress.Done), countOf(len(ids), "document"), total.removed())
		}
		var result erasure
		err := showWhile(bar, progress, func() error { // Ctrl-C lets the batch finish, so that its outcome is known.
			return documents.explain(api.call(context.WithoutCancel(ctx), http.MethodPost, job.path("/erase"), documents.body(batch), &result))
		})
		if err != nil && progress.Done > 0 {
			return fmt.Errorf("the first %s of %s were erased (%s), and then: %w",
				terminal.Count(progress.Done), countOf(len(ids), "document"), total.removed(), err)
		}
		if err != nil {
			return err
		}
		total.add(result)
		if result.count() == 0 {
			notStored = append(notStored, batch...)
		}
		progress.Done += int64(len(batch))
	}
	bar.Clear()
	c.warnOfNothingStored(notStored, len(ids)-total.count())
	return c.printErasure(describeScope(job, documents.origin), total)
}

// eraseOrigin erases every document of one origin.
func (c eraseCommand) eraseOrigin(ctx context.Context, api *apiClient, origin string) error {
	job, err := api.oneJob(ctx, c.job)
	if err != nil {
		return err
	}
	scope := describeScope(job, origin)
	c.stderr.Printf("This removes for good all the rows, objects, copied files and dead letters of %s.\n", scope)
	if err := c.confirmErasure(ctx, "every document", scope); err != nil {
		return err
	}
	var result erasure
	bar := c.terminal.Bar()
	err = showWhile(bar, terminal.Progress{Label: job.Name, Note: "erasing"}, func() error { // Ctrl-C must not leave the outcome unknown.
		return api.call(context.WithoutCancel(ctx), http.MethodPost, job.path("/erase"), map[string]any{"origin": origin, "all": true}, &result)
	})
	bar.Clear()
	if err != nil {
		return err
	}
	if result.count() == 0 {
		c.stderr.Printf("%s Check for a mistyped origin, unless this repeats an earlier erasure.\n", terminal.Yellow("Nothing was found to remove."))
	}
	return c.printErasure(scope, result)
}

func (c eraseCommand) confirmErasure(ctx context.Context, documents, scope string) error {
	c.stderr.Printf("Files that a write-back has moved out of the source have no other copy. The source is not changed.\n")
	return c.confirm(ctx, fmt.Sprintf("Erase %s from %s?", documents, scope))
}

// warnOfNothingStored points out IDs that may be mistyped: those for which nothing was found, or
// else the least number of such IDs that the totals prove.
func (c eraseCommand) warnOfNothingStored(ids []string, atLeast int) {
	const advice = "Check for a mistyped id, unless this repeats an earlier erasure."
	switch {
	case atLeast > len(ids):
		c.stderr.Printf("%s at least %s. %s\n", terminal.Yellow("Nothing was found to remove for"), countOf(atLeast, "id"), advice)
	case len(ids) > 0:
		c.stderr.Printf("%s\n", terminal.Yellow("Nothing was found to remove for:"))
		printIDs(c.stderr, ids)
		c.stderr.Printf("%s\n", advice)
	}
}

func (c eraseCommand) printErasure(scope string, total erasure) error {
	if c.json {
		return c.printJSON(total)
	}
	out := c.stdout
	out.Printf("%s: removed %s\n", terminal.Bold(scope), total.removed())
	if len(total.Unreachable) > 0 {
		out.Printf("\n%s\n", terminal.Yellow("Could not reach:"))
	}
	for _, place := range total.Unreachable {
		out.Printf("  %s\n", terminal.Line(place))
	}
	if len(total.StillInSource) == 0 {
		return nil
	}
	out.Printf("\n%s\n", terminal.Yellow(fmt.Sprintf("The source still has %s, which the job can deliver again:", countOf(len(total.StillInSource), "document"))))
	for _, id := range total.StillInSource {
		out.Printf("  %s\n", formatID(id))
	}
	out.Printf("Delete each in the source, with a tombstone that has no other fields, and erase it again.\n")
	return nil
}
