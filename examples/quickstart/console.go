package main

import (
	"context"
	"database/sql"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strings"
	"sync"
	"text/tabwriter"
	"time"

	"github.com/couchflow/couchflow"
)

// A console prints for the user, and ignores errors in doing so.
type console struct{ out io.Writer }

func (c *console) say(format string, args ...any) { _, _ = fmt.Fprintf(c.out, format+"\n", args...) }

func (c *console) isTerminal() bool {
	file, ok := c.out.(*os.File)
	if !ok {
		return false
	}
	info, err := file.Stat()
	return err == nil && info.Mode()&os.ModeCharDevice != 0
}

// showProgress prints a line that a terminal overwrites, until stop is called.
func (c *console) showProgress(p *couchflow.Pipeline) (stop func()) {
	began, interval, format := time.Now(), 2*time.Second, "%s\n"
	if c.isTerminal() {
		interval, format = 200*time.Millisecond, "\r%s\x1b[K"
	}
	shown := ""
	show := func() {
		s := p.Status()
		line := fmt.Sprintf("%s: %d changes written", s.State, s.Counts.Written)
		if left := s.Backlog + int64(s.Pending); s.BacklogKnown && left > 0 {
			line += fmt.Sprintf(", %d to go", left)
		}
		if s.State == couchflow.StateStopped {
			line += fmt.Sprintf(" in %.1f s", time.Since(began).Seconds())
		}
		if line != shown {
			_, _ = fmt.Fprintf(c.out, format, line)
			shown = line
		}
	}

	done := make(chan struct{})
	var printer sync.WaitGroup
	printer.Go(func() {
		for tick := time.Tick(interval); ; show() {
			select {
			case <-tick:
			case <-done:
				return
			}
		}
	})
	return func() {
		close(done)
		printer.Wait()
		if show(); c.isTerminal() {
			c.say("")
		}
	}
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

	c.say("The table documents has %d rows:", total)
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
		if doc, err = json.Marshal(fields); err != nil {
			return err
		}
		_, _ = fmt.Fprintf(columns, "  %.40s\t%.8s\t%.70s\n", strings.Trim(fmt.Sprintf("%q", id), `"`), rev, doc)
	}
	if err := rows.Err(); err != nil {
		return err
	}
	return columns.Flush()
}
