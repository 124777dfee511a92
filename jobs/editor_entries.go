package jobs

import (
	"context"
	"encoding/json"
	"errors"
	"regexp"
	"slices"

	"github.com/couchflow/couchflow/internal/encoding/settings"
	"github.com/couchflow/couchflow/jobs/internal/config"
	"github.com/couchflow/couchflow/jobs/internal/store"
)

var validEntryID = regexp.MustCompile(`^[\pL\pN_][\pL\pN_.:@ -]{0,99}$`)

// An entryList holds the saved outputs of one type, or with no type the saved inputs. Jobs are made of copies of them.
type entryList struct{ outputType string }

// name is the list's name in routes and in the state.
func (l entryList) name() string {
	if l.outputType == "" {
		return "inputs_changes"
	}
	return "outputs_" + l.outputType
}

// findEntry returns an entry with its secrets. The result is absent if there is no such entry, or it cannot be read.
func findEntry(stored []store.Record, id string) *settings.Node {
	if i := slices.IndexFunc(stored, func(record store.Record) bool { return record.ID == id }); i >= 0 {
		if entry, err := settings.Parse("", stored[i].Body); err == nil {
			return entry
		}
	}
	return &settings.Node{}
}

// listEntries returns a list's entries without their secrets.
func (e *editor) listEntries(ctx context.Context, list entryList) ([]json.RawMessage, error) {
	stored, err := e.store.Entries(ctx, list.name())
	if err != nil {
		return nil, err
	}
	entries := []json.RawMessage{}
	for _, record := range stored {
		if record.Err != nil && !errors.Is(record.Err, store.ErrCannotDecrypt) {
			return nil, record.Err
		}
		masked, _ := maskSecrets(e.secrets, record.Body)
		entries = append(entries, masked)
	}
	return entries, nil
}

// A saveMode says what saving entries does to the entries that the list has already.
type saveMode int

const (
	addOnly      saveMode = iota // An entry with the same ID is a conflict.
	addOrReplace                 // An entry with the same ID is replaced.
	replaceList                  // All the entries are replaced.
)

// saveEntries stores all the given entries or none, and returns their warnings.
func (e *editor) saveEntries(ctx context.Context, list entryList, entries []*settings.Node, mode saveMode) ([]string, error) {
	ctx, cancel := withoutCaller(ctx)
	defer cancel()
	var warnings []string
	_, err := e.store.Update(ctx, func(tx *store.Tx) error {
		stored, err := tx.Entries(ctx, list.name())
		if err != nil {
			return err
		}
		if warnings, err = e.validateEntries(list, entries, stored, mode); err != nil {
			return err
		}
		if mode == replaceList {
			if err := tx.DeleteEntries(ctx, list.name()); err != nil {
				return err
			}
		}
		for _, entry := range entries {
			if err := tx.PutEntry(ctx, list.name(), entry.Get("id").Text, entry.JSON()); err != nil {
				return asRefusal(err)
			}
		}
		return nil
	})
	return orEmpty(warnings), err
}

func (e *editor) validateEntries(list entryList, entries []*settings.Node, stored []store.Record, mode saveMode) (warnings []string, err error) {
	var problems settings.ValidationErrors
	isSeen := map[string]bool{}
	for _, entry := range entries {
		id := entry.Get("id")
		if mode == addOnly && findEntry(stored, id.Text).Kind != 0 {
			return nil, refuse(codeNameTaken, "there is an entry with the id %q; PUT replaces it", id.Text)
		}
		if id.Kind != '"' || !validEntryID.MatchString(id.Text) || isSeen[id.Text] {
			const message = "each entry needs an id of its own, of up to 100 letters, digits and marks such as - and _"
			problems = append(problems, settings.ValidationError{Key: id.Path, Message: message})
		}
		isSeen[id.Text] = true
		job, more := e.readEntry(list, entry, stored)
		problems = append(problems, more...)
		warnings = append(warnings, job.Warnings...)
	}
	if len(problems) > 0 {
		return nil, problems
	}
	return warnings, nil
}

// readEntry puts the stored secrets in place of an entry's masks, and validates the entry.
func (e *editor) readEntry(list entryList, entry *settings.Node, stored []store.Record) (*config.Job, settings.ValidationErrors) {
	readable := slices.DeleteFunc(slices.Clone(stored), func(record store.Record) bool { return record.Err != nil })
	problems := e.secrets.Restore(entry, findEntry(readable, entry.Get("id").Text))
	job, err := e.loader.Entry(list.outputType, entry)
	return job, append(problems, settings.ValidationErrorsOf(err)...)
}

// deleteEntry deletes a saved entry. The jobs that have a copy of it stay as they are.
func (e *editor) deleteEntry(ctx context.Context, list entryList, id string) error {
	errAbsent := refuse(codeNotFound, "%s has no entry with that id", list.name())
	if !validEntryID.MatchString(id) {
		return errAbsent
	}
	_, err := e.store.Update(ctx, func(tx *store.Tx) error {
		existed, err := tx.DeleteEntry(ctx, list.name(), id)
		if err == nil && !existed {
			return errAbsent
		}
		return err
	})
	return err
}
