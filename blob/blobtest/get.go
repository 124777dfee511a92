package blobtest

import (
	"bytes"
	"context"
	"errors"
	"io"

	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/engine/optional"
)

// getter skips the case for a store that cannot read.
func (s *subject) getter() blob.Getter {
	getter, ok := optional.As[blob.Getter](s.Store)
	if !ok {
		s.t.Skip("the store cannot read its objects")
	}
	return getter
}

// requireGet requires Get to give the wanted content, and returns the object's description.
func (s *subject) requireGet(key string, want []byte) blob.Info {
	s.t.Helper()
	content, info, err := s.getter().Get(s.ctx, key)
	s.must("Get", err)
	got, err := io.ReadAll(content)
	s.must("read the content", errors.Join(err, content.Close()))
	if !bytes.Equal(got, want) || info.Size >= 0 && info.Size != int64(len(want)) {
		s.t.Errorf("Get of %q gave the %d bytes %.20q and the size %d, and should give the %d bytes %.20q",
			key, len(got), got, info.Size, len(want), want)
	}
	return info
}

func getsWhatWasPut(s *subject) {
	getter := s.getter()
	for _, size := range []int{0, 1, 200_000} {
		want := randomBytes(size)
		s.must("Put", s.Store.Put(s.ctx, blob.Object{
			Key: "a/b", Body: bytes.NewReader(want), ContentType: "image/png", Metadata: map[string]string{"SourceDigest": "md5-a+b/c=="},
		}))
		info := s.requireGet("a/b", want)
		if s.KeepsMetadata && (info.ContentType != "image/png" || info.Metadata["sourcedigest"] != "md5-a+b/c==") {
			s.t.Errorf("Get of %d bytes gave %+v", size, info)
		}
	}
	for _, key := range []string{"a/c", "c"} {
		if _, _, err := getter.Get(s.ctx, key); !errors.Is(err, blob.ErrNotFound) {
			s.t.Errorf("%q is absent, and Get gave %v", key, err)
		}
	}
}

func getsOddKeys(s *subject) {
	s.getter()
	for _, key := range oddKeys() {
		s.put(key, []byte(key))
	}
	for _, key := range oddKeys() {
		s.requireGet(key, []byte(key))
	}
}

func leavesGet(s *subject) {
	getter := s.getter()
	want := randomBytes(200_000)
	s.put("a", want)
	content, _, err := getter.Get(s.ctx, "a")
	s.must("Get", err)
	s.must("Close before the end", content.Close())
	s.requireGet("a", want)

	ctx, cancel := context.WithCancel(s.ctx)
	cancel()
	if _, _, err := getter.Get(ctx, "a"); !errors.Is(err, context.Canceled) {
		s.t.Errorf("a cancelled Get gave %v", err)
	}
}
