package blobtest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"testing/iotest"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/engine/optional"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
)

type testCase struct {
	claim string
	check func(*subject)
}

func cases() []testCase {
	return []testCase{
		{"an object can be put, replaced and deleted", lifeCycle},
		{"bodies of every size are stored whole", sizes},
		{"a body that fails leaves the old object", failingBodies},
		{"a wrong size is an error", wrongSizes},
		{"a cancelled upload leaves nothing", cancelled},
		{"similar keys stay apart", similarKeys},
		{"a bad key is rejected or stays apart", badKeys},
		{"content type and metadata are kept", metadata},
		{"concurrent puts to one key leave one of them", concurrent},
		{"addresses name their objects", addresses},
		{"a signed URL expires within its lifetime", signedExpiry},
		{"get returns what was put", getsWhatWasPut},
		{"get keeps similar keys apart", getsOddKeys},
		{"get can be left or cancelled", leavesGet},
		{"a listing has the keys with its prefix", listsByPrefix},
		{"a listing spells keys as they were put", listsOddKeys},
		{"a listing can be left or cancelled", leavesListing},
		{"listed metadata describes the current version", listsMetadata},
	}
}

// large is a size that needs several parts in the cloud stores.
const large = 2*blobkit.PartSize + 1

func lifeCycle(s *subject) {
	s.requireAbsent("a/b")
	s.must("Delete of a missing object", s.Store.Delete(s.ctx, "a/b"))
	s.put("a/b", []byte("the first, which is longer"))
	s.put("a/c", []byte("other"))
	s.put("a/b", []byte("second"))
	s.requireContent("a/b", []byte("second"))
	s.requireAbsent("a")
	s.must("Delete of a directory", s.Store.Delete(s.ctx, "a"))
	s.must("Delete", s.Store.Delete(s.ctx, "a/b"))
	s.requireAbsent("a/b")
	s.requireContent("a/c", []byte("other"))
}

func sizes(s *subject) {
	s.must("Put without a body", s.Store.Put(s.ctx, blob.Object{Key: "nil"}))
	s.requireContent("nil", nil)
	for _, size := range []int{0, 1, blobkit.PartSize, large} {
		content := randomBytes(size)
		s.put("known", content)
		s.requireContent("known", content)
		body := iotest.DataErrReader(iotest.HalfReader(bytes.NewReader(content)))
		s.must("Put of unknown size", s.Store.Put(s.ctx, blob.Object{Key: "unknown", Body: body}))
		s.requireContent("unknown", content)
	}
}

func failingBodies(s *subject) {
	s.put("old", []byte("old"))
	rejection := couchflow.Reject(errors.New("the digest is wrong"))
	for _, size := range []int{10, large} {
		for _, cause := range []error{rejection, io.ErrUnexpectedEOF, fmt.Errorf("cut: %w", io.EOF)} {
			// It has all the bytes that were stated, and fails only then.
			o := blob.Object{Key: "old", Size: int64(size), Body: io.MultiReader(bytes.NewReader(randomBytes(size)), iotest.ErrReader(cause))}
			err := s.Store.Put(s.ctx, o)
			if err == nil || !strings.Contains(err.Error(), cause.Error()) || couchflow.ClassOf(err) != couchflow.ClassOf(cause) {
				s.t.Errorf("a body of %d bytes failed with %q, and Put gave the %s error %v", size, cause, couchflow.ClassOf(err), err)
			}
			s.requireContent("old", []byte("old"))
		}
	}
}

func wrongSizes(s *subject) {
	for _, sizes := range [][2]int{{10, 9}, {10, 11}, {0, 1}, {large, large - 1}, {large, large + 1}} {
		if s.Store.Put(s.ctx, blob.Object{Key: "a", Body: bytes.NewReader(randomBytes(sizes[0])), Size: int64(sizes[1])}) == nil {
			s.t.Errorf("Put took %d bytes for %d", sizes[0], sizes[1])
		}
		s.requireAbsent("a")
	}
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

func cancelled(s *subject) {
	for _, size := range []int{0, large} {
		ctx, cancel := context.WithCancel(s.ctx)
		interrupt := readerFunc(func([]byte) (int, error) {
			cancel()
			return 0, io.EOF
		})
		body := io.MultiReader(bytes.NewReader(randomBytes(size)), interrupt, bytes.NewReader(randomBytes(1<<20)))
		err := s.Store.Put(ctx, blob.Object{Key: "a", Body: body})
		cancel()
		if !errors.Is(err, context.Canceled) || couchflow.ClassOf(err) != couchflow.ClassTransient {
			s.t.Errorf("cancellation after %d bytes gave the %s error %v", size, couchflow.ClassOf(err), err)
		}
		s.requireAbsent("a")
	}
}

func oddKeys() []string {
	return []string{
		"a:b", "a_b", "A:b", "a b", "a+b", "a%20b", "a%2Fb", "a%2fb", "d/b", "a?b=c", "a#b", "a&b", "a;b",
		"é", "e\u0301", "😀", ".a", "a..b", "a%~b", "!$'(),=@~",
		strings.Repeat("x", 255), strings.Repeat(strings.Repeat("y", 199)+"/", 4) + "z",
	}
}

func similarKeys(s *subject) {
	for _, key := range oddKeys() {
		s.put(key, []byte(key))
	}
	for _, key := range oddKeys() {
		s.requireContent(key, []byte(key))
		s.must("Delete", s.Store.Delete(s.ctx, key))
		s.requireAbsent(key)
	}
}

func badKeys(s *subject) {
	s.put("in/b", []byte("b"))
	for _, key := range []string{
		"", "/in/b", "in//b", "in/./b", "in/a/../b", "in/b/", "in/b.", `in\b`,
		"../b", "in/b\x00", "in/b\n", "in/\xff", strings.Repeat("x", 2000),
	} {
		err := s.Store.Put(s.ctx, blob.Object{Key: key, Body: strings.NewReader("other")})
		if err != nil && couchflow.ClassOf(err) != couchflow.ClassRejected {
			s.t.Errorf("Put of %.20q should be rejected, and gave the %s error %v", key, couchflow.ClassOf(err), err)
		}
		s.requireContent("in/b", []byte("b"))
		_ = s.Store.Delete(s.ctx, key)
		s.requireContent("in/b", []byte("b"))
	}
}

func metadata(s *subject) {
	for _, size := range []int{1, large} {
		s.must("Put", s.Store.Put(s.ctx, blob.Object{
			Key: "a", Body: bytes.NewReader(randomBytes(size)),
			ContentType: "image/png", Metadata: map[string]string{"SourceDigest": "md5-a+b/c=="},
		}))
		info, err := s.Store.Stat(s.ctx, "a")
		s.must("Stat", err)
		if s.KeepsMetadata && (info.ContentType != "image/png" || info.Metadata["sourcedigest"] != "md5-a+b/c==") {
			s.t.Errorf("Stat of %d bytes gave %+v", size, info)
		}
	}
}

func concurrent(s *subject) {
	var puts sync.WaitGroup
	errs := make([]error, 8)
	for i := range errs {
		puts.Go(func() {
			errs[i] = s.Store.Put(s.ctx, blob.Object{Key: "new/dir/a", Body: bytes.NewReader(bytes.Repeat([]byte{byte(i)}, 100_000))})
		})
	}
	puts.Wait()
	got, err := s.Read(s.ctx, "new/dir/a")
	s.must("Read", err)
	if len(got) != 100_000 || bytes.Count(got, got[:1]) != len(got) {
		s.t.Errorf("the object is a mixture of %d bytes", len(got))
	}
	for _, err := range errs {
		if couchflow.ClassOf(err) != couchflow.ClassTransient {
			s.t.Errorf("Put failed permanently: %v", err)
		}
	}
}

func addresses(s *subject) {
	seen := map[string]bool{}
	signer, signs := optional.As[blob.Signer](s.Store)
	for _, key := range oddKeys() {
		address, err := s.Store.URL(s.ctx, key)
		s.must("URL", err)
		if u, err := url.Parse(address); err != nil || !u.IsAbs() || u.User != nil || u.Fragment != "" || seen[u.String()] {
			s.t.Errorf("the address of %q is %q, which is malformed, has a login, or is another's", key, address)
		} else {
			seen[u.String()] = true
		}
		if signs {
			s.put(key, []byte(key))
			signed, err := signer.SignedURL(s.ctx, key, time.Hour)
			s.must("SignedURL", err)
			if s.download(signed) != key {
				s.t.Errorf("the signed URL of %q gives something else", key)
			}
		}
	}
}

func signedExpiry(s *subject) {
	signer, ok := optional.As[blob.LimitedSigner](s.Store)
	if !ok {
		return
	}
	expiry, err := signer.SignedURLExpiry(s.ctx, time.Hour)
	s.must("SignedURLExpiry", err)
	if left := time.Until(expiry); !expiry.IsZero() && (left <= 0 || left > time.Hour) {
		s.t.Errorf("a URL that is signed for an hour is said to expire in %v", left)
	}
}

func (s *subject) download(address string) string {
	req, err := http.NewRequestWithContext(s.ctx, http.MethodGet, address, nil)
	s.must("a signed URL", err)
	req.Close = true
	resp, err := http.DefaultClient.Do(req)
	s.must("GET", err)
	defer func() { _ = resp.Body.Close() }()
	content, err := io.ReadAll(resp.Body)
	s.must("GET", err)
	return string(content)
}
