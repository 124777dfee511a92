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

	"golang.org/x/sync/errgroup"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/objects/blobkey"
)

// writeDocuments takes documents concurrently, and the changes of each in order.
func (s *Sink) writeDocuments(ctx context.Context, b couchflow.Batch) error {
	byDocument := map[couchflow.DocKey][]int{}
	for i, c := range b.Changes {
		byDocument[c.Key()] = append(byDocument[c.Key()], i)
	}
	failed, err := eachGroup(ctx, slices.Collect(maps.Values(byDocument)), func(indexes []int, fail func(int, error)) {
		var trouble error // It keeps the later changes behind.
		for _, i := range indexes {
			err := trouble
			if err == nil {
				err = s.writeDocument(ctx, &b.Changes[i])
			}
			if fail(i, err); couchflow.ClassOf(err) != couchflow.ClassRejected && !errors.Is(err, couchflow.ErrSkip) {
				trouble = err
			}
		}
	})
	return cmp.Or(err, failed.Err())
}

// eachGroup works on groups concurrently, and gathers the errors that are not nil. Its own error is of work that did not return.
func eachGroup[G any](ctx context.Context, groups []G, work func(group G, fail func(index int, err error))) (*couchflow.BatchError, error) {
	var mu sync.Mutex
	var failed couchflow.BatchError
	fail := func(index int, err error) {
		mu.Lock()
		defer mu.Unlock()
		if err != nil {
			failed.Add(index, err)
		}
	}
	if len(groups) == 1 {
		work(groups[0], fail)
		return &failed, nil
	}
	var working errgroup.Group
	working.SetLimit(concurrency)
	for _, group := range groups {
		working.Go(func() error { return driverutil.CallRecovering(ctx, func() error { work(group, fail); return nil }) })
	}
	return &failed, working.Wait()
}

func (s *Sink) writeDocument(ctx context.Context, c *couchflow.Change) (err error) {
	if c.Op != couchflow.Upsert && s.cfg.OnDelete == Ignore {
		return couchflow.ErrSkip
	}
	v := &blobkey.Values{Change: c, Job: couchflow.EnvFrom(ctx).Job, Time: time.Now()}
	if err := s.prefix.Claim(ctx, c); err != nil {
		return s.failed(ctx, s.key.String(), fmt.Errorf("object: %w", err))
	}
	if err := s.spareOtherJobs(ctx, c); err != nil {
		return err
	}
	if s.key.Has("timestamp", "iso_date") && !s.key.Has("rev", "seq") {
		if v.Time, err = s.seconds.claim(ctx, c.Key()); err != nil {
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
	return fmt.Appendf(nil, `{"_id":%s,"_rev":%s,"_deleted":true,%s"deleted_at":%q}`, rawjson.Quote(c.ID), rawjson.Quote(c.Rev), removed, at.UTC().Format(time.RFC3339))
}

// seconds gives each change of a document a second of its own, where that is all
// that tells their keys apart.
type seconds struct {
	mu      sync.Mutex
	current int64
	taken   map[couchflow.DocKey]bool
}

// claim returns the time, after waiting for the next second if need be.
func (s *seconds) claim(ctx context.Context, document couchflow.DocKey) (time.Time, error) {
	for {
		s.mu.Lock()
		now := time.Now()
		if now.Unix() != s.current {
			s.current, s.taken = now.Unix(), map[couchflow.DocKey]bool{}
		}
		isFree := !s.taken[document]
		s.taken[document] = true
		if s.mu.Unlock(); isFree {
			return now, nil
		}
		select {
		case <-time.After(time.Second - time.Duration(now.Nanosecond())):
		case <-ctx.Done():
			return now, ctx.Err()
		}
	}
}
