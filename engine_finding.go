package couchflow

import "slices"

// A findingKind is what a look at a document's copy has shown. A difference has the text of its [DifferenceKind].
type findingKind string

const (
	foundChanging findingKind = "" // a change of the document was under way
	foundSame     findingKind = "same"

	foundMissing      = findingKind(DifferenceMissing)
	foundStale        = findingKind(DifferenceStale)
	foundExtra        = findingKind(DifferenceExtra)
	foundMissingFiles = findingKind(DifferenceMissingFiles)

	foundFiltered     findingKind = "filtered"
	foundUnmapped     findingKind = "unmapped"
	foundDeadLettered findingKind = "dead-lettered"
	foundSoftDeleted  findingKind = "soft-deleted"
	foundKept         findingKind = "kept"
	foundMovedOut     findingKind = "moved out"

	// These documents could not be checked.
	foundUnreadable     findingKind = "unreadable"
	foundFailing        findingKind = "failing"
	foundUnknown        findingKind = "unknown"
	foundUnknownFiles   findingKind = "unknown files"
	foundIrreproducible findingKind = "irreproducible"
)

// whyUnchecked returns "" for a document that was checked.
func (k findingKind) whyUnchecked() string {
	switch k {
	case foundUnreadable:
		return "the source refuses to give them; the log has the first cause"
	case foundFailing:
		return "a stage fails on them; the log has the first cause"
	case foundUnknown:
		return "the sink cannot tell whether its copies are this job's"
	case foundUnknownFiles:
		return "the store cannot be asked about their files"
	case foundIrreproducible:
		return "the transformers give another result each time"
	}
	return ""
}

func (k findingKind) isDifference() bool {
	return k == foundMissing || k == foundStale || k == foundExtra || k == foundMissingFiles
}

func (k findingKind) isFailure() bool { return k == foundUnreadable || k == foundFailing }

// A finding is the outcome of one look at one document.
type finding struct {
	doc  Change // as the source has it, without a body
	kind findingKind
	// verdict is the gravest of the targets' verdicts, and target the index of the first that gave it.
	verdict Verdict
	target  int
	bodySum uint32 // a checksum of the body that the sink would be given
}

// reread names the document for another read. What the source has just said of its filter still holds
// for that revision, and asking the filter again can take a request for each document.
func (f finding) reread() Reread {
	wasRead := f.kind != foundChanging && f.kind != foundUnreadable
	if wasRead && (f.doc.Op == Upsert || f.doc.Unmatched) {
		return Reread{Seen: f.doc, IsListed: true}
	}
	return Reread{Seen: Change{ID: f.doc.ID, Origin: f.doc.Origin, Keyspace: f.doc.Keyspace, Rev: f.doc.Rev}}
}

// A probe is a document that is ready to be compared.
type probe struct {
	*finding
	change    Change // as the sink would be given it
	skippedBy Stage  // the stage that would keep the change from the sink, or empty
	files     VerifiedFiles
}

// gravity orders the verdicts of several targets on one document.
func gravity(v Verdict) int {
	return slices.Index([]Verdict{VerdictUnmapped, VerdictSame, VerdictKept, VerdictSoftDeleted, VerdictUnknown, VerdictStale, VerdictMissing}, v)
}

// classify says what the verdict means.
func (p *probe) classify(movesDocuments bool) findingKind {
	isGone := p.doc.Op != Upsert && !p.doc.Unmatched
	switch {
	case isGone:
		return p.classifyGone(movesDocuments)
	case p.skippedBy == StageTransform:
		return foundFiltered
	case p.verdict == VerdictMissing:
		return foundMissing
	case p.skippedBy == StageAttachments:
		return foundMovedOut
	case p.verdict == VerdictUnknown:
		return foundUnknown
	case p.verdict == VerdictUnmapped:
		return foundUnmapped
	case p.verdict != VerdictStale && p.change.Op != Upsert:
		return foundFiltered
	case p.verdict != VerdictSame:
		return foundStale
	case p.files.Missing > 0:
		return foundMissingFiles
	case p.files.Unknown > 0:
		return foundUnknownFiles
	}
	return foundSame
}

// classifyGone is for a document that the source has deleted, or does not have.
func (p *probe) classifyGone(movesDocuments bool) findingKind {
	isSame := p.verdict == VerdictSame
	switch {
	case isSame && p.change.Op != Upsert, p.verdict == VerdictMissing, p.verdict == VerdictUnmapped:
		return foundSame
	case p.verdict == VerdictSoftDeleted:
		return foundSoftDeleted
	case movesDocuments || p.skippedBy == StageAttachments:
		return foundMovedOut
	case isSame || p.verdict == VerdictKept || p.skippedBy == StageTransform:
		return foundKept
	case p.verdict == VerdictUnknown:
		return foundUnknown
	}
	return foundExtra
}
