package jobs

import (
	"cmp"
	"slices"
	"strconv"
	"time"

	"github.com/couchflow/couchflow"
)

// These keep five minutes.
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

// A history is a job's recent samples, oldest first.
type history struct {
	samples  []sample
	last     couchflow.Status
	lastAt   time.Time
	replicas []string
}

// add notes a job's totals, which another replica may have reported a while before now.
func (h *history) add(now time.Time, s snapshot) {
	before, totals := h.last, s.Pipeline
	if totals.Counts.Read < before.Counts.Read || totals.Counts.Written < before.Counts.Written { // It was started anew.
		before = couchflow.Status{}
	}
	if !slices.Equal(s.Replicas, h.replicas) {
		before = totals // Those of other replicas cannot be compared.
	}
	seconds := s.at.Sub(h.lastAt).Seconds()
	if seconds < 0.2 || seconds > 60 {
		seconds = sampleInterval.Seconds()
	}
	rate := func(count func(couchflow.Counts) int64) float32 {
		return float32(float64(max(count(totals.Counts)-count(before.Counts), 0)) / seconds)
	}
	latency := func(stage couchflow.Stage) float32 {
		now, then := totals.Stages[stage], before.Stages[stage]
		if now.Calls <= then.Calls || now.Time < then.Time {
			return 0
		}
		return float32((now.Time - then.Time).Seconds() * 1000 / float64(now.Calls-then.Calls))
	}
	if len(h.samples) == keptSamples {
		h.samples = slices.Delete(h.samples, 0, 1)
	}
	h.samples = append(h.samples, sample{
		At:           now.UnixMilli(),
		Read:         rate(func(c couchflow.Counts) int64 { return c.Read }),
		Written:      rate(func(c couchflow.Counts) int64 { return c.Written }),
		Done:         rate(func(c couchflow.Counts) int64 { return c.Written + c.Skipped + c.Superseded + c.DeadLettered }),
		DeadLettered: rate(func(c couchflow.Counts) int64 { return c.DeadLettered }),
		SourceMS:     latency(couchflow.StageSource), AttachmentsMS: latency(couchflow.StageAttachments), SinkMS: latency(couchflow.StageSink),
	})
	h.last, h.lastAt, h.replicas = totals, s.at, s.Replicas
}

func (m *Manager) takeSamples() {
	jobs := m.all()
	totals := make([]snapshot, len(jobs))
	for i, j := range jobs {
		totals[i] = m.overview(j)
	}
	m.update(func() { // All at once, so that a caller who asks for what follows misses none.
		now := time.Now()
		for i, j := range jobs {
			j.history.add(now, totals[i])
		}
	})
}

func (m *Manager) showHistory(c *call) (any, error) {
	after, err := strconv.ParseInt(cmp.Or(c.URL.Query().Get("after"), "0"), 10, 64)
	if err != nil {
		return nil, invalid("after must be a time in milliseconds")
	}
	byJob := map[string][]sample{}
	m.update(func() {
		for id, j := range m.jobs {
			if i := slices.IndexFunc(j.history.samples, func(s sample) bool { return s.At > after }); i >= 0 {
				byJob[id] = slices.Clone(j.history.samples[i:])
			}
		}
	})
	return object{"now": time.Now().UnixMilli(), "jobs": byJob}, nil
}
