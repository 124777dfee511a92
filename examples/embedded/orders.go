package main

import (
	"bytes"
	"context"
	"errors"
	"net/http"
	"sync"

	"github.com/couchflow/couchflow"
)

// An order has only the fields that addTotal needs. The others are kept as they are.
type order struct {
	Items []struct {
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

// An index is a sink that keeps documents in memory, and serves them over HTTP.
type index struct{ docs sync.Map }

func (x *index) Write(_ context.Context, b couchflow.Batch) error {
	for _, c := range b.Changes {
		if c.Op == couchflow.Upsert {
			x.docs.Store(c.ID, bytes.Clone(c.Doc)) // A sink must not keep the batch after Write returns.
		} else {
			x.docs.Delete(c.ID)
		}
	}
	return nil
}

func (x *index) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	doc, found := x.docs.Load(r.PathValue("id"))
	if !found {
		http.NotFound(w, r)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	_, _ = w.Write(doc.([]byte))
}
