package couchflow

import (
	"crypto/sha256"
	"encoding/binary"
	"strconv"

	"github.com/couchflow/couchflow/internal/errs"
)

// maxParts bounds the leases that one run takes when the number of parts changes.
const maxParts = 256

// WithPart makes the pipeline one of count parts of a job with a [MultiSource]. It reads only the
// origins that [PartOf] gives to index, which counts from 0. Each part from 0 to count-1 must run
// somewhere, with the same job id, stores and sink, and with [WithLease]. The most parts are 256.
//
// The parts share the positions of the origins, so count can change without anything being read again.
// A pipeline that finds another count in the checkpoint is a standby until no part of that count runs.
// The [Leaser] must grant the epoch that is asked for, if that is above all earlier ones.
//
// Status, Verify, Backfill and Replay cover the part's own origins. [Pipeline.Reset] resets all the parts.
func WithPart(index, count int) Option {
	return func(c *config) {
		c.require(count >= 1 && count <= maxParts, "WithPart", "the number of parts must be from 1 to %d, not %d", maxParts, count)
		c.require(index >= 0 && index < max(count, 1), "WithPart", "the index must be from 0 to %d, not %d", max(count, 1)-1, index)
		c.part = part{index: index, count: count}
	}
}

// PartOf returns the index of the part that reads origin, when a job has count parts. It is the first
// eight bytes of the origin's SHA-256, as a big-endian number, modulo count. No release will change that.
func PartOf(origin string, count int) int {
	if count <= 1 {
		return 0
	}
	sum := sha256.Sum256([]byte(origin))
	return int(binary.BigEndian.Uint64(sum[:]) % uint64(count))
}

// PartName returns the name of the lease and of the checkpoint of one part of a job. That is
// the job's id for part 0, and JOB@INDEX for any other.
func PartName(job string, index int) string {
	if index == 0 {
		return job
	}
	return job + "@" + strconv.Itoa(index)
}

func (c *config) validatePart() {
	if c.part.total() == 1 {
		return
	}
	c.require(c.source == nil || c.multi != nil, "WithPart", "only a job of many databases can have parts")
	c.require(c.leaser != nil || c.env.DryRun, "WithPart",
		"parts need %s, and so PostgreSQL, to keep two of them from writing the same database; otherwise use one part", errs.Field("WithLease"))
}

// A part is a pipeline's share of a job's origins. The zero value is all of them.
type part struct{ index, count int }

func (p part) total() int { return max(p.count, 1) }

func (p part) has(origin string) bool { return PartOf(origin, p.count) == p.index }
