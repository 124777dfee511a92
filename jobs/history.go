package jobs

import (
	"cmp"
	"slices"
	"sync"
	"time"

	"github.com/couchflow/couchflow"
)

// These keep five minutes of history.
const (
	sampleInterval = 2 * time.Second
	keptSamples    = 150
)

// A sample is what a job did in one interval. It is small, since each job keeps many.
type sample struct {
	At            int64   `json:"at"`
	Read          float32 `json:"read"`
	Written       float32 `json:"written"`
	Done          float32 `json:"done"`
	DeadLettered  float32 `json:"dead_lettered"`
	SourceMS      float32 `json:"source_ms,omitempty"`
	AttachmentsMS float32 `json:"attachments_ms,omitempty"`
	SinkMS        float32 `json:"sink_ms,omitempty"`
}

// A history keeps the recent samples of every job.
type history struct {
	mu   sync.Mutex
	jobs map[string]*jobHistory
}

type jobHistory struct {
	samples []sample // oldest first
	last    snapshot
}

// record adds a sample for each snapshot, and forgets the other jobs. All the samples
// get the same time, so that a caller who asks for what follows that time misses none.
func (h *history) record(snapshots []snapshot) {
	h.mu.Lock()
	defer h.mu.Unlock()
	now := time.Now()
	jobs := map[string]*jobHistory{}
	for _, s := range snapshots {
		job := cmp.Or(h.jobs[s.ID], &jobHistory{})
		if len(job.samples) == keptSamples {
			job.samples = slices.Delete(job.samples, 0, 1)
		}
		job.samples = append(job.samples, sampleBetween(job.last, s, now))
		job.last = s
		jobs[s.ID] = job
	}
	h.jobs = jobs
}

// after returns each job's samples from after a time in milliseconds.
func (h *history) after(milliseconds int64) map[string][]sample {
	h.mu.Lock()
	defer h.mu.Unlock()
	byJob := map[string][]sample{}
	for id, job := range h.jobs {
		if first := slices.IndexFunc(job.samples, func(s sample) bool { return s.At > milliseconds }); first >= 0 {
			byJob[id] = slices.Clone(job.samples[first:])
		}
	}
	return byJob
}

// sampleBetween returns the rates between two snapshots, which a peer may have reported a while before now.
func sampleBetween(earlier, later snapshot, now time.Time) sample {
	before, after := earlier.Pipeline, later.Pipeline
	wasRestarted := after.Counts.Read < before.Counts.Read || after.Counts.Written < before.Counts.Written
	if wasRestarted {
		before = couchflow.Status{}
	}
	// The totals of different replicas cannot be compared, nor those of parts of which only some have started again.
	if !slices.Equal(earlier.Replicas, later.Replicas) || later.def.parts > 1 && (wasRestarted || !earlier.hasLoadedCheckpoint()) {
		before = after
	}
	seconds := later.at.Sub(earlier.at).Seconds()
	if seconds < 0.2 || seconds > 60 {
		seconds = sampleInterval.Seconds()
	}
	rate := func(count func(couchflow.Counts) int64) float32 {
		return float32(float64(max(count(after.Counts)-count(before.Counts), 0)) / seconds)
	}
	latency := func(stage couchflow.Stage) float32 {
		calls := after.Stages[stage].Calls - before.Stages[stage].Calls
		elapsed := after.Stages[stage].Time - before.Stages[stage].Time
		if calls <= 0 || elapsed < 0 {
			return 0
		}
		return float32(elapsed.Seconds() * 1000 / float64(calls))
	}
	return sample{
		At:            now.UnixMilli(),
		Read:          rate(func(c couchflow.Counts) int64 { return c.Read }),
		Written:       rate(func(c couchflow.Counts) int64 { return c.Written }),
		Done:          rate(func(c couchflow.Counts) int64 { return c.Written + c.Skipped + c.Superseded + c.DeadLettered }),
		DeadLettered:  rate(func(c couchflow.Counts) int64 { return c.DeadLettered }),
		SourceMS:      latency(couchflow.StageSource),
		AttachmentsMS: latency(couchflow.StageAttachments),
		SinkMS:        latency(couchflow.StageSink),
	}
}

func (r *reconciler) sampleHistory() {
	var snapshots []snapshot
	for _, job := range r.registry.current().sorted() {
		snapshots = append(snapshots, r.overview(job))
	}
	r.history.record(snapshots)
}
