package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/sink"
	"github.com/couchflow/couchflow/sink/sinktest"
	"github.com/couchflow/couchflow/source"
)

// These tests need no server: the source is a slice.

func lookupIn(feed *source.Slice) lookup {
	return func(ctx context.Context, ids []string) (map[string]json.RawMessage, error) {
		origin, _ := feed.Origin()
		bodies := map[string]json.RawMessage{}
		for _, id := range ids {
			c, err := feed.Reread(ctx, couchflow.Change{ID: id, Origin: origin})
			if err != nil {
				return nil, err
			}
			if c.Op == couchflow.Upsert {
				bodies[id] = c.Doc
			}
		}
		return bodies, nil
	}
}

func newFeed() *source.Slice {
	return source.FromSlice([]string{
		`{"_id":"customer:1","type":"customer","name":"Corner Shop"}`,
		`{"_id":"order:1","type":"order","customer_id":"customer:1","items":[{"cents":250,"quantity":4}]}`,
		`{"_id":"order:2","type":"order","customer_id":"nobody"}`,
		`{"_id":"order:3","type":"order","items":[{"cents":1,"quantity":-1}]}`,
	})
}

// startBook runs an order book until the test ends.
func startBook(t *testing.T, feed *source.Slice, getMany lookup) *orderBook {
	book, err := newOrderBook(getMany, []couchflow.Option{couchflow.WithSource(feed)})
	require.NoError(t, err)
	for _, pipeline := range []*couchflow.Pipeline{book.orders, book.customers} {
		ended := make(chan error)
		go func() { ended <- runPipeline(t.Context(), pipeline) }()
		t.Cleanup(func() { require.NoError(t, <-ended) })
	}
	return book
}

// field returns a field of an order, once the book has all that the feed has.
func field(t *testing.T, book *orderBook, id, path string) string {
	require.NoError(t, book.orders.Sync(t.Context()))
	require.NoError(t, book.customers.Sync(t.Context()))
	o, _ := book.index.get(id)
	return gjson.GetBytes(o.body, path).String()
}

func TestOrdersGetTheirTotalAndTheirCustomersName(t *testing.T) {
	feed := newFeed()
	book := startBook(t, feed, lookupIn(feed))
	require.Equal(t, `[1000,"Corner Shop"]`, field(t, book, "order:1", "[total_cents,customer_name]"))
	require.Equal(t, `["order:2"]`, field(t, book, "order:2", "[_id,customer_name]"))
	require.Empty(t, field(t, book, "order:3", "_id"), "an invalid order is skipped")
	require.Empty(t, field(t, book, "customer:1", "_id"))
}

func TestAChangeOfTheCustomerReachesItsOrders(t *testing.T) {
	feed := newFeed()
	book := startBook(t, feed, lookupIn(feed))
	require.Equal(t, "Corner Shop", field(t, book, "order:1", "customer_name"))

	require.NoError(t, feed.Add(`{"_id":"customer:1","type":"customer","name":"Market Hall"}`))
	require.Equal(t, "Market Hall", field(t, book, "order:1", "customer_name"))

	require.NoError(t, feed.Add(`{"_id":"customer:1","_deleted":true}`))
	require.Equal(t, `["order:1"]`, field(t, book, "order:1", "[_id,customer_name]"))
}

func TestAnOrderThatHasReadTheOldNameIsDeliveredAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		feed := newFeed()
		answer := make(chan struct{})
		book := startBook(t, feed, func(ctx context.Context, ids []string) (map[string]json.RawMessage, error) {
			bodies, err := lookupIn(feed)(ctx, ids)
			<-answer
			return bodies, err
		})
		synctest.Wait()
		require.NoError(t, feed.Add(`{"_id":"customer:1","type":"customer","name":"Market Hall"}`))
		synctest.Wait()
		close(answer)
		require.Equal(t, "Market Hall", field(t, book, "order:1", "customer_name"))
	})
}

func TestALookupThatFailsLosesNoOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		feed := newFeed()
		outages := make(chan error, 3)
		for range cap(outages) {
			outages <- errors.New("the lookup is down")
		}
		close(outages)
		book := startBook(t, feed, func(ctx context.Context, ids []string) (map[string]json.RawMessage, error) {
			if err := <-outages; err != nil {
				return nil, err
			}
			return lookupIn(feed)(ctx, ids)
		})
		require.Equal(t, "Corner Shop", field(t, book, "order:1", "customer_name"))
	})
}

func TestTheIndexIsASink(t *testing.T) {
	sinktest.Run(t, func(*testing.T) sinktest.Target {
		x := &index{}
		return sinktest.Target{
			Sink:   sink.Mirror(sink.Typed(x.write)),
			NewDoc: func(n int) any { return order{CustomerID: fmt.Sprint("customer:", n)} },
			Lookup: func(_ context.Context, key couchflow.DocKey) (json.RawMessage, error) {
				o, _ := x.get(key.ID)
				return o.body, nil
			},
		}
	})
}
