package terminal

import (
	"fmt"
	"strings"

	"github.com/rivo/uniseg"
)

// A Table aligns rows in columns. It holds the rows until [Table.Flush].
type Table struct {
	writer *Writer
	rows   [][]cell
	widths []int
}

type cell struct {
	text  string // escaped and painted
	width int
}

// Table returns a table with the given headings, or with no heading row if there are none.
func (w *Writer) Table(headings ...string) *Table {
	t := &Table{writer: w}
	var row []any
	for _, heading := range headings {
		row = append(row, Bold(heading))
	}
	if row != nil {
		t.Row(row...)
	}
	return t
}

// Row adds a row. Each value is formatted as by [fmt.Sprint], and kept on one line.
func (t *Table) Row(values ...any) {
	row := make([]cell, len(values))
	for i, value := range values {
		text := Line(fmt.Sprint(value))
		row[i] = cell{t.writer.paint(text, value), uniseg.StringWidth(text)}
		if i == len(t.widths) {
			t.widths = append(t.widths, 0)
		}
		t.widths[i] = max(t.widths[i], row[i].width)
	}
	t.rows = append(t.rows, row)
}

// Flush prints the rows that were added since the last call. Columns never get narrower, so a
// long list can be flushed page by page.
func (t *Table) Flush() {
	var text strings.Builder
	for _, row := range t.rows {
		var line strings.Builder
		for i, c := range row {
			line.WriteString(c.text)
			line.WriteString(strings.Repeat(" ", t.widths[i]-c.width+2))
		}
		text.WriteString(strings.TrimRight(line.String(), " ") + "\n")
	}
	t.rows = nil
	t.writer.writeEscaped(text.String())
}

// Shorten returns [Line] of text, cut to at most the given number of columns. An ellipsis
// marks the cut.
func Shorten(text string, columns int) string {
	text = Line(text)
	if uniseg.StringWidth(text) <= columns {
		return text
	}
	ellipsis := "..."[:min(3, max(columns, 0))]
	room := columns - len(ellipsis)
	for characters := uniseg.NewGraphemes(text); characters.Next(); {
		room -= characters.Width()
		if room < 0 {
			start, _ := characters.Positions()
			return text[:start] + ellipsis
		}
	}
	return ellipsis
}
