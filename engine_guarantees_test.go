package couchflow_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/dlq"
)

// TestGuarantees runs pipelines of random shape through random faults, delays,
// replays, stops and crashes, with one origin and with many. The seed fixes the shape and the stream of chances;
// which goroutine draws which is left to the runtime. COUCHFLOW_TEST_SEEDS sets
// how many seeds to try.
func TestGuarantees(t *testing.T) {
	seeds, err := strconv.Atoi(cmp.Or(os.Getenv("COUCHFLOW_TEST_SEEDS"), "150"))
	require.NoError(t, err)
	for seed := 0; seed < seeds && !t.Failed(); seed++ {
		synctest.Test(t, func(t *testing.T) { newWorld(t, uint64(seed)).play() })
		if seed%4 == 0 {
			synctest.Test(t, func(t *testing.T) { newWorld(t, uint64(seed)).splitIntoOrigins().play() })
		}
	}
}

// The violations, which the mutation test looks for.
const (
	lost       = "LOST"
	outOfOrder = "OUT OF ORDER"
	overBudget = "OVER BUDGET"
)

var errInjected = errors.New("injected")

// A world is the source, the sink and the stores around a pipeline, with a model
// of what each guarantee allows. A change's Rev is its place in the log.
type world struct {
	t     *testing.T
	seed  uint64
	log   *feedLog
	store *checkpoint.Memory
	queue *dlq.Memory

	limits                          couchflow.Limits
	budget                          int
	transforms, handles, sequential bool
	rereads                         bool
	origins                         int // 0 for a single database

	crashed atomic.Bool

	mu       sync.Mutex
	random   *rand.Rand
	faulty   bool
	poisoned map[int]couchflow.Stage
	table    map[string]couchflow.Change
	finished map[string]int // the highest change of each document to be wholly done
	offered  map[int]bool   // the changes that have reached the sink
	busy     map[string]bool
	run      runModel
}

// A runModel is what the world knows of the current run.
type runModel struct {
	name     string
	served   []couchflow.Change
	written  map[string]int
	finished map[string]int
}

func place(c couchflow.Change) int {
	n, _ := strconv.Atoi(c.Rev)
	return n
}

func filtered(id string) bool { return id == "d0" }

func newWorld(t *testing.T, seed uint64) *world {
	r := rand.New(rand.NewPCG(seed, 0))
	w := &world{
		t: t, seed: seed, random: r, log: newFeedLog(1 + r.IntN(12)), store: checkpoint.NewMemory(), queue: dlq.NewMemory(), faulty: true,
		limits: couchflow.Limits{
			MaxChanges: 1 + r.IntN(9), MaxBytes: 3000 + r.IntN(30_000), Concurrency: 1 + r.IntN(4),
			MaxWait: time.Duration(r.IntN(2)*r.IntN(500)) * time.Millisecond, EveryChange: r.IntN(3) == 0,
		},
		budget: 1 << (12 + r.IntN(8)), transforms: r.IntN(2) == 0, handles: r.IntN(2) == 0, sequential: r.IntN(10) == 0, rereads: r.IntN(2) == 0,
		poisoned: map[int]couchflow.Stage{}, table: map[string]couchflow.Change{},
		finished: map[string]int{}, offered: map[int]bool{}, busy: map[string]bool{},
	}
	w.log.beforeNext = w.beforeNext
	return w
}

func (w *world) play() {
	docs := 2 + w.intN(30)
	for range 2 + w.intN(4) {
		w.edit(docs, w.intN(80))
		w.runOnce(docs)
	}

	w.locked(func() { w.faulty = false })
	require.NoError(w.t, w.pipeline(couchflow.WithDLQOptions(couchflow.DLQOptions{NoReplayAtStart: true})).CatchUp(w.t.Context()), "seed %d", w.seed)
	w.checkEnd(true)

	w.locked(func() { clear(w.poisoned) })
	require.NoError(w.t, w.pipeline().CatchUp(w.t.Context()), "seed %d", w.seed)
	w.checkEnd(false)
	require.Zero(w.t, w.log.open, "seed %d: feeds left open", w.seed)
}

func (w *world) runOnce(docs int) {
	crash := w.intN(2) == 0
	drain := time.Hour
	if crash {
		drain = 0
	}
	p := w.pipeline(couchflow.WithDrainTimeout(drain))
	ctx, stop := context.WithCancel(w.t.Context())
	var running sync.WaitGroup
	running.Go(func() {
		if err := p.Run(ctx); err != nil && !crash {
			w.t.Errorf("seed %d: Run: %v", w.seed, err)
		}
	})
	for range w.intN(12) {
		<-time.After(time.Duration(w.intN(700)) * time.Millisecond)
		w.edit(docs, w.intN(8))
		if w.intN(4) == 0 {
			running.Go(func() { _, _ = p.Replay(ctx) })
		}
		if w.intN(6) == 0 {
			w.locked(func() { clear(w.poisoned) })
		}
	}
	w.crashed.Store(crash)
	stop()
	running.Wait()
	w.crashed.Store(false)
}

func (w *world) edit(docs, changes int) {
	stages := []couchflow.Stage{couchflow.StageSink, couchflow.StageSink, couchflow.StageTransform, couchflow.StageAttachments, couchflow.StageAfterWrite}
	for range changes {
		c := couchflow.Change{ID: "d" + strconv.Itoa(w.intN(docs)), Op: couchflow.Op(w.intN(12) / 10), Doc: []byte(`"` + strings.Repeat("x", w.intN(4000)) + `"`)}
		stage := stages[w.intN(len(stages))]
		if w.intN(10) == 0 {
			next := len(w.log.all()) + 1
			w.locked(func() { w.poisoned[next] = stage })
		}
		if w.origins > 0 {
			c.Origin = w.originOf(c.ID)
		}
		w.log.add(c)
	}
}

func (w *world) pipeline(opts ...couchflow.Option) *couchflow.Pipeline {
	w.locked(func() {
		w.run = runModel{name: w.run.name + "r", written: map[string]int{}, finished: map[string]int{}}
	})
	var source couchflow.Source = worldSource{w}
	if w.rereads {
		source = struct {
			worldSource
			couchflow.Rereader
		}{worldSource{w}, rereadable{w.log}}
	}
	var store couchflow.CheckpointStore = hookedStore{w.store, w.beforeSave}
	if w.origins > 0 {
		source, store = worldServer{w}, worldOriginStore{w.store, w}
	}
	opts = append(opts, couchflow.WithSource(source), couchflow.WithSink(w), couchflow.WithAfterWrite(w.afterWrite),
		couchflow.WithCheckpoints(store), couchflow.WithDLQ(worldQueue{hookedQueue{w.queue, w.storeFault}, w}),
		couchflow.WithLimits(w.limits), couchflow.WithMemoryBudget(w.budget), couchflow.WithConcurrency(1+w.intN(6)),
		couchflow.WithCheckpointInterval(time.Duration(w.intN(2)*w.intN(300))*time.Millisecond))
	for _, stage := range []couchflow.Stage{couchflow.StageCheckpoint, couchflow.StageDLQ} {
		opts = append(opts, couchflow.WithPolicy(stage, couchflow.Policy{MaxAttempts: 100}))
	}
	if w.transforms {
		opts = append(opts, couchflow.WithTransformers(couchflow.TransformerFunc(w.transform)))
	}
	if w.handles {
		opts = append(opts, couchflow.WithAttachments(handlerFunc(w.handle)))
	}
	if w.sequential {
		opts = append(opts, couchflow.WithSequential())
	}
	p, err := couchflow.New(job, opts...)
	require.NoError(w.t, err)
	return p
}

func (w *world) locked(f func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	f()
}

func (w *world) intN(n int) (i int) {
	w.locked(func() { i = w.random.IntN(n) })
	return i
}

func (w *world) chance(oneIn int) (hit bool) {
	w.locked(func() { hit = w.faulty && w.random.IntN(oneIn) == 0 })
	return hit
}

func (w *world) violation(kind, format string, args ...any) {
	w.t.Errorf("seed %d: %s: %s", w.seed, kind, fmt.Sprintf(format, args...))
}

// fault takes a random time, now and then a long one, and may fail.
func (w *world) fault(ctx context.Context) error {
	delay := time.Duration(w.intN(20)) * time.Millisecond
	if w.chance(25) {
		delay *= 200
	}
	if err := waitFor(ctx, time.After(delay)); err != nil || !w.chance(8) {
		return err
	}
	return couchflow.Transient(errInjected)
}

func (w *world) storeFault(ctx context.Context) error {
	err := w.fault(ctx)
	if w.crashed.Load() {
		return couchflow.Fatal(errInjected)
	}
	return err
}

// enter marks documents as being in a call, where none may be twice.
func (w *world) enter(changes ...couchflow.Change) (leave func()) {
	w.locked(func() {
		for _, c := range changes {
			if w.busy[c.ID] {
				w.violation(outOfOrder, "%s is in two calls at once", c.ID)
			}
		}
		for _, c := range changes {
			w.busy[c.ID] = true
		}
	})
	return func() {
		w.locked(func() {
			for _, c := range changes {
				delete(w.busy, c.ID)
			}
		})
	}
}

func (w *world) isPoisoned(stage couchflow.Stage, c couchflow.Change) (poisoned bool) {
	w.locked(func() { poisoned = w.poisoned[place(c)] == stage })
	return poisoned
}

func (w *world) step(ctx context.Context, stage couchflow.Stage, c couchflow.Change) error {
	defer w.enter(c)()
	if err := w.fault(ctx); err != nil || !w.isPoisoned(stage, c) {
		return err
	}
	w.locked(func() { w.offered[place(c)] = true })
	return couchflow.Reject(errInjected)
}

func (w *world) finish(c couchflow.Change) {
	w.locked(func() {
		w.finished[c.ID] = max(w.finished[c.ID], place(c))
		w.run.finished[c.ID] = max(w.run.finished[c.ID], place(c))
	})
}

func (w *world) transform(ctx context.Context, c couchflow.Change) (couchflow.Change, error) {
	if filtered(c.ID) {
		w.finish(c)
		return c, couchflow.ErrSkip
	}
	c.Doc = fmt.Appendf(nil, "[%s]", c.Doc)
	return c, w.step(ctx, couchflow.StageTransform, c)
}

func (w *world) handle(ctx context.Context, req couchflow.AttachmentRequest) (couchflow.Handled, error) {
	c := req.Change
	if w.origins > 0 && c.Seq != "" && w.chance(30) {
		return couchflow.Handled{}, couchflow.Fatal(errInjected) // It halts only the origin.
	}
	return couchflow.Handled{Change: c, WriteBack: func(ctx context.Context) error {
		defer w.enter(c)()
		w.locked(func() {
			if stored := w.table[c.ID]; place(stored) != place(c) && !w.limits.EveryChange {
				w.violation(outOfOrder, "write-back of %s@%s while the sink has @%s", c.ID, c.Rev, stored.Rev)
			}
		})
		return w.fault(ctx)
	}}, w.step(ctx, couchflow.StageAttachments, c)
}

func (w *world) afterWrite(ctx context.Context, c couchflow.Change) error {
	err := w.step(ctx, couchflow.StageAfterWrite, c)
	if err == nil {
		w.finish(c)
	}
	return err
}

func (w *world) Write(ctx context.Context, b couchflow.Batch) error {
	defer w.enter(b.Changes...)()
	w.checkBatch(b)
	if err := w.fault(ctx); err != nil {
		return err
	}
	var failed couchflow.BatchError
	for i, c := range b.Changes {
		poisoned := w.isPoisoned(couchflow.StageSink, c)
		reject := []func(error) error{couchflow.Reject, couchflow.Constraint}[place(c)%2]
		switch {
		case poisoned && place(c)%3 == 0:
			return reject(errInjected)
		case poisoned:
			failed.Add(i, reject(errInjected))
		case filtered(c.ID):
			w.finish(c)
			failed.Add(i, couchflow.ErrSkip)
		case w.chance(15):
			failed.Add(i, errInjected)
		}
	}
	w.locked(func() {
		for i, c := range b.Changes {
			if failed.Failed[i] == nil {
				w.table[c.ID] = c
			}
		}
	})
	if w.chance(12) {
		return errInjected // Stored, but the reply was lost.
	}
	return failed.Err()
}

// checkBatch holds a batch to its limits, and to guarantee 2.
func (w *world) checkBatch(b couchflow.Batch) {
	w.mu.Lock()
	defer w.mu.Unlock()
	inBatch, bytes := map[string]int{}, 0
	for _, c := range b.Changes {
		bytes += len(c.Doc)
		w.offered[place(c)] = true
		if earlier, twice := inBatch[c.ID]; twice && !w.limits.EveryChange {
			w.violation(outOfOrder, "%s is twice in a batch", c.ID)
		} else if c.Seq != w.run.name {
			continue // A replay, which may run ahead of the feed.
		} else if earlier > place(c) {
			w.violation(outOfOrder, "a batch has %s@%s after @%d", c.ID, c.Rev, earlier)
		}
		inBatch[c.ID] = place(c)
		// History is repeated from a change that failed, so there only the end tells.
		if w.run.written[c.ID] > place(c) && !w.limits.EveryChange {
			w.violation(outOfOrder, "%s@%s came after @%d", c.ID, c.Rev, w.run.written[c.ID])
		}
		w.run.written[c.ID] = place(c)
	}
	if n := len(b.Changes); n == 0 || n > w.limits.MaxChanges || n > 1 && (w.sequential || bytes > w.limits.MaxBytes) {
		w.violation(overBudget, "a batch of %d changes and %d bytes", n, bytes)
	}
}

// beforeSave holds a checkpoint to guarantee 1.
func (w *world) beforeSave(ctx context.Context, saved couchflow.Checkpoint) error {
	w.checkPosition(saved.Position, "db")
	return w.storeFault(ctx)
}

func (w *world) checkPosition(position, origin string) {
	upTo, _ := strconv.Atoi(position)
	passed := changesOf(origin, w.log.all()[:upTo])
	w.locked(func() {
		dead := w.deadLetters()
		for _, c := range passed {
			if max(w.finished[c.ID], dead[c.ID]) < place(c) {
				w.violation(lost, "the checkpoint %d passes %s@%s, which is neither done nor dead-lettered", upTo, c.ID, c.Rev)
			}
			if w.limits.EveryChange && !w.offered[place(c)] && !filtered(c.ID) {
				w.violation(lost, "the checkpoint %d passes %s@%s, which the history lacks", upTo, c.ID, c.Rev)
			}
		}
	})
}

func (w *world) deadLetters() map[string]int {
	deadLetters, err := w.queue.List(w.t.Context(), couchflow.DLQQuery{Job: job, OmitBodies: true})
	require.NoError(w.t, err)
	places := map[string]int{}
	for _, l := range deadLetters {
		places[l.Change.ID] = place(l.Change)
	}
	return places
}

// beforeNext holds the asking for a page to guarantee 5.
func (w *world) beforeNext(ctx context.Context) error {
	w.locked(func() {
		held, largest, seen := 0, 0, map[string]bool{}
		for _, c := range slices.Backward(w.run.served) {
			if w.run.finished[c.ID] < place(c) && (w.limits.EveryChange || !seen[c.ID]) { // A replaced body may be let go.
				held += len(c.Doc)
				largest = max(largest, len(c.Doc))
			}
			seen[c.ID] = true
		}
		// Reading stops at three quarters of the budget, beside which one change may be held.
		if held-largest > w.budget*3/4 {
			w.violation(overBudget, "reading on with %d bytes unfinished and a budget of %d", held, w.budget)
		}
	})
	return w.fault(ctx)
}

// checkEnd wants every document at its latest state, or else dead-lettered there.
func (w *world) checkEnd(mayBeDead bool) {
	latest, dead := map[string]int{}, w.deadLetters()
	for _, c := range w.log.all() {
		latest[c.ID] = place(c)
	}
	for id, want := range latest {
		switch at, isDead := dead[id]; {
		case isDead && (!mayBeDead || at != want):
			w.violation(outOfOrder, "%s ends at @%d, and has a dead letter for @%d", id, want, at)
		case !isDead && !filtered(id) && place(w.table[id]) != want:
			w.violation(outOfOrder, "%s ends at @%s, not @%d", id, w.table[id].Rev, want)
		}
	}
}

// worldSource stamps each change with the run that read it.
type worldSource struct{ w *world }

func (s worldSource) Open(ctx context.Context, req couchflow.OpenRequest) (couchflow.Feed, error) {
	feed, err := s.w.log.Open(ctx, req)
	return worldFeed{feed, s.w}, err
}

type worldFeed struct {
	couchflow.Feed
	w *world
}

func (f worldFeed) Next(ctx context.Context) (couchflow.Page, error) {
	page, err := f.Feed.Next(ctx)
	f.w.locked(func() {
		for i := range page.Changes {
			page.Changes[i].Seq = f.w.run.name
		}
		f.w.run.served = append(f.w.run.served, page.Changes...)
	})
	return page, err
}

// worldQueue tells the model of the changes that end as dead letters.
type worldQueue struct {
	hookedQueue
	w *world
}

func (q worldQueue) Put(ctx context.Context, deadLetters []couchflow.DeadLetter) error {
	err := q.hookedQueue.Put(ctx, deadLetters)
	q.w.locked(func() {
		for _, l := range deadLetters {
			if err == nil {
				c := l.Change
				q.w.run.finished[c.ID] = max(q.w.run.finished[c.ID], place(c))
			}
		}
	})
	return err
}
