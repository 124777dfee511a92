package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"

	"github.com/couchflow/couchflow/internal/terminal"
	"github.com/couchflow/couchflow/jobs"
	"github.com/couchflow/couchflow/jobs/worker"
)

// An apiClient calls the manager's API within this process, so it needs no listener and no token.
type apiClient struct {
	manager *jobs.Manager
	handler http.Handler
}

// withAPI calls work with the API of the config's jobs, whether or not another process runs them.
// See [jobs.Manager.Attend].
func (a *app) withAPI(ctx context.Context, work func(*apiClient) error) error {
	return a.attend(ctx, worker.Config{}, work)
}

// withReportAPI is withAPI for a command that changes nothing. It does not create a missing state.
func (a *app) withReportAPI(ctx context.Context, work func(*apiClient) error) error {
	return a.attend(ctx, worker.Config{NoCreate: true}, work)
}

func (a *app) attend(ctx context.Context, cfg worker.Config, work func(*apiClient) error) (err error) {
	if cfg.Path, err = a.findConfigOrState(); err != nil {
		return err
	}
	cfg.Drivers = a.drivers
	w, err := worker.Open(ctx, cfg)
	if err != nil {
		return err
	}
	manager := w.Manager()
	admitAll := jobs.HandlerConfig{Authorize: func(*http.Request) error { return nil }}
	err = manager.Attend(ctx, func(context.Context) error {
		return work(&apiClient{manager: manager, handler: manager.Handler(admitAll)})
	})
	return errors.Join(err, w.Close())
}

// An apiError is a reply of the API that is no success.
type apiError struct {
	Code    string `json:"status"`
	Message string `json:"error"`
}

func (e *apiError) Error() string { return e.Message }

// get decodes the reply to a GET into reply.
func (c *apiClient) get(ctx context.Context, path string, reply any) error {
	return c.call(ctx, http.MethodGet, path, nil, reply)
}

// call sends body as JSON, and decodes the reply into reply. Either may be nil.
func (c *apiClient) call(ctx context.Context, method, path string, body, reply any) error {
	var sent bytes.Buffer
	if body != nil {
		if err := json.NewEncoder(&sent).Encode(body); err != nil {
			return err
		}
	}
	request, err := http.NewRequestWithContext(ctx, method, "http://localhost"+path, &sent)
	if err != nil {
		return err
	}
	response := &bufferedResponse{header: http.Header{}, status: http.StatusOK}
	c.handler.ServeHTTP(response, request)

	if response.status >= http.StatusMultipleChoices {
		refusal := &apiError{Message: http.StatusText(response.status)}
		_ = json.Unmarshal(response.Bytes(), refusal) // Without a body, the status is the message.
		return refusal
	}
	if reply == nil {
		return nil
	}
	return json.Unmarshal(response.Bytes(), reply)
}

// A bufferedResponse is an [http.ResponseWriter] that keeps the reply in memory.
type bufferedResponse struct {
	bytes.Buffer
	header http.Header
	status int
}

func (r *bufferedResponse) Header() http.Header { return r.header }

func (r *bufferedResponse) WriteHeader(status int) { r.status = status }

// A jobRef names a job.
type jobRef struct {
	ID, Name string
}

// path returns the path of one of the job's routes, such as "/verify".
func (j jobRef) path(route string) string { return "/api/jobs/" + url.PathEscape(j.ID) + route }

// jobs returns the job with the given name or ID, or all jobs if that is empty.
func (c *apiClient) jobs(_ context.Context, nameOrID string) ([]jobRef, error) {
	var all, named []jobRef
	for _, status := range c.manager.Statuses() {
		job := jobRef{ID: status.ID, Name: status.Name}
		if job.ID == nameOrID {
			return []jobRef{job}, nil
		}
		if job.Name == nameOrID {
			named = append(named, job)
		}
		all = append(all, job)
	}
	switch {
	case nameOrID == "":
		return all, nil
	case len(named) == 0:
		hint := suggest(nameOrID, namesOf(all))
		if hint == "" && len(all) > 0 {
			hint = "; the jobs are: " + listNames(namesOf(all))
		}
		return nil, usageErrorf("there is no job %q%s", nameOrID, hint)
	}
	return named, nil
}

// oneJob returns the job with the given name or ID. If that is empty, there must be only one job.
func (c *apiClient) oneJob(ctx context.Context, nameOrID string) (jobRef, error) {
	chosen, err := c.jobs(ctx, nameOrID)
	switch {
	case err != nil:
		return jobRef{}, err
	case len(chosen) == 0:
		return jobRef{}, errors.New("neither the config nor its state has a job")
	case len(chosen) > 1:
		return jobRef{}, usageErrorf("there are %d jobs, so choose one with --job: %s", len(chosen), listNames(namesOf(chosen)))
	}
	return chosen[0], nil
}

// status returns what the processes report of a job. It is zero for a job that has just been removed.
func (c *apiClient) status(job jobRef) jobs.Status {
	status, _ := c.manager.Status(job.ID)
	return status
}

// skipDisabled leaves out the jobs that are not enabled, and says so, unless --job has named one.
func (a *app) skipDisabled(api *apiClient, all []jobRef) (enabled []jobRef) {
	for _, job := range all {
		if a.job != "" || api.status(job).Enabled {
			enabled = append(enabled, job)
		} else {
			a.stderr.Printf("Skipping %s, which is not enabled. To include it, name it with --job.\n", terminal.Line(job.Name))
		}
	}
	return enabled
}

func namesOf(jobs []jobRef) []string {
	var names []string
	for _, job := range jobs {
		names = append(names, job.Name)
	}
	return names
}

// listNames joins the first few names.
func listNames(names []string) string {
	const limit = 10
	if len(names) <= limit {
		return strings.Join(names, ", ")
	}
	return fmt.Sprintf("%s and %d more", strings.Join(names[:limit], ", "), len(names)-limit)
}
