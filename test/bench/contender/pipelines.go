package main

import (
	"context"
	"errors"
	"path/filepath"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach"
	"github.com/couchflow/couchflow/blob/s3blob"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/internal/testutil/testserver"
	"github.com/couchflow/couchflow/process/mapping"
	"github.com/couchflow/couchflow/sink/mysql"
	"github.com/couchflow/couchflow/sink/object"
	"github.com/couchflow/couchflow/sink/postgres"
	"github.com/couchflow/couchflow/source/couch"
	testbench "github.com/couchflow/couchflow/test/bench"
)

// pipeline has the default settings, and keeps its state on disk.
func (c *runner) pipeline(sink couchflow.Sink, opts ...couchflow.Option) (*couchflow.Pipeline, error) {
	src, err := couch.New(couch.Config{URL: c.Source})
	if err != nil {
		return nil, err
	}
	return c.pipelineFrom(src, sink, opts...)
}

func (c *runner) pipelineFrom(src *couch.Source, sink couchflow.Sink, opts ...couchflow.Option) (*couchflow.Pipeline, error) {
	return couchflow.New("bench", append(opts, couchflow.WithSource(src), couchflow.WithSink(sink),
		couchflow.WithCheckpoints(checkpoint.NewFile(filepath.Join(c.State, "checkpoint"))),
		couchflow.WithDLQ(dlq.NewFile(filepath.Join(c.State, "dead-letters"))))...)
}

func (c *runner) catchUp(ctx context.Context, sink couchflow.Sink, opts ...couchflow.Option) error {
	p, err := c.pipeline(sink, opts...)
	if err != nil {
		return err
	}
	return p.CatchUp(ctx)
}

// Write discards a batch.
func (c *runner) Write(_ context.Context, b couchflow.Batch) error {
	var sum uint64
	for i := range b.Changes {
		sum += testbench.Checksum(b.Changes[i].Doc)
	}
	c.sum.Add(sum)
	c.discarded.Add(uint64(len(b.Changes)))
	return nil
}

func (c *runner) discard(ctx context.Context) error { return c.catchUp(ctx, c) }

func (c *runner) sqlSink() (sink couchflow.Sink, err error) {
	var set *mapping.Set
	if c.Mapping != "" {
		if set, err = mapping.Load(c.Mapping); err != nil {
			return nil, err
		}
	}
	if c.isMySQL() {
		return mysql.New(mysql.Config{URL: c.Destination, Mapping: set})
	}
	return postgres.New(postgres.Config{URL: c.Destination, Mapping: set})
}

func (c *runner) isMySQL() bool { return strings.HasPrefix(c.Destination, "mysql:") }

func (c *runner) catchUpSQL(ctx context.Context) error {
	p, err := c.sqlPipeline()
	if err != nil {
		return err
	}
	return p.CatchUp(ctx)
}

// catchUpWithSQLState keeps the checkpoint and the dead letters beside the documents.
func (c *runner) catchUpWithSQLState(ctx context.Context) error {
	src, srcErr := couch.New(couch.Config{URL: c.Source})
	sink, sinkErr := postgres.New(postgres.Config{URL: c.Destination})
	if err := errors.Join(srcErr, sinkErr); err != nil {
		return err
	}
	p, err := couchflow.New("bench", couchflow.WithSource(src), couchflow.WithSink(sink),
		couchflow.WithCheckpoints(checkpoint.NewSQL(sink.DB())), couchflow.WithDLQ(dlq.NewSQL(sink.DB())))
	if err != nil {
		return err
	}
	return p.CatchUp(ctx)
}

func (c *runner) sqlPipeline() (*couchflow.Pipeline, error) {
	sink, err := c.sqlSink()
	if err != nil {
		return nil, err
	}
	return c.pipeline(sink)
}

func (c *runner) followSQL(ctx context.Context) error {
	p, err := c.sqlPipeline()
	if err != nil {
		return err
	}
	return p.Run(ctx)
}

// followAndBackfill follows the feed, and does one backfill after another. When ctx ends, it finishes the last.
func (c *runner) followAndBackfill(ctx context.Context) error {
	p, err := c.sqlPipeline()
	if err != nil {
		return err
	}
	working, stop := context.WithCancel(context.WithoutCancel(ctx))
	defer stop()
	var group errgroup.Group
	group.Go(func() error { return p.Run(working) })
	group.Go(func() error {
		defer stop()
		for {
			if _, err := p.Backfill(working, couchflow.BackfillOptions{}); err != nil || ctx.Err() != nil {
				return err
			}
		}
	})
	return group.Wait()
}

// verify takes its depth from the contender's name. It verifies objects if the task has a bucket.
func (c *runner) verify(ctx context.Context) error {
	newPipeline := c.sqlPipeline
	if c.Bucket != "" {
		newPipeline = c.objectPipeline
	}
	p, err := newPipeline()
	if err != nil {
		return err
	}
	c.verification, err = p.Verify(ctx, couchflow.VerifyOptions{Depth: couchflow.Depth(c.Contender)})
	return err
}

func (c *runner) store() (*s3blob.Store, error) {
	return s3blob.New(s3blob.Config{
		Bucket: c.Bucket, Endpoint: c.Destination, AccessKeyID: testserver.MinIOKey, SecretAccessKey: testserver.MinIOSecret,
	})
}

func (c *runner) objectPipeline() (*couchflow.Pipeline, error) {
	store, err := c.store()
	if err != nil {
		return nil, err
	}
	sink, err := object.New(object.Config{Store: store, Prefix: "documents"})
	if err != nil {
		return nil, err
	}
	return c.pipeline(sink)
}

func (c *runner) objects(ctx context.Context) error {
	p, err := c.objectPipeline()
	if err != nil {
		return err
	}
	return p.CatchUp(ctx)
}

func (c *runner) attachments(ctx context.Context) error {
	store, storeErr := c.store()
	src, srcErr := couch.New(couch.Config{URL: c.Source})
	if err := errors.Join(storeErr, srcErr); err != nil {
		return err
	}
	files, err := attach.New(attach.Config{Source: src, Store: store})
	if err != nil {
		return err
	}
	return c.catchUp(ctx, c, couchflow.WithAttachments(files))
}
