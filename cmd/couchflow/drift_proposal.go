package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"strings"

	"github.com/couchflow/couchflow/internal/terminal"
	"github.com/couchflow/couchflow/process/mapping"
)

// A proposal is the API's reply to a request for an extended mapping.
type proposal struct {
	// JobVersion is empty unless the job was made through the API.
	JobVersion   string `json:"job_version"`
	Added, Notes []string
	DDL          string
	Remaining    []driftPath
	Mapping      json.RawMessage
	Files        []struct{ Path, Text string }

	reply json.RawMessage
}

func (c driftCommand) requestProposal(ctx context.Context, api *apiClient, job jobRef) (proposal, error) {
	c.stderr.Printf("Sampling the documents...\n")
	var p proposal
	if err := api.call(ctx, http.MethodPost, job.path("/drift/proposal"), nil, &p.reply); err != nil {
		return p, err
	}
	err := json.Unmarshal(p.reply, &p)
	return p, err
}

func (c driftCommand) showProposal(ctx context.Context, api *apiClient, job jobRef) error {
	p, err := c.requestProposal(ctx, api, job)
	if err != nil {
		return err
	}
	if c.json {
		return c.printJSON(p.reply)
	}
	for _, file := range p.Files {
		c.stdout.Printf("%s\n%s\n", terminal.Bold("The new text of "+file.Path+":"), strings.ReplaceAll(file.Text, "\r\n", "\n"))
	}
	if len(p.Files) == 0 && len(p.Added) > 0 {
		c.stdout.Printf("%s\n", terminal.Bold(`The job's new "mapping":`))
		if err := c.printJSON(p.Mapping); err != nil {
			return err
		}
		c.stdout.Printf("\n")
	}
	p.summarize(c.stdout)
	if len(p.Added) > 0 && p.canBeSaved() {
		c.stderr.Printf("To save this mapping, run this command with --accept.\n")
	}
	return nil
}

// canBeSaved is false for a mapping that is written in the config itself.
func (p proposal) canBeSaved() bool { return p.JobVersion != "" || len(p.Files) > 0 }

// summarize prints all of the proposal but its mapping.
func (p proposal) summarize(out *terminal.Writer) {
	if len(p.Added) > 0 {
		out.Printf("%s\n", terminal.Bold("New columns:"))
		for _, column := range p.Added {
			out.Printf("  %s\n", terminal.Line(column))
		}
		out.Printf("\n")
	}
	if p.DDL != "" {
		out.Printf("%s\n", terminal.Bold("DDL:"))
		out.PrintScript(p.DDL + "\n")
	}
	if len(p.Remaining) > 0 {
		out.Printf("%s\n", terminal.Bold("Paths that remain:"))
		table := out.Table()
		for _, path := range p.Remaining {
			table.Row("", path.Table, path.Path, path.Type, path.cause())
		}
		table.Flush()
		out.Printf("\n")
	}
	for _, note := range p.Notes {
		out.Printf("%s\n", note)
	}
}

func (c driftCommand) acceptProposal(ctx context.Context, api *apiClient, job jobRef) error {
	p, err := c.requestProposal(ctx, api, job)
	if err != nil {
		return err
	}
	if len(p.Added) > 0 && !p.canBeSaved() {
		return errors.New(`the job's mapping is written in the config, which this command does not rewrite; ` +
			`paste in the mapping that --propose prints, or move the mapping to a file and name that in "output.mapping_file"`)
	}
	p.summarize(c.stderr)
	switch {
	case len(p.Added) == 0:
	case p.JobVersion != "":
		err = c.acceptThroughAPI(ctx, api, job, p)
	default:
		err = c.acceptIntoFiles(ctx, p)
	}
	if err != nil || !c.json {
		return err
	}
	return c.printJSON(p.reply)
}

func (c driftCommand) acceptThroughAPI(ctx context.Context, api *apiClient, job jobRef, p proposal) error {
	if err := c.confirm(ctx, fmt.Sprintf("Add these columns, and give the job %q the new mapping?", job.Name)); err != nil {
		return err
	}
	if err := api.call(ctx, http.MethodPost, job.path("/drift/accept"), p.reply, nil); err != nil {
		return err
	}
	c.stderr.Printf("The job has the new mapping. If it is running, it has been restarted; otherwise its backfill waits for its next start.\n")
	return nil
}

func (c driftCommand) acceptIntoFiles(ctx context.Context, p proposal) error {
	var paths []string
	before := map[string][]byte{}
	for _, file := range p.Files {
		content, err := os.ReadFile(file.Path)
		if err != nil {
			return err
		}
		before[file.Path] = content
		paths = append(paths, file.Path)
	}
	if err := c.confirm(ctx, fmt.Sprintf("Add these columns to %s?", terminal.Line(strings.Join(paths, ", ")))); err != nil {
		return err
	}
	for _, path := range paths {
		if content, err := os.ReadFile(path); err != nil || !bytes.Equal(content, before[path]) {
			return fmt.Errorf("%s has changed since the proposal, so nothing was saved; run this command again", path)
		}
	}
	for _, file := range p.Files {
		if err := c.saveMapping(mapping.File{Name: file.Path, Text: file.Text}); err != nil {
			return err
		}
	}
	c.stderr.Printf(`
Next:
  1. Unless the job has create_tables and may use it, run what "couchflow ddl --pending" prints.
  2. Start "couchflow run". If it is running, restart it, or send it SIGHUP to reload.
`)
	return nil
}
