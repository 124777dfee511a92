package jobs

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"slices"
	"strings"

	"github.com/google/uuid"

	"github.com/couchflow/couchflow/internal/encoding/settings"
	"github.com/couchflow/couchflow/jobs/internal/config"
	"github.com/couchflow/couchflow/jobs/internal/records"
)

// createJob leaves the job idle, to be started.
func (m *Manager) createJob(c *call) (any, error) {
	body, err := c.body()
	if err != nil {
		return nil, err
	}
	m.editing.Lock()
	defer m.editing.Unlock()
	id := uuid.NewString()
	doc, err := m.compose(c.Context(), id, &settings.Node{Kind: '{'}, body.Without("id"), "input", "output")
	if err != nil {
		return nil, err
	}
	if !doc.Get("name").Given() {
		doc = doc.With("name", settings.String(cmp.Or(firstOf(doc, "inputs").Get("id").Text, "job")+"-"+id[:8]))
	}
	if m.hasPeers() { // Before the document, which another replica would otherwise start.
		if err := m.note(c.Context(), kindNew, id, true); err != nil {
			return nil, err
		}
		m.update(func() { m.fresh[id] = true })
	}
	def, err := m.saveDocument(c.Context(), id, nil, doc)
	if err != nil {
		if m.hasPeers() {
			err = cmp.Or(m.unmarkNew(c.Context(), id), err)
		}
		return nil, err
	}
	c.status = http.StatusCreated
	return saved(def), nil
}

func saved(def *definition) object {
	return object{"status": "ok", "job_id": def.id, "name": def.name, "warnings": append([]string{}, def.config.Warnings...)}
}

func firstOf(doc *settings.Node, list string) *settings.Node {
	return append(slices.Clip(doc.Get(list).Children), &settings.Node{})[0]
}

// compose returns the document that a request makes of the stored one. A member that the
// request lacks is kept, and input_id or output_id copies an entry.
func (m *Manager) compose(ctx context.Context, id string, stored, body *settings.Node, sides ...string) (*settings.Node, error) {
	mistakes := m.secrets.Restore(body.Get("system"), stored.Get("system"))
	for _, list := range []string{"inputs", "outputs"} {
		mistakes = append(mistakes, m.secrets.Restore(firstOf(body, list), firstOf(stored, list))...)
	}
	if len(mistakes) > 0 {
		return nil, mistakes
	}
	doc := stored.With("type", settings.String("job")).With("id", settings.String(id))
	for _, member := range body.Without("id", "state", "managed_by", "input_id", "output_id").Children {
		doc = doc.With(member.Name, member)
	}
	for _, side := range sides {
		var err error
		if doc, err = m.withSide(ctx, doc, body, side); err != nil {
			return nil, err
		}
	}
	return doc, nil
}

// withSide gives a document the input or output whose id a request names, if it names one.
func (m *Manager) withSide(ctx context.Context, doc, body *settings.Node, side string) (*settings.Node, error) {
	switch entryID := body.Get(side + "_id"); {
	case entryID.Given() && body.Get(side+"s").Given():
		return nil, invalid("give either %s_id or %[1]ss", side)
	case entryID.Given():
		return m.copyEntry(ctx, doc, side, entryID.Text, http.StatusBadRequest)
	case doc.Get(side+"s").Kind == 0:
		return nil, invalid("%s_id is required, unless %[1]ss has the %[1]s itself", side)
	}
	return doc, nil
}

// copyEntry puts the entry with that id, as it is, in a document's inputs or outputs.
func (m *Manager) copyEntry(ctx context.Context, doc *settings.Node, side, id string, ifAbsent int) (*settings.Node, error) {
	from := list{m: m}
	if side == "output" {
		if from.outputType = strings.ToLower(doc.Get("output_type").Text); !slices.Contains(config.OutputTypes(), from.outputType) {
			return nil, invalid("output_type must be one of %s", strings.Join(config.OutputTypes(), ", "))
		}
	}
	entry, err := from.get(ctx, id, ifAbsent)
	return doc.With(side+"s", &settings.Node{Kind: '[', Children: []*settings.Node{entry}}), err
}

// saveDocument checks a document, stores it in the place of old and gives it to its job, which it does not restart.
func (m *Manager) saveDocument(ctx context.Context, id string, old []byte, doc *settings.Node) (*definition, error) {
	def := m.definitionOf(id, doc.JSON())
	if def.err != nil {
		return nil, def.err
	} else if err := m.checkUnique(def, func(other *definition) bool { return other.id == id }); err != nil {
		return nil, err
	}
	// A caller that hangs up must not leave the DB and the job at odds.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), recordTimeout)
	defer cancel()
	_, warnings, err := m.checkPlaces(ctx, def)
	if err != nil {
		return nil, err
	}
	def.config.Warnings = append(def.config.Warnings, warnings...)
	record, isSaved := records.Record{ID: id, Body: def.document}, true
	if old != nil && m.hasPeers() {
		isSaved, err = m.records.Replace(ctx, kindJob, old, record)
	} else {
		err = m.records.Write(ctx, kindJob, record)
	}
	if err != nil {
		return nil, err
	} else if !isSaved {
		return nil, refuse(http.StatusConflict, "changed", "the job was changed or deleted through another replica just now; read it again")
	}
	m.define(def)
	return def, nil
}

// editable returns a job's document, if the API may change it.
func (d *definition) editable() (*settings.Node, error) {
	if d.owner != byAPI {
		return nil, d.notYours()
	}
	doc, err := settings.Parse("", d.document)
	if err != nil { // It may be of a later release, and must not be overwritten.
		return nil, refuse(http.StatusConflict, "read_only", "%w", d.err)
	}
	return doc, nil
}

// editJob saves what change makes of a job's document, and returns the job as it was before.
func (m *Manager) editJob(c *call, change func(stored *settings.Node) (*settings.Node, error)) (snapshot, *definition, error) {
	m.editing.Lock()
	defer m.editing.Unlock()
	j, old, err := m.find(c.PathValue("job_id"))
	if err != nil {
		return snapshot{}, nil, err
	}
	before := m.overview(j)
	doc, err := old.editable()
	if err != nil {
		return before, nil, err
	} else if before.isRemoved {
		return before, nil, ErrNotFound
	}
	if doc, err = change(doc); err != nil {
		return before, nil, err
	}
	def, err := m.saveDocument(c.Context(), old.id, old.document, doc)
	return before, def, err
}

// updateJob applies the change at once, unless the job is idle or stopped.
func (m *Manager) updateJob(c *call) (any, error) {
	body, err := c.body()
	id := c.PathValue("job_id")
	if err != nil {
		return nil, err
	} else if given := body.Get("id"); given.Given() && given.Text != id {
		return nil, invalid("the body has another id than the path")
	}
	before, def, err := m.editJob(c, func(stored *settings.Node) (*settings.Node, error) {
		return m.compose(c.Context(), id, stored, body, "input", "output")
	})
	if err != nil {
		return nil, err
	}
	if before.State == StateError || before.State == StateRunning && (before.needsRestart || !before.def.runsAs(def)) || before.Enabled != def.enabled {
		err = m.settleEverywhere(c.Context(), order{Job: id, Restart: true})
	}
	return saved(def), err
}

func (m *Manager) refreshInput(c *call) (any, error)  { return m.refresh(c, "input") }
func (m *Manager) refreshOutput(c *call) (any, error) { return m.refresh(c, "output") }

// refresh copies an entry again. A job that is running takes it at its next restart; one that
// has failed does at once, since the entry may be the cure, and so does one that is miscast.
func (m *Manager) refresh(c *call, side string) (any, error) {
	reply := object{"status": "ok", "job_id": c.PathValue("job_id")}
	before, _, err := m.editJob(c, func(stored *settings.Node) (*settings.Node, error) {
		id := firstOf(stored, side+"s").Get("id").Text
		if id == "" {
			return nil, refuse(http.StatusNotFound, "not_found", "the job's %s was given inline, so there is no entry to copy; change it with PUT", side)
		}
		if reply[side+"_id"] = id; side == "output" {
			reply["output_type"] = stored.Get("output_type").Text
		}
		return m.copyEntry(c.Context(), stored, side, id, http.StatusNotFound)
	})
	if err == nil && before.State == StateError {
		err = m.settleEverywhere(c.Context(), order{Job: before.ID, Restart: true})
	}
	return reply, err
}

// deleteJob refuses to take dead letters with it unasked, since they may be all that is
// left of their documents.
func (m *Manager) deleteJob(c *call) (any, error) {
	ctx, discards := context.WithoutCancel(c.Context()), c.URL.Query().Get("discard_dead_letters") == "true"
	id := c.PathValue("job_id")
	j, def, err := m.find(id)
	if err == nil && def.owner != byAPI {
		err = def.notYours()
	} else if err == nil && !discards { // So that a refusal seldom stops the job.
		err = m.checkNoLetters(ctx, def)
	}
	if err != nil {
		return nil, err
	}
	before := m.overview(j)
	if m.hasPeers() { // Withdrawing it stops it only here.
		err = m.Stop(ctx, id)
	}
	if err == nil {
		err = m.drainAndForget(ctx, id, discards)
	}
	if err != nil {
		if wasActive := before.State == StateRunning || before.State == StateError; wasActive && !errors.Is(err, ErrNotFound) {
			_ = m.Restart(ctx, id) // Its state shows if that fails.
		}
		return nil, err
	}
	if m.remove(j); discards {
		err = m.discardLetters(ctx, def, nil)
	}
	if m.update(func() { delete(m.stopped, id) }); def.config != nil {
		err = errors.Join(err, m.note(ctx, kindPlaces, def.config.Places.Checkpoint, false))
	}
	return object{"status": "ok", "job_id": id}, errors.Join(err, m.note(ctx, kindStopped, id, false))
}

// drainAndForget leaves the job withdrawn if it succeeds.
func (m *Manager) drainAndForget(ctx context.Context, id string, discards bool) error {
	j, def, err := m.withdraw(id, byAPI)
	if err != nil {
		return err
	}
	if m.settle(j, false); !discards { // The drain may have added some.
		err = m.checkNoLetters(ctx, def)
	}
	if err == nil {
		err = m.forget(ctx, def)
	}
	m.update(func() { j.removed = err == nil })
	return err
}

func (m *Manager) checkNoLetters(ctx context.Context, def *definition) error {
	ctx, cancel := context.WithTimeout(ctx, recordTimeout)
	defer cancel()
	_, letters := m.storesOf(def)
	n, err := letters.Count(ctx, def.id)
	if err == nil && n > 0 {
		err = refuse(http.StatusConflict, "has_dead_letters", "the job has %d dead letters; replay them, or add ?discard_dead_letters=true", n)
	}
	return err
}

// forget deletes a job's document.
func (m *Manager) forget(ctx context.Context, def *definition) error {
	m.editing.Lock() // So that what was read before cannot bring the job back.
	defer m.editing.Unlock()
	ctx, cancel := context.WithTimeout(ctx, recordTimeout)
	defer cancel()
	return m.records.Write(ctx, kindJob, records.Record{ID: def.id})
}
