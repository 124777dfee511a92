package blobkit

import (
	"context"
	"fmt"
	"iter"
	"sync"
	"sync/atomic"

	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/errs"
)

// A Lazy creates a value on first use. Unlike [sync.OnceValues], it tries again after a failure.
type Lazy[T any] struct {
	mu    sync.Mutex
	value *T
}

// Get returns the value. It calls create unless an earlier call has succeeded.
func (l *Lazy[T]) Get(ctx context.Context, create func(context.Context) (*T, error)) (*T, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	var err error
	if l.value == nil {
		l.value, err = create(ctx)
	}
	return l.value, err
}

// A Connection runs a store's operations on an SDK client of type C. It creates the client on
// first use, since finding credentials can take I/O.
type Connection[C any] struct {
	// Store names the store in errors.
	Store   string
	Connect func(context.Context) (*C, error)
	// ListOne asks the store for one key.
	ListOne func(context.Context, *C) error

	client       Lazy[C]
	bucketExists atomic.Bool
}

// Client returns the SDK's client.
func (c *Connection[C]) Client(ctx context.Context) (*C, error) { return c.client.Get(ctx, c.Connect) }

func (c *Connection[C]) withClient(ctx context.Context, work func(*C) error) error {
	client, err := c.Client(ctx)
	if err != nil {
		return err
	}
	return work(client)
}

// Do is like the function [Do], for work that needs the client.
func (c *Connection[C]) Do(ctx context.Context, operation, key string, work func(*C) error) error {
	return Do(c.Store, operation, key, func() error { return c.withClient(ctx, work) })
}

// List is like [Listing], for a walk that needs the client.
func (c *Connection[C]) List(ctx context.Context, prefix string, walk func(*C, func(blob.Entry) bool) error) iter.Seq2[blob.Entry, error] {
	return Listing(c.Store, prefix, func(found func(blob.Entry) bool) error {
		return c.withClient(ctx, func(client *C) error { return walk(client, found) })
	})
}

// Check calls ListOne, and names the store in the error.
func (c *Connection[C]) Check(ctx context.Context) error {
	if err := c.withClient(ctx, func(client *C) error { return c.ListOne(ctx, client) }); err != nil {
		return errs.WithRemedies(fmt.Errorf("%s: list: %w", c.Store, err), remedy)
	}
	return nil
}

// remedy returns what a person can do about a bucket that cannot be listed, or "".
func remedy(err error) string {
	return map[blob.Reason]string{
		blob.ReasonNoBucket:     "create the bucket, or correct its name",
		blob.ReasonAuth:         "correct the credentials",
		blob.ReasonAccessDenied: "let the account list the bucket",
	}[ReasonOf(err)]
}

// ConfirmBucket is for a 404 that does not say whether the object or the bucket is missing. It
// calls Check until that has shown the bucket to exist. A denial of access shows that too.
func (c *Connection[C]) ConfirmBucket(ctx context.Context) error {
	if c.bucketExists.Load() {
		return nil
	}
	if err := c.Check(ctx); err != nil && ReasonOf(err) != blob.ReasonAccessDenied {
		return err
	}
	c.bucketExists.Store(true)
	return nil
}
