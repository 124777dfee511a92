package jobs

import (
	"bytes"
	"context"
	"crypto/rand"
	"database/sql"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/internal/encoding/wire"
	"github.com/couchflow/couchflow/jobs/internal/records"
	"github.com/couchflow/couchflow/jobs/internal/replicas"
)

// A replica is a manager whose DB is PostgreSQL, and may be shared with others.
type replica struct {
	id     string
	lease  time.Duration
	leaser couchflow.Leaser
	board  *replicas.Board
	// records are the manager's, through the handle of the leases.
	records *records.Store

	// begun has the requests that are being obeyed. Only the ticking uses it.
	begun map[string]bool

	// wasLate is set if the last stay reached the database and found the beats late. Only stay uses it.
	wasLate bool

	// beating is held through a beat, so that an older view never replaces a newer.
	beating sync.Mutex
	// Manager.mu guards these. placed has the replica of each job that should run.
	others  map[string]report
	placed  map[string]string
	heardAt time.Time
	// hasDroppedOut is set from when it gives up its jobs until its next beat.
	hasDroppedOut bool
}

func newReplica(db *sql.DB, lease time.Duration) *replica {
	host, _ := os.Hostname() // It is only for people to read.
	id := strings.TrimPrefix(host+"-", "-") + strings.ToLower(rand.Text()[:6])
	return &replica{id: id, lease: lease, leaser: checkpoint.NewSQL(db), board: replicas.NewBoard(db, id), records: records.New(db)}
}

func (r *replica) interval() time.Duration { return min(r.lease/8, time.Second) }

// isPlacing is false under CatchUp, which runs every job here, each when it has the lease.
// It is called under the lock.
func (m *Manager) isPlacing() bool {
	return m.replica != nil && m.session != nil && !m.session.untilCaughtUp
}

func (m *Manager) hasPeers() (isSo bool) {
	m.update(func() { isSo = m.isPlacing() })
	return isSo
}

// join takes this replica's part of the jobs until ctx ends. The others then take them, each as
// soon as it has drained here. Until leave is called, they see the drain and can cut it short.
func (m *Manager) join(ctx context.Context) (leave func()) {
	r, log := m.replica, m.env.Logger.With("replica", m.replica.id)
	log.InfoContext(ctx, "sharing the jobs with the other replicas", "lease", r.lease)
	var failure error
	tick := func(ctx context.Context) {
		err := m.beat(ctx)
		if err == nil {
			err = m.takeOrders(ctx)
		}
		if err != nil && failure == nil && ctx.Err() == nil {
			log.ErrorContext(ctx, "cannot reach the other replicas, which will take over unless that passes", "error", err)
		} else if err == nil && failure != nil {
			log.InfoContext(ctx, "reached the other replicas again")
		}
		failure = err
	}
	tick(ctx)
	ctx = context.WithoutCancel(ctx)
	stop, stopStaying := every(ctx, r.interval(), tick), every(ctx, r.lease/4, m.stay)
	return func() {
		stop()
		stopStaying()
		r.beating.Lock()
		defer r.beating.Unlock()
		ctx, cancel := context.WithTimeout(ctx, countTimeout)
		defer cancel()
		if err := r.board.Leave(ctx); err != nil {
			log.WarnContext(ctx, "could not tell the other replicas that this one leaves", "error", err)
		}
		m.update(func() { r.others, r.placed, r.hasDroppedOut = nil, nil, false })
	}
}

// stay keeps the last report up while a beat waits for an edit. A replica that has long failed
// to beat drops out and gives up its jobs, since it takes no orders. In an outage of the
// database, the leases see to that.
func (m *Manager) stay(ctx context.Context) {
	r := m.replica
	ctx, cancel := context.WithTimeout(ctx, r.lease/2)
	defer cancel()
	var isLate bool
	if m.update(func() { isLate = time.Since(r.heardAt) > r.lease }); !isLate {
		r.wasLate = false
		_ = r.board.Stay(ctx, r.lease) // The beat reports a lasting failure.
		return
	}
	_, err := r.board.Others(ctx)
	wasLate := r.wasLate
	if r.wasLate = err == nil; !r.wasLate || !wasLate { // After an outage, the next beat gets its chance.
		return
	}
	m.update(func() {
		if isLate = !r.hasDroppedOut && time.Since(r.heardAt) > r.lease; isLate {
			r.placed, r.hasDroppedOut = nil, true
		}
	})
	if isLate {
		m.env.Logger.WarnContext(ctx, "this replica has not kept up with the others for a lease, and gives up its jobs until it does")
		m.settleChanged()
	}
}

// beat takes up what the others have changed and reported, starts and stops what is due
// here, and reports in turn.
func (m *Manager) beat(ctx context.Context) error {
	r := m.replica
	r.beating.Lock()
	defer r.beating.Unlock()
	if !m.hasPeers() {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, r.lease/2)
	defer cancel()
	if err := m.catchUpWithPeers(ctx); err != nil {
		return err
	}
	posts, err := r.board.Others(ctx)
	if err != nil {
		return err
	}
	others := map[string]report{}
	for _, post := range posts {
		// A report of a later version is left out. The leases keep the two apart all the same.
		if theirs := (report{}); wire.DecodeRecord([]byte(post.Body), reportVersion, &theirs) == nil {
			others[post.ID] = theirs
		}
	}
	members := []replicas.Member{m.report().member(r.id)}
	for id, theirs := range others {
		members = append(members, theirs.member(id))
	}
	var unwanted func(job string) bool
	m.update(func() {
		stopped, fresh, offline := maps.Clone(m.stopped), maps.Clone(m.fresh), m.offline
		unwanted = func(job string) bool { return offline || stopped[job] || fresh[job] }
	})
	placed := replicas.Place(members, unwanted)
	m.update(func() { r.others, r.placed, r.heardAt, r.hasDroppedOut = others, placed, time.Now(), false })
	m.settleChanged()
	text, err := wire.EncodeRecord(m.report())
	if err != nil {
		return err
	}
	return r.board.Post(ctx, string(text), r.lease)
}

// settleChanged does not wait. It leaves a job that has halted as it is.
func (m *Manager) settleChanged() {
	m.update(func() {
		for _, j := range m.jobs {
			if due := m.dueOf(j); due != j.due && m.session != nil {
				j.due = due
				m.session.runs.Go(func() { m.settle(j, false) })
			}
		}
	})
}

// catchUpSoon lets a caller see what was just changed through another replica.
func (m *Manager) catchUpSoon(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, countTimeout)
	defer cancel()
	return m.catchUpWithPeers(ctx)
}

// catchUpWithPeers reads the job documents and what is stopped, if others may have changed them.
func (m *Manager) catchUpWithPeers(ctx context.Context) error {
	if !m.hasPeers() {
		return nil
	}
	m.editing.Lock()
	defer m.editing.Unlock()
	m.reading.Lock()
	defer m.reading.Unlock()
	stored, err := m.replica.records.List(ctx, kindJob, kindStopped, kindNew, kindOffline)
	if err != nil {
		return err
	}
	m.takeMarks(stored)
	documents := map[string]bool{}
	for _, record := range stored {
		if record.Kind != kindJob {
			continue
		}
		documents[record.ID] = true
		if _, def, err := m.find(record.ID); err != nil || def.owner == byAPI && !bytes.Equal(def.document, record.Body) {
			m.takeDocument(m.storedDefinition(record))
		}
	}
	for _, j := range slices.DeleteFunc(m.all(), func(j *job) bool { return documents[m.snapshot(j).ID] }) {
		m.update(func() {
			if j.def.owner == byAPI && !j.removed && m.session != nil {
				j.removed = true
				m.session.runs.Go(func() { m.remove(j) })
			}
		})
	}
	return nil
}
