package jobs

import (
	"context"

	"github.com/couchflow/couchflow"
)

func getDrift(req *request, job target) (any, error) {
	ctx, cancel := context.WithTimeout(req.Context(), readTimeout)
	defer cancel()
	drift, err := req.manager.drift(ctx, job.def, req.manager.overview(job))
	paths := []object{}
	for _, p := range drift.Paths {
		view := viewDriftPath(p)
		view["count"] = p.Count
		view["first_seen"] = viewTime(p.FirstSeen)
		paths = append(paths, view)
	}
	return object{"job_id": job.def.id, "paths": paths, "truncated": drift.IsTruncated}, err
}

// viewDriftPath leaves out the path's documents, whose ids can be personal data.
func viewDriftPath(p couchflow.DriftPath) object {
	return object{"table": p.Table, "path": p.Path, "type": p.Type, "misfit": p.IsMisfit}
}

func proposeMapping(req *request, job target) (any, error) {
	var version *string
	if job.def.managedBy == byAPI {
		text, err := req.manager.editor.versionOf(job.def)
		if err != nil {
			return nil, err
		}
		version = &text
	}
	p, err := req.manager.proposeMapping(req.Context(), job.def, req.manager.overview(job))
	if err != nil {
		return nil, err
	}
	remaining, files := []object{}, []object{}
	for _, path := range p.Remaining {
		remaining = append(remaining, viewDriftPath(path))
	}
	for _, file := range p.Files {
		files = append(files, object{"path": file.Name, "text": file.Text})
	}
	return object{
		"job_id": job.def.id, "job_version": version, "added": orEmpty(p.Added), "ddl": p.DDL,
		"remaining": remaining, "notes": orEmpty(p.Notes), "mapping": p.JSON, "files": files,
	}, nil
}

func acceptMapping(req *request, job target) (any, error) {
	if job.def.managedBy != byAPI {
		return nil, job.def.readOnlyError()
	}
	body, err := req.readObject()
	if err != nil {
		return nil, err
	}
	version, extended := body.Get("job_version"), body.Get("mapping")
	if !version.Given() || !extended.Given() {
		return nil, invalid("the body must have the job_version and the mapping of a proposal")
	}
	return replySaved(req.manager.editor.acceptMapping(req.Context(), req.reconciler, job.def.id, version.Text, extended))
}
