package attachtest

import (
	"errors"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/engine/optional"
	"github.com/couchflow/couchflow/internal/suite"
)

// optionalCases are about the optional interfaces. Most are skipped for a handler that lacks the interface.
func optionalCases() []suite.Case[*subject] {
	return []suite.Case[*subject]{
		{Claim: "a write-back that removes something from the source is declared", Check: declaresRemovals},
		{Claim: "verifying gives the body that the sink has", Check: verifiesIntactCopies},
		{Claim: "verifying counts a file without a copy and writes nothing", Check: verifiesWithoutWriting},
		{Claim: "verifying skips the deletes that handling skips", Check: verifiesTombstones},
		{Claim: "a damaged copy is found and repaired", Check: repairsDamage},
		{Claim: "erasing takes every file of those documents and no others", Check: erases},
		{Claim: "the version is stable", Check: keepsVersion},
	}
}

func declaresRemovals(s *subject) {
	handled := s.deliver(s.put("a", oneFile("pixels")))
	now := s.get("a")
	if hasAttachment(now, "photo") {
		return
	}
	if holder, ok := optional.As[couchflow.StateHolder](s.Handler); !ok || holder.HoldsState() {
		s.T.Error("the write-back removes a file from the source, so the handler should be a StateHolder that reports false")
	}
	if now.Op == couchflow.Upsert {
		return
	}
	requirer, ok := optional.As[couchflow.LinkRequirer](s.Handler)
	if !ok || s.Parse(handled.Doc)[requirer.RequiredLinks()] == nil {
		s.T.Error("the write-back removes the document, so the handler should be a LinkRequirer that names the member with the links")
	}
}

func (s *subject) verifierOrSkip() couchflow.FileVerifier {
	s.T.Helper()
	return suite.AsOrSkip[couchflow.FileVerifier](s.Harness, s.Handler)
}

// expectMissing verifies the contents of a request's files, and checks how many have no intact copy.
func (s *subject) expectMissing(req couchflow.AttachmentRequest, want int) couchflow.VerifiedFiles {
	s.T.Helper()
	verified, err := s.verifierOrSkip().VerifyFiles(s.Ctx, req, couchflow.DepthContents)
	s.Must("VerifyFiles", err)
	if verified.Missing > want || verified.Missing+verified.Unknown < want {
		s.T.Errorf("VerifyFiles counts %d missing and %d unknown files, and %d are missing", verified.Missing, verified.Unknown, want)
	}
	return verified
}

func verifiesIntactCopies(s *subject) {
	s.verifierOrSkip()
	req := s.put("a", files{"photo": []byte("pixels"), "scan": noise(3000)})
	handled := s.handle(req).Change
	if verified := s.expectMissing(req, 0).Change; !couchflow.SameJSON(verified.Doc, handled.Doc) {
		s.T.Errorf("VerifyFiles gives the body\n%.1000s\nand Handle gave\n%.1000s", verified.Doc, handled.Doc)
	}
}

func verifiesWithoutWriting(s *subject) {
	verifier := s.verifierOrSkip()
	req := s.put("a", oneFile("pixels"))
	_, err := verifier.VerifyFiles(s.Ctx, req, couchflow.DepthRevisions)
	s.Must("VerifyFiles", err)
	s.expectMissing(req, 1)
	s.expectCopyCount(0)
	s.expectSourceHas(req)
}

func verifiesTombstones(s *subject) {
	verifier := s.verifierOrSkip()
	req := s.put("a", oneFile("pixels"))
	s.deliver(req)
	for _, op := range []couchflow.Op{couchflow.Delete, couchflow.Remove} {
		gone := asTombstone(req, op)
		_, handleErr := s.Handler.Handle(s.Ctx, gone)
		for _, depth := range []couchflow.Depth{couchflow.DepthRevisions, couchflow.DepthContents} {
			_, err := verifier.VerifyFiles(s.Ctx, gone, depth)
			isSkipped := errors.Is(err, couchflow.ErrSkip)
			if !isSkipped {
				s.Must("VerifyFiles", err)
			}
			if isSkipped != errors.Is(handleErr, couchflow.ErrSkip) {
				s.T.Errorf("for a %s at the depth of %s, VerifyFiles gives %v and Handle gives %v", op, depth, err, handleErr)
			}
		}
	}
}

func repairsDamage(s *subject) {
	s.verifierOrSkip()
	if s.Damage == nil {
		s.T.Skip("the target has no Damage")
	}
	contents := files{"photo": []byte("pixels"), "scan": noise(3000)}
	req := s.put("a", contents)
	s.Must("the target's Damage", s.Damage(s.Ctx, s.handle(req).Change, "scan"))
	s.expectMissing(req, 1)

	repair := req
	repair.IsRepair = true
	s.expectCopies(s.handle(repair).Change, contents)
	s.expectMissing(req, 0)
}

// erase erases the documents of the requests, and reports whether the handler could reach all their files.
func (s *subject) erase(requests ...couchflow.AttachmentRequest) bool {
	s.T.Helper()
	var removals []couchflow.Change
	for _, req := range requests {
		req.Change.Rev = ""
		removals = append(removals, asTombstone(req, couchflow.Remove).Change)
	}
	erasure, err := suite.AsOrSkip[couchflow.Eraser](s.Harness, s.Handler).Erase(s.Ctx, removals)
	s.Must("Erase", err)
	return len(erasure.Unreachable) == 0
}

func erases(s *subject) {
	s.deliver(s.put("a", files{"detached": []byte("long ago")}))
	req := s.put("a", oneFile("pixels"))
	erased := s.deliver(req)
	var kept []couchflow.Change
	for _, id := range []string{"ab", "a/b"} {
		kept = append(kept, s.deliver(s.put(id, oneFile("of "+id))))
	}

	isComplete := s.erase(req, s.put("without files", nil))
	s.erase(req)
	for _, handled := range kept {
		s.expectCopies(handled, oneFile("of "+handled.ID))
	}
	if isComplete {
		s.expectNoCopy(erased, "photo")
		s.expectCopyCount(len(kept))
	}
}

func erasesBeforeStart(s *subject) { s.erase(s.put("a", nil)) }

func keepsVersion(s *subject) {
	versioner := suite.AsOrSkip[couchflow.Versioner](s.Harness, s.Handler)
	before := versioner.Version()
	s.deliver(s.put("a", oneFile("pixels")))
	suite.Start(s.Harness, s.Handler)
	if after := versioner.Version(); after != before {
		s.T.Errorf("the version has changed from %q to %q", before, after)
	}
}
