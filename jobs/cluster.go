package jobs

import (
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"maps"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/couchflow/couchflow/internal/encoding/wire"
	"github.com/couchflow/couchflow/internal/engine/flow"
	"github.com/couchflow/couchflow/jobs/internal/store"
)

const (
	// minSyncGap keeps a burst of local changes from becoming a burst of reports.
	minSyncGap = 50 * time.Millisecond
	// quickSyncInterval is for the times when a person may be waiting.
	quickSyncInterval = 200 * time.Millisecond
)

// A cluster is this process's membership among the processes that share a state. It reads the
// desired state and the peers' reports, and publishes this process's report.
type cluster struct {
	id       string
	lease    time.Duration
	store    *store.Store
	registry *registry
	log      *slog.Logger
	unlock   func()
	guest    *guest // nil unless this process only attends
	// isReplica is true if jobs are placed on this process.
	isReplica bool

	peers    atomic.Pointer[reports]
	syncedAt atomic.Pointer[time.Time]
	// reportChanged brings the next sync forward.
	reportChanged flow.Signal
	// published is used by one goroutine at a time: the reconciler's, and then the sync loop.
	published publication

	// refreshing keeps an older reading from replacing a newer one. It guards isCurrent.
	refreshing *semaphore.Weighted
	isCurrent  bool // the last refresh succeeded
}

// A publication is the last report that this process has stored.
type publication struct {
	at     time.Time
	report report
}

func newCluster(state *store.Store, registry *registry, log *slog.Logger, lease time.Duration) *cluster {
	host, _ := os.Hostname() // The host is only for people to read.
	id := strings.TrimPrefix(host+"-", "-") + strings.ToLower(rand.Text()[:6])
	return &cluster{
		id: id, lease: lease, store: state, registry: registry, log: log,
		reportChanged: flow.NewSignal(), refreshing: semaphore.NewWeighted(1),
	}
}

// join migrates and reads the state. If it succeeds, the caller must call leave.
func (c *cluster) join(ctx context.Context, isReplica bool) error {
	c.isReplica = isReplica
	if err := c.store.Open(ctx); err != nil {
		return err
	}
	// The jobs can run without these writes, which a full disk would refuse.
	if err := c.store.RemoveDeadProcesses(ctx, c.id); err != nil {
		c.log.WarnContext(ctx, "the reports of dead processes could not be removed", "error", err)
	}
	if err := c.refresh(ctx); err != nil {
		return err
	}
	if names, _ := c.store.Undecryptable(ctx); len(names) > 0 { // The sync loop logs a state that cannot be read.
		c.log.ErrorContext(ctx, "some stored jobs, inputs or outputs cannot be used here", "records", names, "error", store.ErrCannotDecrypt)
	}
	isAlone := len(c.peerReports().withoutGuests()) == 0
	if isAlone || isReplica { // Any other process may have a key that its peers lack.
		c.encryptSecrets(ctx)
	}
	if isAlone {
		c.startNewJobs(ctx)
	}

	unlock, err := c.store.LockProcess(c.id)
	if err != nil {
		return err
	}
	c.unlock = unlock
	c.syncedAt.Store(new(time.Now()))
	if isReplica {
		c.log.InfoContext(ctx, "sharing the jobs with the other replicas", "replica", c.id, "lease", c.lease)
	}
	return nil
}

func (c *cluster) encryptSecrets(ctx context.Context) {
	count, err := c.store.EncryptSecrets(ctx)
	switch {
	case errors.Is(err, store.ErrNoKey):
		c.log.WarnContext(ctx, "the state holds secrets in the clear; set "+store.KeyVariable+" to encrypt them")
	case err != nil:
		c.log.ErrorContext(ctx, "the stored secrets could not all be encrypted", "error", err)
	case count > 0:
		c.log.InfoContext(ctx, "encrypted stored secrets with the first key", "records", count)
		c.tryRefresh(ctx)
	}
	if err := c.store.DropOldSecrets(ctx); err != nil {
		c.log.ErrorContext(ctx, "the state file may still hold old copies of secrets; the next start tries again to remove them", "error", err)
	}
}

// startNewJobs starts the job documents that have never been started. Only the first process
// on a state does that, so that a replica which joins does not start someone's draft.
func (c *cluster) startNewJobs(ctx context.Context) {
	for _, job := range c.registry.current().desired.Jobs {
		if job.Mode != store.ModeNew {
			continue
		}
		if _, err := c.change(ctx, func(ctx context.Context, tx *store.Tx) error { return tx.StartNewJobs(ctx) }); err != nil {
			c.log.ErrorContext(ctx, "the new jobs could not be started", "error", err)
		}
		return
	}
}

// leave withdraws this process's report, so that its peers need not wait for that to expire.
func (c *cluster) leave(ctx context.Context) {
	c.registry.setPeers(nil, false)
	if c.isSilent() {
		return
	}
	defer c.unlock()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), readTimeout)
	defer cancel()
	if err := c.store.Unpublish(ctx, c.id); err != nil {
		c.log.WarnContext(ctx, "could not tell the other processes that this one leaves", "error", err)
	}
}

// change changes the desired state in one transaction, even if ctx ends, and returns the new generation.
func (c *cluster) change(ctx context.Context, change func(context.Context, *store.Tx) error) (int64, error) {
	ctx, cancel := withoutCaller(ctx)
	defer cancel()
	if c.isGuest() {
		if err := c.announce(ctx); err != nil {
			return 0, err
		}
	}
	generation, err := c.store.Update(ctx, func(tx *store.Tx) error { return change(ctx, tx) })
	if err != nil {
		return 0, err
	}
	c.tryRefresh(ctx)
	return generation, nil
}

// tryRefresh shows a caller what was just changed. After a failure, the next sync does.
func (c *cluster) tryRefresh(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	_ = c.refresh(ctx)
}

// refresh reads the peers' reports, and the desired state if its generation has changed.
func (c *cluster) refresh(ctx context.Context) error {
	if err := c.refreshing.Acquire(ctx, 1); err != nil {
		return err
	}
	defer c.refreshing.Release(1)
	// After a failure, the database may be a standby that reuses a generation.
	wasCurrent := c.isCurrent
	c.isCurrent = false
	if c.isGuest() && !c.store.IsMigrated() {
		return c.refreshUnmigrated(ctx)
	}

	generation, err := c.store.Generation(ctx)
	if err != nil {
		return err
	}
	if err := c.readPeers(ctx); err != nil {
		return err
	}
	if !wasCurrent || generation != c.registry.current().desired.Generation {
		desired, err := c.store.Desired(ctx)
		if err != nil {
			return err
		}
		c.registry.setDesired(desired)
	}
	c.isCurrent = true
	return nil
}

func (c *cluster) readPeers(ctx context.Context) error {
	texts, err := c.store.Reports(ctx, c.id)
	if err != nil {
		return err
	}
	known := c.peerReports()
	peers := reports{}
	for id, text := range texts {
		if known[id].text == text {
			peers[id] = known[id]
			continue
		}
		// A report of a later version is left out. The leases keep the two processes apart all the same.
		peer := report{text: text}
		if wire.DecodeRecord([]byte(text), reportVersion, &peer) == nil {
			peer.spans = spansOf(peer.Jobs)
			peers[id] = peer
		}
	}
	c.peers.Store(&peers)
	if !maps.EqualFunc(known, peers, func(a, b report) bool { return a.text == b.text }) {
		c.registry.setPeers(peers, c.isReplica)
		c.registry.changed.Raise()
	}
	return nil
}

// peerReports returns the latest reports of the other live processes.
func (c *cluster) peerReports() reports {
	if peers := c.peers.Load(); peers != nil {
		return *peers
	}
	return nil
}

// isCutOff reports whether this replica's report has expired, so that its peers have taken its jobs.
func (c *cluster) isCutOff() bool {
	return !c.store.IsSQLite() && time.Since(*c.syncedAt.Load()) > c.lease
}

// syncLoop refreshes, and publishes the report that makeReport returns, until ctx ends.
// An idle process makes at most three queries each time, however many jobs it has.
func (c *cluster) syncLoop(ctx context.Context, makeReport func() report) {
	var lastErr error
	for {
		c.awaitNextSync(ctx)
		err := c.sync(ctx, makeReport)
		switch {
		case ctx.Err() != nil:
			return
		case err != nil && lastErr == nil:
			c.log.ErrorContext(ctx, "cannot read or write the state; trying again", "error", err)
		case err == nil && lastErr != nil:
			c.log.InfoContext(ctx, "reached the state again")
		}
		lastErr = err
	}
}

// awaitNextSync returns when the next sync is due. That is early if there is a change to tell of,
// and just after a job's start, when its figures change fastest.
func (c *cluster) awaitNextSync(ctx context.Context) {
	interval := min(c.lease/8, time.Second)
	if c.isGuest() || c.published.report.hasJustStartedJob() {
		interval = min(interval, quickSyncInterval)
	}
	flow.Sleep(ctx, minSyncGap, nil)
	flow.Sleep(ctx, interval-minSyncGap, c.reportChanged)
}

func (c *cluster) sync(ctx context.Context, makeReport func() report) error {
	defer c.registry.changed.Raise() // A failure matters to the reconciler too.
	began := time.Now()
	ctx, cancel := context.WithTimeout(ctx, c.lease/2)
	defer cancel()
	if err := c.refresh(ctx); err != nil {
		return err
	}
	own := makeReport()
	if c.mustPublish(own) {
		if err := c.publish(ctx, own); err != nil {
			return err
		}
		c.published = publication{at: time.Now(), report: own}
	}
	c.syncedAt.Store(&began)
	return nil
}

// mustPublish reports whether this process's report is due. A process that is alone publishes often
// enough to stay live, and whenever it has news, since a guest may read the report at any moment.
func (c *cluster) mustPublish(own report) bool {
	switch {
	case c.isSilent():
		return false
	case !c.isGuest() && len(c.peerReports().withoutGuests()) > 0:
		return true
	}
	return time.Since(c.published.at) > c.lease/4 || own.hasNewsSince(c.published.report)
}

func (c *cluster) publish(ctx context.Context, own report) error {
	text, err := wire.EncodeRecord(own)
	if err != nil {
		return err
	}
	return c.store.Publish(ctx, c.id, string(text), c.lease)
}
