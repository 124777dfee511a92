package attachtest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/suite"
)

func cases() []suite.Case[*subject] {
	return []suite.Case[*subject]{
		{Claim: "each file is copied whole and linked", Check: copiesFiles},
		{Claim: "a document without files keeps its members", Check: passesPlainDocument},
		{Claim: "a delete or removal passes or is skipped", Check: passesTombstones},
		{Claim: "the sink gets the transformed body and the source never does", Check: keepsBodiesApart},
		{Claim: "a file that a transformer removed is neither copied nor named", Check: leavesRemovedFiles},
		{Claim: "a change can be repeated", Check: repeats},
		{Claim: "a replaced file gets its new content", Check: copiesReplacedFile},
		{Claim: "similar ids and names stay apart", Check: keepsNamesApart},
		{Claim: "documents may be handled concurrently", Check: concurrent},
		{Claim: "the request is not modified", Check: ownership},
		{Claim: "only a write-back changes the source", Check: leavesSourceAlone},
		{Claim: "a write-back can be repeated", Check: repeatsWriteBack},
		{Claim: "a write-back takes no file of a later revision", Check: sparesLaterRevision},
		{Claim: "a cancelled call fails as transient or copies the files", Check: cancelled},
		{Claim: "an outage is transient and loses no file", Check: outlivesOutage},
		{Claim: "starting again keeps the copies", Check: restarts},
	}
}

func copiesFiles(s *subject) {
	contents := files{"empty": {}, "notes.txt": bytes.Repeat([]byte("text\r\n"), 5000), "small": noise(200), "large": noise(300_000)}
	s.expectCopies(s.deliver(s.put("a", contents)), contents)
}

func passesPlainDocument(s *subject) {
	req := s.put("a", nil)
	s.ExpectMembers(s.deliver(req), req.SourceDoc)
	s.expectCopyCount(0)
}

func passesTombstones(s *subject) {
	req := s.put("a", nil)
	for _, op := range []couchflow.Op{couchflow.Delete, couchflow.Remove} {
		gone := asTombstone(req, op)
		if _, err := s.Handler.Handle(s.Ctx, gone); !errors.Is(err, couchflow.ErrSkip) {
			s.deliver(gone)
		}
	}
}

func keepsBodiesApart(s *subject) {
	const number = "12345678901234567890123"
	req := s.put("a", oneFile("pixels"))
	req.Change.Doc = s.withMember(req.Change.Doc, "added_by_transformer", number)
	req.SourceDoc = s.withMember(req.SourceDoc, "removed_by_transformer", "true")

	handled := s.deliver(req)
	s.ExpectMembers(handled, []byte(`{"added_by_transformer":`+number+`,"removed_by_transformer":null}`))
	s.ExpectMembers(s.get("a"), []byte(`{"added_by_transformer":null}`))
}

func leavesRemovedFiles(s *subject) {
	const removed = "passport"
	req := s.put("a", files{"photo": []byte("pixels"), removed: []byte("private")})
	i := slices.IndexFunc(req.Change.Attachments, func(a couchflow.Attachment) bool { return a.Name == removed })
	req.Removed = []couchflow.Attachment{req.Change.Attachments[i]}
	req.Change.Attachments = slices.Delete(req.Change.Attachments, i, i+1)
	stub, err := rawjson.Parse("_attachments." + removed)
	s.Must("parse the path of a stub", err)
	req.Change.Doc = []byte(stub.Edit(string(bytes.TrimSpace(req.Change.Doc)), func(string) string { return "" }))

	handled := s.deliver(req)
	s.expectCopies(handled, oneFile("pixels"))
	s.expectCopyCount(1)
	if bytes.Contains(handled.Doc, []byte(removed)) || hasAttachment(handled, removed) {
		s.T.Errorf("the change names the removed file: %.300s", handled.Doc)
	}
	if !hasAttachment(s.get("a"), removed) {
		s.T.Error("the source has lost the removed file, which has no copy")
	}
}

func hasAttachment(c couchflow.Change, name string) bool {
	return slices.ContainsFunc(c.Attachments, func(a couchflow.Attachment) bool { return a.Name == name })
}

func repeats(s *subject) {
	req := s.put("a", oneFile("pixels"))
	first := s.handle(req).Change // The sink may have stored this change before a crash.
	second := s.deliver(req)
	s.expectCopies(first, oneFile("pixels"))
	s.expectCopies(second, oneFile("pixels"))
}

func copiesReplacedFile(s *subject) {
	s.deliver(s.put("a", oneFile("before")))
	s.expectCopies(s.deliver(s.put("a", oneFile("after!"))), oneFile("after!"))
}

func keepsNamesApart(s *subject) {
	similar := []string{"a b", "a+b", "a:b", "a_b", "a/b", "a%2Fb", "a/../b", "b", "é😀"}
	want := map[string]files{"a": {}}
	for _, text := range similar {
		want["a"][text] = []byte("the name " + text)
		want[text] = files{"b": []byte("the id " + text)}
	}
	want["a"]["b/b"] = []byte("the same path as the file b of a/b")
	handled := map[string]couchflow.Change{}
	for id, contents := range want {
		handled[id] = s.deliver(s.put(id, contents))
	}
	for id, contents := range want {
		s.expectCopies(handled[id], contents)
	}
}

func concurrent(s *subject) {
	const docs = 8
	contentsOf := func(i int) files { return files{"photo": noise(1000 + i), "scan": noise(2000 + i)} }
	var requests []couchflow.AttachmentRequest
	for i := range docs {
		requests = append(requests, s.put(fmt.Sprint("doc", i), contentsOf(i)))
	}
	handled := make([]couchflow.Handled, docs)
	failures := make([]error, docs)
	var callers sync.WaitGroup
	for i, req := range requests {
		callers.Go(func() { handled[i], failures[i] = s.Handler.Handle(s.Ctx, req) })
	}
	callers.Wait()
	s.Must("Handle", errors.Join(failures...))
	for i := range docs {
		s.expectCopies(handled[i].Change, contentsOf(i))
	}
}

func ownership(s *subject) {
	req := s.put("a", oneFile("pixels"))
	before := driverutil.CloneChange(req.Change)
	s.deliver(req)
	if found := suite.Difference(req.Change, before); found != "" {
		s.T.Errorf("the handler has modified its request: %s", found)
	}
}

func leavesSourceAlone(s *subject) {
	req := s.put("a", oneFile("pixels"))
	s.handle(req)
	s.expectSourceHas(req)
}

func (s *subject) handleOrSkipWithoutWriteBack(req couchflow.AttachmentRequest) couchflow.Handled {
	s.T.Helper()
	handled := s.handle(req)
	if handled.WriteBack == nil {
		s.T.Skip("the handler has no write-back")
	}
	return handled
}

func repeatsWriteBack(s *subject) {
	handled := s.handleOrSkipWithoutWriteBack(s.put("a", oneFile("pixels")))
	s.Must("WriteBack", handled.WriteBack(s.Ctx))
	s.Must("the same WriteBack again", handled.WriteBack(s.Ctx))
	s.expectCopies(handled.Change, oneFile("pixels"))
}

func sparesLaterRevision(s *subject) {
	handled := s.handleOrSkipWithoutWriteBack(s.put("a", oneFile("before")))
	later := files{"photo": []byte("after!"), "scan": []byte("added")}
	s.put("a", later)
	if err := handled.WriteBack(s.Ctx); couchflow.ClassOf(err) == couchflow.ClassFatal {
		s.T.Errorf("a write-back that meets a later revision halts the job: %v", err)
	}
	now := s.get("a")
	if !hasAttachment(now, "photo") || !hasAttachment(now, "scan") {
		s.T.Fatal("the source has lost a file that has no copy")
	}
	s.expectCopies(s.deliver(requestFor(now)), later)
}

func cancelled(s *subject) {
	req := s.put("a", oneFile("pixels"))
	handled, err := s.Handler.Handle(s.Cancelled(), req)
	if err == nil {
		s.expectCopies(handled.Change, oneFile("pixels"))
	} else {
		s.ExpectTransient("a cancelled Handle", err)
	}
	req.Previous = err
	s.expectCopies(s.deliver(req), oneFile("pixels"))
}

func outlivesOutage(s *subject) {
	req := s.put("a", oneFile("pixels"))
	var handled couchflow.Handled
	attempt := func(ctx context.Context) error {
		handled, req.Previous = s.Handler.Handle(ctx, req)
		return req.Previous
	}

	restore := s.BeginOutage(s.CutOff)
	for range 4 { // A handler must not give up on a file because the outage goes on.
		s.ExpectOutage("Handle", attempt)
	}
	restore()

	s.MustRecover("Handle", attempt)
	s.expectCopies(handled.Change, oneFile("pixels"))
}

func restarts(s *subject) {
	handled := s.deliver(s.put("a", oneFile("pixels")))
	suite.Start(s.Harness, s.Handler)
	s.expectCopies(handled, oneFile("pixels"))
}

func dryRun(s *subject) {
	req := s.put("a", oneFile("pixels"))
	dry := &subject{Target: s.Target, Harness: s.WithEnv(func(env *couchflow.Env) { env.DryRun = true })}
	suite.CheckAndStart(dry.Harness, s.Handler)
	dry.handle(req)
	s.expectCopyCount(0)
	s.expectSourceHas(req)
}
