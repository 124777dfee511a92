package jobs

import (
	"context"
	"net/http"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/jobs/internal/config"
)

func (h *handler) addRoutes() {
	const get, post, put, del = http.MethodGet, http.MethodPost, http.MethodPut, http.MethodDelete
	m := h.m
	h.route(get, "/{$}", func(*call) (any, error) { // Unless there is a dashboard.
		return object{"name": "couchflow", "status": "_status", "jobs": "api/jobs", "openapi": "api/openapi.yaml"}, nil
	})
	h.route(get, "/_status", h.health)
	h.route(get, "/_metrics", h.metrics)
	h.route(get, "/api/openapi.yaml", func(c *call) (any, error) {
		c.w.Header().Set("Content-Type", "application/yaml")
		_, _ = c.w.Write(openAPI) // As in reply.
		return nil, nil
	})
	h.route(get, "/api/schema", func(*call) (any, error) { return m.loader.Schema(), nil })

	h.route(post, "/api/_restart", forAll("restarted", m.restartAll))
	h.route(post, "/api/_offline", forAll("offline", m.Offline))
	h.route(post, "/api/_online", forAll("online", m.Online))
	h.route(post, "/api/jobs/{job_id}/start", forOne("started", m.Start))
	h.route(post, "/api/jobs/{job_id}/stop", forOne("stopped", m.Stop))
	h.route(post, "/api/jobs/{job_id}/restart", forOne("restarted", m.Restart))
	h.route(post, "/api/jobs/{job_id}/kill", forOne("killed", m.Kill))
	h.route(get, "/api/jobs/{job_id}/state", h.withJob(func(c *call, j *job) (any, error) { return m.stateView(c.Context(), m.overview(j)), nil }))
	h.route(post, "/api/jobs/{job_id}/test", h.withJob(m.testJob))

	h.route(post, "/api/jobs/{job_id}/erase", h.withJob(m.eraseDocuments))

	h.route(get, "/api/history", m.showHistory)

	h.route(post, "/api/drafts/jobs/test", m.testDraft)
	h.route(post, "/api/drafts/jobs/sample", m.sampleDraft)
	h.route(post, "/api/mappings/infer", inferMapping)
	h.route(post, "/api/mappings/preview", m.previewMapping)

	h.route(get, "/api/jobs", m.listJobs)
	h.route(post, "/api/jobs", m.createJob)
	h.route(get, "/api/jobs/{job_id}", h.withJob(func(c *call, j *job) (any, error) { return m.jobView(c.Context(), j), nil }))
	h.route(put, "/api/jobs/{job_id}", m.updateJob)
	h.route(del, "/api/jobs/{job_id}", m.deleteJob)
	h.route(post, "/api/jobs/{job_id}/refresh-input", m.refreshInput)
	h.route(post, "/api/jobs/{job_id}/refresh-output", m.refreshOutput)

	h.route(get, "/api/jobs/{job_id}/checkpoint", h.withJob(m.readCheckpoint))
	h.route(put, "/api/jobs/{job_id}/checkpoint", h.withJob(m.setCheckpoint))
	h.route(del, "/api/jobs/{job_id}/checkpoint", h.withJob(m.resetCheckpoint))

	for _, outputType := range append(config.OutputTypes(), "") {
		l := list{m, outputType}
		h.route(get, "/api/"+l.name(), l.show)
		h.route(post, "/api/"+l.name(), l.post)
		h.route(put, "/api/"+l.name()+"/{id}", l.put)
		h.route(del, "/api/"+l.name()+"/{id}", l.delete)
		h.route(post, "/api/drafts/"+l.name()+"/test", l.testDraft)
	}

	h.route(get, "/api/dlq", m.listLetters)
	h.route(post, "/api/dlq/replay", m.replayLetters)
	h.route(get, "/api/dlq/{id}", m.readLetter)
	h.route(del, "/api/dlq/{id}", m.discardLetter)
	h.route(post, "/api/dlq/{id}/retry", m.retryLetter)
}

func forAll(status string, do func(context.Context) error) endpoint {
	return func(c *call) (any, error) { return object{"status": status}, do(c.Context()) }
}

func forOne(status string, do func(context.Context, string) error) endpoint {
	return func(c *call) (any, error) {
		return object{"status": status, "job_id": c.PathValue("job_id")}, do(c.Context(), c.PathValue("job_id"))
	}
}

func (h *handler) withJob(serve func(*call, *job) (any, error)) endpoint {
	return func(c *call) (any, error) {
		j, _, err := h.m.find(c.PathValue("job_id"))
		if err != nil {
			return nil, err
		}
		return serve(c, j)
	}
}

func (m *Manager) restartAll(ctx context.Context) error {
	_ = m.catchUpSoon(ctx) // Giving the order fails if that does.
	if _, isOffline := m.mode(); isOffline {
		return refuse(http.StatusConflict, "offline", "all jobs are offline")
	}
	return m.settleEverywhere(ctx, order{Restart: true})
}

// health is open to anyone, so it names nothing. A job that fails does not make it fail,
// or an orchestrator would restart all the others too.
func (h *handler) health(c *call) (any, error) {
	status, counts := "ok", map[State]int{StateIdle: 0, StateRunning: 0, StateStopped: 0, StateError: 0}
	for _, s := range h.m.Statuses() {
		counts[s.State]++
		hasWarnings := s.State == StateRunning && len(s.Pipeline.Warnings) > 0
		if s.State == StateError || s.Pipeline.State == couchflow.StateRetrying || hasWarnings {
			status = "degraded"
		}
	}
	isRunning, isOffline := h.m.mode()
	if !isRunning {
		status, c.status = "unavailable", http.StatusServiceUnavailable
	} else if isOffline {
		status = "offline"
	}
	return object{"status": status, "online": isRunning && !isOffline, "jobs": counts}, nil
}

func (h *handler) metrics(c *call) (any, error) {
	if h.cfg.Metrics == nil {
		return nil, refuse(http.StatusNotFound, "not_found", "this program serves no metrics here")
	}
	h.cfg.Metrics.ServeHTTP(c.w, c.Request)
	return nil, nil
}
