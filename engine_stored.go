package couchflow

import (
	"context"
	"fmt"
	"slices"
)

// storedPageSize is how many of an origin's stored documents are removed or erased at a time.
const storedPageSize = 1000

func (d StoredDoc) isNoDocument() bool { return d.Key.ID == "" || d.IsSoftDeleted }

// listKeys calls visit with each page of the target's documents of [Env.Origin].
func (t target) listKeys(ctx context.Context, visit func([]StoredDoc) error) error {
	var page []StoredDoc
	for doc, err := range t.verifier.List(ctx, DepthRevisions) {
		if err != nil {
			return fmt.Errorf("the listing of %s ended early: %w", t.name, err)
		}
		noteSteps(ctx, 1)
		page = append(page, doc)
		if len(page) < storedPageSize {
			continue
		}
		if err := visit(page); err != nil {
			return err
		}
		page = nil
	}
	return visit(page)
}

// eachStoredPage calls visit with the documents of the config's origin that the DLQ has, and then with those
// of each target. visit may remove them. Each listing is tried once.
func (c *config) eachStoredPage(ctx context.Context, visit func([]StoredDoc) error) error {
	origin := c.env.Origin
	query := DLQQuery{Job: c.env.Job, Origin: origin, Limit: storedPageSize, OmitBodies: true}
	for c.dlq != nil {
		var deadLetters []DeadLetter
		err := c.policies[StageDLQ].attempt(ctx, func(ctx context.Context) (err error) {
			deadLetters, err = c.dlq.List(ctx, query)
			return err
		})
		if err != nil {
			return c.stageError(StageDLQ, err)
		}
		if len(deadLetters) == 0 {
			break
		}
		var page []StoredDoc
		for _, deadLetter := range deadLetters {
			query.After = deadLetter.Change.Key()
			page = append(page, StoredDoc{Key: query.After})
		}
		if err := visit(slices.DeleteFunc(page, func(doc StoredDoc) bool { return doc.Key.Origin != origin })); err != nil {
			return err
		}
	}
	policy := c.policies[StageSink]
	policy.Timeout = 0
	for _, t := range c.targets {
		var visitErr error
		err := policy.attempt(ctx, func(ctx context.Context) error {
			return t.listKeys(ctx, func(page []StoredDoc) error {
				visitErr = visit(slices.DeleteFunc(page, func(doc StoredDoc) bool { return doc.Key.Origin != "" && doc.Key.Origin != origin }))
				return visitErr
			})
		})
		if visitErr != nil {
			return visitErr
		}
		if err != nil {
			return c.stageError(StageSink, err)
		}
	}
	return nil
}

// changesOf returns a change without a body for each stored document of the config's origin.
func (c *config) changesOf(stored []StoredDoc) []Change {
	docs := make([]Change, len(stored))
	for i, doc := range stored {
		docs[i] = Change{ID: doc.Key.ID, Origin: c.env.Origin, Keyspace: c.keyspace}
	}
	return docs
}
