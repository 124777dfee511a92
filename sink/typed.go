package sink

import (
	"context"
	"errors"
	"fmt"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/errs"
)

// An Event is a change whose document is decoded into a T.
type Event[T any] struct {
	// Change has the ID, the Rev and the Op. Change.Doc is the raw body, which for a Delete or a
	// Remove has only _id, _rev, and _deleted or _removed.
	couchflow.Change
	// Doc is the document of an Upsert, and nil for a Delete or a Remove. It belongs to the
	// function that receives it.
	Doc *T
}

// Typed returns a sink that decodes each document into a T with encoding/json, and passes the batch
// to write. A number in an interface decodes as a json.Number. A document that does not fit T is
// rejected, and write gets the others. It is never called without an event.
//
// The rules of [couchflow.Sink] apply to write: it is called concurrently, may see a change twice, and
// returns nil only when all events are durable. The indexes of a [*couchflow.BatchError] are those of events.
// In a job with many databases two documents can have one ID, so store each by its [couchflow.Change.Key].
//
// The pipeline takes the sink for a receiver of events. If write keeps the current state of each
// document, wrap the sink in [Mirror]. Typed returns nil for a nil function, which [couchflow.New] refuses.
func Typed[T any](write func(ctx context.Context, events []Event[T]) error) couchflow.Sink {
	if write == nil {
		return nil
	}
	return couchflow.SinkFunc(func(ctx context.Context, b couchflow.Batch) error {
		var failed couchflow.BatchError
		events := make([]Event[T], 0, len(b.Changes))
		batchIndexes := make([]int, 0, len(b.Changes))
		for i, c := range b.Changes {
			event, err := newEvent[T](c)
			if err != nil {
				failed.Add(i, fmt.Errorf("sink: %w", err))
				continue
			}
			events = append(events, event)
			batchIndexes = append(batchIndexes, i)
		}
		if len(events) == 0 {
			return failed.Err()
		}
		err := write(ctx, events)
		if len(failed.Failed) == 0 {
			return err
		}
		return mergeFailures(&failed, err, batchIndexes)
	})
}

func newEvent[T any](c couchflow.Change) (Event[T], error) {
	if c.Op != couchflow.Upsert {
		return Event[T]{Change: driverutil.BareTombstone(c)}, nil
	}
	body, err := rawjson.Body(c.Doc)
	if err != nil {
		return Event[T]{}, couchflow.Reject(err)
	}
	doc, err := driverutil.Decode[T](body)
	return Event[T]{Change: c, Doc: doc}, err
}

// mergeFailures returns the outcome of a batch, given the changes that failed to decode and the
// function's error about the others. batchIndexes has the index in the batch of each event.
func mergeFailures(failed *couchflow.BatchError, writeErr error, batchIndexes []int) error {
	if writeErr == nil {
		return failed
	}
	cause := errs.SoleCause(writeErr, isAboutSingleChanges)
	if cause == nil {
		return writeErr // The whole batch has failed, and the next attempt rejects the same documents.
	}
	partial, ok := errors.AsType[*couchflow.BatchError](cause)
	if !ok {
		for _, i := range batchIndexes {
			failed.Add(i, couchflow.ErrSkip)
		}
		return failed
	}
	if len(partial.Failed) == 0 {
		return writeErr // The pipeline refuses it.
	}
	for i, err := range partial.Failed {
		if i < 0 || i >= len(batchIndexes) {
			return couchflow.Fatal(fmt.Errorf("sink: the function returned a BatchError for index %d of %d events", i, len(batchIndexes)))
		}
		failed.Add(batchIndexes[i], err)
	}
	return failed
}

//nolint:errorlint // SoleCause does the unwrapping.
func isAboutSingleChanges(err error) bool {
	_, isBatchError := err.(*couchflow.BatchError)
	return isBatchError || err == couchflow.ErrSkip
}
