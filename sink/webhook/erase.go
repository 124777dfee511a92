package webhook

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/engine/flow"
	"github.com/couchflow/couchflow/internal/protocol/httpx"
)

// eraseRetries is how often Erase repeats a DELETE whose 404 may be a proxy's. The delay
// starts at a second and doubles, so it waits for 15 seconds in all. docs/sinks.md says so.
const eraseRetries = 4

// Mirrors reports whether the sink PUTs and DELETEs each document at an address of its own,
// which stays the same from one revision to the next.
func (s *Sink) Mirrors() bool {
	hasStableAddress := s.url.uses("doc_id") && !s.url.uses("rev")
	return hasStableAddress && s.cfg.Method == http.MethodPut && s.cfg.DeleteMethod == http.MethodDelete
}

// Erase sends a DELETE for each document if the sink [Sink.Mirrors], and otherwise sends
// nothing. It always reports the service, which may keep more than it shows, and also
// reports the documents whose DELETE was not sent or not confirmed.
func (s *Sink) Erase(ctx context.Context, docs []couchflow.Change) (couchflow.Erasure, error) {
	var erasure couchflow.Erasure
	report := func(problem string) {
		erasure.Unreachable = append(erasure.Unreachable, fmt.Sprintf("the service at %s %s", s.url.root, problem))
	}
	if !s.Mirrors() {
		report("was sent the documents as events, which cannot be taken back; erase them there")
		return erasure, nil
	}
	report("may keep the documents in its history, logs or backups after a DELETE; erase them there")
	if s.url.uses("database", "scope", "collection") && slices.ContainsFunc(docs, lacksKeyspace) {
		report("was sent no DELETE, since the URL needs the documents' keyspace and the source does not tell it; delete them there")
		return erasure, nil
	}

	removals := s.removalsToSend(ctx, docs)
	unconfirmed, skipped, err := s.deleteAll(ctx, removals)
	if len(skipped) > 0 {
		report(fmt.Sprintf("was sent no DELETE for %d of the documents, since Encode skipped them; delete them there", len(skipped)))
	}
	for retry := 0; err == nil && len(unconfirmed) > 0 && retry < eraseRetries; retry++ {
		flow.Sleep(ctx, time.Second<<retry, nil)
		if err = ctx.Err(); err == nil {
			unconfirmed, _, err = s.deleteAll(ctx, unconfirmed)
		}
	}
	if len(unconfirmed) > 0 {
		report(fmt.Sprintf("may still have %d of the documents, since the 404 to their DELETE may have come from a proxy; "+
			"make sure that the service is up and lacks them, or have it answer 204 or 410 and erase again", len(unconfirmed)))
	}
	return erasure, s.wrap(err)
}

func lacksKeyspace(c couchflow.Change) bool { return c.Keyspace == couchflow.Keyspace{} }

// removalsToSend gives each removal an idempotency key that no earlier request had. It
// leaves out the ids that have no address, since the service was never sent those.
func (s *Sink) removalsToSend(ctx context.Context, docs []couchflow.Change) (removals []couchflow.Change) {
	for _, c := range docs {
		if _, err := s.url.expand(couchflow.EnvFrom(ctx).Job, c); err == nil {
			c.Occurrence = rand.Text()
			removals = append(removals, c)
		}
	}
	return removals
}

// deleteAll tries each removal once. It returns the removals whose 404 may be a proxy's, and
// the removals that Encode skipped. A failure that is not about one document cancels the rest.
func (s *Sink) deleteAll(ctx context.Context, removals []couchflow.Change) (unconfirmed, skipped []couchflow.Change, failure error) {
	results := make([]error, len(removals))
	sending, ctx := errgroup.WithContext(ctx)
	sending.SetLimit(concurrency)
	for i, c := range removals {
		sending.Go(func() error {
			// With receivers of its own, a request takes no part in the wait of the pipeline's
			// deletes, at whose end a 404 is trusted without proof.
			err := s.sendOne(httpx.ContextWithReceivers(ctx, &httpx.Receivers{}), c)
			results[i] = err
			if errors.Is(err, httpx.ErrUnconfirmed) || errors.Is(err, couchflow.ErrSkip) || couchflow.ClassOf(err) == couchflow.ClassRejected {
				return nil
			}
			return err
		})
	}
	failure = sending.Wait()
	for i, err := range results {
		switch {
		case errors.Is(err, httpx.ErrUnconfirmed):
			unconfirmed = append(unconfirmed, removals[i])
		case errors.Is(err, couchflow.ErrSkip):
			skipped = append(skipped, removals[i])
		case err != nil && failure == nil:
			failure = fmt.Errorf("erase %.200q: %w", removals[i].ID, err)
		}
	}
	return unconfirmed, skipped, failure
}
