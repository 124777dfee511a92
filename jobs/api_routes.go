package jobs

import (
	"cmp"
	"context"
	_ "embed" // For the OpenAPI file.
	"net/http"
	"strconv"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/jobs/internal/config"
)

//go:embed openapi.yaml
var openAPI []byte

// addRoutes lists every route. A test checks that openapi.yaml lists the same ones.
func (h *handler) addRoutes() {
	m := h.manager
	h.route("GET /{$}", getLinks) // Unless there is a dashboard.
	h.route("GET /_status", getHealth)
	h.route("GET /_metrics", h.getMetrics)
	h.route("GET /api/openapi.yaml", getOpenAPI)
	h.route("GET /api/schema", func(*request) (any, error) { return m.editor.loader.Schema(), nil })
	h.route("GET /api/history", getHistory)

	h.route("POST /api/_restart", controlAll("restarted", m.restartAll))
	h.route("POST /api/_offline", controlAll("offline", m.Offline))
	h.route("POST /api/_online", controlAll("online", m.Online))
	h.route("POST /api/jobs/{job_id}/start", controlOne("started", m.Start))
	h.route("POST /api/jobs/{job_id}/stop", controlOne("stopped", m.Stop))
	h.route("POST /api/jobs/{job_id}/restart", controlOne("restarted", m.Restart))
	h.route("POST /api/jobs/{job_id}/kill", controlOne("killed", m.Kill))

	h.route("GET /api/jobs", listJobs)
	h.route("POST /api/jobs", createJob)
	h.route("GET /api/jobs/{job_id}", withJob(getJob))
	h.route("PUT /api/jobs/{job_id}", updateJob)
	h.route("DELETE /api/jobs/{job_id}", deleteJob)
	h.route("GET /api/jobs/{job_id}/state", withJob(getState))
	h.route("POST /api/jobs/{job_id}/refresh-input", refreshJob(inputSide))
	h.route("POST /api/jobs/{job_id}/refresh-output", refreshJob(outputSide))
	h.route("POST /api/jobs/{job_id}/test", withJob(testJob))

	h.route("GET /api/jobs/{job_id}/origins", withJob(listOrigins))
	h.route("GET /api/jobs/{job_id}/checkpoint", withJob(getCheckpoint))
	h.route("PUT /api/jobs/{job_id}/checkpoint", withJob(setCheckpoint))
	h.route("DELETE /api/jobs/{job_id}/checkpoint", withJob(resetCheckpoint))
	h.route("POST /api/jobs/{job_id}/erase", withJob(eraseDocuments))
	h.route("POST /api/jobs/{job_id}/verify", withJob(verifyJob))
	h.route("POST /api/jobs/{job_id}/backfill", withJob(backfillJob))
	h.route("GET /api/jobs/{job_id}/drift", withJob(getDrift))
	h.route("POST /api/jobs/{job_id}/drift/proposal", withJob(proposeMapping))
	h.route("POST /api/jobs/{job_id}/drift/accept", withJob(acceptMapping))
	h.route("GET /api/operations", listOperations)
	h.route("GET /api/operations/{id}", getOperation)
	h.route("DELETE /api/operations/{id}", cancelOperation)
	h.route("GET /api/operations/{id}/differences", listDifferences)

	h.route("GET /api/dlq", listDeadLetters)
	h.route("POST /api/dlq/replay", replayDeadLetters)
	h.route("POST /api/dlq/discard", discardDeadLetters)
	h.route("GET /api/dlq/{id}", withDeadLetter(getDeadLetter))
	h.route("DELETE /api/dlq/{id}", withDeadLetter(discardDeadLetter))
	h.route("POST /api/dlq/{id}/retry", withDeadLetter(retryDeadLetter))

	h.route("POST /api/drafts/jobs/test", testDraftJob)
	h.route("POST /api/drafts/jobs/sample", sampleDraftJob)
	h.route("POST /api/mappings/infer", inferMapping)
	h.route("POST /api/mappings/preview", previewMapping)

	for _, outputType := range append(config.OutputTypes(), "") {
		list := entryList{outputType}
		h.route("GET /api/"+list.name(), list.get)
		h.route("POST /api/"+list.name(), list.post)
		h.route("PUT /api/"+list.name()+"/{id}", list.putEntry)
		h.route("DELETE /api/"+list.name()+"/{id}", list.deleteEntry)
		h.route("POST /api/drafts/"+list.name()+"/test", list.testDraft)
	}
}

func controlAll(status string, control func(context.Context) error) endpoint {
	return func(req *request) (any, error) { return object{"status": status}, control(req.Context()) }
}

func controlOne(status string, control func(context.Context, string) error) endpoint {
	return func(req *request) (any, error) {
		return object{"status": status, "job_id": req.jobID()}, control(req.Context(), req.jobID())
	}
}

func withJob(serve func(*request, target) (any, error)) endpoint {
	return func(req *request) (any, error) {
		job, err := req.plan().find(req.jobID())
		if err != nil {
			return nil, err
		}
		return serve(req, job)
	}
}

func getLinks(*request) (any, error) {
	return object{"name": "couchflow", "status": "_status", "jobs": "api/jobs", "openapi": "api/openapi.yaml"}, nil
}

// getHealth is open to anyone, so it names nothing. A job that fails does not make it fail,
// or an orchestrator would restart all the other jobs too.
func getHealth(req *request) (any, error) {
	health := "ok"
	counts := map[State]int{StateIdle: 0, StateRunning: 0, StateStopped: 0, StateError: 0}
	for _, status := range req.manager.Statuses() {
		counts[status.State]++
		hasWarnings := status.State == StateRunning && len(status.Pipeline.Warnings) > 0
		if status.State == StateError || status.Pipeline.State == couchflow.StateRetrying || hasWarnings {
			health = "degraded"
		}
	}
	isRunning := req.manager.reconciler.Load().isRunning()
	isOffline := req.plan().desired.IsOffline
	if !isRunning {
		health = "unavailable"
		req.status = http.StatusServiceUnavailable
	} else if isOffline {
		health = "offline"
	}
	return object{"status": health, "online": isRunning && !isOffline, "jobs": counts}, nil
}

func (h *handler) getMetrics(req *request) (any, error) {
	if h.cfg.Metrics == nil {
		return nil, refuse(codeNotFound, "this program serves no metrics here")
	}
	h.cfg.Metrics.ServeHTTP(req.w, req.Request)
	return nil, nil
}

func getOpenAPI(req *request) (any, error) {
	req.w.Header().Set("Content-Type", "application/yaml")
	_, _ = req.w.Write(openAPI) // A caller that has gone cannot be told.
	return nil, nil
}

func getHistory(req *request) (any, error) {
	after, err := strconv.ParseInt(cmp.Or(req.URL.Query().Get("after"), "0"), 10, 64)
	if err != nil {
		return nil, invalid("after must be a time in milliseconds")
	}
	return object{"jobs": req.reconciler.history.after(after), "now": time.Now().UnixMilli()}, nil
}
