package main

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"strings"

	"github.com/spf13/cobra"

	"github.com/couchflow/couchflow/internal/terminal"
	"github.com/couchflow/couchflow/jobs"
)

// A resetCommand does the work of "couchflow reset".
type resetCommand struct{ *app }

func newResetCommand(app *app) *cobra.Command {
	var position, origin string
	cmd := &cobra.Command{
		Use:   "reset",
		Short: "Make a job read its source again from the beginning",
		Long: `Move a job's checkpoint to the beginning of its source's feed, or to --position.
The job then delivers every change after that point, deletes included. A running
job does so at once, and any other when it next runs.

A reset empties neither the destination nor the dead-letter queue. It also lets a
job go on after its database was restored or replaced, and the source's documents
then overwrite those in the destination. To deliver only the present documents
again, use backfill.

In a job with many databases or collections, --origin resets one of them, and the
others keep their positions. Such a job takes no --position.

The command asks for confirmation, and prints the position that it replaces.`,
		Example: `  couchflow reset
  couchflow reset --job orders --position 1042-g1AAAA --yes
  couchflow reset --job users --origin userdb-616e6e`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if strings.EqualFold(position, "now") {
				return usageErrorf(`--position takes a sequence of the source, such as the database's update_seq, and not "now"`)
			}
			if position != "" && origin != "" {
				return usageErrorf("--position cannot go with --origin, which resets an origin to its beginning")
			}
			return app.withAPI(cmd.Context(), func(api *apiClient) error { return resetCommand{app}.reset(cmd.Context(), api, origin, position) })
		},
	}
	cmd.Flags().StringVar(&position, "position", "", "read the changes after this `SEQUENCE` of the source, and not all")
	addOriginFlag(cmd, &origin, "reset only the database or collection with this `NAME`")
	app.addJobFlag(cmd, "the job with this `NAME` or id; needed if there are several")
	app.addJSONFlag(cmd)
	app.addYesFlag(cmd)
	return cmd
}

// reset moves the checkpoint of a job, or of one of its origins, to a position, or to the beginning if that is empty.
func (c resetCommand) reset(ctx context.Context, api *apiClient, origin, position string) error {
	job, err := api.oneJob(ctx, c.job)
	if err != nil {
		return err
	}
	isForManyOrigins := origin == "" && api.hasManyOrigins(ctx, job)
	path := job.path("/checkpoint")
	if origin != "" {
		path += "?origin=" + url.QueryEscape(origin)
	}
	var old savedCheckpoint
	if err := api.get(ctx, path, &old); err != nil {
		return err
	}
	if isForManyOrigins && position != "" {
		return usageErrorf("the job reads many databases, and each has a position of its own, so it takes no --position")
	}
	state := api.status(job).State
	name := describeScope(job, origin)
	method, from := http.MethodDelete, "the beginning"
	var body any
	if position != "" {
		method, from = http.MethodPut, "the position "+terminal.Line(position)
		body = map[string]string{"position": position}
	}
	switch {
	case isForManyOrigins:
		c.stderr.Printf("This resets every origin of %s. To reset only one, name it with --origin.\n", name)
	case old.Position == "":
		c.stderr.Printf("%s has no position yet.\n", name)
	default:
		c.stderr.Printf("%s is at the position %s\n", name, terminal.Line(old.Position))
	}
	c.explainReset(position)
	if err := c.confirm(ctx, fmt.Sprintf("Make %s read from %s?", name, from)); err != nil {
		return err
	}

	var moved json.RawMessage
	bar := c.terminal.Bar()
	err = showWhile(bar, terminal.Progress{Label: job.Name, Note: "moving the checkpoint"}, func() error {
		return api.call(context.WithoutCancel(ctx), method, path, body, &moved) // Ctrl-C must not leave the outcome unknown.
	})
	bar.Clear()
	switch {
	case err != nil:
		return err
	case c.json:
		return c.printJSON(moved)
	case state == jobs.StateRunning || state == jobs.StateError: // The process of a halted job starts it again.
		c.stdout.Printf("%s: reading from %s\n", terminal.Bold(name), from)
	default:
		c.stdout.Printf("%s: reads from %s when it next runs\n", terminal.Bold(name), from)
	}
	return nil
}

func (c resetCommand) explainReset(position string) {
	if position == "" {
		c.stderr.Printf("It will deliver every document and every delete again.\n")
	} else {
		c.stderr.Printf("It will deliver the changes after the new position. Earlier ones that it has not read are skipped.\n")
	}
	c.stderr.Printf("The source's documents overwrite those in the destination, even if they are older, and a webhook or Kafka receives them again.\n")
	c.stderr.Printf("The destination is not emptied, and dead letters are kept.\n")
}
