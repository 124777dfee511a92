package mapping

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/couchflow/couchflow"
)

// maxSampledOrigins bounds the requests for a sample, since each origin takes a few.
const maxSampledOrigins = 1000

// readOrigins reads some origins one after another, and gives each an equal part of the documents and
// of the time that are left. It passes over an origin that fails, unless nothing at all can be read.
func (r *sampleReader) readOrigins(ctx context.Context, many couchflow.MultiSource, feed couchflow.Source) error {
	origins, err := r.chooseOrigins(ctx, feed)
	if err != nil {
		return err
	}
	var firstFailure error
	for i, origin := range origins {
		if ctx.Err() != nil || r.report.Read >= r.opts.MaxRead {
			break
		}
		err := r.readOrigin(ctx, many, origin, len(origins)-i)
		if errors.Is(err, errTransform) {
			return err
		}
		if err != nil && firstFailure == nil {
			firstFailure = fmt.Errorf("the database %q: %w", origin, err)
		}
	}
	r.report.OnlyStart = r.report.OnlyStart || r.report.originsRead < r.report.origins
	if r.report.Read == 0 && firstFailure != nil {
		return firstFailure
	}
	return context.Cause(ctx)
}

// chooseOrigins counts the origins, in at most a quarter of the time. It returns those to read, in
// an order that looks random.
func (r *sampleReader) chooseOrigins(ctx context.Context, source couchflow.Source) ([]string, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, r.opts.MaxTime/4, errSampleTime)
	defer cancel()
	open := func(string) (couchflow.Feed, error) { return source.Open(ctx, couchflow.OpenRequest{}) }
	ranks := map[string]uint64{}
	err := eachPage(ctx, open, func(page couchflow.Page) bool {
		for _, notice := range page.Origins {
			ranks[notice.Origin] = randomRank(notice.Origin)
		}
		return true
	})
	r.report.OnlyStart = errors.Is(err, errSampleTime) && len(ranks) > 0
	if err != nil && !r.report.OnlyStart {
		return nil, err
	}
	r.report.origins = len(ranks)
	origins := slices.SortedFunc(maps.Keys(ranks), func(a, b string) int { return cmp.Compare(ranks[a], ranks[b]) })
	return origins[:min(len(origins), maxSampledOrigins)], nil
}

// readOrigin adds one origin's documents to the pool. originsLeft counts that origin too.
func (r *sampleReader) readOrigin(ctx context.Context, many couchflow.MultiSource, origin string, originsLeft int) error {
	source, err := many.SourceOf(origin)
	if err != nil {
		return err
	}
	one := &sampleReader{opts: r.opts, pool: r.pool}
	one.opts.MaxRead = max((r.opts.MaxRead-r.report.Read)/originsLeft, 1)
	deadline, _ := ctx.Deadline()
	// Over a slow link, an equal part of the time could be too short for any reply.
	one.opts.MaxTime = max(time.Until(deadline)/time.Duration(originsLeft), r.opts.MaxTime/20)
	ctx, cancel := context.WithTimeoutCause(ctx, one.opts.MaxTime, errSampleTime)
	defer cancel()

	err = one.read(ctx, source)
	r.report.Read += one.report.Read
	r.report.Total += one.report.Total
	r.report.OnlyStart = r.report.OnlyStart || one.report.OnlyStart
	if err == nil || one.report.Read > 0 {
		r.report.originsRead++
	}
	return err
}
