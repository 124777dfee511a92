package jobs

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
	"unicode/utf8"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/settings"
)

const maxDLQPageSize = 1000

// A deadLetterID names a dead letter in the API, in a form that needs no escaping.
type deadLetterID struct {
	job string
	key couchflow.DocKey
}

func (id deadLetterID) String() string {
	return base64.RawURLEncoding.EncodeToString([]byte(mustEncode([]string{id.job, id.key.Origin, id.key.ID})))
}

func parseDeadLetterID(text string) (id deadLetterID, ok bool) {
	var fields [3]string
	data, err := base64.RawURLEncoding.DecodeString(text)
	if err != nil || json.Unmarshal(data, &fields) != nil || fields[2] == "" {
		return deadLetterID{}, false
	}
	return deadLetterID{job: fields[0], key: couchflow.DocKey{Origin: fields[1], ID: fields[2]}}, true
}

func viewDeadLetter(def *definition, entry couchflow.DeadLetter) object {
	change := entry.Change
	view := object{
		"id": deadLetterID{def.id, change.Key()}.String(), "job_id": def.id, "name": def.name,
		"doc_id": change.ID, "origin": change.Origin, "rev": change.Rev, "op": change.Op.String(),
		"stage": entry.Stage, "class": entry.Class, "cause": entry.Cause,
		"attempts": entry.Attempts, "replays": entry.Replays, "failed_at": viewTime(entry.FailedAt),
	}
	if json.Valid(change.Doc) && utf8.Valid(change.Doc) {
		view["doc"] = change.Doc
	} else if change.Doc != nil {
		view["doc_base64"] = []byte(change.Doc)
	}
	return view
}

// chosenJobs returns the job that the query's job_id names, or else all jobs in the order of their IDs.
func chosenJobs(req *request) ([]target, error) {
	p := req.plan()
	if idOrName := req.URL.Query().Get("job_id"); idOrName != "" {
		job, err := p.find(p.idOf(idOrName))
		return []target{job}, err
	}
	jobs := p.sorted()
	slices.SortFunc(jobs, func(a, b target) int { return cmp.Compare(a.def.id, b.def.id) })
	return jobs, nil
}

// listingContext returns the context in which to list a job's dead letters. In
// that of a dry run, a guest can read a file that the job's process has locked.
func listingContext(req *request, job target) context.Context {
	if req.reconciler.cluster.isGuest() && job.def.config != nil && job.def.config.Locations.Letters != "" {
		return req.manager.builder.dryRunContext(req.Context())
	}
	return req.Context()
}

// A deadLetterFilter selects dead letters by the parameters of a list. Its zero value selects all.
type deadLetterFilter struct {
	stage, origin string
	// search and cause are in lower case.
	search, cause string
	docIDs        map[string]bool
}

func newDeadLetterFilter(params url.Values) deadLetterFilter {
	filter := deadLetterFilter{
		stage: params.Get("stage"), search: strings.ToLower(params.Get("search")), cause: strings.ToLower(params.Get("cause")),
		origin: params.Get("origin"), docIDs: map[string]bool{},
	}
	for _, id := range params["doc_id"] {
		filter.docIDs[id] = true
	}
	return filter
}

func (f deadLetterFilter) matches(entry couchflow.DeadLetter) bool {
	cause := strings.ToLower(entry.Cause)
	return (f.stage == "" || f.stage == string(entry.Stage)) &&
		(f.origin == "" || f.origin == entry.Change.Origin) &&
		(len(f.docIDs) == 0 || f.docIDs[entry.Change.ID]) &&
		strings.Contains(cause, f.cause) &&
		strings.Contains(strings.ToLower(entry.Change.ID)+"\n"+cause, f.search)
}

func listDeadLetters(req *request) (any, error) {
	params := req.URL.Query()
	limit, err := strconv.Atoi(cmp.Or(params.Get("limit"), strconv.Itoa(dlqPageSize)))
	after, isID := parseDeadLetterID(params.Get("after"))
	if err != nil || limit < 1 || limit > maxDLQPageSize || !isID && params.Get("after") != "" {
		return nil, invalid("limit must be from 1 to %d, and after must be the next of an earlier page", maxDLQPageSize)
	}
	jobs, err := chosenJobs(req)
	if err != nil {
		return nil, err
	}

	filter := newDeadLetterFilter(params)
	entries := []object{}
	unreadable := object{}
	total := 0
	for _, job := range jobs {
		id := job.def.id
		queue := req.manager.builder.dlqOf(job.def)
		count, err := queue.Count(listingContext(req, job), id)
		total += count
		var found []couchflow.DeadLetter
		if count > 0 && id >= after.job && len(entries) <= limit {
			query := couchflow.DLQQuery{Job: id, Origin: filter.origin, Limit: max(limit+1, dlqPageSize), OmitBodies: true}
			if id == after.job {
				query.After = after.key
			}
			found, err = searchDeadLetters(listingContext(req, job), queue, query, filter.matches)
		}
		if err != nil { // One job's queue must not hide the others'.
			unreadable[id] = err.Error()
		}
		for _, entry := range found {
			entries = append(entries, viewDeadLetter(job.def, entry))
		}
	}
	page := object{"entries": entries, "total": total, "next": nil, "unreadable": unreadable}
	if len(entries) > limit {
		page["entries"] = entries[:limit]
		page["next"] = entries[limit-1]["id"]
	}
	return page, nil
}

func withDeadLetter(serve func(*request, target, couchflow.DeadLetter) (any, error)) endpoint {
	errAbsent := refuse(codeNotFound, "there is no such dead letter")
	return func(req *request) (any, error) {
		id, isID := parseDeadLetterID(req.PathValue("id"))
		job, err := req.plan().find(id.job)
		if !isID || err != nil {
			return nil, errAbsent
		}
		found, err := req.manager.builder.dlqOf(job.def).List(listingContext(req, job), couchflow.DLQQuery{Job: id.job, Key: id.key})
		if err != nil {
			return nil, err
		}
		if len(found) == 0 {
			return nil, errAbsent
		}
		return serve(req, job, found[0])
	}
}

func getDeadLetter(_ *request, job target, entry couchflow.DeadLetter) (any, error) {
	return viewDeadLetter(job.def, entry), nil
}

func discardDeadLetter(req *request, job target, entry couchflow.DeadLetter) (any, error) {
	builder := req.manager.builder
	if err := builder.dlqOf(job.def).Delete(req.Context(), job.def.id, []couchflow.DocKey{entry.Change.Key()}); err != nil {
		return nil, err
	}
	builder.logger(job.def).WarnContext(req.Context(), "a dead letter was discarded through the API", "doc_id", entry.Change.ID)
	return object{"status": "ok", "id": req.PathValue("id")}, nil
}

func retryDeadLetter(req *request, job target, entry couchflow.DeadLetter) (any, error) {
	result, err := req.reconciler.replay(req.Context(), job, operationRequest{Keys: []couchflow.DocKey{entry.Change.Key()}})
	return viewReplay(result, nil), err
}

// replayDeadLetters replays the jobs side by side, so that a job whose sink is down holds up no other.
func replayDeadLetters(req *request) (any, error) {
	origin, err := req.chosenOrigin()
	if err != nil {
		return nil, err
	}
	jobs, keysByJob, err := chosenForReplay(req)
	if err != nil {
		return nil, err
	}
	results := make([]replayResult, len(jobs))
	failures := make([]error, len(jobs))
	var replays sync.WaitGroup
	for i, job := range jobs {
		if mayHaveDeadLetters(req, job, origin) {
			request := operationRequest{Keys: keysByJob[job.def.id], Origin: origin}
			replays.Go(func() { results[i], failures[i] = req.reconciler.replay(req.Context(), job, request) })
		}
	}
	replays.Wait()

	var sum replayResult
	var notRunning []string
	for i, job := range jobs {
		sum.add(results[i])
		if codeOf(failures[i]) == codeNotRunning && req.URL.Query().Get("job_id") == "" {
			notRunning = append(notRunning, job.def.id)
			failures[i] = nil
		}
	}
	return viewReplay(sum, notRunning), errors.Join(failures...)
}

// mayHaveDeadLetters is false if a job is known to have no dead letter of an origin or, if that is empty, none at all.
func mayHaveDeadLetters(req *request, job target, origin string) bool {
	queue := req.manager.builder.dlqOf(job.def)
	if origin == "" {
		count, err := queue.Count(req.Context(), job.def.id)
		return count > 0 || err != nil
	}
	found, err := queue.List(listingContext(req, job), couchflow.DLQQuery{Job: job.def.id, Origin: origin, Limit: 1, OmitBodies: true})
	return len(found) > 0 || err != nil
}

// chosenForReplay returns the jobs whose dead letters to replay, and their keys if the body names any.
func chosenForReplay(req *request) (jobs []target, keysByJob map[string][]couchflow.DocKey, err error) {
	body, err := req.readOptionalObject()
	if err != nil {
		return nil, nil, err
	}
	jobs, err = chosenJobs(req)
	if err != nil || len(body.Children) == 0 {
		return jobs, nil, err
	}
	if req.URL.Query().Has("origin") {
		return nil, nil, invalid("the id of a dead letter names its origin, so give either ?origin= or a body")
	}
	ids := body.Get("ids")
	if len(body.Children) > 1 || !isListOfDeadLetters(ids) { // A list that is empty by mistake must not replay everything.
		return nil, nil, invalid("the body may only have ids, a list of 1 to %d ids of dead letters; choose a job with ?job_id=", maxDLQPageSize)
	}
	keysByJob = map[string][]couchflow.DocKey{}
	for _, node := range ids.Children {
		id, isID := parseDeadLetterID(node.Text)
		if !isID || !slices.ContainsFunc(jobs, func(job target) bool { return job.def.id == id.job }) {
			return nil, nil, invalid("%s is not the id of a dead letter of the chosen jobs", node.Path)
		}
		keysByJob[id.job] = append(keysByJob[id.job], id.key)
	}
	return slices.DeleteFunc(jobs, func(job target) bool { return keysByJob[job.def.id] == nil }), keysByJob, nil
}

func isListOfDeadLetters(node *settings.Node) bool {
	return node.Kind == '[' && len(node.Children) > 0 && len(node.Children) <= maxDLQPageSize
}

func discardDeadLetters(req *request) (any, error) {
	body, err := req.readObject()
	if err != nil {
		return nil, err
	}
	entries := body.Get("entries")
	if len(body.Children) > 1 || !isListOfDeadLetters(entries) {
		return nil, invalid("the body must only have entries, a list of 1 to %d dead letters", maxDLQPageSize)
	}
	byJob := map[*definition][]listedDeadLetter{}
	p := req.plan()
	for _, node := range entries.Children {
		id, isID := parseDeadLetterID(node.Get("id").Text)
		var failedAt time.Time // Null stands for the zero time.
		err := failedAt.UnmarshalText([]byte(node.Get("failed_at").Text))
		hasTime := err == nil || !node.Get("failed_at").Given()
		if !isID || !hasTime || len(node.Children) != 2 || len(node.Without("id", "failed_at").Children) > 0 {
			return nil, invalid("%s must have the id and the failed_at of a dead letter", node.Path)
		}
		job, err := p.find(id.job)
		if err != nil {
			return nil, err
		}
		byJob[job.def] = append(byJob[job.def], listedDeadLetter{id.key, failedAt})
	}

	var discarded, kept int
	builder := req.manager.builder
	for def, listed := range byJob {
		queue := builder.dlqOf(def)
		unchanged, failedAgain, err := findUnchanged(req.Context(), queue, def.id, listed)
		if err != nil {
			return nil, err
		}
		if err := queue.Delete(req.Context(), def.id, unchanged); err != nil {
			return nil, err
		}
		builder.logger(def).WarnContext(req.Context(), "dead letters were discarded through the API", "count", len(unchanged))
		discarded += len(unchanged)
		kept += failedAgain
	}
	return object{"status": "ok", "discarded": discarded, "kept": kept}, nil
}

func viewReplay(result replayResult, notRunning []string) object {
	return object{"status": "ok", "resolved": result.Resolved, "failed": result.Failed, "not_running": orEmpty(notRunning)}
}
