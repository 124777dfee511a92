package jobs

import (
	"cmp"
	"encoding/hex"
	"net/http"
	"strconv"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/settings"
	"github.com/couchflow/couchflow/jobs/internal/store"
)

const (
	differencesPageSize    = 100
	maxDifferencesPageSize = 1000
)

func verifyJob(req *request, job target) (any, error) {
	if err := req.refuseQuery(job); err != nil {
		return nil, err
	}
	body, err := req.readOptionalObject()
	if err != nil {
		return nil, err
	}
	var keys struct {
		Depth       string `json:"depth" enum:"revisions,contents"`
		Origin      string `json:"origin"`
		Repair      bool   `json:"repair"`
		RemoveExtra bool   `json:"remove_extra"`
		Force       bool   `json:"force"`
	}
	var reader settings.Reader
	reader.Decode(body, &keys)
	if keys.RemoveExtra && !keys.Repair {
		reader.Errorf(body.Get("remove_extra"), "it needs repair")
	}
	if keys.Force && !keys.Repair {
		reader.Errorf(body.Get("force"), "it needs repair")
	}
	if err := reader.Err(); err != nil {
		return nil, err
	}
	if body.Get("origin").Kind != 0 { // An origin that is empty by mistake must not repair every origin.
		if _, err := parseOrigin(body); err != nil {
			return nil, err
		}
	}
	opts := VerifyOptions{Depth: couchflow.Depth(keys.Depth), Origin: keys.Origin, Repair: keys.Repair, RemoveExtra: keys.RemoveExtra, Force: keys.Force}
	id, err := req.reconciler.startVerification(req.Context(), job, opts)
	return replyQueued(req, id), err
}

func backfillJob(req *request, job target) (any, error) {
	if err := req.refuseQuery(job); err != nil {
		return nil, err
	}
	body, err := req.readOptionalObject()
	if err != nil {
		return nil, err
	}
	var request operationRequest
	switch {
	case len(body.Without("origin").Children) > 0: // A list that is empty or null by mistake must not deliver everything.
		request.Keys, err = parseDocKeys(body)
	case len(body.Children) > 0:
		request.Origin, err = parseOrigin(body)
	}
	if err != nil {
		return nil, err
	}
	id, err := req.reconciler.startBackfill(req.Context(), job, request)
	return replyQueued(req, id), err
}

func replyQueued(req *request, operationID string) object {
	req.status = http.StatusAccepted
	return object{"status": store.Queued, "job_id": req.jobID(), "operation_id": operationID}
}

func listDifferences(req *request) (any, error) {
	params := req.URL.Query()
	limit, err := strconv.Atoi(cmp.Or(params.Get("limit"), strconv.Itoa(differencesPageSize)))
	if err != nil || limit < 1 || limit > maxDifferencesPageSize {
		return nil, invalid("limit must be from 1 to %d", maxDifferencesPageSize)
	}
	after := params.Get("after")
	if _, err := hex.DecodeString(after); err != nil {
		return nil, invalid("after must be the next of an earlier page")
	}
	op, err := findOperation(req)
	if err != nil {
		return nil, err
	}
	if op.Kind != kindVerify {
		return nil, refuse(codeNotFound, "the operation is of the kind %s, and only a verification has differences", op.Kind)
	}

	differences, err := req.manager.store.Differences(req.Context(), op.ID, after, limit+1)
	if err != nil {
		return nil, err
	}
	var next *string
	if len(differences) > limit {
		differences = differences[:limit]
		next = &differences[limit-1].Cursor
	}
	views := []object{}
	for _, d := range differences {
		views = append(views, object{"doc_id": d.Key.ID, "origin": d.Key.Origin, "kind": d.Kind, "repaired": d.IsRepaired})
	}
	total, err := req.manager.store.CountDifferences(req.Context(), op.ID)
	return object{"differences": views, "total": total, "truncated": total >= store.MaxDifferences, "next": next}, err
}
