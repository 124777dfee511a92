package couchflow

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/couchflow/couchflow/internal/engine/flow"
)

// exampleOrigins is how many origins a warning about the copy names.
const exampleOrigins = 3

// An originsNote sums up the notes of a job's origins, in the job's own notes. Its size is bounded.
type originsNote struct {
	Doubts        []Doubt  `json:"doubts,omitempty"`
	NeedsBackfill string   `json:"needs_backfill,omitempty"`
	Warnings      []string `json:"warnings,omitempty"`
	Unrepaired    int64    `json:"unrepaired,omitempty"`
}

// A matter is something that a person should know about some origins.
type matter struct {
	kind matterKind
	text string // the doubt, or the reason for the backfill
}

type matterKind uint8

const (
	matterDoubt matterKind = iota
	matterNeedsBackfill
	matterUnrepaired
	matterWithheldRemoval
	matterFailedBackfill
	matterFailedRemoval
)

// An agendaEntry is what the notes of one origin call for.
type agendaEntry struct {
	doubts     []doubtNote
	backfill   backfillNote // its Reason is empty if there is none
	removal    removalNote  // its SeenAt is zero if there is none
	removedAt  time.Time    // zero unless that is within vanishWindow
	unrepaired int64

	rests [choreKinds]rest
}

// A rest keeps unasked work of one kind away from an origin for a while.
type rest struct {
	until    time.Time
	failures int // in a row
}

func (e agendaEntry) needs(kind choreKind) bool {
	switch kind {
	case choreBackfill:
		return e.backfill.IsDue
	case choreVerify:
		return slices.ContainsFunc(e.doubts, func(note doubtNote) bool { return note.IsDue })
	default:
		return !e.removal.SeenAt.IsZero() && !e.removal.IsWithheld
	}
}

func (e agendaEntry) hasFailed(kind choreKind) bool {
	return e.needs(kind) && e.rests[kind].failures > 0
}

func (e agendaEntry) matters() (matters []matter) {
	for _, note := range e.doubts {
		matters = append(matters, matter{matterDoubt, string(note.Doubt)})
	}
	addIf := func(isSo bool, m matter) {
		if isSo {
			matters = append(matters, m)
		}
	}
	addIf(e.backfill.Reason != "" && !e.backfill.IsDue, matter{matterNeedsBackfill, e.backfill.Reason})
	addIf(e.unrepaired > 0, matter{kind: matterUnrepaired})
	addIf(e.removal.IsWithheld, matter{kind: matterWithheldRemoval})
	addIf(e.hasFailed(choreBackfill), matter{kind: matterFailedBackfill})
	addIf(e.hasFailed(choreRemove), matter{kind: matterFailedRemoval})
	return matters
}

func (e agendaEntry) isEmpty() bool {
	return len(e.doubts) == 0 && e.backfill.Reason == "" && e.removal.SeenAt.IsZero() && e.removedAt.IsZero() &&
		e.unrepaired == 0 && !e.rests[choreVerify].until.After(time.Now())
}

// An originSet is a set of names, of which it keeps a few at hand.
type originSet struct {
	members  map[string]bool
	examples []string
}

func (s *originSet) String() string {
	s.examples = slices.DeleteFunc(s.examples, func(name string) bool { return !s.members[name] })
	for name := range s.members {
		if len(s.examples) == min(exampleOrigins, len(s.members)) {
			break
		}
		if !slices.Contains(s.examples, name) {
			s.examples = append(s.examples, name)
		}
	}
	var names []string
	for _, name := range slices.Sorted(slices.Values(s.examples)) {
		names = append(names, fmt.Sprintf("%.200q", name))
	}
	list := strings.Join(names, ", ")
	if more := len(s.members) - len(names); more > 0 {
		list += fmt.Sprintf(" and %d more", more)
	}
	return list
}

// An agenda has an entry for each origin whose notes call for work or for a warning, so that the upkeep
// need not open the others. It sums them up in the job's notes. It is safe for concurrent use.
type agenda struct {
	notebook *notebook // the job's

	mu         sync.Mutex
	entries    map[string]agendaEntry
	matters    map[matter]*originSet
	unrepaired int64
	removing   map[string]bool // the origins whose documents are being removed
}

func newAgenda(job *notebook) *agenda {
	return &agenda{notebook: job, entries: map[string]agendaEntry{}, matters: map[matter]*originSet{}, removing: map[string]bool{}}
}

// load takes a stored origin at the start of a run. publish must follow the last.
func (a *agenda) load(saved OriginCheckpoint) {
	cfg := a.notebook.cfg
	n, _ := cfg.originNotesOf(saved.Checkpoint) // Damaged notes halt the job when the origin is opened.
	a.mu.Lock()
	defer a.mu.Unlock()
	if e := (agendaEntry{}).with(n); !e.isEmpty() && cfg.selects(saved.Origin) {
		a.setLocked(saved.Origin, e)
	}
}

// with returns the entry that an origin with the given notes has.
func (e agendaEntry) with(n notes) agendaEntry {
	next := agendaEntry{doubts: n.Doubts, unrepaired: max(n.Unrepaired, n.UnrepairedContents), rests: e.rests}
	if n.Backfill != nil {
		next.backfill = *n.Backfill
	}
	if n.Removal != nil {
		next.removal = *n.Removal
	}
	if time.Since(n.RemovedAt) < vanishWindow {
		next.removedAt = n.RemovedAt
	}
	for kind := range choreKinds {
		if !next.needs(kind) && next.rests[kind].failures > 0 {
			next.rests[kind] = rest{}
		}
	}
	return next
}

// note takes each new state of an origin's notes.
func (a *agenda) note(origin string, n notes) {
	a.edit(origin, func(e *agendaEntry) { *e = e.with(n) })
}

// rest keeps work of a kind away from an origin for a while.
func (a *agenda) rest(kind choreKind, origin string, d time.Duration) {
	a.edit(origin, func(e *agendaEntry) { e.rests[kind] = rest{until: time.Now().Add(d)} })
}

// backOff notes that work of a kind has failed for an origin.
func (a *agenda) backOff(kind choreKind, origin string) {
	a.edit(origin, func(e *agendaEntry) {
		failures := e.rests[kind].failures + 1
		e.rests[kind] = rest{until: time.Now().Add(choreBackoff(failures)), failures: failures}
	})
}

func (a *agenda) edit(origin string, change func(*agendaEntry)) {
	a.mu.Lock()
	defer a.mu.Unlock()
	e, wasKept := a.entries[origin]
	change(&e)
	if !wasKept && e.isEmpty() {
		return
	}
	for _, m := range a.setLocked(origin, e) {
		a.notebook.cfg.env.Logger.Warn("the copy needs attention", "warning", a.describeLocked(m))
	}
	a.publishLocked()
}

// setLocked replaces an entry, and returns the matters that no origin had before.
func (a *agenda) setLocked(origin string, e agendaEntry) (added []matter) {
	old, matters := a.entries[origin], e.matters()
	a.unrepaired += e.unrepaired - old.unrepaired
	for _, m := range matters {
		if a.matters[m] == nil {
			a.matters[m] = &originSet{members: map[string]bool{}}
			added = append(added, m)
		}
		a.matters[m].members[origin] = true
	}
	for _, m := range old.matters() {
		if !slices.Contains(matters, m) {
			delete(a.matters[m].members, origin)
		}
		if len(a.matters[m].members) == 0 {
			delete(a.matters, m)
		}
	}
	a.entries[origin] = e
	if e.isEmpty() {
		delete(a.entries, origin)
	}
	return added
}

func (a *agenda) describeLocked(m matter) string {
	origins := a.matters[m]
	switch m.kind {
	case matterUnrepaired:
		return fmt.Sprintf("verifications left %s, in %s. Verify again once they are dealt with", countDifferences(a.unrepaired), origins)
	case matterWithheldRemoval:
		return fmt.Sprintf("many databases have vanished at once, or the job was reset as they did, so the sink keeps the documents of %s. "+
			"To remove them, verify with a forced removal of extra documents", origins)
	case matterFailedBackfill:
		return fmt.Sprintf("the backfill of %s has failed, and will be tried again", origins)
	case matterFailedRemoval:
		return fmt.Sprintf("the former documents of %s could not be removed yet, which will be tried again", origins)
	default:
		return fmt.Sprintf("%s (in %s)", m.text, origins)
	}
}

// publish puts the sum of the entries in the job's notes, which also wakes the upkeep.
func (a *agenda) publish() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.publishLocked()
}

func (a *agenda) publishLocked() {
	sum := originsNote{Unrepaired: a.unrepaired}
	var reasons []string
	inOrder := func(x, y matter) int { return cmp.Or(cmp.Compare(x.kind, y.kind), cmp.Compare(x.text, y.text)) }
	for _, m := range slices.SortedFunc(maps.Keys(a.matters), inOrder) {
		text := a.describeLocked(m)
		switch m.kind {
		case matterDoubt:
			sum.Doubts = append(sum.Doubts, Doubt(text))
		case matterNeedsBackfill:
			reasons = append(reasons, text)
		default:
			sum.Warnings = append(sum.Warnings, text)
		}
	}
	sum.NeedsBackfill = strings.Join(reasons, ", and ")
	a.notebook.edit(func(n *notes) { n.Origins = sum })
}

// filter returns the origins whose entries match, in order.
func (a *agenda) filter(match func(agendaEntry) bool) (origins []string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for origin, e := range a.entries {
		if match(e) {
			origins = append(origins, origin)
		}
	}
	slices.Sort(origins)
	return origins
}

// due returns the origins for which work of a kind is due now, in order.
func (a *agenda) due(kind choreKind) []string {
	return a.filter(func(e agendaEntry) bool { return e.needs(kind) && !e.rests[kind].until.After(time.Now()) })
}

// soonest returns the earliest of the times that timeOf gives, where the zero time means never. It stops at one that has passed.
func (a *agenda) soonest(timeOf func(agendaEntry) time.Time) (at time.Time) {
	a.mu.Lock()
	defer a.mu.Unlock()
	now := time.Now()
	for _, e := range a.entries {
		at = earliest(at, timeOf(e))
		if !at.IsZero() && !at.After(now) {
			break
		}
	}
	return at
}

func choreBackoff(failures int) time.Duration {
	return flow.Backoff(failures, 10*time.Second, time.Hour)
}
