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

// maxTypes bounds the size of a report, since writers can make up any number of content types.
const maxTypes = 100

// A Report says what a run has found and done. A document is counted at each of its changes,
// and sizes are as the source states them.
type Report struct {
	// Documents counts the changes that have attachments.
	Documents int64
	// Chosen are the files that pass the filters, stored already or not. Skipped are the others.
	Chosen, Skipped Amount
	// ByType divides Chosen by content type. Past 100 types, the rest are "other".
	ByType map[string]Amount
	// BySize divides Chosen by size, from small to large.
	BySize []SizeClass
	// Stored, Verified, Missing and Failed divide Chosen by outcome, if there is a Store.
	// Only a dry run has Verified files.
	Stored, Verified, Missing, Failed Amount
	// Rejected counts the documents that were rejected, or in a dry run would be.
	Rejected int64
	// WrittenBack counts the documents that were changed in the source. Held counts the
	// documents for which an action was left out, because it was not safe.
	WrittenBack, Held int64
}

// An Amount is a number of files and their size.
type Amount struct{ Files, Bytes int64 }

// A SizeClass counts the files of up to MaxBytes each that are in no earlier class.
type SizeClass struct {
	MaxBytes int64
	Amount
}

func (a *Amount) add(f *file) {
	a.Files++
	a.Bytes += max(f.size(), 0)
}

// Report returns what the handler has found and done since a pipeline last started with it.
func (h *Handler) Report() Report {
	var snapshot Report
	h.reporter.update(func(r *Report) {
		snapshot = *r
		snapshot.ByType = maps.Clone(r.ByType)
		snapshot.BySize = slices.Clone(r.BySize)
	})
	return snapshot
}

// String formats the report as a table.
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

// A reporter guards the Report that is being gathered.
type reporter struct {
	mu     sync.Mutex
	report Report
}

func (r *reporter) update(change func(*Report)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	change(&r.report)
}

// add counts the files of one document.
func (r *Report) add(files []*file) {
	if len(files) == 0 {
		return
	}
	r.Documents++
	if r.ByType == nil {
		r.ByType = map[string]Amount{}
		r.BySize = []SizeClass{{MaxBytes: 1e5}, {MaxBytes: 1e6}, {MaxBytes: 1e7}, {MaxBytes: 1e8}, {MaxBytes: math.MaxInt64}}
	}
	byState := map[state]*Amount{skipped: &r.Skipped, stored: &r.Stored, verified: &r.Verified, missing: &r.Missing, failed: &r.Failed}
	for _, f := range files {
		if amount := byState[f.state]; amount != nil {
			amount.add(f)
		}
		if f.state == skipped {
			continue
		}
		r.Chosen.add(f)
		class := slices.IndexFunc(r.BySize, func(class SizeClass) bool { return f.size() <= class.MaxBytes })
		r.BySize[class].add(f)
		name := mediaType(f.ContentType)
		if _, known := r.ByType[name]; !known && len(r.ByType) >= maxTypes {
			name = "other"
		}
		amount := r.ByType[name]
		amount.add(f)
		r.ByType[name] = amount
	}
}
