package jobs

import (
	"cmp"
	"encoding/base64"
	"encoding/json"
	"errors"
	"slices"
	"strconv"
	"sync"
	"unicode/utf8"

	"github.com/couchflow/couchflow"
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

	entries := []object{}
	unreadable := object{}
	total := 0
	for _, job := range jobs {
		id := job.def.id
		queue := req.manager.builder.dlqOf(job.def)
		count, err := queue.Count(req.Context(), id)
		total += count
		var found []couchflow.DeadLetter
		if count > 0 && id >= after.job && len(entries) <= limit {
			query := couchflow.DLQQuery{Job: id, Limit: max(limit+1, dlqPageSize), OmitBodies: true}
			if id == after.job {
				query.After = after.key
			}
			found, err = searchDeadLetters(req.Context(), queue, query, params.Get("stage"), params.Get("search"))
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
		found, err := req.manager.builder.dlqOf(job.def).List(req.Context(), couchflow.DLQQuery{Job: id.job, Key: id.key})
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
	result, err := req.reconciler.replay(req.Context(), job, entry.Change.Key())
	return viewReplay(result, nil), err
}

// replayDeadLetters replays the jobs side by side, so that a job whose sink is down holds up no other.
func replayDeadLetters(req *request) (any, error) {
	if body, err := req.readObject(); err == nil && body.Given() {
		return nil, invalid("this route takes no body; choose a job with ?job_id=")
	}
	jobs, err := chosenJobs(req)
	if err != nil {
		return nil, err
	}
	results := make([]replayResult, len(jobs))
	failures := make([]error, len(jobs))
	var replays sync.WaitGroup
	for i, job := range jobs {
		if count, err := req.manager.builder.dlqOf(job.def).Count(req.Context(), job.def.id); count > 0 || err != nil {
			replays.Go(func() { results[i], failures[i] = req.reconciler.replay(req.Context(), job) })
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

func viewReplay(result replayResult, notRunning []string) object {
	return object{"status": "ok", "resolved": result.Resolved, "failed": result.Failed, "not_running": orEmpty(notRunning)}
}
