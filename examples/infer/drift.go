package main

import (
	"fmt"
	"io"
	"strings"
	"text/tabwriter"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/examples/internal/load"
)

// printDrift lists the paths whose values got no column of their own.
func printDrift(out io.Writer, drift couchflow.Drift) {
	if len(drift.Paths) == 0 {
		return
	}
	_, _ = fmt.Fprintln(out, "\nThese paths have no column that fits. Their values are kept in each table's overflow column, as JSON:")
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprintln(table, "TABLE\tPATH\tTYPE\tDOCUMENTS")
	oneLine := strings.NewReplacer("\n", `\n`, "\t", `\t`)
	for _, p := range drift.Paths {
		_, _ = fmt.Fprintf(table, "%s\t%s\t%s\t%d\n", load.Escape(p.Table), oneLine.Replace(load.Escape(p.Path)), p.Type, p.Count)
	}
	_ = table.Flush() // Like the other output, this is not checked.
	if drift.IsTruncated {
		_, _ = fmt.Fprintf(out, "There are more such paths than these %d.\n", len(drift.Paths))
	}
	_, _ = fmt.Fprintln(out, "To give them columns, raise -sample or edit the mapping.")
}
