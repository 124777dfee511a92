package blobtest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/engine/optional"
)

// lister skips the case for a store that cannot list.
func (s *subject) lister() blob.Lister {
	lister, ok := optional.As[blob.Lister](s.Store)
	if !ok {
		s.t.Skip("the store cannot list")
	}
	return lister
}

// requireListing requires a listing to have exactly the stored keys that start with prefix.
func (s *subject) requireListing(prefix string, stored []string) {
	s.t.Helper()
	var got []string
	for entry, err := range s.lister().List(s.ctx, prefix) {
		s.must("List", err)
		got = append(got, entry.Key)
	}
	want := slices.DeleteFunc(slices.Clone(stored), func(key string) bool { return !strings.HasPrefix(key, prefix) })
	slices.Sort(got)
	slices.Sort(want)
	if !slices.Equal(got, want) {
		s.t.Errorf("the listing of %q is %q, and should be %q", prefix, got, want)
	}
}

func listsByPrefix(s *subject) {
	s.requireListing("", nil)
	keys := []string{"a/b/c", "a/b/d", "a/b-1", "a/bc", "a-1/b", "ab", "b/a"}
	for _, key := range keys {
		s.must("Put", s.Store.Put(s.ctx, blob.Object{Key: key, Metadata: map[string]string{"name": "value"}}))
	}
	for _, prefix := range []string{"", "a", "a/", "a/b", "a/b/", "a/b/c", "ab/", "c", "c/d/"} {
		s.requireListing(prefix, keys)
	}
	s.must("Delete", s.Store.Delete(s.ctx, keys[0]))
	s.requireListing("a", keys[1:])
}

func listsOddKeys(s *subject) {
	s.requireListing("", nil)
	long := strings.Repeat("É", 100)
	keys := append(oddKeys(), long+"/"+long, long+"x", "a^b/c")
	for _, key := range keys {
		s.put(key, nil)
	}
	for _, prefix := range append([]string{"", long, long + "/"}, keys...) {
		s.requireListing(prefix, keys)
	}
}

func leavesListing(s *subject) {
	lister := s.lister()
	for _, key := range []string{"a/1", "a/2", "b/1"} {
		s.put(key, nil)
	}
	for _, err := range lister.List(s.ctx, "") {
		s.must("List", err)
		break // The loop panics if the store yields again.
	}
	ctx, cancel := context.WithCancel(s.ctx)
	cancel()
	var last error
	for _, err := range lister.List(ctx, "") {
		last = err
	}
	if !errors.Is(last, context.Canceled) {
		s.t.Errorf("a cancelled listing ended with %v", last)
	}
}

// listsMetadata replaces objects, so that an entry that describes an earlier version would show.
func listsMetadata(s *subject) {
	lister, ok := optional.As[blob.MetadataLister](s.Store)
	if !ok {
		s.t.Skip("the store cannot list metadata")
	}
	list := func() map[string]blob.Entry {
		entries := map[string]blob.Entry{}
		for entry, err := range lister.ListWithMetadata(s.ctx, "in/") {
			s.must("ListWithMetadata", err)
			entries[entry.Key] = entry
		}
		return entries
	}
	s.put("out", nil)
	keys := []string{"in/a", "in/a b+é%20&", "in/b/c"}
	var earlier map[string]blob.Entry
	for _, version := range []string{"1", "2"} {
		for _, key := range keys {
			metadata := map[string]string{"name": fmt.Sprintf("<%x>&v=%s", key, version), "only" + version: "x"}
			s.must("Put", s.Store.Put(s.ctx, blob.Object{Key: key, Body: strings.NewReader(key + version), Metadata: metadata}))
		}
		entries := list()
		if got := slices.Sorted(maps.Keys(entries)); !slices.Equal(got, keys) {
			s.t.Fatalf("the listing is %q, and should be %q", got, keys)
		}
		for key, entry := range entries {
			s.requireCurrent(entry, earlier[key])
		}
		earlier = entries
	}
}

// requireCurrent requires an entry to describe its object as it is now, which is not as it was earlier.
func (s *subject) requireCurrent(entry, earlier blob.Entry) {
	s.t.Helper()
	info, err := s.Store.Stat(s.ctx, entry.Key)
	s.must("Stat", err)
	if entry.Size != info.Size {
		s.t.Errorf("the listing gives %q a size of %d, which should be %d", entry.Key, entry.Size, info.Size)
	}
	if len(entry.Metadata) > 0 && !maps.Equal(entry.Metadata, info.Metadata) {
		s.t.Errorf("the listing gives %q the metadata %q, which should be %q", entry.Key, entry.Metadata, info.Metadata)
	}
	if len(entry.MD5) > 0 && bytes.Equal(entry.MD5, earlier.MD5) {
		s.t.Errorf("the listing gives %q the MD5 of the content that was replaced", entry.Key)
	}
}
