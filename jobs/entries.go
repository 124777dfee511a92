package jobs

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"regexp"
	"slices"

	"github.com/couchflow/couchflow/internal/encoding/settings"
	"github.com/couchflow/couchflow/jobs/internal/config"
	"github.com/couchflow/couchflow/jobs/internal/records"
)

var entryID = regexp.MustCompile(`^[\pL\pN_][\pL\pN_.:@ -]{0,99}$`)

// A list holds the outputs of one type that jobs are copied from, or with no type the inputs.
type list struct {
	m          *Manager
	outputType string
}

// name is that of its route, and the kind of its records.
func (l list) name() string {
	if l.outputType == "" {
		return "inputs_changes"
	}
	return "outputs_" + l.outputType
}

// find returns an entry with its secrets. It is absent if there is none, or it cannot be read.
func find(stored []records.Record, id string) *settings.Node {
	if i := slices.IndexFunc(stored, func(r records.Record) bool { return r.ID == id }); i >= 0 {
		if n, err := settings.Parse("", stored[i].Body); err == nil {
			return n
		}
	}
	return &settings.Node{}
}

// get refuses an id that it lacks with the given status.
func (l list) get(ctx context.Context, id string, status int) (*settings.Node, error) {
	stored, err := l.m.records.List(ctx, l.name())
	entry := find(stored, id)
	if err == nil && entry.Kind == 0 {
		err = refuse(status, map[int]string{http.StatusBadRequest: "invalid", http.StatusNotFound: "not_found"}[status], "%s has no entry with the id %.100q", l.name(), id)
	}
	return entry, err
}

func (l list) show(c *call) (any, error) {
	stored, err := l.m.records.List(c.Context(), l.name())
	entries := []json.RawMessage{}
	for i, record := range stored {
		entry := find(stored[i:i+1], record.ID)
		l.m.secrets.Hide(entry)
		entries, err = append(entries, entry.JSON()), errors.Join(err, record.Err)
	}
	return object{"src": entries}, err
}

// post replaces the whole list, or adds one entry.
func (l list) post(c *call) (any, error) {
	body, err := c.body()
	if err != nil {
		return nil, err
	}
	if src := body.Get("src"); src.Kind == '[' {
		warnings, err := l.save(c.Context(), src.Children, func(stored []records.Record) ([]records.Record, error) { return stored, nil })
		return object{"status": "ok", "count": len(src.Children), "warnings": warnings}, err
	}
	id := body.Get("id").Text
	warnings, err := l.save(c.Context(), []*settings.Node{body}, func(stored []records.Record) ([]records.Record, error) {
		if find(stored, id).Kind != 0 {
			return nil, refuse(http.StatusConflict, "name_taken", "there is an entry with the id %q; PUT replaces it", id)
		}
		return nil, nil
	})
	c.status = http.StatusCreated
	return object{"status": "ok", "id": id, "warnings": warnings}, err
}

func (l list) put(c *call) (any, error) {
	body, err := c.body()
	id := c.PathValue("id")
	if err != nil {
		return nil, err
	} else if given := body.Get("id"); given.Given() && given.Text != id {
		return nil, invalid("the body has another id than the path")
	}
	warnings, err := l.save(c.Context(), []*settings.Node{body.With("id", settings.String(id))}, func([]records.Record) ([]records.Record, error) { return nil, nil })
	return object{"status": "ok", "id": id, "warnings": warnings}, err
}

// save stores all the entries or none, in place of those that dropped chooses.
func (l list) save(ctx context.Context, entries []*settings.Node, dropped func(stored []records.Record) ([]records.Record, error)) ([]string, error) {
	l.m.editing.Lock()
	defer l.m.editing.Unlock()
	stored, err := l.m.records.List(ctx, l.name())
	if err != nil {
		return nil, err
	}
	old, err := dropped(stored)
	if err != nil {
		return nil, err
	}
	var changes []records.Record
	for _, record := range old {
		changes = append(changes, records.Record{ID: record.ID})
	}
	var mistakes settings.Mistakes
	warnings, seen := []string{}, map[string]bool{}
	for _, entry := range entries {
		id := entry.Get("id")
		if id.Kind != '"' || !entryID.MatchString(id.Text) || seen[id.Text] {
			mistakes = append(mistakes, settings.Mistake{Key: id.Path, Message: "each entry needs an id of its own, of up to 100 letters, digits and marks such as - and _"})
		}
		seen[id.Text] = true
		read, more := l.read(entry, stored)
		mistakes, warnings = append(mistakes, more...), append(warnings, read.Warnings...)
		changes = append(changes, records.Record{ID: id.Text, Body: entry.JSON()})
	}
	if len(mistakes) > 0 {
		return nil, mistakes
	}
	return warnings, l.m.records.Write(ctx, l.name(), changes...)
}

// read puts the stored secrets in the place of an entry's masks, and checks it.
func (l list) read(entry *settings.Node, stored []records.Record) (*config.Job, settings.Mistakes) {
	mistakes := l.m.secrets.Restore(entry, find(stored, entry.Get("id").Text))
	read, err := l.m.loader.Entry(l.outputType, entry)
	return read, append(mistakes, settings.MistakesOf(err)...)
}

// delete leaves the jobs that have a copy of the entry as they are.
func (l list) delete(c *call) (any, error) {
	id := c.PathValue("id")
	_, err := l.save(c.Context(), nil, func(stored []records.Record) ([]records.Record, error) {
		if !slices.ContainsFunc(stored, func(r records.Record) bool { return r.ID == id }) {
			return nil, refuse(http.StatusNotFound, "not_found", "%s has no entry with that id", l.name())
		}
		return []records.Record{{ID: id}}, nil
	})
	return object{"status": "ok", "id": id}, err
}
