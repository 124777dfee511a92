package main

import (
	"fmt"
	"io"
	"slices"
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
	_, _ = fmt.Fprintln(table, "TABLE\tPATH\tTYPE\tDOCUMENTS\tCAUSE")
	oneLine := strings.NewReplacer("\n", `\n`, "\t", `\t`)
	for _, p := range drift.Paths {
		cause := "no column"
		if p.IsMisfit {
			cause = "does not fit"
		}
		_, _ = fmt.Fprintf(table, "%s\t%s\t%s\t%d\t%s\n", load.Escape(p.Table), oneLine.Replace(load.Escape(p.Path)), p.Type, p.Count, cause)
	}
	_ = table.Flush() // Like the other output, this is not checked.
	if drift.IsTruncated {
		_, _ = fmt.Fprintf(out, "There are more such paths than these %d.\n", len(drift.Paths))
	}
	if slices.ContainsFunc(drift.Paths, func(p couchflow.DriftPath) bool { return !p.IsMisfit }) {
		_, _ = fmt.Fprintln(out, "For a path with no column, raise -sample or add a column to the mapping.")
	}
	if slices.ContainsFunc(drift.Paths, func(p couchflow.DriftPath) bool { return p.IsMisfit }) {
		_, _ = fmt.Fprintln(out, "For values that do not fit, change the column's type or add a column of their type.")
	}
}
