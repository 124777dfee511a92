package main

import (
	"context"
	"database/sql"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"sync"
	"text/tabwriter"
	"time"

	"golang.org/x/term"

	"github.com/couchflow/couchflow"
)

// A console prints for the user, and ignores errors in doing so.
type console struct{ out io.Writer }

func (c *console) printLine(format string, args ...any) {
	_, _ = fmt.Fprintf(c.out, format+"\n", args...)
}

func (c *console) isTerminal() bool {
	file, ok := c.out.(*os.File)
	return ok && term.IsTerminal(int(file.Fd()))
}

// showProgress prints the pipeline's progress until stop is called. On a terminal,
// each line replaces the previous line.
func (c *console) showProgress(p *couchflow.Pipeline) (stop func()) {
	interval := 2 * time.Second
	format := "%s\n"
	if c.isTerminal() {
		interval = 200 * time.Millisecond
		format = "\r%s\x1b[K"
	}
	began := time.Now()
	shown := ""
	show := func() {
		if line := progressLine(p.Status(), time.Since(began)); line != shown {
			_, _ = fmt.Fprintf(c.out, format, line)
			shown = line
		}
	}

	done := make(chan struct{})
	var printer sync.WaitGroup
	printer.Go(func() {
		tick := time.Tick(interval)
		for {
			select {
			case <-tick:
				show()
			case <-done:
				return
			}
		}
	})
	return func() {
		close(done)
		printer.Wait()
		show()
		if c.isTerminal() {
			c.printLine("")
		}
	}
}

func progressLine(s couchflow.Status, elapsed time.Duration) string {
	line := fmt.Sprintf("%s: %d changes written", s.State, s.Counts.Written)
	if left := s.Backlog + int64(s.Pending); s.BacklogKnown && left > 0 {
		line += fmt.Sprintf(", %d to go", left)
	}
	if s.State == couchflow.StateStopped {
		line += fmt.Sprintf(" in %.1f s", elapsed.Seconds())
	}
	return line
}

// showRows prints the size of the table and its first rows.
func (c *console) showRows(ctx context.Context, db *sql.DB) error {
	var total int
	if err := db.QueryRowContext(ctx, `SELECT count(*) FROM documents`).Scan(&total); err != nil {
		return err
	}
	rows, err := db.QueryContext(ctx, `SELECT id, rev, CAST(doc AS TEXT) FROM documents ORDER BY id LIMIT 10`)
	if err != nil {
		return err
	}
	defer func() { _ = rows.Close() }()

	c.printLine("The table documents has %d rows:", total)
	columns := tabwriter.NewWriter(c.out, 0, 0, 2, ' ', 0)
	for rows.Next() {
		var id, rev string
		var doc []byte
		if err := rows.Scan(&id, &rev, &doc); err != nil {
			return err
		}
		var fields map[string]json.RawMessage
		if err := json.Unmarshal(doc, &fields); err != nil {
			return err
		}
		delete(fields, "_id")
		delete(fields, "_rev")
		content, err := json.Marshal(fields)
		if err != nil {
			return err
		}
		escapedID := strings.Trim(strconv.Quote(id), `"`) // An ID may have control characters.
		_, _ = fmt.Fprintf(columns, "  %.40s\t%.8s\t%.70s\n", escapedID, rev, content)
	}
	if err := rows.Err(); err != nil {
		return err
	}
	return columns.Flush()
}
