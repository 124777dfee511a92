package jobs

import (
	"context"
	"net/http"

	"golang.org/x/sync/errgroup"

	"github.com/couchflow/couchflow/internal/encoding/settings"
)

func listJobs(req *request) (any, error) {
	ctx, cancel := context.WithTimeout(req.Context(), readTimeout)
	defer cancel()
	jobs := req.plan().sorted()
	views := make([]object, len(jobs))
	var readers errgroup.Group // A store that does not answer must not use up the time of the other jobs.
	readers.SetLimit(16)
	for i, job := range jobs {
		readers.Go(func() error {
			views[i] = viewJob(ctx, req.manager, job)
			return nil
		})
	}
	_ = readers.Wait() // A view cannot fail.
	return object{"jobs": views}, nil
}

func getJob(req *request, job target) (any, error) {
	return viewJob(req.Context(), req.manager, job), nil
}

func getState(req *request, job target) (any, error) {
	return viewState(req.Context(), req.manager, job), nil
}

func createJob(req *request) (any, error) {
	body, err := req.readObject()
	if err != nil {
		return nil, err
	}
	req.status = http.StatusCreated
	return replySaved(req.manager.editor.createJob(req.Context(), req.reconciler, body))
}

func updateJob(req *request) (any, error) {
	body, err := req.readObjectWithID(req.jobID())
	if err != nil {
		return nil, err
	}
	return replySaved(req.manager.editor.updateJob(req.Context(), req.reconciler, req.jobID(), body))
}

func replySaved(def *definition, err error) (any, error) {
	if err != nil {
		return nil, err
	}
	return object{"status": "ok", "job_id": def.id, "name": def.name, "warnings": orEmpty(def.config.Warnings)}, nil
}

func refreshJob(side side) endpoint {
	return func(req *request) (any, error) {
		doc, err := req.manager.editor.refreshJob(req.Context(), req.reconciler, req.jobID(), side)
		if err != nil {
			return nil, err
		}
		reply := object{"status": "ok", "job_id": req.jobID(), side.idKey(): side.entryOf(doc).Get("id").Text}
		if side == outputSide {
			reply["output_type"] = doc.Get("output_type").Text
		}
		return reply, nil
	}
}

func deleteJob(req *request) (any, error) {
	discardsDeadLetters := req.URL.Query().Get("discard_dead_letters") == "true"
	err := req.manager.editor.deleteJob(req.Context(), req.reconciler, req.jobID(), discardsDeadLetters)
	return object{"status": "ok", "job_id": req.jobID()}, err
}

func (l entryList) get(req *request) (any, error) {
	entries, err := req.manager.editor.listEntries(req.Context(), l)
	return object{"src": entries}, err
}

// post replaces the whole list, or adds one entry.
func (l entryList) post(req *request) (any, error) {
	body, err := req.readObject()
	if err != nil {
		return nil, err
	}
	if src := body.Get("src"); src.Kind == '[' {
		warnings, err := req.manager.editor.saveEntries(req.Context(), l, src.Children, replaceList)
		return object{"status": "ok", "count": len(src.Children), "warnings": warnings}, err
	}
	warnings, err := req.manager.editor.saveEntries(req.Context(), l, []*settings.Node{body}, addOnly)
	req.status = http.StatusCreated
	return object{"status": "ok", "id": body.Get("id").Text, "warnings": warnings}, err
}

func (l entryList) putEntry(req *request) (any, error) {
	id := req.PathValue("id")
	body, err := req.readObjectWithID(id)
	if err != nil {
		return nil, err
	}
	entry := body.With("id", settings.String(id))
	warnings, err := req.manager.editor.saveEntries(req.Context(), l, []*settings.Node{entry}, addOrReplace)
	return object{"status": "ok", "id": id, "warnings": warnings}, err
}

func (l entryList) deleteEntry(req *request) (any, error) {
	id := req.PathValue("id")
	return object{"status": "ok", "id": id}, req.manager.editor.deleteEntry(req.Context(), l, id)
}
