package flow

import (
	"context"
	"fmt"
	"hash/maphash"
	"sync/atomic"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// TombstoneBody returns a body that has only _id, _rev, and _removed or else _deleted.
func TombstoneBody(id, rev string, isRemoval bool) []byte {
	flag := "_deleted"
	if isRemoval {
		flag = "_removed"
	}
	return fmt.Appendf(nil, `{"_id":%s,"_rev":%s,"%s":true}`, rawjson.Quote(id), rawjson.Quote(rev), flag)
}

// A SharingCheck reports whether the destination is shared at this moment. The pipeline calls it,
// perhaps concurrently, before each removal of an unmatched document. It must not block.
type SharingCheck func() bool

type checkKey struct{}

// WithSharingCheck returns a context for a run that keeps unmatched documents while check returns true.
func WithSharingCheck(ctx context.Context, check SharingCheck) context.Context {
	return context.WithValue(ctx, checkKey{}, check)
}

// SharingCheckFrom returns the context's check, or nil.
func SharingCheckFrom(ctx context.Context) SharingCheck {
	check, _ := ctx.Value(checkKey{}).(SharingCheck)
	return check
}

// An IDSet is a Bloom filter of documents. It is safe for concurrent use.
type IDSet struct {
	seed  maphash.Seed
	words []atomic.Uint64
}

// NewIDSet returns an empty set of about the given size. With two bytes for each document,
// about one answer in seventy is a false positive.
func NewIDSet(bytes int) *IDSet {
	return &IDSet{seed: maphash.MakeSeed(), words: make([]atomic.Uint64, max(bytes/8, 1))}
}

// Add adds a document.
func (s *IDSet) Add(origin, id string) {
	word, mask := s.bitsOf(origin, id)
	word.Or(mask)
}

// MayContain returns true for every document that was added, and for a few others.
func (s *IDSet) MayContain(origin, id string) bool {
	word, mask := s.bitsOf(origin, id)
	return word.Load()&mask == mask
}

// bitsOf returns the two bits that stand for a document, which are in one word.
func (s *IDSet) bitsOf(origin, id string) (word *atomic.Uint64, mask uint64) {
	hash := maphash.Comparable(s.seed, [2]string{origin, id})
	mask = 1<<(hash&63) | 1<<(hash>>6&63)
	return &s.words[(hash>>12)%uint64(len(s.words))], mask
}
