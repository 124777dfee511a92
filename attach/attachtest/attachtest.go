// Package attachtest is the conformance suite for attachment handlers. The handler of package attach
// passes it, and yours can too:
//
//	func TestConformance(t *testing.T) {
//		attachtest.Run(t, func(t *testing.T) attachtest.Target {
//			db, store := newEmptyDatabase(t), newEmptyStore(t)
//			return attachtest.Target{
//				Handler:     newHandler(db, store),
//				Put:         db.put,
//				Get:         db.get,
//				ReadCopy:    store.read,
//				CountCopies: store.count,
//			}
//		})
//	}
package attachtest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/suite"
)

// A Target is a handler that copies every file, its source and its store, both with nothing in them.
type Target struct {
	Handler couchflow.AttachmentHandler
	// Put writes the next revision of a document in the source. The revision has these attachments, by
	// name, and no others.
	Put func(ctx context.Context, id string, files map[string][]byte) error
	// Get returns the change that the source's feed would now give for a document, as
	// [couchflow.Rereader.Reread] does.
	Get func(ctx context.Context, id string) (couchflow.Change, error)
	// ReadCopy follows the link of a file in a change that the handler has returned, and returns the
	// content of the copy. If there is no link or no copy, its error wraps [fs.ErrNotExist].
	ReadCopy func(ctx context.Context, handled couchflow.Change, name string) ([]byte, error)
	// CountCopies returns the number of files in the store.
	CountCopies func(ctx context.Context) (int, error)
	// Damage, if it is set, alters or deletes the copy that ReadCopy would read.
	Damage func(ctx context.Context, handled couchflow.Change, name string) error
	// CutOff, if it is set, keeps the handler from its source or its store until restore is called.
	CutOff func() (restore func())
}

// Run checks the contract of [couchflow.AttachmentHandler], and the contracts of [couchflow.FileVerifier],
// [couchflow.Eraser], [couchflow.Versioner], [couchflow.StateHolder] and [couchflow.LinkRequirer] if the
// handler has them. It calls newTarget once for each case, and starts the handler itself.
func Run(t *testing.T, newTarget func(t *testing.T) Target) {
	t.Helper()
	newSubject := func(t *testing.T) *subject {
		return &subject{Target: newTarget(t), Harness: suite.NewHarness(t, "attachtest")}
	}
	suite.Run(t, slices.Concat(cases(), optionalCases()), func(t *testing.T) *subject {
		s := newSubject(t)
		suite.CheckAndStart(s.Harness, s.Handler)
		return s
	})
	suite.Run(t, []suite.Case[*subject]{
		{Claim: "a dry run writes nothing", Check: dryRun},
		{Claim: "erasing needs no start", Check: erasesBeforeStart},
	}, newSubject)
}

// A subject is a target under test.
type subject struct {
	Target
	suite.Harness
}

// files are contents by name.
type files = map[string][]byte

func oneFile(content string) files { return files{"photo": []byte(content)} }

func noise(size int) []byte {
	content := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(size)}).Read(content) // It never fails.
	return content
}

func (s *subject) get(id string) couchflow.Change {
	s.T.Helper()
	c, err := s.Get(s.Ctx, id)
	s.Must("the target's Get", err)
	return c
}

// put writes a document, and returns the request that a pipeline without transformers would make.
func (s *subject) put(id string, contents files) couchflow.AttachmentRequest {
	s.T.Helper()
	s.Must("the target's Put", s.Put(s.Ctx, id, contents))
	c := s.get(id)
	if c.Op != couchflow.Upsert || len(c.Attachments) != len(contents) {
		s.T.Fatalf("after a Put of %d files, the target's Get gives a %s with %d attachments", len(contents), c.Op, len(c.Attachments))
	}
	return requestFor(c)
}

func requestFor(c couchflow.Change) couchflow.AttachmentRequest {
	return couchflow.AttachmentRequest{Change: c, SourceDoc: c.Doc, SourceOp: c.Op}
}

// asTombstone returns the request for a Delete or a Remove of the same document.
func asTombstone(req couchflow.AttachmentRequest, op couchflow.Op) couchflow.AttachmentRequest {
	req.Change.Op = op
	return requestFor(driverutil.BareTombstone(req.Change))
}

// withMember returns a body with one more member, whose value is JSON text.
func (s *subject) withMember(body []byte, name, value string) []byte {
	s.T.Helper()
	text, err := rawjson.Body(body)
	s.Must("the body from the target's Get", err)
	members := rawjson.Open(text)
	members.Put(name, value)
	return []byte(members.String())
}

func (s *subject) handle(req couchflow.AttachmentRequest) couchflow.Handled {
	s.T.Helper()
	handled, err := s.Handler.Handle(s.Ctx, req)
	s.Must(fmt.Sprintf("Handle of %q", req.Change.ID), err)
	if got, want := handled.Change, req.Change; got.Key() != want.Key() || got.Op != want.Op {
		s.T.Fatalf("Handle has turned the %s of %q into a %s of %q", want.Op, want.Key(), got.Op, got.Key())
	}
	return handled
}

// deliver handles a change and runs its write-back, as a pipeline does around the sink.
func (s *subject) deliver(req couchflow.AttachmentRequest) couchflow.Change {
	s.T.Helper()
	handled := s.handle(req)
	if handled.WriteBack != nil {
		s.Must("WriteBack", handled.WriteBack(s.Ctx))
	}
	return handled.Change
}

func (s *subject) expectCopies(handled couchflow.Change, want files) {
	s.T.Helper()
	for name, content := range want {
		got, err := s.ReadCopy(s.Ctx, handled, name)
		s.Must(fmt.Sprintf("read the copy of %q in %q", name, handled.ID), err)
		if !bytes.Equal(got, content) {
			s.T.Errorf("the copy of %q in %q has the %d bytes %.20q, and should have the %d bytes %.20q",
				name, handled.ID, len(got), got, len(content), content)
		}
	}
}

func (s *subject) expectNoCopy(handled couchflow.Change, name string) {
	s.T.Helper()
	if _, err := s.ReadCopy(s.Ctx, handled, name); !errors.Is(err, fs.ErrNotExist) {
		s.T.Errorf("reading the copy of %q in %q should fail with fs.ErrNotExist, and gave %v", name, handled.ID, err)
	}
}

func (s *subject) expectCopyCount(want int) {
	s.T.Helper()
	count, err := s.CountCopies(s.Ctx)
	s.Must("the target's CountCopies", err)
	if count != want {
		s.T.Errorf("the store has %d files, and should have %d", count, want)
	}
}

// expectSourceHas checks that the source's document is still the one of a request.
func (s *subject) expectSourceHas(req couchflow.AttachmentRequest) {
	s.T.Helper()
	if now := s.get(req.Change.ID); now.Rev != req.Change.Rev || !couchflow.SameJSON(req.SourceDoc, now.Doc) {
		s.T.Errorf("the source's document %q was at %s, and has been changed by a %s at %s", now.ID, req.Change.Rev, now.Op, now.Rev)
	}
}
