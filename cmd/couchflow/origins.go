package main

import (
	"context"
	"errors"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/terminal"
)

// addOriginFlag gives cmd the flag --origin. The usage should have `NAME` in it.
func addOriginFlag(cmd *cobra.Command, origin *string, usage string) {
	cmd.Flags().Var((*originFlag)(origin), "origin", usage)
	_ = cmd.RegisterFlagCompletionFunc("origin", cobra.NoFileCompletions) // The flag exists.
}

// An originFlag is the value of --origin. One that is empty by mistake, as from an unset variable, must not stand for all.
type originFlag string

func (f *originFlag) String() string { return string(*f) }
func (f *originFlag) Type() string   { return "string" }

func (f *originFlag) Set(name string) error {
	switch {
	case name == "":
		return errors.New("an origin's name cannot be empty")
	case *f != "":
		return errors.New("only one origin can be named")
	}
	*f = originFlag(name)
	return nil
}

// withOrigin adds --origin to a command that is suggested, unless origin is empty.
func withOrigin(command, origin string) string {
	if origin == "" {
		return command
	}
	return command + " --origin " + shellWord(origin)
}

// describeScope returns the name of a job, or of one of its origins, for a sentence.
func describeScope(job jobRef, origin string) string {
	if origin == "" {
		return terminal.Line(job.Name)
	}
	return terminal.Line(origin + " in " + job.Name)
}

// hasManyOrigins reports whether any of the jobs reads many databases or collections.
func (c *apiClient) hasManyOrigins(ctx context.Context, jobs ...jobRef) bool {
	for _, job := range jobs {
		if !hasCode(c.get(ctx, job.path("/origins?limit=1"), nil), "unsupported") {
			return true
		}
	}
	return false
}

// An originStatus is one origin of a job, as the API lists it.
type originStatus struct {
	Origin       string                `json:"origin"`
	State        couchflow.OriginState `json:"state"`
	Backlog      int64                 `json:"backlog"`
	Position     string                `json:"position"`
	SavedAt      *time.Time            `json:"saved_at"`
	Problem      *string               `json:"problem"`
	ProblemSince *time.Time            `json:"problem_since"`
}

// origins returns a job's origins that a query selects, failing ones first. With a limit that is
// not 0, it returns at most that many.
func (c *apiClient) origins(ctx context.Context, job jobRef, query url.Values, limit int) ([]originStatus, error) {
	all := []originStatus{}
	query.Set("limit", strconv.Itoa(maxBatchItems))
	if limit > 0 {
		query.Set("limit", strconv.Itoa(limit))
	}
	for {
		var page struct {
			Origins []originStatus `json:"origins"`
			Next    string         `json:"next"`
		}
		if err := c.get(ctx, job.path("/origins?"+query.Encode()), &page); err != nil {
			return nil, err
		}
		all = append(all, page.Origins...)
		if page.Next == "" || limit > 0 {
			return all, nil
		}
		query.Set("after", page.Next)
	}
}

// warnOfOrigin says so if the jobs have never seen an origin, or if it is deleted. The command's own work reports any error.
func (a *app) warnOfOrigin(ctx context.Context, api *apiClient, origin string, jobs ...jobRef) {
	if origin == "" {
		return
	}
	text := "no job has seen the origin %q."
	for _, job := range jobs {
		found, err := api.origins(ctx, job, url.Values{"origin": {origin}}, 1)
		if err != nil || len(found) > 0 && found[0].State != couchflow.OriginDeleted {
			return
		}
		if len(found) > 0 {
			text = "the origin %q is deleted, or no longer selected, so none of its documents can be read."
		}
	}
	a.stderr.Printf("%s "+text+"\n", terminal.Yellow("Warning:"), origin)
}

// warnOfDeletedOrigins names the origins whose documents a forced removal can take.
func (a *app) warnOfDeletedOrigins(ctx context.Context, api *apiClient, job jobRef, origin string) {
	query := url.Values{"origin": {origin}, "state": {string(couchflow.OriginDeleted)}}
	deleted, _ := api.origins(ctx, job, query, 0) // A job of one database has none, and the verification reports any other error.
	if len(deleted) == 0 {
		return
	}
	a.stderr.Printf("If %s has on_database_deleted \"remove\", this also removes all the documents of the databases that the server has deleted:\n",
		terminal.Line(job.Name))
	printOrigins(a.stderr, deleted[:min(len(deleted), listedForPeople)])
	if more := len(deleted) - listedForPeople; more > 0 {
		a.stderr.Printf("  and %s more; \"couchflow status --all\" lists them\n", terminal.Count(more))
	}
}

// adviseResets prints the command for each of the first origins that cannot go on without a reset.
func (a *app) adviseResets(w *terminal.Writer, origins []originStatus, jobFlag string) {
	advised := 0
	for _, origin := range origins {
		if !origin.needsReset() || advised == listedForPeople {
			continue
		}
		if advised == 0 {
			w.Printf("\nA database that was recreated or restored is not read until you reset it. To reset only that one, run:\n")
		}
		w.Printf("  %s\n", terminal.Line(a.commandLine(withOrigin("reset", origin.Origin), jobFlag)))
		advised++
	}
}

func (o originStatus) needsReset() bool {
	return o.State == couchflow.OriginFailing && o.Problem != nil && strings.Contains(*o.Problem, couchflow.ErrSourceReset.Error())
}

// describeOrigins returns text such as "300: 2 failing, 298 current".
func describeOrigins(s couchflow.OriginSummary) string {
	var parts []string
	add := func(count int, state couchflow.OriginState) {
		if count > 0 {
			parts = append(parts, terminal.Count(count)+" "+string(state))
		}
	}
	add(s.Failing, couchflow.OriginFailing)
	add(s.Deleted, couchflow.OriginDeleted+" or no longer selected")
	add(s.Behind, couchflow.OriginBehind)
	add(s.Current, couchflow.OriginCurrent)
	if len(parts) == 0 {
		return "none found yet"
	}
	return terminal.Count(countOrigins(s)) + ": " + strings.Join(parts, ", ")
}

func countOrigins(s couchflow.OriginSummary) int { return s.Failing + s.Deleted + s.Behind + s.Current }

func printOrigins(w *terminal.Writer, origins []originStatus) {
	table := w.Table("  ORIGIN", "STATE", "BACKLOG", "PROBLEM")
	for _, origin := range origins {
		var state any = origin.State
		if origin.State == couchflow.OriginFailing {
			state = terminal.Red(string(origin.State))
		}
		table.Row("  "+origin.Origin, state, terminal.Count(origin.Backlog), origin.describeProblem())
	}
	table.Flush()
}

func (o originStatus) describeProblem() string {
	switch {
	case o.Problem == nil:
		return ""
	case o.ProblemSince == nil:
		return *o.Problem
	}
	return "since " + localTime(*o.ProblemSince) + ": " + *o.Problem
}
