package main

import (
	"github.com/couchflow/couchflow/internal/terminal"
)

// listedForPeople is the number of documents that a report names before it says how many more there are.
const listedForPeople = 10

// countOf returns text such as "1 row" or "2,000 rows".
func countOf[N int | int64](n N, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return terminal.Count(n) + " " + noun
}

// printIDs lists the first few document IDs, one on each line.
func printIDs(w *terminal.Writer, ids []string) {
	for _, id := range ids[:min(len(ids), listedForPeople)] {
		w.Printf("  %s\n", formatID(id))
	}
	if len(ids) > listedForPeople {
		w.Printf("  and %s more\n", terminal.Count(len(ids)-listedForPeople))
	}
}

// commandLine returns a command to suggest, with the present --config. The job may be empty.
func (a *app) commandLine(command, job string) string {
	line := "couchflow " + command
	if job != "" {
		line += " --job " + shellWord(job)
	}
	if a.configFlag != "" {
		line += " --config " + shellWord(a.configFlag)
	}
	return terminal.Line(line)
}

// waysOutOfRejection is for a document that no replay or repair can deliver.
const waysOutOfRejection = `If the destination can never take a document, fix or delete it in the source, or leave it out with "changes_feed.selector".
Discarding its dead letter is not enough, since the document then counts as missing.`
