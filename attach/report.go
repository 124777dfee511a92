package attach

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"sync"
	"text/tabwriter"
)

// maxTypes bounds a report, since a type is whatever its writer says.
const maxTypes = 100

// A Report is what a run has found and done. A document counts at each of its changes,
// and sizes are those that the source states.
type Report struct {
	// Documents counts the changes that have attachments.
	Documents int64
	// Chosen are the files that pass the filters, stored already or not, and Skipped the others.
	Chosen, Skipped Amount
	// ByType divides Chosen by content type. Past 100 types, the rest are "other".
	ByType map[string]Amount
	// BySize divides Chosen by size, from small to large.
	BySize []SizeClass
	// With a Store, each chosen file is one of these. Only a dry run has Verified ones.
	Stored, Verified, Missing, Failed Amount
	// Rejected counts the documents that were rejected, or in a dry run would be.
	Rejected int64
	// WrittenBack counts those changed in the source, and Held those that kept files
	// or stayed there, against an action.
	WrittenBack, Held int64
}

// An Amount is a number of files and their size.
type Amount struct{ Files, Bytes int64 }

// A SizeClass is the files of up to MaxBytes each that are in no earlier class.
type SizeClass struct {
	MaxBytes int64
	Amount
}

func (a *Amount) add(f *file) { a.Files, a.Bytes = a.Files+1, a.Bytes+max(f.size(), 0) }

// Report covers the time since a pipeline last started with this handler.
func (h *Handler) Report() Report {
	h.census.mu.Lock()
	defer h.census.mu.Unlock()
	r := h.census.report
	r.ByType, r.BySize = maps.Clone(r.ByType), slices.Clone(r.BySize)
	return r
}

// String returns a table.
func (r Report) String() string {
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprintf(table, "%d documents have attachments\tfiles\tbytes\n", r.Documents)
	row := func(name string, a Amount) {
		if a.Files > 0 {
			_, _ = fmt.Fprintf(table, "%s\t%d\t%d\n", name, a.Files, a.Bytes)
		}
	}
	row("chosen", r.Chosen)
	for _, name := range slices.Sorted(maps.Keys(r.ByType)) {
		row(fmt.Sprintf("  type %+q", name), r.ByType[name])
	}
	for _, class := range r.BySize {
		if class.MaxBytes == math.MaxInt64 {
			row("  larger", class.Amount)
		} else {
			row(fmt.Sprintf("  up to %g MB", float64(class.MaxBytes)/1e6), class.Amount)
		}
	}
	row("skipped", r.Skipped)
	row("stored", r.Stored)
	row("verified", r.Verified)
	row("missing", r.Missing)
	row("failed", r.Failed)
	_ = table.Flush() // A Builder does not fail.
	if r.Rejected+r.WrittenBack+r.Held > 0 {
		_, _ = fmt.Fprintf(&text, "documents: %d rejected, %d written back, %d held\n", r.Rejected, r.WrittenBack, r.Held)
	}
	return text.String()
}

// A census gathers a Report.
type census struct {
	mu     sync.Mutex
	report Report
}

func (c *census) update(change func(*Report)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change(&c.report)
}

// add counts the files of one document.
func (r *Report) add(files []*file) {
	if len(files) == 0 {
		return
	}
	if r.Documents++; r.ByType == nil {
		r.ByType, r.BySize = map[string]Amount{}, []SizeClass{{MaxBytes: 1e5}, {MaxBytes: 1e6}, {MaxBytes: 1e7}, {MaxBytes: 1e8}, {MaxBytes: math.MaxInt64}}
	}
	for _, f := range files {
		if outcome := map[state]*Amount{skipped: &r.Skipped, stored: &r.Stored, verified: &r.Verified, missing: &r.Missing, failed: &r.Failed}[f.state]; outcome != nil {
			outcome.add(f)
		}
		if f.state == skipped {
			continue
		}
		r.Chosen.add(f)
		r.BySize[slices.IndexFunc(r.BySize, func(class SizeClass) bool { return f.size() <= class.MaxBytes })].add(f)
		name := mediaType(f.ContentType)
		if _, known := r.ByType[name]; !known && len(r.ByType) >= maxTypes {
			name = "other"
		}
		amount := r.ByType[name]
		amount.add(f)
		r.ByType[name] = amount
	}
}
