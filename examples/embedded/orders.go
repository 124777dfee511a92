package main

import (
	"context"
	"encoding/json"
	"errors"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/process"
	"github.com/couchflow/couchflow/sink"
)

// An order has only the fields that the service needs. The others are kept as they are.
type order struct {
	CustomerID string `json:"customer_id"`
	Items      []struct {
		Cents    int64 `json:"cents"`
		Quantity int64 `json:"quantity"`
	} `json:"items"`
	TotalCents int64 `json:"total_cents"`
}

func addTotal(_ context.Context, o *order) error {
	o.TotalCents = 0
	for _, item := range o.Items {
		if item.Quantity < 0 {
			return errors.New("an item has a negative quantity")
		}
		o.TotalCents += item.Cents * item.Quantity
	}
	return nil
}

// A lookup reads documents by id, as the GetMany of package couch does.
type lookup func(ctx context.Context, ids []string) (map[string]json.RawMessage, error)

// addCustomerNames gives each order its customer's name, with one lookup for the whole batch.
func (getMany lookup) addCustomerNames(ctx context.Context, changes []couchflow.Change) error {
	ids := make([]string, len(changes))
	for i, c := range changes {
		ids[i] = gjson.GetBytes(c.Doc, "customer_id").Str
	}
	customers, err := getMany(ctx, ids)
	if err != nil {
		return err // The pipeline tries the batch again.
	}
	var failed couchflow.BatchError
	for i, c := range changes {
		customer, isFound := customers[ids[i]]
		if !isFound {
			continue
		}
		changes[i], err = process.Set("customer_name", gjson.GetBytes(customer, "name").Str).Transform(ctx, c)
		if err != nil {
			failed.Add(i, err)
		}
	}
	return failed.Err()
}

// An orderBook keeps the orders in memory. One pipeline follows the orders, and another their customers.
// Neither has a checkpoint store, since the index is rebuilt at each start.
type orderBook struct {
	index             index
	orders, customers *couchflow.Pipeline
}

// newOrderBook gives both pipelines the common options, which must include the source.
func newOrderBook(getMany lookup, common []couchflow.Option) (*orderBook, error) {
	b := &orderBook{}
	var ordersErr, customersErr error
	b.orders, ordersErr = couchflow.New("orders", append([]couchflow.Option{
		couchflow.WithTransformers(
			process.FilterField("type", "order"),
			process.Typed(addTotal),
			couchflow.BatchTransformerFunc(getMany.addCustomerNames),
		),
		couchflow.WithPolicy(couchflow.StageTransform, couchflow.Policy{OnRejected: couchflow.ActionSkip}),
		couchflow.WithSink(sink.Mirror(sink.Typed(b.index.write))),
	}, common...)...)
	b.customers, customersErr = couchflow.New("customers", append([]couchflow.Option{
		couchflow.WithTransformers(process.FilterField("type", "customer")),
		couchflow.WithSink(couchflow.SinkFunc(b.redeliverOrders)),
		couchflow.WithDrainTimeout(0), // Its sink needs the other pipeline, which stops at the same time.
	}, common...)...)
	return b, errors.Join(ordersErr, customersErr)
}

// redeliverOrders delivers the orders of customers who have changed again, so that they get the new name.
func (b *orderBook) redeliverOrders(ctx context.Context, customers couchflow.Batch) error {
	// An order that is on its way may have the old name, and would not be found in the index yet.
	if err := b.orders.Sync(ctx); err != nil {
		return err
	}
	var keys []couchflow.DocKey
	for _, customer := range customers.Changes {
		keys = append(keys, b.index.ordersOf(customer.ID)...)
	}
	if len(keys) == 0 {
		return nil // A backfill without keys would deliver every document.
	}
	_, err := b.orders.Backfill(ctx, couchflow.BackfillOptions{Keys: keys})
	return err
}
