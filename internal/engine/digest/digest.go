// Package digest finds the documents that may differ between a source and its sinks, in memory
// that does not grow beyond a few MiB, whatever their number.
//
// Each document falls into a bucket by the hash of its key. For each side, a bucket has the sum
// of the hashes of its keys, and that of its revisions. Sums do not depend on the order of a
// listing. Only the documents of a bucket whose sums differ need a closer look.
package digest

import (
	"hash/maphash"
	"slices"
)

// bucketBits gives 131,072 buckets, which take 3 MiB for each side.
const bucketBits = 17

// A Key identifies a document.
type Key struct{ Origin, ID string }

type bucket struct {
	keys, revs uint64
	hasRev     bool // some document has a revision
}

// maxSparseBuckets is how many buckets a side keeps in a map, so that a small comparison is cheap.
const maxSparseBuckets = 4096

// A side has the buckets of one listing. Its zero value is empty.
type side struct {
	sparse map[int]bucket
	dense  *[1 << bucketBits]bucket // replaces sparse once that is full
}

func (s *side) get(index int) bucket {
	if s.dense != nil {
		return s.dense[index]
	}
	return s.sparse[index]
}

func (s *side) set(index int, b bucket) {
	if len(s.sparse) == maxSparseBuckets {
		s.dense = new([1 << bucketBits]bucket)
		for i, old := range s.sparse {
			s.dense[i] = old
		}
		s.sparse = nil
	}
	switch {
	case s.dense != nil:
		s.dense[index] = b
	case s.sparse == nil:
		s.sparse = map[int]bucket{index: b}
	default:
		s.sparse[index] = b
	}
}

// anyBucket reports whether match is true for one of the side's buckets. It may leave out those that are empty.
func (s *side) anyBucket(match func(index int) bool) bool {
	for index := range s.sparse {
		if match(index) {
			return true
		}
	}
	for index := 0; s.dense != nil && index < len(s.dense); index++ {
		if match(index) {
			return true
		}
	}
	return false
}

// A Comparison holds the sums of one source and of its sinks. Different sides may be filled
// concurrently. Nothing else is safe for concurrent use.
type Comparison struct {
	seed   maphash.Seed
	source *side
	sinks  []*side
	absent *side // the keys that were given to NoteAbsent
}

// New returns an empty comparison with the given number of sinks.
func New(sinks int) *Comparison {
	c := &Comparison{seed: maphash.MakeSeed(), source: new(side), absent: new(side)}
	for range sinks {
		c.sinks = append(c.sinks, new(side))
	}
	return c
}

// Hash returns the hash of a key, which differs between comparisons.
func (c *Comparison) Hash(key Key) uint64 { return maphash.Comparable(c.seed, key) }

func (c *Comparison) locate(key Key) (index int, hash uint64) {
	hash = c.Hash(key)
	return int(hash >> (64 - bucketBits)), hash
}

func (c *Comparison) add(s *side, key Key, rev string) {
	type revision struct {
		key uint64
		rev string
	}
	index, hash := c.locate(key)
	b := s.get(index)
	b.keys += hash
	b.revs += maphash.Comparable(c.seed, revision{hash, rev})
	b.hasRev = b.hasRev || rev != ""
	s.set(index, b)
}

// AddToSource adds a document of the source.
func (c *Comparison) AddToSource(key Key, rev string) { c.add(c.source, key, rev) }

// AddToSink adds a document of a sink. An empty revision matches any other.
func (c *Comparison) AddToSink(sink int, key Key, rev string) { c.add(c.sinks[sink], key, rev) }

// ClearSink forgets the documents of a sink.
func (c *Comparison) ClearSink(sink int) { *c.sinks[sink] = side{} }

func (c *Comparison) bucketDiffers(index int) bool {
	source := c.source.get(index)
	return slices.ContainsFunc(c.sinks, func(sink *side) bool {
		b := sink.get(index)
		return b.keys != source.keys || b.hasRev && b.revs != source.revs
	})
}

// MayDiffer reports whether some sink may lack a document of the source, or have another revision.
func (c *Comparison) MayDiffer(key Key) bool {
	index, _ := c.locate(key)
	return c.bucketDiffers(index)
}

// AnyMayDiffer reports whether MayDiffer is true for any key.
func (c *Comparison) AnyMayDiffer() bool {
	differs := func(s *side) bool { return s.anyBucket(c.bucketDiffers) }
	return differs(c.source) || slices.ContainsFunc(c.sinks, differs)
}

// NoteAbsent notes a document of the source that the sinks probably lack. That can clear the
// rest of its bucket of being extra. A wrong call hides nothing.
func (c *Comparison) NoteAbsent(key Key) { c.add(c.absent, key, "") }

func (c *Comparison) bucketHasExtra(sink, index int) bool {
	stored, listed := c.sinks[sink].get(index).keys, c.source.get(index).keys
	return stored != 0 && stored != listed && stored != listed-c.absent.get(index).keys
}

// MayBeExtra reports whether the source may lack a document of the sink.
func (c *Comparison) MayBeExtra(sink int, key Key) bool {
	index, _ := c.locate(key)
	return c.bucketHasExtra(sink, index)
}

// AnyMayBeExtra reports whether MayBeExtra is true for any key.
func (c *Comparison) AnyMayBeExtra(sink int) bool {
	return c.sinks[sink].anyBucket(func(index int) bool { return c.bucketHasExtra(sink, index) })
}
