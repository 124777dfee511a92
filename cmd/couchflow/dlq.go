package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/terminal"
)

// A dlqCommand does the work of "couchflow dlq".
type dlqCommand struct{ *app }

func newDLQCommand(app *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "dlq",
		Short: "List, show, replay and discard dead letters",
		Long: `Work on the dead-letter queue, which keeps the documents that could not be
delivered. A job has at most one dead letter for each document.

Each of these commands covers all dead letters of all jobs, unless --job,
--origin, --cause or document ids narrow that. An id that names no dead letter is
an error.

An id with a control character is printed in double quotes. Give it with those,
inside single quotes for the shell.`,
		Example: `  couchflow dlq list
  couchflow dlq show order:17
  couchflow dlq show '"order:\u0000"'
  couchflow dlq replay --cause 'too long'`,
	}
	cmd.AddCommand(newDLQListCommand(app), newDLQShowCommand(app), newDLQReplayCommand(app), newDLQDiscardCommand(app))
	return cmd
}

// withDeadLetters completes a subcommand of dlq. The command opens the API with withAPI, and calls
// run with the dead letters that its command line selects.
func (c dlqCommand) withDeadLetters(
	cmd *cobra.Command,
	withAPI func(context.Context, func(*apiClient) error) error,
	run func(context.Context, *deadLetterSelection) error,
) *cobra.Command {
	var cause, origin string
	addOriginFlag(cmd, &origin, "only the dead letters of the database or collection with this `NAME`")
	cmd.Flags().StringVar(&cause, "cause", "", "only the dead letters whose cause has this `TEXT`, in any case")
	c.addJobFlag(cmd, "only the job with this `NAME` or id")
	c.addJSONFlag(cmd)
	cmd.Args = cobra.ArbitraryArgs
	cmd.ValidArgsFunction = cobra.NoFileCompletions
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		ids, err := parseIDArguments(args)
		if err != nil {
			return err
		}
		ctx := cmd.Context()
		return withAPI(ctx, func(api *apiClient) error {
			jobs, err := api.jobs(ctx, c.job)
			if err != nil {
				return err
			}
			c.warnOfJobsAmongIDs(ids, jobs...)
			c.warnOfOrigin(ctx, api, origin, jobs...)
			return run(ctx, &deadLetterSelection{api: api, jobs: jobs, origin: origin, cause: cause, docIDs: distinct(ids)})
		})
	}
	return cmd
}

// A deadLetter is a dead letter without its document, as the API lists it.
type deadLetter struct {
	ID       string  `json:"id"`
	JobID    string  `json:"job_id"`
	Name     string  `json:"name"`
	DocID    string  `json:"doc_id"`
	Origin   string  `json:"origin"`
	Rev      string  `json:"rev"`
	Op       string  `json:"op"`
	Stage    string  `json:"stage"`
	Class    string  `json:"class"`
	Cause    string  `json:"cause"`
	Attempts int     `json:"attempts"`
	Replays  int     `json:"replays"`
	FailedAt *string `json:"failed_at"`
}

// failedAt returns the time of the failure for people.
func (d deadLetter) failedAt() string {
	var at time.Time
	if d.FailedAt == nil || at.UnmarshalText([]byte(*d.FailedAt)) != nil {
		return "unknown"
	}
	return localTime(at)
}

// A deadLetterSelection is the dead letters that a command line names.
type deadLetterSelection struct {
	api    *apiClient
	jobs   []jobRef
	origin string
	cause  string
	docIDs []string
}

// eachPage calls visit with each page of the selection that is not empty. After the last page it
// reports the queues that could not be read, or else the document IDs that named no dead letter.
func (s *deadLetterSelection) eachPage(ctx context.Context, visit func([]deadLetter) error) error {
	isFound := map[string]bool{}
	var failures []error
	for _, job := range s.jobs {
		for page, err := range s.pagesOf(ctx, job) {
			if err != nil { // One job's queue must not hide the others'.
				failures = append(failures, err)
				break
			}
			if len(s.docIDs) > 0 {
				for _, letter := range page {
					isFound[letter.DocID] = true
				}
			}
			if err := visit(page); err != nil {
				return err
			}
		}
	}
	if len(failures) > 0 {
		return errors.Join(failures...)
	}
	return s.checkAllFound(isFound)
}

// pagesOf yields the pages of one job's selected dead letters that are not empty, or an error.
func (s *deadLetterSelection) pagesOf(ctx context.Context, job jobRef) iter.Seq2[[]deadLetter, error] {
	query := url.Values{"job_id": {job.ID}, "origin": {s.origin}, "cause": {s.cause}, "doc_id": s.docIDs, "limit": {strconv.Itoa(maxBatchItems)}}
	return func(yield func([]deadLetter, error) bool) {
		for {
			var page struct {
				Entries    []deadLetter      `json:"entries"`
				Next       string            `json:"next"`
				Unreadable map[string]string `json:"unreadable"`
			}
			err := s.api.get(ctx, "/api/dlq?"+query.Encode(), &page)
			if reason, isUnreadable := page.Unreadable[job.ID]; isUnreadable {
				err = cmp.Or(ctx.Err(), errors.New(reason))
			}
			if err != nil {
				yield(nil, fmt.Errorf("read the dead letters of %s: %w", terminal.Line(job.Name), err))
				return
			}
			if len(page.Entries) == 0 || !yield(page.Entries, nil) || page.Next == "" {
				return
			}
			query.Set("after", page.Next)
		}
	}
}

func (s *deadLetterSelection) checkAllFound(isFound map[string]bool) error {
	var absent []string
	for _, id := range s.docIDs {
		if !isFound[id] {
			absent = append(absent, rawjson.QuotePrintable(id))
		}
	}
	if len(absent) == 0 {
		return nil
	}
	return fmt.Errorf(`there is no dead letter%s for %s; "couchflow dlq list" shows the documents that have one`, s.narrowing(), strings.Join(absent, ", "))
}

// narrowing returns the words that follow "dead letter" if flags narrow the selection.
func (s *deadLetterSelection) narrowing() string {
	text := ""
	if s.origin != "" {
		text += " of that origin"
	}
	if s.cause != "" {
		text += " with that cause"
	}
	return text
}

// none is what to say about an empty selection.
func (s *deadLetterSelection) none() string {
	if s.cause != "" && s.origin == "" {
		return "No dead letter has that cause."
	}
	return "There are no dead letters" + s.narrowing() + "."
}
