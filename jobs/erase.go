package jobs

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/couchflow/couchflow"
)

const (
	// eraseTimeout ends an erasure that waits for a change which cannot be delivered.
	eraseTimeout = 10 * time.Minute
	// maxErasedDocuments is the limit of [couchflow.Pipeline.Erase].
	maxErasedDocuments = 1000
)

// eraseDocuments serves the route that erases documents from all that a job has stored.
func (m *Manager) eraseDocuments(c *call, j *job) (any, error) {
	keys, err := readKeysToErase(c)
	if err != nil {
		return nil, err
	}
	def := m.snapshot(j).def
	if def.isDryRun {
		return nil, refuse(http.StatusConflict, "read_only", "the job is a dry run, which stores nothing and erases nothing")
	}
	ctx, cancel := context.WithTimeout(c.Context(), eraseTimeout)
	defer cancel()

	// A running job must do it itself, since only it knows which changes are under way.
	result, err := m.give(ctx, order{Job: def.id, Erase: true, Keys: keys})
	if errors.Is(err, errJobNotRunning) || err == nil && result.Erasure == nil {
		result.Erasure, err = m.eraseWithoutRun(ctx, def, keys)
	}
	if err != nil {
		return nil, err
	}
	return erasureView(def.id, result.Erasure), nil
}

func readKeysToErase(c *call) ([]couchflow.DocKey, error) {
	body, err := c.body()
	if err != nil {
		return nil, err
	}
	for _, member := range body.Children {
		if member.Name != "doc_ids" && member.Name != "origin" {
			return nil, invalid("the member %.100q is unknown; the body has doc_ids, and may have origin", member.Name)
		}
	}
	ids, origin := body.Get("doc_ids"), body.Get("origin")
	if ids.Kind != '[' || len(ids.Children) == 0 || len(ids.Children) > maxErasedDocuments {
		return nil, invalid("doc_ids must be a list of 1 to %d document ids", maxErasedDocuments)
	}
	if origin.Given() && origin.Kind != '"' {
		return nil, invalid("origin must be text")
	}
	var keys []couchflow.DocKey
	for _, id := range ids.Children {
		if id.Kind != '"' || id.Text == "" {
			return nil, invalid("%s must be text that is not empty", id.Path)
		}
		keys = append(keys, couchflow.DocKey{Origin: origin.Text, ID: id.Text})
	}
	return keys, nil
}

// eraseInRun erases through the pipeline of a job that runs in this process.
func eraseInRun(ctx context.Context, s snapshot, keys []couchflow.DocKey) (*couchflow.Erasure, error) {
	if s.State != StateRunning {
		return nil, errJobNotRunning
	}
	return erase(s.run.def.withKeys(ctx), s.run.Pipeline, keys)
}

func (m *Manager) eraseWithoutRun(ctx context.Context, def *definition, keys []couchflow.DocKey) (*couchflow.Erasure, error) {
	b, err := m.open(def)
	if err != nil {
		return nil, err
	}
	erasure, err := erase(def.withKeys(ctx), b.Pipeline, keys)
	return erasure, errors.Join(err, b.parts.Close())
}

func erase(ctx context.Context, p *couchflow.Pipeline, keys []couchflow.DocKey) (*couchflow.Erasure, error) {
	erasure, err := p.Erase(ctx, keys...)
	_, hasBegun := errors.AsType[*couchflow.Error](err)
	if err != nil && !hasBegun && couchflow.ClassOf(err) == couchflow.ClassFatal {
		return nil, invalid("%w", err)
	}
	if hasBegun {
		err = fmt.Errorf("%d rows, %d objects, %d files and %d dead letters were erased, but not all; send the request again: %w",
			erasure.Rows, erasure.Objects, erasure.Files, erasure.DeadLetters, err)
	}
	return &erasure, err
}

func erasureView(job string, e *couchflow.Erasure) object {
	stillInSource := []string{}
	for _, key := range e.StillInSource {
		stillInSource = append(stillInSource, key.ID)
	}
	return object{
		"status": "ok", "job_id": job, "rows": e.Rows, "objects": e.Objects, "files": e.Files, "dead_letters": e.DeadLetters,
		"unreachable": append([]string{}, e.Unreachable...), "still_in_source": stillInSource,
	}
}
