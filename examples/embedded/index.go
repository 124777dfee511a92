package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"sync"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/sink"
)

// An index has the current state of each order. Its zero value is empty.
type index struct {
	mu         sync.Mutex
	origin     string // of all the orders, since they are kept by id alone
	orders     map[string]indexedOrder
	byCustomer map[string]map[couchflow.DocKey]bool
}

type indexedOrder struct {
	customerID string
	body       json.RawMessage
	conflicts  []string
}

// write is the function of a typed sink.
func (x *index) write(_ context.Context, events []sink.Event[order]) error {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.orders == nil {
		x.origin = events[0].Origin
		x.orders = map[string]indexedOrder{}
		x.byCustomer = map[string]map[couchflow.DocKey]bool{}
	}
	for _, e := range events {
		if e.Origin != x.origin {
			return couchflow.Fatal(fmt.Errorf("the index has the orders of %q, and cannot take those of %q", x.origin, e.Origin))
		}
		delete(x.byCustomer[x.orders[e.ID].customerID], e.Key())
		delete(x.orders, e.ID)
		if e.Op != couchflow.Upsert {
			continue
		}
		// A sink must copy what it keeps of a change.
		x.orders[e.ID] = indexedOrder{customerID: e.Doc.CustomerID, body: bytes.Clone(e.Change.Doc), conflicts: slices.Clone(e.Conflicts)}
		if x.byCustomer[e.Doc.CustomerID] == nil {
			x.byCustomer[e.Doc.CustomerID] = map[couchflow.DocKey]bool{}
		}
		x.byCustomer[e.Doc.CustomerID][e.Key()] = true
	}
	return nil
}

func (x *index) get(id string) (o indexedOrder, isFound bool) {
	x.mu.Lock()
	defer x.mu.Unlock()
	o, isFound = x.orders[id]
	return o, isFound
}

func (x *index) ordersOf(customerID string) (keys []couchflow.DocKey) {
	x.mu.Lock()
	defer x.mu.Unlock()
	for key := range x.byCustomer[customerID] {
		keys = append(keys, key)
	}
	return keys
}
