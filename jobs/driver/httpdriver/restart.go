package httpdriver

import (
	"context"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/blob/httpblob"
	"github.com/couchflow/couchflow/internal/protocol/httpx"
	"github.com/couchflow/couchflow/sink/webhook"
)

// A job halts after a few attempts, and is restarted with a new sink and a new store. These
// wrappers hand on what was learned about the service. Without that, the 404s of an outage
// would look like a wrong address after the first restart. They also release the shared transport.

type jobSink struct {
	*webhook.Sink
	receivers        *httpx.Receivers
	releaseTransport func() error
}

func (s jobSink) Close() error { return s.releaseTransport() }

func (s jobSink) Write(ctx context.Context, b couchflow.Batch) error {
	return s.Sink.Write(httpx.ContextWithReceivers(ctx, s.receivers), b)
}

type jobStore struct {
	*httpblob.Store
	receivers        *httpx.Receivers
	releaseTransport func() error
}

func (s jobStore) Close() error { return s.releaseTransport() }

func (s jobStore) Put(ctx context.Context, o blob.Object) error {
	return s.Store.Put(httpx.ContextWithReceivers(ctx, s.receivers), o)
}

func (s jobStore) Delete(ctx context.Context, key string) error {
	return s.Store.Delete(httpx.ContextWithReceivers(ctx, s.receivers), key)
}
