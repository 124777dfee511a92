// Package blobtest is the conformance suite for stores. Every store of couchflow
// passes it, and yours can too:
//
//	func TestConformance(t *testing.T) {
//		blobtest.Run(t, func(t *testing.T) blobtest.Target {
//			store := newEmptyStore(t)
//			return blobtest.Target{Store: store, Read: store.read}
//		})
//	}
package blobtest

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"testing"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/engine/optional"
)

// A Target is a store with nothing in it, and a way to see what it holds.
type Target struct {
	Store blob.Store
	// Read returns an object's content, or an error that wraps [blob.ErrNotFound].
	Read func(ctx context.Context, key string) ([]byte, error)
	// Leftovers, if it is set, names the unfinished uploads and temporary files
	// that the store has.
	Leftovers func(ctx context.Context) ([]string, error)
	// KeepsMetadata is set if Stat gives the content type and the metadata.
	KeepsMetadata bool
}

// Run checks the contract of [blob.Store]. It calls newTarget once for each case.
func Run(t *testing.T, newTarget func(t *testing.T) Target) {
	t.Helper()
	for _, c := range cases() {
		t.Run(c.claim, func(t *testing.T) {
			s := &subject{Target: newTarget(t), t: t, ctx: t.Context()}
			if checker, ok := optional.As[couchflow.Checker](s.Store); ok {
				s.must("Check", checker.Check(s.ctx))
			}
			c.check(s)
			if s.Leftovers == nil {
				return
			}
			left, err := s.Leftovers(s.ctx)
			s.must("Leftovers", err)
			if len(left) > 0 {
				t.Errorf("the store has left behind %q", left)
			}
		})
	}
}

// A subject is a target under test.
type subject struct {
	Target
	t   *testing.T
	ctx context.Context
}

func (s *subject) must(what string, err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatalf("%s: %v", what, err)
	}
}

func (s *subject) put(key string, content []byte) {
	s.t.Helper()
	s.must("Put", s.Store.Put(s.ctx, blob.Object{Key: key, Body: bytes.NewReader(content), Size: int64(len(content))}))
}

func (s *subject) requireContent(key string, want []byte) {
	s.t.Helper()
	got, err := s.Read(s.ctx, key)
	s.must("Read of "+key, err)
	if !bytes.Equal(got, want) {
		s.t.Errorf("%q has the %d bytes %.20q, and should have the %d bytes %.20q", key, len(got), got, len(want), want)
	}
	info, err := s.Store.Stat(s.ctx, key)
	s.must("Stat", err)
	if info.Size != int64(len(want)) {
		s.t.Errorf("Stat gives %q a size of %d, which should be %d", key, info.Size, len(want))
	}
}

func (s *subject) requireAbsent(key string) {
	s.t.Helper()
	if _, err := s.Read(s.ctx, key); !errors.Is(err, blob.ErrNotFound) {
		s.t.Errorf("%q should be absent, and Read gave %v", key, err)
	}
	if _, err := s.Store.Stat(s.ctx, key); !errors.Is(err, blob.ErrNotFound) {
		s.t.Errorf("%q should be absent, and Stat gave %v", key, err)
	}
}

// randomBytes returns bytes in which a part that is lost or out of place would show.
func randomBytes(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
}
