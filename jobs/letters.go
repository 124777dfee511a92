package jobs

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
	"unicode/utf8"

	"github.com/couchflow/couchflow"
)

const (
	usualPageSize   = 100
	largestPageSize = 1000
)

// A letterID names a dead letter in the API, in a form that needs no escaping.
type letterID struct {
	job string
	key couchflow.DocKey
}

func (id letterID) String() string {
	text, _ := json.Marshal([]string{id.job, id.key.Origin, id.key.ID}) // Strings always encode.
	return base64.RawURLEncoding.EncodeToString(text)
}

func parseLetterID(text string) (_ letterID, ok bool) {
	var parts [3]string
	data, err := base64.RawURLEncoding.DecodeString(text)
	ok = err == nil && json.Unmarshal(data, &parts) == nil && parts[2] != ""
	return letterID{parts[0], couchflow.DocKey{Origin: parts[1], ID: parts[2]}}, ok
}

func letterView(def *definition, l couchflow.DeadLetter) object {
	view := object{
		"id": letterID{def.id, l.Change.Key()}.String(), "job_id": def.id, "name": def.name,
		"doc_id": l.Change.ID, "origin": l.Change.Origin, "rev": l.Change.Rev, "op": l.Change.Op.String(),
		"stage": l.Stage, "class": l.Class, "cause": l.Cause, "attempts": l.Attempts, "replays": l.Replays, "failed_at": timeView(l.FailedAt),
	}
	if doc := l.Change.Doc; json.Valid(doc) && utf8.Valid(doc) {
		view["doc"] = doc
	} else if doc != nil {
		view["doc_base64"] = []byte(doc)
	}
	return view
}

// chosenJobs returns the one that job_id names, or else all in the order of their ids.
func (m *Manager) chosenJobs(c *call) (chosen []snapshot, _ error) {
	if id := c.URL.Query().Get("job_id"); id != "" {
		j, _, err := m.find(m.idOf(id))
		if err != nil {
			return nil, err
		}
		return []snapshot{m.snapshot(j)}, nil
	}
	for _, j := range m.all() {
		chosen = append(chosen, m.snapshot(j))
	}
	slices.SortFunc(chosen, func(a, b snapshot) int { return cmp.Compare(a.ID, b.ID) })
	return chosen, nil
}

func (m *Manager) listLetters(c *call) (any, error) {
	query := c.URL.Query()
	limit, err := strconv.Atoi(cmp.Or(query.Get("limit"), strconv.Itoa(usualPageSize)))
	after, isID := parseLetterID(query.Get("after"))
	if err != nil || limit < 1 || limit > largestPageSize || !isID && query.Get("after") != "" {
		return nil, invalid("limit must be from 1 to %d, and after must be the next of an earlier page", largestPageSize)
	}
	chosen, err := m.chosenJobs(c)
	entries, total, unreadable := []object{}, 0, object{}
	for _, s := range chosen {
		_, store := m.storesOf(s.def)
		n, err := store.Count(c.Context(), s.ID)
		var letters []couchflow.DeadLetter
		if total += n; n > 0 && s.ID >= after.job && len(entries) <= limit {
			q := couchflow.DLQQuery{Job: s.ID, Limit: max(limit+1, usualPageSize), OmitBodies: true}
			if s.ID == after.job {
				q.After = after.key
			}
			letters, err = search(c.Context(), store, q, query.Get("stage"), query.Get("search"))
		}
		if err != nil { // One job's queue must not hide the others'.
			unreadable[s.ID] = err.Error()
		}
		for _, l := range letters {
			entries = append(entries, letterView(s.def, l))
		}
	}
	page := object{"entries": entries, "total": total, "next": nil, "unreadable": unreadable}
	if len(entries) > limit {
		page["entries"], page["next"] = entries[:limit], entries[limit-1]["id"]
	}
	return page, err
}

// search returns the letters of a stage that have some text in their id or cause, in any
// case: at least q.Limit of them, or else all.
func search(ctx context.Context, store couchflow.DLQ, q couchflow.DLQQuery, stage, text string) (found []couchflow.DeadLetter, _ error) {
	for text = strings.ToLower(text); ; {
		letters, err := store.List(ctx, q)
		for _, l := range letters {
			if q.After = l.Change.Key(); (stage == "" || stage == string(l.Stage)) && strings.Contains(strings.ToLower(l.Change.ID+"\n"+l.Cause), text) {
				found = append(found, l)
			}
		}
		if err != nil || len(letters) < q.Limit || len(found) >= q.Limit {
			return found, err
		}
	}
}

func (m *Manager) findLetter(c *call) (snapshot, couchflow.DeadLetter, error) {
	noSuch := refuse(http.StatusNotFound, "not_found", "there is no such dead letter")
	id, ok := parseLetterID(c.PathValue("id"))
	j, def, err := m.find(id.job)
	if !ok || err != nil {
		return snapshot{}, couchflow.DeadLetter{}, noSuch
	}
	_, store := m.storesOf(def)
	letters, err := store.List(c.Context(), couchflow.DLQQuery{Job: id.job, Key: id.key})
	if err != nil || len(letters) == 0 {
		return snapshot{}, couchflow.DeadLetter{}, cmp.Or(err, noSuch)
	}
	return m.snapshot(j), letters[0], nil
}

func (m *Manager) readLetter(c *call) (any, error) {
	s, letter, err := m.findLetter(c)
	if err != nil {
		return nil, err
	}
	return letterView(s.def, letter), nil
}

func (m *Manager) discardLetter(c *call) (any, error) {
	s, letter, err := m.findLetter(c)
	if err != nil {
		return nil, err
	}
	_, store := m.storesOf(s.def)
	if err := store.Delete(c.Context(), s.ID, []couchflow.DocKey{letter.Change.Key()}); err != nil {
		return nil, err
	}
	m.logger(s.def).WarnContext(c.Context(), "a dead letter was discarded through the API", "doc_id", letter.Change.ID)
	return object{"status": "ok", "id": c.PathValue("id")}, nil
}

func (m *Manager) retryLetter(c *call) (any, error) {
	s, letter, err := m.findLetter(c)
	if err != nil {
		return nil, err
	}
	result, err := m.give(c.Context(), order{Job: s.ID, Replay: true, Keys: []couchflow.DocKey{letter.Change.Key()}})
	return object{"status": "ok", "resolved": result.Resolved, "failed": result.Failed, "not_running": []string{}}, err
}

var errJobNotRunning = refuse(http.StatusConflict, "not_running", "the job is not running, is a dry run, or halted during the replay; it replays its dead letters when it starts")

func replay(ctx context.Context, s snapshot, keys ...couchflow.DocKey) (couchflow.ReplayResult, error) {
	if s.State != StateRunning || s.run.def.config != nil && s.run.def.config.DryRun {
		return couchflow.ReplayResult{}, errJobNotRunning
	}
	// The pipeline of a job that was started just now may be a moment behind.
	for poll := time.Tick(10 * time.Millisecond); s.run.Status().State == couchflow.StateIdle && ctx.Err() == nil && s.run.ctx.Err() == nil; {
		<-poll
	}
	result, err := s.run.Replay(s.run.def.withKeys(ctx), keys...)
	if errors.Is(err, couchflow.ErrNotRunning) {
		err = errJobNotRunning
	}
	return result, err
}

// replayLetters takes the jobs at once, so that one whose sink is down holds up no other.
func (m *Manager) replayLetters(c *call) (any, error) {
	if body, err := c.body(); err == nil && body.Given() {
		return nil, invalid("this route takes no body; choose a job with ?job_id=")
	}
	chosen, err := m.chosenJobs(c)
	results, failures := make([]orderResult, len(chosen)), make([]error, len(chosen))
	var replaying sync.WaitGroup
	for i, s := range chosen {
		_, store := m.storesOf(s.def) // It may be the user's, and only here is a panic caught.
		if n, err := store.Count(c.Context(), s.ID); n > 0 || err != nil {
			replaying.Go(func() { results[i], failures[i] = m.give(c.Context(), order{Job: s.ID, Replay: true}) })
		}
	}
	replaying.Wait()
	var sum couchflow.ReplayResult
	notRunning := []string{}
	for i, s := range chosen {
		sum.Resolved, sum.Failed = sum.Resolved+results[i].Resolved, sum.Failed+results[i].Failed
		if errors.Is(failures[i], errJobNotRunning) && c.URL.Query().Get("job_id") == "" {
			notRunning = append(notRunning, s.ID)
		} else {
			err = errors.Join(err, failures[i])
		}
	}
	return object{"status": "ok", "resolved": sum.Resolved, "failed": sum.Failed, "not_running": notRunning}, err
}
