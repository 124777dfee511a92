package jobs

import (
	"errors"
	"time"

	"github.com/google/uuid"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/process/mapping"
)

// A sample of documents fits in a request to infer a mapping.
const (
	sampledDocs  = 500
	sampledBytes = maxBodyBytes / 2
)

// sampleTime is short enough for a proxy that waits 30 seconds for the reply.
const sampleTime = 25 * time.Second

func testJob(req *request, job target) (any, error) {
	reply := testDefinition(req, job.def)
	reply["job_id"] = job.def.id
	return reply, nil
}

// testDefinition checks a job's source, destinations and stores, and returns the outcome as a reply.
func testDefinition(req *request, def *definition) object {
	failures := viewCheckFailures(req.manager.builder.check(req.Context(), def))
	warnings := []string{}
	if def.config != nil {
		warnings = append(warnings, def.config.Warnings...)
	}
	if len(failures) > 0 {
		return object{"status": "failed", "failures": failures, "warnings": warnings}
	}
	if def.config != nil && def.config.CheckCaveat != "" {
		warnings = append(warnings, def.config.CheckCaveat)
	}
	return object{"status": "ok", "failures": []object{}, "warnings": warnings}
}

func viewCheckFailures(err error) []object {
	if err == nil {
		return nil
	}
	if joined, ok := err.(interface{ Unwrap() []error }); ok {
		var failures []object
		for _, err := range joined.Unwrap() {
			failures = append(failures, viewCheckFailures(err)...)
		}
		return failures
	}
	if staged, ok := errors.AsType[*couchflow.Error](err); ok {
		return []object{{"stage": staged.Stage, "error": staged.Err.Error()}}
	}
	return []object{{"stage": "config", "error": err.Error()}}
}

func testDraftJob(req *request) (any, error) {
	body, err := req.readObject()
	if err != nil {
		return nil, err
	}
	editor := req.manager.editor
	id, doc, err := editor.composeDraft(req.Context(), body, inputSide, outputSide)
	if err != nil {
		return nil, err
	}
	def := defineInDocument(editor.loader, id, doc.JSON())
	if def.err != nil {
		return nil, def.err
	}
	return testDefinition(req, def), nil
}

func (l entryList) testDraft(req *request) (any, error) {
	entry, err := req.readObject()
	if err != nil {
		return nil, err
	}
	stored, err := req.manager.store.Entries(req.Context(), l.name())
	if err != nil {
		return nil, err
	}
	job, problems := req.manager.editor.readEntry(l, entry, stored)
	if len(problems) > 0 {
		return nil, problems
	}
	job.ID = uuid.NewString()
	job.Name = "draft"
	return testDefinition(req, defineInConfig(job, byAPI)), nil
}

func sampleDraftJob(req *request) (any, error) {
	body, err := req.readObject()
	if err != nil {
		return nil, err
	}
	editor := req.manager.editor
	_, doc, err := editor.composeDraft(req.Context(), body, inputSide)
	if err != nil {
		return nil, err
	}
	job, err := editor.loader.Entry("", inputSide.entryOf(doc))
	if err != nil {
		return nil, err
	}
	if job.Server() == nil {
		return nil, invalid("samples are read only from a CouchDB or Couchbase server, and the input names none")
	}
	ctx := job.WithKeys(req.manager.builder.dryRunContext(req.Context()))
	samples, err := mapping.Sample(ctx, job.Server(), mapping.SampleOptions{MaxDocs: sampledDocs, MaxBytes: sampledBytes, MaxTime: sampleTime})
	if err != nil {
		return nil, refuse(codeSourceFailed, "%w", err)
	}
	return object{
		"docs": samples.Docs, "read": samples.Read, "total": samples.Total,
		"only_start": samples.OnlyStart, "summary": samples.String(), "key_by_origin": job.HasManyOrigins,
	}, nil
}
