package jobs

import (
	"cmp"
	"context"
	"encoding/json"
	"strings"

	"github.com/google/uuid"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/settings"
	"github.com/couchflow/couchflow/jobs/internal/store"
)

const (
	// maxDocIDs limits the documents that a request names. It is the limit of [couchflow.Pipeline.Erase].
	maxDocIDs = 1000
	// maxListedOperations limits the list to the latest operations.
	maxListedOperations = 1000
)

func getCheckpoint(req *request, job target) (any, error) {
	origin, err := req.chosenOrigin()
	if err != nil {
		return nil, err
	}
	if origin != "" {
		saved, err := req.manager.builder.loadOrigin(req.Context(), job.def, origin)
		return viewOriginCheckpoint(saved), err
	}
	saved, err := req.manager.builder.loadCheckpoint(req.Context(), job.def)
	return viewCheckpoint(saved), err
}

func setCheckpoint(req *request, job target) (any, error) {
	body, err := req.readObject()
	if err != nil {
		return nil, err
	}
	if req.URL.Query().Has("origin") || body.Get("origin").Given() {
		return nil, invalid("the position of one origin cannot be set; DELETE resets it")
	}
	position := body.Get("position")
	isTextOrNumber := position.Kind == '"' || position.Kind == '0'
	if !isTextOrNumber || position.Text == "" || strings.EqualFold(position.Text, "now") {
		return nil, invalid("position must be a sequence of the source; DELETE resets the checkpoint")
	}
	return req.reconciler.moveCheckpoint(req.Context(), job, position.Text)
}

func resetCheckpoint(req *request, job target) (any, error) {
	origin, err := req.originToReset(job)
	if err != nil {
		return nil, err
	}
	if origin != "" {
		return req.reconciler.resetOrigin(req.Context(), job, origin)
	}
	return req.reconciler.moveCheckpoint(req.Context(), job, "")
}

func eraseDocuments(req *request, job target) (any, error) {
	body, err := req.readObject()
	if err != nil {
		return nil, err
	}
	request, err := parseErasure(body)
	if err != nil {
		return nil, err
	}
	return req.reconciler.erase(req.Context(), job, request)
}

// parseErasure returns the documents, or the whole origin, that a body names. A whole
// origin takes the member all, so that a list which is left out by mistake erases nothing.
func parseErasure(body *settings.Node) (request operationRequest, err error) {
	all := body.Get("all")
	if all.Kind == 0 {
		request.Keys, err = parseDocKeys(body)
		return request, err
	}
	if string(all.JSON()) != "true" || len(body.Without("all", "origin").Children) > 0 {
		return request, invalid("all must be true, and goes only with origin")
	}
	request.Origin, err = parseOrigin(body)
	return request, err
}

// parseOrigin returns the origin that a body must name.
func parseOrigin(body *settings.Node) (string, error) {
	origin := body.Get("origin")
	if origin.Kind != '"' || origin.Text == "" {
		return "", invalid("origin must be text that is not empty")
	}
	return origin.Text, nil
}

// parseDocKeys returns the documents that a body names.
func parseDocKeys(body *settings.Node) ([]couchflow.DocKey, error) {
	if unknown := body.Without("doc_ids", "origin").Children; len(unknown) > 0 {
		return nil, invalid("the member %.100q is unknown; the body has doc_ids, and may have origin", unknown[0].Name)
	}
	ids := body.Get("doc_ids")
	if ids.Kind != '[' || len(ids.Children) == 0 || len(ids.Children) > maxDocIDs {
		return nil, invalid("doc_ids must be a list of 1 to %d document ids", maxDocIDs)
	}
	origin := body.Get("origin")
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

func listOperations(req *request) (any, error) {
	jobID := allJobs
	if idOrName := req.URL.Query().Get("job_id"); idOrName != "" {
		jobID = req.plan().idOf(idOrName)
		if _, err := req.plan().find(jobID); err != nil {
			return nil, err
		}
	}
	operations, err := req.manager.store.Operations(req.Context(), jobID, maxListedOperations)
	views := []object{}
	for _, op := range operations {
		views = append(views, viewOperation(op))
	}
	return object{"operations": views}, err
}

var errNoSuchOperation = refuse(codeNotFound, "there is no such operation")

// findOperation returns the operation in the request's path.
func findOperation(req *request) (store.Operation, error) {
	id := req.PathValue("id")
	if uuid.Validate(id) != nil {
		return store.Operation{}, errNoSuchOperation
	}
	op, exists, err := req.manager.store.Operation(req.Context(), id)
	if err == nil && !exists {
		return op, errNoSuchOperation
	}
	return op, err
}

func getOperation(req *request) (any, error) {
	op, err := findOperation(req)
	return viewOperation(op), err
}

// cancelOperation replies with the operation, whose state shows if it had ended already.
func cancelOperation(req *request) (any, error) {
	if _, err := findOperation(req); err != nil {
		return nil, err
	}
	cancel := func(ctx context.Context, tx *store.Tx) error { return tx.Cancel(ctx, req.PathValue("id")) }
	if _, err := req.reconciler.cluster.change(req.Context(), cancel); err != nil {
		return nil, err
	}
	return getOperation(req)
}

func viewOperation(op store.Operation) object {
	view := object{
		"operation_id": op.ID, "kind": op.Kind, "job_id": op.JobID, "state": op.State,
		"created_at": viewTime(op.CreatedAt), "updated_at": viewTime(op.UpdatedAt),
		"progress": json.RawMessage(cmp.Or(op.Progress, "null")), "result": json.RawMessage(cmp.Or(op.Result, "null")), "error": nil,
	}
	if op.Error != "" {
		view["error"] = failureOf(errorOf(op))
	}
	return view
}
