package main

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/terminal"
)

// sortDifferences puts those that remain first, so that a short list shows them.
func sortDifferences(differences []difference) {
	slices.SortFunc(differences, func(a, b difference) int {
		switch {
		case a.IsRepaired == b.IsRepaired:
			return cmp.Or(cmp.Compare(a.Kind, b.Kind), cmp.Compare(a.Origin, b.Origin), cmp.Compare(a.DocID, b.DocID))
		case a.IsRepaired:
			return 1
		}
		return -1
	})
}

// A verifyPrinter prints one job's report for people.
type verifyPrinter struct {
	app    *app
	flags  verifyFlags
	report *verifyReport
	// jobFlag is the --job of the commands that are suggested, or empty if they need none.
	jobFlag string
}

func (p verifyPrinter) print() {
	out := p.app.stdout
	out.Printf("%s: %s\n", terminal.Bold(describeScope(jobRef{Name: p.report.Name}, p.flags.Origin)), p.verdict())
	if p.report.State == operationSucceeded {
		p.printCounts()
		p.printDifferences()
		p.app.adviseResets(out, p.report.failingOrigins, p.jobFlag)
		if len(p.report.Result.Unchecked) > 0 {
			out.Printf("\nNot checked:\n")
		}
		for _, part := range p.report.Result.Unchecked {
			out.Printf("  %s\n", terminal.Line(part))
		}
	}
	if advice := p.advice(); len(advice) > 0 {
		out.Printf("\n%s\n", strings.Join(advice, "\n"))
	}
}

func (p verifyPrinter) verdict() terminal.Styled {
	switch p.report.State {
	case operationCanceled:
		return terminal.Yellow("not verified: canceled " + p.report.howFar)
	case operationFailed:
		return terminal.Red("not verified: " + p.report.Error.Error())
	}
	result := p.report.Result
	var faults []string
	if result.Unrepaired > 0 {
		faults = append(faults, countOf(result.Unrepaired, "difference"))
	}
	if result.Intended.DeadLettered > 0 {
		faults = append(faults, countOf(result.Intended.DeadLettered, "dead letter"))
	}
	switch {
	case len(faults) > 0 && result.Repaired > 0:
		return terminal.Red("not a true copy: " + strings.Join(faults, " and ") + " left, after " + countOf(result.Repaired, "repair"))
	case len(faults) > 0:
		return terminal.Red("not a true copy: " + strings.Join(faults, " and "))
	case len(result.Unchecked) > 0:
		return terminal.Yellow("not fully verified: no differences remain in the parts that could be checked")
	case result.Repaired > 0:
		return terminal.Green("a true copy, after " + countOf(result.Repaired, "repair"))
	case p.hasCheckedOnlyPresence():
		return terminal.Green("no document is missing or extra")
	}
	return terminal.Green("a true copy")
}

func (p verifyPrinter) hasCheckedOnlyPresence() bool {
	return p.report.Result.Depth == couchflow.DepthRevisions && p.report.Result.WithoutRevision > 0
}

func (p verifyPrinter) printCounts() {
	result := p.report.Result
	table := p.app.stdout.Table()
	if p.report.hasManyOrigins && p.flags.Origin == "" {
		table.Row("  origins", terminal.Count(result.Origins), "compared to their end")
	}
	table.Row("  checked", terminal.Count(result.Checked), "by their "+string(result.Depth))
	for _, row := range []struct {
		name    string
		count   int64
		meaning string
	}{
		{"missing", result.Missing, "the destination lacks them"},
		{"stale", result.Stale, "the destination has another revision or other contents"},
		{"extra", result.Extra, "only the destination has them"},
		{"missing files", result.MissingFiles, "the copy of an attachment is absent or differs"},
		{"repaired", result.Repaired, "they differed, and are now right"},
		{"dead-lettered", result.Intended.DeadLettered, "their latest change failed, and is not in the destination"},
		{"changing", result.Changing, "not compared, since they kept changing"},
		{"filtered", result.Intended.Filtered, "on purpose: the job does not select them"},
		{"unmapped", result.Intended.Unmapped, "on purpose: no mapping matches them"},
		{"soft-deleted", result.Intended.SoftDeleted, "on purpose: the destination marks them as deleted"},
		{"kept", result.Intended.Kept, "on purpose: the job keeps deleted documents"},
		{"moved out", result.Intended.MovedOut, "on purpose: a write-back removes them from the source"},
	} {
		if row.count > 0 {
			table.Row("  "+row.name, terminal.Count(row.count), row.meaning)
		}
	}
	table.Flush()
}

func (p verifyPrinter) printDifferences() {
	out := p.app.stdout
	shown := p.report.Differences
	if len(shown) == 0 {
		return
	}
	if !p.flags.listsAll {
		shown = shown[:min(len(shown), listedForPeople)]
	}
	out.Printf("\n")
	headings := []string{"DIFFERENCE", "DOCUMENT"}
	if p.report.hasManyOrigins {
		headings = append(headings, "ORIGIN")
	}
	table := out.Table(headings...)
	for _, d := range shown {
		kind := strings.ReplaceAll(d.Kind, "_", " ")
		if d.IsRepaired {
			kind += ", repaired"
		}
		table.Row([]any{kind, formatID(d.DocID), d.Origin}[:len(headings)]...)
	}
	table.Flush()
	if more := p.report.Result.Unrepaired + p.report.Result.Repaired - int64(len(shown)); more > 0 && !p.flags.listsAll {
		out.Printf("and %s more; --all or --json lists them\n", terminal.Count(more))
	}
	if p.report.IsTruncated {
		out.Printf("A verification keeps the ids of only its first %s.\n", countOf(len(p.report.Differences), "difference"))
	}
}

// advice says what to do next.
func (p verifyPrinter) advice() []string {
	var lines []string
	advise := func(text, command string) {
		lines = append(lines, text, "  "+p.app.commandLine(withOrigin(command, p.flags.Origin), p.jobFlag))
	}
	report, result := p.report, p.report.Result
	if report.State == operationCanceled {
		if p.flags.Repair {
			lines = append(lines, "What was repaired or removed so far stays so.")
		}
		return append(lines, "The rest is unchecked. Another verification starts from the beginning.")
	}
	hasSourceFailed := report.Error != nil && report.Error.Stage == string(couchflow.StageSource)
	if report.hasNeverRun && !p.flags.Repair && !hasSourceFailed {
		lines = append(lines, "The job has never run. To make its copy:", "  "+p.app.commandLine("run --once", ""))
		return lines
	}
	if report.State != operationSucceeded {
		return nil
	}

	verify := "verify"
	if result.Depth != couchflow.DepthRevisions {
		verify += " --depth " + string(result.Depth)
	}
	if result.Unrepaired > 0 && !report.isRunning && !p.flags.Repair {
		lines = append(lines, "The job is not running, so changes that it has not read yet count as differences. To deliver those:",
			"  "+p.app.commandLine("run --once", ""))
	}
	repairable := result.Missing + result.Stale + result.MissingFiles
	switch {
	case result.Withheld != "" && p.flags.RemoveExtra:
		advise(fmt.Sprintf("The repair was held back: %s:", terminal.Line(result.Withheld)), verify+" --repair --remove-extra --force")
	case result.Withheld != "":
		advise(fmt.Sprintf("The repair was held back: %s:", terminal.Line(result.Withheld)), verify+" --repair --force")
	case repairable > 0 && !p.flags.Repair:
		advise("To deliver what is missing or stale:", verify+" --repair")
	case p.hasFailedRepairs():
		advise("Some documents still differ after their repair. To see whether they were rejected:", "dlq list")
	}
	if result.Extra > 0 && !p.flags.RemoveExtra {
		advise("Extra documents may be the only copy. If they should go:", verify+" --repair --remove-extra")
	}
	if result.Intended.DeadLettered > 0 {
		advise("To see why documents were dead-lettered:", "dlq list")
		advise("Once the cause is fixed:", "dlq replay")
	}
	if result.Intended.DeadLettered > 0 || result.Withheld == "" && p.hasFailedRepairs() {
		lines = append(lines, waysOutOfRejection)
	}
	if p.hasCheckedOnlyPresence() {
		advise(fmt.Sprintf("The destination stores no revision for %s, so a stale one goes unnoticed. To compare the values:",
			countOf(result.WithoutRevision, "document")), "verify --depth contents")
	}
	return lines
}

// hasFailedRepairs reports whether a difference remains that the flags asked to cure.
func (p verifyPrinter) hasFailedRepairs() bool {
	remaining := p.report.Result.Unrepaired
	if !p.flags.RemoveExtra {
		remaining -= p.report.Result.Extra
	}
	return p.flags.Repair && remaining > 0
}
