package jobs

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/format"
	"github.com/couchflow/couchflow/jobs/internal/records"
	"github.com/couchflow/couchflow/jobs/internal/replicas"
)

// orderTimeout is longer than any usual drain.
const orderTimeout = 10 * time.Minute

// An order is work for wherever a job runs. What should last is in the records before it is given.
type order struct {
	Version int `json:"version"`
	// Job is empty for all.
	Job string `json:"job,omitempty"`
	// Without Replay, it settles the job.
	Restart bool               `json:"restart,omitempty"`
	Kill    bool               `json:"kill,omitempty"`
	Replay  bool               `json:"replay,omitempty"`
	Keys    []couchflow.DocKey `json:"keys,omitempty"`
}

// An outcome is a replica's reply to an order.
type outcome struct {
	Version int `json:"version"`
	couchflow.ReplayResult
	NotRunning bool     `json:"not_running,omitempty"`
	Failure    *failure `json:"failure,omitempty"`
}

// give returns once an order is carried out, here and on the replicas that it concerns.
func (m *Manager) give(ctx context.Context, o order) (sum couchflow.ReplayResult, err error) {
	if !m.hasPeers() {
		return m.carryOut(ctx, o)
	}
	if !o.Replay { // It must not be carried out by halves.
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(context.WithoutCancel(ctx), orderTimeout)
		defer cancel()
	}
	concerned := map[string]bool{}
	look := func() {
		for id, theirs := range m.replica.others {
			_, holds := theirs.Jobs[o.Job]
			j := m.jobs[o.Job]
			concerned[id] = concerned[id] || j == nil || holds || !o.Replay && (j.def.isShared || m.replica.placed[o.Job] == id)
		}
	}
	if m.update(look); !o.Replay {
		err = m.unmarkNew(ctx, o.Job)
	}
	err = errors.Join(err, m.beat(ctx))
	m.update(look)

	var mu sync.Mutex
	var calling sync.WaitGroup
	var hasRun bool
	note := func(result couchflow.ReplayResult, failure error) {
		mu.Lock()
		defer mu.Unlock()
		sum.Resolved, sum.Failed = sum.Resolved+result.Resolved, sum.Failed+result.Failed
		if !errors.Is(failure, errJobNotRunning) && !errors.Is(failure, replicas.ErrGone) {
			hasRun, err = true, errors.Join(err, failure)
		}
	}
	for id, isConcerned := range concerned {
		if isConcerned {
			calling.Go(func() { note(m.send(ctx, id, o)) })
		}
	}
	note(m.carryOut(ctx, o))
	if calling.Wait(); !hasRun {
		return sum, errJobNotRunning
	}
	return sum, errors.Join(err, m.beat(ctx))
}

// carryOut does so here.
func (m *Manager) carryOut(ctx context.Context, o order) (none couchflow.ReplayResult, _ error) {
	jobs := m.all()
	if j, _, err := m.find(o.Job); err == nil {
		jobs = []*job{j}
	} else if o.Job != "" {
		jobs = nil
	}
	switch {
	case o.Replay && jobs == nil:
		return none, errJobNotRunning
	case o.Replay:
		return replay(ctx, m.snapshot(jobs[0]), o.Keys...)
	case o.Kill && jobs != nil:
		m.update(jobs[0].kill)
	}
	m.settleAll(jobs, o.Restart)
	return none, nil
}

func (m *Manager) send(ctx context.Context, replica string, o order) (couchflow.ReplayResult, error) {
	o.Version = reportVersion
	var out outcome
	request, err := format.Encode(o)
	if err != nil {
		return out.ReplayResult, err
	}
	reply, err := m.replica.board.Call(ctx, replica, string(request))
	if err == nil {
		err = format.Decode([]byte(reply), reportVersion, &out)
	}
	switch {
	case err != nil:
		return out.ReplayResult, &refusal{http.StatusServiceUnavailable, "unavailable", fmt.Errorf("call the replica %s: %w", replica, err)}
	case out.NotRunning:
		return out.ReplayResult, errJobNotRunning
	}
	return out.ReplayResult, out.Failure.err(o.Job)
}

// takeOrders begins on those that other replicas have sent.
func (m *Manager) takeOrders(ctx context.Context) error {
	limited, cancel := context.WithTimeout(ctx, m.replica.lease/2)
	defer cancel()
	requests, err := m.replica.board.Take(limited)
	m.update(func() {
		for _, request := range requests {
			if m.session != nil {
				m.session.runs.Go(func() { m.obey(ctx, request) })
			}
		}
	})
	return err
}

// obey beats before, to know what the caller has recorded, and after, so that the caller sees the effect.
func (m *Manager) obey(ctx context.Context, request replicas.Message) {
	var o order
	out := outcome{Version: reportVersion}
	err := errors.Join(format.Decode([]byte(request.Body), reportVersion, &o), m.beat(ctx))
	if err == nil {
		out.ReplayResult, err = m.carryOut(ctx, o)
		_ = m.beat(ctx) // The next one will say the same.
	}
	out.NotRunning, out.Failure = errors.Is(err, errJobNotRunning), failureOf(err)
	reply, err := format.Encode(out)
	if err == nil {
		err = m.replica.board.Reply(ctx, request.ID, string(reply))
	}
	if err != nil && ctx.Err() == nil {
		m.env.Logger.WarnContext(ctx, "could not reply to another replica", "error", err)
	}
}

// unmarkNew lets a job that was never started be placed, or with no id all of them.
func (m *Manager) unmarkNew(ctx context.Context, id string) error {
	ctx, cancel := context.WithTimeout(ctx, recordTimeout)
	defer cancel()
	marks, err := m.records.List(ctx, kindNew)
	var removals []records.Record
	for _, mark := range marks {
		if id == "" || mark.ID == id {
			removals = append(removals, records.Record{ID: mark.ID})
		}
	}
	if len(removals) == 0 {
		return err
	}
	return m.records.Write(ctx, kindNew, removals...)
}

func (m *Manager) settleEverywhere(ctx context.Context, o order) error {
	_, err := m.give(ctx, o)
	return err
}
