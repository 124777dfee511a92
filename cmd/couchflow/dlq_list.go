package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"

	"github.com/spf13/cobra"

	"github.com/couchflow/couchflow/internal/terminal"
)

func newDLQListCommand(app *app) *cobra.Command {
	return dlqCommand{app}.withDeadLetters(&cobra.Command{
		Use:   "list [ID...]",
		Short: "List dead letters with their causes",
		Long:  "List dead letters: the job, the document, and when, where and why it failed.",
		Example: `  couchflow dlq list
  couchflow dlq list --job orders --cause 'too long'
  couchflow dlq list --json | jq -r '.entries[].doc_id'`,
	}, app.withReportAPI, dlqCommand{app}.listDeadLetters)
}

func (c dlqCommand) listDeadLetters(ctx context.Context, selection *deadLetterSelection) error {
	if c.json {
		entries := jsonEntries{out: c.stdout}
		defer entries.end()
		return selection.eachPage(ctx, func(page []deadLetter) error {
			for _, letter := range page {
				if err := entries.add(letter); err != nil {
					return err
				}
			}
			return nil
		})
	}
	table := selection.table(ctx, c.stdout)
	count := 0
	err := selection.eachPage(ctx, func(page []deadLetter) error {
		count += len(page)
		table.show(page)
		return c.stdout.Err()
	})
	switch {
	case err != nil:
		return err
	case count == 0:
		c.stderr.Printf("%s\n", selection.none())
	default:
		c.stderr.Printf("%s in all.\n", countOf(count, "dead letter"))
	}
	return nil
}

type deadLetterTable struct {
	table *terminal.Table
	// showsOrigins is set if a document's id alone may not say which it is.
	showsOrigins bool
}

func (s *deadLetterSelection) table(ctx context.Context, w *terminal.Writer) deadLetterTable {
	if s.api.hasManyOrigins(ctx, s.jobs...) {
		return deadLetterTable{table: w.Table("JOB", "ORIGIN", "DOCUMENT", "FAILED", "STAGE", "CAUSE"), showsOrigins: true}
	}
	return deadLetterTable{table: w.Table("JOB", "DOCUMENT", "FAILED", "STAGE", "CAUSE")}
}

func (t deadLetterTable) show(letters []deadLetter) {
	for _, letter := range letters {
		row := []any{letter.Name}
		if t.showsOrigins {
			row = append(row, letter.Origin)
		}
		t.table.Row(append(row, formatID(letter.DocID), letter.failedAt(), letter.Stage, letter.Cause)...)
	}
	t.table.Flush()
}

// jsonEntries prints the JSON value {"entries": [...]} an entry at a time, so that a list of any length fits in memory.
type jsonEntries struct {
	out      *terminal.Writer
	hasBegun bool
}

func (e *jsonEntries) add(entry any) error {
	var text bytes.Buffer
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("    ", "  ")
	if err := encoder.Encode(entry); err != nil {
		return err
	}
	before := ","
	if !e.hasBegun {
		before = "{\n  \"entries\": ["
		e.hasBegun = true
	}
	e.out.Printf("%s\n    %s", before, bytes.TrimSpace(text.Bytes()))
	return e.out.Err()
}

func (e *jsonEntries) end() {
	if e.hasBegun {
		e.out.Printf("\n  ]\n}\n")
	} else {
		e.out.Printf("{\n  \"entries\": []\n}\n")
	}
}

func newDLQShowCommand(app *app) *cobra.Command {
	return dlqCommand{app}.withDeadLetters(&cobra.Command{
		Use:   "show [ID...]",
		Short: "Show dead letters with their documents",
		Long: `Show all that is kept of dead letters, including the document as the failing
stage was given it. A document that failed before it had passed the transformers
is not kept.`,
		Example: `  couchflow dlq show order:17
  couchflow dlq show --cause 'too long' --json > rejected.json`,
	}, app.withReportAPI, dlqCommand{app}.showDeadLetters)
}

// A wholeDeadLetter is a dead letter with its document, if that was kept.
type wholeDeadLetter struct {
	deadLetter
	Doc json.RawMessage `json:"doc,omitempty"`
	// DocBase64 stands in for a document that is not valid JSON.
	DocBase64 string `json:"doc_base64,omitempty"`
}

func (c dlqCommand) showDeadLetters(ctx context.Context, selection *deadLetterSelection) error {
	entries := jsonEntries{out: c.stdout}
	if c.json {
		defer entries.end()
	}
	count := 0
	err := selection.eachPage(ctx, func(page []deadLetter) error {
		for _, listed := range page {
			var letter wholeDeadLetter
			err := selection.api.get(ctx, "/api/dlq/"+listed.ID, &letter)
			switch {
			case hasCode(err, "not_found"): // It has just left the queue.
				continue
			case err != nil:
			case c.json:
				err = entries.add(letter)
			default:
				if count > 0 {
					c.stdout.Printf("\n")
				}
				err = printDeadLetter(c.stdout, letter)
			}
			if err != nil {
				return err
			}
			count++
		}
		return nil
	})
	if err == nil && count == 0 {
		c.stderr.Printf("%s\n", selection.none())
	}
	return err
}

func printDeadLetter(out *terminal.Writer, letter wholeDeadLetter) error {
	table := out.Table()
	table.Row("Document:", terminal.Bold(formatID(letter.DocID)))
	table.Row("Job:", letter.Name)
	if letter.Origin != "" {
		table.Row("Origin:", letter.Origin)
	}
	table.Row("Change:", letter.Op+" "+letter.Rev)
	table.Row("Failed:", letter.failedAt())
	table.Row("Stage:", letter.Stage)
	table.Row("Class:", letter.Class)
	table.Row("Attempts:", letter.Attempts)
	table.Row("Replays:", letter.Replays)
	table.Row("Cause:", letter.Cause)
	table.Flush()

	var err error
	switch {
	case letter.Doc != nil:
		var indented bytes.Buffer
		err = json.Indent(&indented, letter.Doc, "", "  ")
		out.Printf("%s\n", indented.String())
	case letter.DocBase64 != "":
		out.Printf("The document is not valid JSON. In Base64:\n%s\n", letter.DocBase64)
	default:
		out.Printf("The document's body was not kept.\n")
	}
	return errors.Join(err, out.Err())
}
