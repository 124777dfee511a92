package object

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/engine/flow"
	"github.com/couchflow/couchflow/internal/objects/blobkey"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
)

// writeDocuments writes different documents concurrently, and the changes of each document in order.
func (s *Sink) writeDocuments(ctx context.Context, b couchflow.Batch) error {
	byDocument := map[couchflow.DocKey][]int{}
	for i, c := range b.Changes {
		byDocument[c.Key()] = append(byDocument[c.Key()], i)
	}
	results := make([]error, len(b.Changes))
	panics := blobkit.Each(ctx, slices.Collect(maps.Values(byDocument)), concurrency, func(indexes []int) error {
		var blocking error // The later changes of the document must not overtake a change that is retried.
		for _, i := range indexes {
			err := blocking
			if err == nil {
				err = s.writeDocument(ctx, &b.Changes[i])
			}
			results[i] = err
			if couchflow.ClassOf(err) != couchflow.ClassRejected && !errors.Is(err, couchflow.ErrSkip) {
				blocking = err
			}
		}
		return nil
	})
	if err := cmp.Or(panics...); err != nil {
		return err
	}
	var failed couchflow.BatchError
	for i, err := range results {
		if err != nil {
			failed.Add(i, err)
		}
	}
	return failed.Err()
}

func (s *Sink) writeDocument(ctx context.Context, c *couchflow.Change) (err error) {
	if c.Op != couchflow.Upsert && s.cfg.OnDelete == Ignore {
		return couchflow.ErrSkip
	}
	v := &blobkey.Values{Change: c, Job: couchflow.EnvFrom(ctx).Job, Time: time.Now()}
	if err := s.prefix.Claim(ctx, c); err != nil {
		return s.reportFailure(ctx, s.key.String(), fmt.Errorf("object: %w", err))
	}
	if err := s.protectOtherJobs(ctx, c); err != nil {
		return err
	}
	if s.key.Has("timestamp", "iso_date") && !s.key.Has("rev", "seq") {
		if v.Time, err = s.clock.now(ctx, c.Key()); err != nil {
			return err
		}
	}
	key, err := s.keyOf(v)
	switch {
	case err != nil:
		return err
	case c.Op == couchflow.Upsert && len(c.Doc) == 0:
		return couchflow.Reject(errors.New("object: the body is empty"))
	case c.Op == couchflow.Upsert:
		return s.put(ctx, key, c.Doc, s.metadataOf(c))
	case c.Unmatched:
		return s.removeUnmatched(ctx, key, v)
	case s.cfg.OnDelete == Tombstone:
		return s.put(ctx, key, tombstone(c, v.Time), s.metadataOf(c))
	}
	return s.countDelete(ctx, key, s.cfg.Store.Delete(ctx, key))
}

func tombstone(c *couchflow.Change, at time.Time) []byte {
	removed := ""
	if c.Op == couchflow.Remove {
		removed = `"_removed":true,`
	}
	return fmt.Appendf(nil, `{"_id":%s,"_rev":%s,"_deleted":true,%s"deleted_at":%q}`,
		rawjson.Quote(c.ID), rawjson.Quote(c.Rev), removed, at.UTC().Format(time.RFC3339))
}

// A uniqueClock gives each change of a document a second of its own, for keys that differ in
// nothing but the time.
type uniqueClock struct {
	mu      sync.Mutex
	current int64
	taken   map[couchflow.DocKey]bool
}

// now returns the time. If the document has used the current second, it waits for the next.
func (c *uniqueClock) now(ctx context.Context, document couchflow.DocKey) (time.Time, error) {
	for {
		c.mu.Lock()
		now := time.Now()
		if now.Unix() != c.current {
			c.current = now.Unix()
			c.taken = map[couchflow.DocKey]bool{}
		}
		isFree := !c.taken[document]
		c.taken[document] = true
		c.mu.Unlock()
		if isFree {
			return now, nil
		}
		if waited := flow.Sleep(ctx, time.Second-time.Duration(now.Nanosecond()), nil); !waited {
			return now, ctx.Err()
		}
	}
}
