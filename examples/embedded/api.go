package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"strings"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/source/couch"
)

const (
	maxOrderBytes = 1 << 20
	syncTimeout   = 10 * time.Second
)

// An api serves the orders over HTTP.
type api struct {
	book      *orderBook
	source    *couch.Source
	sourceURL string
	pipelines []*couchflow.Pipeline
}

func (a *api) routes() *http.ServeMux {
	mux := http.NewServeMux()
	mux.HandleFunc("POST /orders", a.createOrder)
	mux.HandleFunc("GET /orders/{id}", a.getOrder)
	mux.HandleFunc("GET /orders/{id}/conflicts", a.getConflicts)
	mux.HandleFunc("GET /healthz", a.getReadiness)
	mux.HandleFunc("POST /reset", a.reset)
	return mux
}

// createOrder writes to CouchDB, and answers 201 once the order can be read from the index.
func (a *api) createOrder(w http.ResponseWriter, r *http.Request) {
	var o order
	err := json.NewDecoder(http.MaxBytesReader(w, r.Body, maxOrderBytes)).Decode(&o)
	if err == nil {
		err = addTotal(r.Context(), &o)
	}
	if err != nil {
		http.Error(w, "the order is invalid: "+err.Error(), http.StatusBadRequest)
		return
	}
	id := "order:" + rand.Text()
	if err := a.putOrder(r.Context(), id, o); err != nil {
		fail(w, "could not store the order", err)
		return
	}

	w.Header().Set("Location", "/orders/"+id)
	ctx, cancel := context.WithTimeout(r.Context(), syncTimeout)
	defer cancel()
	if err := a.book.orders.Sync(ctx); err != nil {
		slog.Warn("the order is stored, but not in the index yet", "error", err)
		w.WriteHeader(http.StatusAccepted)
		return
	}
	created, _ := a.book.index.get(id)
	writeJSON(w, http.StatusCreated, created.body)
}

func (a *api) putOrder(ctx context.Context, id string, o order) error {
	body, err := json.Marshal(map[string]any{"type": "order", "customer_id": o.CustomerID, "items": o.Items})
	if err != nil {
		return err
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodPut, strings.TrimSuffix(a.sourceURL, "/")+"/"+id, bytes.NewReader(body))
	if err != nil {
		return err
	}
	req.Header.Set("Content-Type", "application/json")
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return err
	}
	defer func() { _ = resp.Body.Close() }()
	if resp.StatusCode >= 300 {
		return fmt.Errorf("the database answered %s", resp.Status)
	}
	return nil
}

func (a *api) getOrder(w http.ResponseWriter, r *http.Request) {
	o, isFound := a.book.index.get(r.PathValue("id"))
	if !isFound {
		http.NotFound(w, r)
		return
	}
	writeJSON(w, http.StatusOK, o.body)
}

// getConflicts answers with the revisions of an order that have lost a conflict.
func (a *api) getConflicts(w http.ResponseWriter, r *http.Request) {
	id := r.PathValue("id")
	o, isFound := a.book.index.get(id)
	if !isFound {
		http.NotFound(w, r)
		return
	}
	losers := []json.RawMessage{}
	for _, rev := range o.conflicts {
		body, err := a.source.GetRevision(r.Context(), id, rev)
		switch {
		case errors.Is(err, couch.ErrRevisionNotFound): // The conflict was resolved meanwhile.
		case err != nil:
			fail(w, "could not read a conflicting revision", err)
			return
		default:
			losers = append(losers, body)
		}
	}
	writeJSON(w, http.StatusOK, losers)
}

// getReadiness answers a readiness probe, and gives the state of each pipeline.
func (a *api) getReadiness(w http.ResponseWriter, _ *http.Request) {
	code := http.StatusOK
	states := map[string]couchflow.State{}
	for _, pipeline := range a.pipelines {
		status := pipeline.Status()
		states[status.Job] = status.State
		if !status.Ready() {
			code = http.StatusServiceUnavailable
		}
	}
	writeJSON(w, code, states)
}

// reset makes every pipeline read the feed again. The outbox gets no row from that.
func (a *api) reset(w http.ResponseWriter, r *http.Request) {
	for _, pipeline := range a.pipelines {
		if err := pipeline.Reset(r.Context()); err != nil {
			fail(w, "could not reset a pipeline", err)
			return
		}
	}
	w.WriteHeader(http.StatusNoContent)
}

func writeJSON(w http.ResponseWriter, code int, value any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(code)
	_ = json.NewEncoder(w).Encode(value) // It fails only if the client has gone.
}

// fail gives the cause to the log, and not to the client.
func fail(w http.ResponseWriter, message string, cause error) {
	slog.Error(message, "error", cause)
	http.Error(w, message, http.StatusServiceUnavailable)
}
