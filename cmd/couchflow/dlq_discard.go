package main

import (
	"context"
	"fmt"
	"hash/maphash"
	"net/http"
	"slices"

	"github.com/spf13/cobra"

	"github.com/couchflow/couchflow/internal/terminal"
)

func newDLQDiscardCommand(app *app) *cobra.Command {
	cmd := dlqCommand{app}.withDeadLetters(&cobra.Command{
		Use:   "discard [ID...]",
		Short: "Remove dead letters without delivering them",
		Long: `Remove dead letters from the queue. The destination then lacks their changes
until the documents change again, or a repair or a backfill delivers them. If the
source has lost a document, its dead letter may be the only copy.

Verify reports such a document as missing or stale. If the destination can never
take it, fix or delete it in the source, or leave it out with a filter.

The command counts the dead letters, shows the first ten, and asks for
confirmation. A document that fails after that count keeps its dead letter.`,
		Example: `  couchflow dlq discard order:17
  couchflow dlq discard --job orders --cause 'too long' --yes`,
	}, app.withAPI, dlqCommand{app}.discardDeadLetters)
	app.addYesFlag(cmd)
	return cmd
}

// discardCounts is the outcome of a discard, as the API shows it.
type discardCounts struct {
	Discarded int `json:"discarded"`
	// Kept counts the dead letters that are newer than the count.
	Kept int `json:"kept"`
}

// A countedSet remembers which failures were counted, in eight bytes for each.
type countedSet struct {
	seed maphash.Seed
	// hashes are sorted once the count is done.
	hashes []uint64
}

func (s *countedSet) hash(letter deadLetter) uint64 {
	failure := [2]string{letter.ID}
	if letter.FailedAt != nil {
		failure[1] = *letter.FailedAt
	}
	return maphash.Comparable(s.seed, failure)
}

func (s *countedSet) has(letter deadLetter) bool {
	_, has := slices.BinarySearch(s.hashes, s.hash(letter))
	return has
}

// countDeadLetters returns the failures in a selection, and the first few of its dead letters.
func countDeadLetters(ctx context.Context, selection *deadLetterSelection) (counted *countedSet, first []deadLetter, err error) {
	counted = &countedSet{seed: maphash.MakeSeed()}
	err = selection.eachPage(ctx, func(page []deadLetter) error {
		first = append(first, page[:min(len(page), listedForPeople-len(first))]...)
		for _, letter := range page {
			counted.hashes = append(counted.hashes, counted.hash(letter))
		}
		return nil
	})
	slices.Sort(counted.hashes)
	return counted, first, err
}

func (c dlqCommand) discardDeadLetters(ctx context.Context, selection *deadLetterSelection) error {
	counted, first, err := countDeadLetters(ctx, selection)
	if err != nil {
		return err
	}
	total := len(counted.hashes)
	var counts discardCounts
	if total > 0 {
		selection.table(ctx, c.stderr).show(first)
		if total > len(first) {
			c.stderr.Printf("and %s more\n", terminal.Count(total-len(first)))
		}
		c.stderr.Printf("Their changes will not be delivered. A dead letter may be the only copy of a document that the source has lost.\n")
		if err := c.confirm(ctx, fmt.Sprintf("Discard %s?", countOf(total, "dead letter"))); err != nil {
			return err
		}
		counts, err = c.discardCounted(ctx, selection, counted)
	}

	switch {
	case err != nil && ctx.Err() != nil:
		return fmt.Errorf("interrupted after discarding %s of %s", terminal.Count(counts.Discarded), countOf(total, "dead letter"))
	case err != nil:
		return fmt.Errorf("%s of %s were discarded, and then: %w", terminal.Count(counts.Discarded), countOf(total, "dead letter"), err)
	case c.json:
		return c.printJSON(counts)
	case total == 0:
		c.stdout.Printf("%s\n", selection.none())
		return nil
	}
	c.stdout.Printf("Discarded %s.\n", countOf(counts.Discarded, "dead letter"))
	if counts.Kept > 0 {
		c.stdout.Printf("Kept %s that failed after the count.\n", terminal.Count(counts.Kept))
	}
	return nil
}

// discardCounted lists the selection again, and discards the dead letters that were counted.
func (c dlqCommand) discardCounted(ctx context.Context, selection *deadLetterSelection, counted *countedSet) (total discardCounts, err error) {
	bar := c.terminal.Bar()
	defer bar.Clear()
	for _, job := range selection.jobs {
		for page, err := range selection.pagesOf(ctx, job) {
			if err != nil {
				return total, err
			}
			var entries []map[string]any
			for _, letter := range page {
				if counted.has(letter) {
					entries = append(entries, map[string]any{"id": letter.ID, "failed_at": letter.FailedAt})
				}
			}
			total.Kept += len(page) - len(entries)
			for batch := range inBatches(entries) {
				bar.Update(terminal.Progress{Label: "Discarding", Done: int64(total.Discarded), Total: int64(len(counted.hashes))})
				var counts discardCounts
				lasting := context.WithoutCancel(ctx) // Ctrl-C lets the batch finish, so that its outcome is known.
				if err := selection.api.call(lasting, http.MethodPost, "/api/dlq/discard", map[string]any{"entries": batch}, &counts); err != nil {
					return total, err
				}
				total.Discarded += counts.Discarded
				total.Kept += counts.Kept
			}
		}
	}
	return total, nil
}
