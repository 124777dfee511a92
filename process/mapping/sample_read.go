package mapping

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/engine/flow"
	"github.com/couchflow/couchflow/internal/engine/optional"
)

const (
	samplePageBytes = 4 << 20
	sampleBatchDocs = 500
	sampleAttempts  = 6
)

// errSampleTime is the cause of a context that [SampleOptions.MaxTime] has ended.
var errSampleTime = errors.New("the source sent no document in the time allowed")

// errTransform starts the error of a transformer, which is no fault of the source.
var errTransform = errors.New("transform a document")

// A sampleReader reads the documents of a source into a pool, and counts them.
type sampleReader struct {
	opts   SampleOptions
	pool   *samplePool
	report Samples
}

// read reads a source that is no [couchflow.MultiSource].
func (r *sampleReader) read(ctx context.Context, source couchflow.Source) error {
	lister, canList := optional.As[couchflow.Lister](source)
	rereader, canReread := optional.As[couchflow.Rereader](source)
	if canList && canReread {
		return r.readListed(ctx, lister, rereader)
	}
	return r.readFeed(ctx, source)
}

// readListed lists all ids, and then reads documents in an order that may be cut off anywhere.
func (r *sampleReader) readListed(ctx context.Context, lister couchflow.Lister, rereader couchflow.Rereader) error {
	ids, err := r.list(ctx, lister)
	if err != nil {
		return err
	}
	for batch := range slices.Chunk(ids, sampleBatchDocs) {
		docs := make([]couchflow.Reread, len(batch))
		for i, id := range batch {
			docs[i] = id.reread()
		}
		if err := r.readBodies(ctx, rereader, docs); err != nil {
			return err
		}
	}
	return nil
}

// list counts the documents, and returns the ids of those to read.
func (r *sampleReader) list(ctx context.Context, lister couchflow.Lister) ([]listedID, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, r.opts.MaxTime/2, errSampleTime)
	defer cancel()
	open := func(position string) (couchflow.Feed, error) {
		return lister.List(ctx, couchflow.ListRequest{Position: position})
	}
	picker := newIDPicker(r.opts.MaxRead)
	err := eachPage(ctx, open, func(page couchflow.Page) bool {
		for _, c := range page.Changes {
			picker.add(c)
		}
		return true
	})
	ids := picker.pick()
	r.report.Total = picker.count
	if errors.Is(err, errSampleTime) && len(ids) > 0 {
		r.report.OnlyStart = true
		return ids, nil
	}
	return ids, err
}

// readBodies reads docs, and skips each one that the source rejects.
func (r *sampleReader) readBodies(ctx context.Context, rereader couchflow.Rereader, docs []couchflow.Reread) error {
	bulk, canReadInBulk := optional.As[couchflow.BulkRereader](rereader)
	wasRejected := false
	for len(docs) > 0 {
		inBulk := canReadInBulk && !wasRejected
		changes := make([]couchflow.Change, 1)
		err := retrySampling(ctx, func() (err error) {
			if inBulk {
				changes, err = bulk.RereadAll(ctx, docs, samplePageBytes)
			} else {
				changes[0], err = rereader.Reread(ctx, docs[0].Seen)
			}
			return err
		})
		wasRejected = couchflow.ClassOf(err) == couchflow.ClassRejected && inBulk
		switch {
		case wasRejected:
			continue
		case couchflow.ClassOf(err) == couchflow.ClassRejected:
			docs = docs[1:]
			continue
		case err != nil:
			return err
		case len(changes) == 0:
			return errors.New("the source's RereadAll returned no change and no error")
		}
		for _, c := range changes {
			if c.Op != couchflow.Upsert { // The document has gone since it was listed.
				r.report.Total--
				continue
			}
			if err := r.offer(ctx, c); err != nil {
				return err
			}
		}
		docs = docs[len(changes):]
	}
	return nil
}

// offer counts a document as read, and gives the pool what the transformers leave of it.
func (r *sampleReader) offer(ctx context.Context, c couchflow.Change) error {
	transformed, isKept, err := transformAll(ctx, r.opts.Transformers, c)
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if err != nil {
		return fmt.Errorf("%w: %w", errTransform, err)
	}
	r.report.Read++
	if isKept {
		r.pool.add(transformed)
	}
	return nil
}

// readFeed reads the feed from its beginning, for a source that cannot list.
func (r *sampleReader) readFeed(ctx context.Context, source couchflow.Source) error {
	if _, isShared := optional.As[couchflow.SharedSource](source); isShared {
		return errors.New("the source shares its feed among a job's processes, and a sample would take documents from them; sample the database behind it")
	}
	open := func(position string) (couchflow.Feed, error) {
		return source.Open(ctx, couchflow.OpenRequest{Position: position, FromBeginning: position == "", PageBytes: samplePageBytes})
	}
	r.report.OnlyStart = true
	var offerErr error
	err := eachPage(ctx, open, func(page couchflow.Page) bool {
		for i, c := range page.Changes {
			if c.Op != couchflow.Upsert {
				continue
			}
			if r.report.Read == r.opts.MaxRead {
				return false
			}
			r.report.Total++
			if page.Rejected[i] == nil {
				offerErr = r.offer(ctx, c)
			}
			if offerErr != nil {
				return false
			}
		}
		r.report.OnlyStart = !page.CaughtUp
		return true
	})
	return errors.Join(err, offerErr)
}

// eachPage passes pages to use, until the feed has caught up or use returns false. After a
// transient failure it opens the feed again, at the last position.
func eachPage(ctx context.Context, open func(position string) (couchflow.Feed, error), use func(couchflow.Page) bool) error {
	var feed couchflow.Feed
	closeFeed := func() {
		if feed != nil {
			_ = feed.Close() // The feed was only read.
			feed = nil
		}
	}
	defer closeFeed()
	position := ""
	for {
		var page couchflow.Page
		err := retrySampling(ctx, func() (err error) {
			if feed == nil {
				opened, err := open(position)
				if err != nil {
					return err
				}
				feed = opened
			}
			page, err = feed.Next(ctx)
			if err != nil {
				closeFeed()
			}
			return err
		})
		if err != nil || !use(page) || page.CaughtUp {
			return err
		}
		if page.Position != "" {
			position = page.Position
		}
	}
}

// retrySampling calls read again after a transient failure. It returns errSampleTime if the
// time runs out while the source works, and the failure if that happens during an outage.
func retrySampling(ctx context.Context, read func() error) error {
	var failure error
	for attempt := 1; ctx.Err() == nil; attempt++ {
		err := read()
		switch {
		case err == nil:
			return nil
		case ctx.Err() != nil:
			continue
		case couchflow.ClassOf(err) != couchflow.ClassTransient:
			return err
		case attempt == sampleAttempts:
			return fmt.Errorf("the source failed %d times in a row: %w", attempt, err)
		}
		failure = err
		flow.Sleep(ctx, flow.Backoff(attempt, 200*time.Millisecond, 2*time.Second), nil)
	}
	if failure != nil && errors.Is(context.Cause(ctx), errSampleTime) {
		return failure
	}
	return context.Cause(ctx)
}
