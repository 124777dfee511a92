package couchflow

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/couchflow/couchflow/internal/engine/flow"
)

// notes are what a job knows about its sink's copy. They are stored as JSON in [Checkpoint.Notes],
// so later releases must be able to read each member. Each origin of a [MultiSource] has notes of its own.
type notes struct {
	Settings settingHashes `json:"settings,omitzero"`
	// FilterVersion is the last [Identity.FilterVersion] that was not empty.
	FilterVersion string `json:"filter_version,omitempty"`
	// SettingsChanges counts the changes of the settings and of the source's filter.
	SettingsChanges int64 `json:"settings_changes,omitempty"`
	// Backfill is nil unless the sink has documents that were delivered with other settings.
	Backfill *backfillNote `json:"backfill,omitempty"`
	// BackfillID is the [Change.ResetID] of the latest backfill.
	BackfillID int64 `json:"backfill_id,omitempty"`
	// HasRewrites is set once a backfill or a repair has written documents at the revisions that they
	// had. Only their contents show whether a failover of the destination has undone that.
	HasRewrites bool `json:"rewrites,omitempty"`

	// Start is where the job began, if that was not the beginning of the feed.
	Start string `json:"start,omitempty"`
	// IsStartUnknown is set if the checkpoint is older than its notes. Start is then either
	// empty or the position at which the notes began.
	IsStartUnknown bool `json:"start_unknown,omitempty"`

	Doubts     []doubtNote `json:"doubts,omitempty"`
	SinkServer string      `json:"sink_server,omitempty"` // a hash of the sink's ServerInstance
	// HasWritten is set once the sink has stored a change, until a run finds the sink empty.
	HasWritten bool `json:"has_written,omitempty"`
	// CaughtUpAt is a time at which the source had no change beyond the checkpoint, or else when the job began.
	CaughtUpAt time.Time `json:"caught_up_at,omitzero"`

	LastVerification *Verification `json:"last_verification,omitempty"`
	// ScheduledAt is when the last scheduled verification ended, or else when the notes began.
	ScheduledAt time.Time `json:"scheduled_at,omitzero"`
	// VerifyResume resumes a verification that the pipeline has started by itself.
	VerifyResume string `json:"verify_resume,omitempty"`
	// UnrepairedContents is as in [CopyStatus].
	UnrepairedContents int64 `json:"unrepaired_contents,omitempty"`
	// After a reset or a rollback, the sink may have documents that the source has lost. An empty sink,
	// or a verification that leaves no extra documents, sets SettledLineage to the checkpoint's
	// Lineage. The verification also clears WasRolledBack.
	SettledLineage int64 `json:"settled_lineage,omitempty"`
	WasRolledBack  bool  `json:"rolled_back,omitempty"`

	Drift Drift `json:"drift,omitzero"`

	// These are for a job with many origins. OriginsBackfillResume resumes the backfill that only some of them need.
	Origins               originsNote `json:"origins,omitzero"`
	OriginsBackfillResume string      `json:"origins_backfill_resume,omitempty"`

	// These are for one origin. Unrepaired is that of its last verification.
	Unrepaired int64        `json:"unrepaired,omitempty"`
	Removal    *removalNote `json:"removal,omitempty"`
	// RemovedAt is when the last removal ended, and RemovedLineage is the Lineage whose documents that was for.
	RemovedAt      time.Time `json:"removed_at,omitzero"`
	RemovedLineage int64     `json:"removed_lineage,omitempty"`
}

type backfillNote struct {
	Reason string `json:"reason"`
	IsDue  bool   `json:"due,omitempty"` // the pipeline backfills by itself, and does not wait to be asked
	Resume string `json:"resume,omitempty"`
}

type doubtNote struct {
	Doubt    Doubt     `json:"doubt"`
	RaisedAt time.Time `json:"raised_at"`
	IsDue    bool      `json:"due,omitempty"` // the pipeline has yet to verify and repair by itself
}

func parseNotes(text string) (n notes, err error) {
	if text == "" {
		return notes{}, nil
	}
	if err := json.Unmarshal([]byte(text), &n); err != nil {
		return notes{}, fmt.Errorf("%w: the checkpoint's notes: %w", ErrStateDamaged, err)
	}
	return n, nil
}

// editNotes changes the notes of a checkpoint that no run has.
func (c *Checkpoint) editNotes(change func(*notes)) error {
	n, err := parseNotes(c.Notes)
	if err != nil {
		return err
	}
	change(&n)
	c.Notes = toJSON(n)
	return nil
}

// toJSON is for values that have nothing which could fail to be marshaled.
func toJSON(value any) string {
	text, _ := json.Marshal(value)
	return string(text)
}

func (n notes) status() CopyStatus {
	s := CopyStatus{LastVerification: n.LastVerification, UnrepairedContents: n.UnrepairedContents, Drift: n.Drift}
	if n.Backfill != nil && !n.Backfill.IsDue {
		s.NeedsBackfill = n.Backfill.Reason
	}
	for _, note := range n.Doubts {
		s.Doubts = append(s.Doubts, note.Doubt)
	}
	s.Doubts = append(s.Doubts, n.Origins.Doubts...)
	s.NeedsBackfill = cmp.Or(s.NeedsBackfill, n.Origins.NeedsBackfill)
	s.OriginWarnings = slices.Clone(n.Origins.Warnings)
	s.UnrepairedInOrigins = n.Origins.Unrepaired
	return s
}

// dropDoubts leaves the old slice alone, since copies of the notes share it.
func (n *notes) dropDoubts(match func(doubtNote) bool) {
	n.Doubts = slices.DeleteFunc(slices.Clone(n.Doubts), match)
}

func (n *notes) forgetOldDoubts() {
	n.dropDoubts(func(note doubtNote) bool { return !note.IsDue && time.Since(note.RaisedAt) >= doubtLifetime })
}

// leaveDoubts makes warnings of the doubts that were raised up to a time.
func (n *notes) leaveDoubts(until time.Time) {
	n.Doubts = slices.Clone(n.Doubts)
	for i, note := range n.Doubts {
		n.Doubts[i].IsDue = note.IsDue && note.RaisedAt.After(until)
	}
}

// coverWholeFeed notes that every document is delivered with the present settings, by the feed or by a backfill.
func (n *notes) coverWholeFeed() {
	n.Backfill = nil
	n.Start = ""
	n.IsStartUnknown = false
}

// clearDrift is for when the mapping has changed, or every document is about to be counted again.
func (n *notes) clearDrift() { n.Drift = Drift{} }

// leaveBackfill makes a backfill that is due wait to be asked for.
func (n *notes) leaveBackfill() {
	if n.Backfill != nil {
		n.Backfill = &backfillNote{Reason: n.Backfill.Reason}
	}
}

// addVerification records a verification that has finished under the given [Checkpoint.Lineage].
func (n *notes) addVerification(v Verification, mayHaveExtras bool, lineage int64, wasRepairing bool) {
	n.LastVerification = &v
	if v.Depth == DepthContents {
		n.UnrepairedContents = min(v.Unrepaired, v.Stale+v.MissingFiles)
	}
	n.settleDoubts(v, wasRepairing)
	isRolledBackSince := slices.ContainsFunc(n.Doubts, func(note doubtNote) bool {
		return note.Doubt == DoubtRollback && note.RaisedAt.After(v.StartedAt)
	})
	if !mayHaveExtras && !isRolledBackSince {
		n.SettledLineage = lineage
		n.WasRolledBack = false
	}
}

// settleDoubts drops the doubts that a verification has answered.
func (n *notes) settleDoubts(v Verification, wasRepairing bool) {
	hasSeenAll := len(v.Unchecked) == 0 && (v.Depth == DepthContents || v.WithoutRevision == 0)
	if hasSeenAll && (wasRepairing || v.Unrepaired == 0) { // Any differences that are left have a warning of their own.
		n.dropDoubts(func(note doubtNote) bool { return !note.RaisedAt.After(v.StartedAt) })
	}
}

// settingHashes has a hash of each group of settings that decides what the sink stores.
type settingHashes struct {
	Source       string `json:"source"`
	Sink         string `json:"sink"`
	Transformers string `json:"transformers"`
	Attachments  string `json:"attachments"`
	Unmatched    string `json:"unmatched"`
	Program      string `json:"program"`
}

func shortHash(parts ...string) string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%q", parts))
	return fmt.Sprintf("%x", sum[:8])
}

// hashSettings must be called after the drivers have started.
func (c *config) hashSettings() settingHashes {
	var transformers, attachments []string
	for _, t := range c.transformers {
		transformers = append(transformers, as[Versioner](t).Version())
	}
	if c.attachments != nil {
		attachments = append(attachments, as[Versioner](c.attachments).Version())
	}
	return settingHashes{
		Source:       shortHash(as[Versioner](c.source).Version()),
		Sink:         shortHash(as[Versioner](c.sink).Version()),
		Transformers: shortHash(transformers...),
		Attachments:  shortHash(attachments...),
		Unmatched:    shortHash(fmt.Sprint(c.removesUnmatched)),
		Program:      shortHash(c.version),
	}
}

// changesSince names the groups of settings that differ.
func (h settingHashes) changesSince(old settingHashes) (names []string) {
	for _, group := range []struct{ name, old, now string }{
		{"a setting of the source", old.Source, h.Source},
		{"the sink's destination or mapping", old.Sink, h.Sink},
		{"a transformer", old.Transformers, h.Transformers},
		{"an attachment setting", old.Attachments, h.Attachments},
		{"the handling of unmatched documents", old.Unmatched, h.Unmatched},
		{"the program's version", old.Program, h.Program},
	} {
		if group.old != "" && group.old != group.now {
			names = append(names, group.name)
		}
	}
	return names
}

// A notebook has the notes of one run, and passes each edit on to the checkpoint and the status.
// It is safe for concurrent use.
type notebook struct {
	cfg       *config
	monitor   *monitor
	committer *committer
	agenda    *agenda // set in the notebook of one origin

	mu     sync.Mutex
	notes  notes
	edited flow.Broadcast
}

// open takes the notes of the loaded checkpoint, and compares their settings with the pipeline's.
// A checkpoint without notes is taken to have been made with the pipeline's settings.
func (b *notebook) open(saved Checkpoint) error {
	stored, err := parseNotes(saved.Notes)
	if err != nil && saved.Position != "" {
		return err
	}
	now := time.Now().UTC()
	settings := b.cfg.hashSettings()
	b.edit(func(n *notes) {
		*n = stored
		n.Settings = settings
		if n.ScheduledAt.IsZero() {
			n.ScheduledAt = now
		}
		n.CaughtUpAt = earliest(earliest(n.CaughtUpAt, saved.SavedAt), now)
		n.IsStartUnknown = n.IsStartUnknown || saved.Position != "" && stored.Settings == settingHashes{}
		if changes := settings.changesSince(stored.Settings); len(changes) > 0 {
			b.requireBackfill(n, strings.Join(changes, " and "))
		}
		if settings.Sink != stored.Settings.Sink || settings.Transformers != stored.Settings.Transformers {
			n.clearDrift()
		}
		// An earlier run may have had other drivers.
		if !b.cfg.backfillsUnasked() {
			n.leaveBackfill()
		}
		if !b.cfg.repairsUnasked() {
			n.leaveDoubts(now)
		}
	})
	return nil
}

func (b *notebook) read() notes {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.notes
}

// edit changes the notes. The change must replace a pointer or a slice, and not write through it.
func (b *notebook) edit(change func(*notes)) {
	if b.cfg.shared != nil {
		return // The processes that share a source have no checkpoint in common.
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	change(&b.notes)
	b.committer.setNotes(toJSON(b.notes))
	if b.agenda != nil {
		b.agenda.note(b.cfg.env.Origin, b.notes)
		return
	}
	status := b.notes.status()
	b.monitor.updateCopy(func(c *copyReport) {
		status.Verifying, status.Backfilling = c.status.Verifying, c.status.Backfilling
		c.status = status
		c.verificationDue = b.cfg.nextScheduledVerification(b.notes)
	})
	b.edited.Raise()
}

// nextEdit returns a channel that is closed by the next edit.
func (b *notebook) nextEdit() <-chan struct{} {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.edited.Next()
}

// noteStart notes that the job begins at a later position of the feed. A backfill from there would
// not reach what an earlier reading of the feed has delivered.
func (b *notebook) noteStart(position string) {
	b.edit(func(n *notes) {
		n.Start = position
		n.IsStartUnknown = false
		n.leaveBackfill()
	})
}

// noteResuming settles where a job began whose checkpoint is older than its notes.
func (b *notebook) noteResuming(id Identity, position string) {
	if n := b.read(); !n.IsStartUnknown || n.Start != "" {
		return
	}
	b.edit(func(n *notes) {
		n.IsStartUnknown = id.SkipsHistory
		if id.SkipsHistory {
			n.Start = position
		}
	})
}

func (b *notebook) noteSettingsChanged(what string) {
	b.edit(func(n *notes) { b.requireBackfill(n, what) })
}

// noteFilterVersion asks for a backfill if the source's filter was edited. The first version that
// a job learns is taken for the one that it has always had.
func (b *notebook) noteFilterVersion(version string) {
	if version == "" || version == b.read().FilterVersion {
		return
	}
	b.edit(func(n *notes) {
		if n.FilterVersion != "" {
			b.requireBackfill(n, "the source's filter")
		}
		n.FilterVersion = version
	})
}

func (b *notebook) requireBackfill(n *notes, what string) {
	n.SettingsChanges++
	// A job that skipped some history, but does not know how much, cannot tell which documents are its own.
	knowsItsDocuments := !n.IsStartUnknown || n.Start == ""
	n.Backfill = &backfillNote{Reason: what + " changed", IsDue: b.cfg.backfillsUnasked() && knowsItsDocuments}
}

func (b *notebook) noteDoubts(ctx context.Context, doubts ...Doubt) {
	for _, doubt := range doubts {
		if doubt == DoubtPurge && b.cfg.movesDocuments {
			continue // The job's own write-backs may purge.
		}
		isDue := b.cfg.repairsUnasked()
		if b.agenda == nil { // The agenda logs a doubt once for all origins.
			b.cfg.env.Logger.WarnContext(ctx, "the sink may differ from the source", "reason", doubt, "will_verify", isDue)
		}
		b.edit(func(n *notes) {
			n.dropDoubts(func(note doubtNote) bool { return note.Doubt == doubt })
			n.Doubts = append(n.Doubts, doubtNote{Doubt: doubt, RaisedAt: time.Now().UTC(), IsDue: isDue})
			n.WasRolledBack = n.WasRolledBack || doubt == DoubtRollback
		})
	}
}

// caughtUpPrecision keeps an idle job from saving its checkpoint more often than that.
const caughtUpPrecision = 10 * time.Minute

// noteCaughtUp notes that the checkpoint has passed all that the source had at the given time, which may be zero.
func (b *notebook) noteCaughtUp(at time.Time) {
	if !at.IsZero() && at.Sub(b.read().CaughtUpAt) >= caughtUpPrecision {
		b.edit(func(n *notes) { n.CaughtUpAt = at.UTC() })
	}
}

// noteWritten notes that the sink has stored a change.
func (b *notebook) noteWritten() {
	if b.cfg.watchesForEmptySink() && !b.read().HasWritten {
		b.edit(func(n *notes) { n.HasWritten = true })
	}
}

// noteRewrites notes that documents are being delivered again.
func (b *notebook) noteRewrites() { b.ofJob().edit(func(n *notes) { n.HasRewrites = true }) }

// basis returns a text that changes with the settings, and when the job starts over. The progress
// of an operation is valid only under one basis.
func (b *notebook) basis() string {
	n := b.read()
	settings := toJSON(n.Settings)
	if b.agenda != nil {
		settings = b.ofJob().basis()
	}
	return shortHash(settings, fmt.Sprint(n.SettingsChanges), fmt.Sprint(b.committer.current().Lineage))
}
