package jobs

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/wire"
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
	// Without Replay or Erase, it settles the job.
	Restart bool               `json:"restart,omitempty"`
	Kill    bool               `json:"kill,omitempty"`
	Replay  bool               `json:"replay,omitempty"`
	Erase   bool               `json:"erase,omitempty"`
	Keys    []couchflow.DocKey `json:"keys,omitempty"`
}

// needsRun reports whether the order is for a job's running pipeline.
func (o order) needsRun() bool { return o.Replay || o.Erase }

// An orderResult is what came of an order to replay or to erase.
type orderResult struct {
	couchflow.ReplayResult
	// Erasure is nil unless some replica has erased.
	Erasure *couchflow.Erasure `json:"erasure,omitempty"`
}

func (r *orderResult) add(other orderResult) {
	r.Resolved += other.Resolved
	r.Failed += other.Failed
	if r.Erasure == nil {
		r.Erasure = other.Erasure
	} else if other.Erasure != nil {
		r.Erasure.Add(*other.Erasure)
	}
}

// An outcome is a replica's reply to an order.
type outcome struct {
	Version int `json:"version"`
	orderResult
	NotRunning bool     `json:"not_running,omitempty"`
	Failure    *failure `json:"failure,omitempty"`
}

// give returns once an order is carried out, here and on the other replicas.
func (m *Manager) give(ctx context.Context, o order) (sum orderResult, err error) {
	given := time.Now()
	if !m.hasPeers() {
		return m.carryOut(ctx, o, given)
	}
	if !o.needsRun() { // It must not be carried out by halves.
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(context.WithoutCancel(ctx), orderTimeout)
		defer cancel()
		err = m.unmarkNew(ctx, o.Job)
	}
	err = errors.Join(err, m.beat(ctx))
	var others map[string]report
	m.update(func() { others = m.replica.others })

	var mu sync.Mutex
	var calling sync.WaitGroup
	var hasRun bool
	note := func(result orderResult, failure error) {
		mu.Lock()
		defer mu.Unlock()
		sum.add(result)
		if !errors.Is(failure, errJobNotRunning) && !errors.Is(failure, replicas.ErrGone) {
			hasRun, err = true, errors.Join(err, failure)
		}
	}
	for id, theirs := range others {
		if _, holds := theirs.Jobs[o.Job]; holds || !o.needsRun() {
			calling.Go(func() { note(m.send(ctx, id, o)) })
		}
	}
	note(m.carryOut(ctx, o, given))
	if calling.Wait(); !hasRun {
		return sum, errJobNotRunning
	}
	return sum, errors.Join(err, m.beat(ctx))
}

// carryOut does so here. It does not restart a job that has been started since the order was given.
func (m *Manager) carryOut(ctx context.Context, o order, given time.Time) (result orderResult, err error) {
	jobs := m.all()
	if j, _, err := m.find(o.Job); err == nil {
		jobs = []*job{j}
	} else if o.Job != "" {
		jobs = nil
	}
	switch {
	case o.needsRun() && jobs == nil:
		return result, errJobNotRunning
	case o.Replay:
		result.ReplayResult, err = replay(ctx, m.snapshot(jobs[0]), o.Keys...)
		return result, err
	case o.Erase:
		result.Erasure, err = eraseInRun(ctx, m.snapshot(jobs[0]), o.Keys)
		return result, err
	case o.Kill && jobs != nil:
		m.update(jobs[0].kill)
	}
	m.update(func() {
		jobs = slices.DeleteFunc(jobs, func(j *job) bool {
			return m.isPlacing() && j.isActive() && m.shouldRun(j) && j.run.began.After(given) && j.run.def.runsAs(j.def)
		})
	})
	m.settleAll(jobs, o.Restart)
	return result, nil
}

func (m *Manager) send(ctx context.Context, replica string, o order) (orderResult, error) {
	o.Version = reportVersion
	var out outcome
	request, err := wire.EncodeRecord(o)
	if err != nil {
		return out.orderResult, err
	}
	reply, err := m.replica.board.Call(ctx, replica, string(request))
	if err == nil {
		err = wire.DecodeRecord([]byte(reply), reportVersion, &out)
	}
	switch {
	case err != nil:
		return out.orderResult, &refusal{http.StatusServiceUnavailable, "unavailable", fmt.Errorf("call the replica %s: %w", replica, err)}
	case out.NotRunning:
		return out.orderResult, errJobNotRunning
	}
	return out.orderResult, out.Failure.err(o.Job)
}

// takeOrders begins on those that other replicas have sent.
func (m *Manager) takeOrders(ctx context.Context) error {
	limited, cancel := context.WithTimeout(ctx, m.replica.lease/2)
	defer cancel()
	requests, err := m.replica.board.Requests(limited)
	if err != nil {
		return err
	}
	begun := m.replica.begun
	m.replica.begun = map[string]bool{}
	m.update(func() {
		for _, request := range requests {
			if m.replica.begun[request.ID] = true; m.session != nil && !begun[request.ID] {
				m.session.runs.Go(func() { m.obey(ctx, request) })
			}
		}
	})
	return nil
}

// obey beats before, to know what the caller has recorded, and after, so that the caller sees the effect.
func (m *Manager) obey(ctx context.Context, request replicas.Message) {
	var o order
	out, given := outcome{Version: reportVersion}, time.Now()
	err := errors.Join(wire.DecodeRecord([]byte(request.Body), reportVersion, &o), m.beat(ctx))
	if err == nil {
		out.orderResult, err = m.carryOut(ctx, o, given)
		_ = m.beat(ctx) // The next one will say the same.
	}
	out.NotRunning, out.Failure = errors.Is(err, errJobNotRunning), failureOf(err)
	reply, _ := wire.EncodeRecord(out) // It has only strings and numbers.
	for m.replica.board.Reply(ctx, request.ID, string(reply)) != nil && ctx.Err() == nil {
		select {
		case <-time.After(m.replica.interval()):
		case <-ctx.Done():
		}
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
