package blobkit

import (
	"fmt"
	"iter"

	"github.com/couchflow/couchflow/blob"
)

// Listing turns a walk over keys into a listing, and names the store and the prefix in its
// error. The walk must return once found has returned false.
func Listing(store, prefix string, walk func(found func(key string) bool) error) iter.Seq2[blob.Entry, error] {
	return func(yield func(blob.Entry, error) bool) {
		wantsMore := true
		err := walk(func(key string) bool {
			wantsMore = wantsMore && yield(blob.Entry{Key: key}, nil)
			return wantsMore
		})
		if err != nil && wantsMore {
			yield(blob.Entry{}, fmt.Errorf("%s: list %.200q: %w", store, prefix, err))
		}
	}
}
