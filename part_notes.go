package couchflow

import (
	"cmp"
	"slices"
	"time"
)

// redistributeNotes returns the notes of each of count parts, given those of the old parts.
//
// An origin can move from any part to any other, so whatever is due in one old part is due in
// every new part. What the parts report is added up by others, so it must stay in just one: a
// part keeps its own, and part 0 takes that of the parts that go.
func redistributeNotes(stored storedLayout, count int) ([]notes, error) {
	var common notes
	reports := make([]notes, count)
	isUnverified := false // an old part whose reports go to part 0 has had no verification
	hasNotes := false
	for index, saved := range stored[:cmp.Or(stored[0].partCount(), len(stored))] { // Any others have passed on their notes.
		old, err := parseNotes(saved.Notes)
		if old.LastVerification == nil && (index == 0 || index >= count) {
			isUnverified = true
		}
		if err != nil && !stored.isReset() {
			return nil, err
		}
		if err != nil || saved.Notes == "" {
			continue
		}
		if !hasNotes {
			common, hasNotes = old, true
		}
		common.addDueWork(old)
		if index < count {
			reports[index].addReports(old)
		} else {
			reports[0].addReports(old)
		}
	}

	if v := reports[0].LastVerification; v != nil && isUnverified {
		v.Add(Verification{Depth: v.Depth, Unchecked: []string{"the origins of a former part, which had no verification of its own"}})
	}

	all := slices.Repeat([]notes{common}, count)
	for index, own := range reports {
		n := &all[index]
		n.LastVerification, n.UnrepairedContents, n.Drift = own.LastVerification, own.UnrepairedContents, own.Drift
	}
	return all, nil
}

// addDueWork makes n ask for whatever other does. It drops the progress of a backfill or a
// verification, which was made in another set of origins.
func (n *notes) addDueWork(other notes) {
	n.Settings = settingHashes{
		Source:       agreeOn(n.Settings.Source, other.Settings.Source),
		Sink:         agreeOn(n.Settings.Sink, other.Settings.Sink),
		Transformers: agreeOn(n.Settings.Transformers, other.Settings.Transformers),
		Attachments:  agreeOn(n.Settings.Attachments, other.Settings.Attachments),
		Unmatched:    agreeOn(n.Settings.Unmatched, other.Settings.Unmatched),
		Program:      agreeOn(n.Settings.Program, other.Settings.Program),
	}
	n.FilterVersion = agreeOn(n.FilterVersion, other.FilterVersion)
	n.SinkServer = agreeOn(n.SinkServer, other.SinkServer)
	n.SettingsChanges = max(n.SettingsChanges, other.SettingsChanges)
	if other.Backfill != nil {
		first := cmp.Or(n.Backfill, other.Backfill)
		n.Backfill = &backfillNote{Reason: first.Reason, IsDue: first.IsDue || other.Backfill.IsDue}
	}
	n.BackfillID = max(n.BackfillID, other.BackfillID)
	n.HasRewrites = n.HasRewrites || other.HasRewrites
	n.HasWritten = n.HasWritten || other.HasWritten
	n.WasRolledBack = n.WasRolledBack || other.WasRolledBack
	n.SettledLineage = min(n.SettledLineage, other.SettledLineage)
	n.CaughtUpAt = earliest(n.CaughtUpAt, other.CaughtUpAt)
	n.ScheduledAt = earliest(n.ScheduledAt, other.ScheduledAt)
	n.VerifyResume, n.OriginsBackfillResume = "", ""
	n.Origins = originsNote{} // Each run sums up the notes of its own origins.
	for _, doubt := range other.Doubts {
		n.addDoubt(doubt)
	}
}

// agreeOn returns the hash that two parts have recorded. If they differ, it returns one that matches
// nothing, so that the next run acts as after a change.
func agreeOn(a, b string) string {
	if a != "" && b != "" && a != b {
		return "mixed"
	}
	return cmp.Or(a, b)
}

func (n *notes) addDoubt(added doubtNote) {
	isSame := func(note doubtNote) bool { return note.Doubt == added.Doubt }
	if i := slices.IndexFunc(n.Doubts, isSame); i >= 0 {
		added.IsDue = added.IsDue || n.Doubts[i].IsDue
		added.RaisedAt = slices.MaxFunc([]time.Time{added.RaisedAt, n.Doubts[i].RaisedAt}, time.Time.Compare)
	}
	n.dropDoubts(isSame)
	n.Doubts = append(n.Doubts, added)
}

// addReports adds what another part has found in its origins.
func (n *notes) addReports(other notes) {
	n.UnrepairedContents += other.UnrepairedContents
	tally := newDriftTally(n.Drift, nil)
	for _, path := range other.Drift.Paths {
		tally.add(path)
	}
	n.Drift = tally.drift()
	n.Drift.IsTruncated = n.Drift.IsTruncated || other.Drift.IsTruncated
	switch {
	case other.LastVerification == nil:
	case n.LastVerification == nil:
		n.LastVerification = new(*other.LastVerification)
	default:
		n.LastVerification.Add(*other.LastVerification)
	}
}
