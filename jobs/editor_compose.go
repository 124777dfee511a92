package jobs

import (
	"bytes"
	"context"
	"slices"
	"strings"

	"github.com/google/uuid"

	"github.com/couchflow/couchflow/internal/encoding/settings"
	"github.com/couchflow/couchflow/jobs/internal/config"
)

// A side is the input or the output of a job document.
type side string

const (
	inputSide  side = "input"
	outputSide side = "output"
)

// listKey is the member of a job document that holds this side, in a list of one.
func (s side) listKey() string { return string(s) + "s" }

// idKey is the member of a request that names a saved entry for this side.
func (s side) idKey() string { return string(s) + "_id" }

// entryOf returns this side of a document. The result is absent if the document lacks it.
func (s side) entryOf(doc *settings.Node) *settings.Node {
	if entries := doc.Get(s.listKey()).Children; len(entries) > 0 {
		return entries[0]
	}
	return &settings.Node{}
}

func emptyObject() *settings.Node { return &settings.Node{Kind: '{'} }

// blocksWithSecrets returns the parts of a job document that can hold secrets, always in the same order.
func blocksWithSecrets(doc *settings.Node) []*settings.Node {
	return []*settings.Node{doc.Get("system"), inputSide.entryOf(doc), outputSide.entryOf(doc)}
}

// maskSecrets returns a job document or an entry without its secrets, and whether it had any.
func maskSecrets(secrets config.Secrets, document []byte) (masked []byte, hasSecrets bool) {
	doc, err := settings.Parse("", document)
	if err != nil {
		return document, false
	}
	original := doc.JSON()
	secrets.Hide(doc)
	masked = doc.JSON()
	return masked, !bytes.Equal(masked, original)
}

// requireSecrets refuses a job document that has masks in place of secrets, as one does that could not be decrypted.
func (e *editor) requireSecrets(doc *settings.Node) error {
	var problems settings.ValidationErrors
	for _, block := range blocksWithSecrets(doc) {
		problems = append(problems, e.secrets.Restore(block, &settings.Node{})...)
	}
	if len(problems) > 0 {
		return problems
	}
	return nil
}

// compose returns the document that a request's body makes of the stored one. A member that the body
// lacks is kept, and a mask keeps the stored secret. Each of the given sides must be there in the end.
func (e *editor) compose(ctx context.Context, id string, stored, body *settings.Node, sides ...side) (*settings.Node, error) {
	var problems settings.ValidationErrors
	storedBlocks := blocksWithSecrets(stored)
	for i, block := range blocksWithSecrets(body) {
		problems = append(problems, e.secrets.Restore(block, storedBlocks[i])...)
	}
	if len(problems) > 0 {
		return nil, problems
	}
	doc := stored.With("type", settings.String("job")).With("id", settings.String(id))
	for _, member := range body.Without("id", "state", "managed_by", inputSide.idKey(), outputSide.idKey()).Children {
		doc = doc.With(member.Name, member)
	}
	for _, side := range sides {
		var err error
		if doc, err = e.composeSide(ctx, doc, body, side); err != nil {
			return nil, err
		}
	}
	return doc, nil
}

// composeSide gives a document the saved entry that the body names for one side, if it names one.
func (e *editor) composeSide(ctx context.Context, doc, body *settings.Node, side side) (*settings.Node, error) {
	entryID := body.Get(side.idKey())
	switch {
	case entryID.Given() && body.Get(side.listKey()).Given():
		return nil, invalid("give either %s or %s", side.idKey(), side.listKey())
	case entryID.Given():
		return e.copyEntry(ctx, doc, side, entryID.Text, codeInvalid)
	case doc.Get(side.listKey()).Kind == 0:
		return nil, invalid("%s is required, unless %s has the %s itself", side.idKey(), side.listKey(), side)
	}
	return doc, nil
}

// copyEntry puts a saved entry, as it is, in one side of a document. It refuses with ifAbsent if there is no such entry.
func (e *editor) copyEntry(ctx context.Context, doc *settings.Node, side side, id string, ifAbsent code) (*settings.Node, error) {
	var list entryList
	if side == outputSide {
		list.outputType = strings.ToLower(doc.Get("output_type").Text)
		if !slices.Contains(config.OutputTypes(), list.outputType) {
			return nil, invalid("output_type must be one of %s", strings.Join(config.OutputTypes(), ", "))
		}
	}
	stored, err := e.store.Entries(ctx, list.name())
	if err != nil {
		return nil, err
	}
	entry := findEntry(stored, id)
	if entry.Kind == 0 {
		return nil, refuse(ifAbsent, "%s has no entry with the id %.100q", list.name(), id)
	}
	return doc.With(side.listKey(), &settings.Node{Kind: '[', Children: []*settings.Node{entry}}), nil
}

// composeDraft returns the ID and the document that saving a body would give, without saving it.
// If the body has the ID of a saved job, the draft may keep that job's secrets.
func (e *editor) composeDraft(ctx context.Context, body *settings.Node, sides ...side) (id string, doc *settings.Node, err error) {
	id = body.Get("id").Text
	stored := emptyObject()
	if id == "" {
		id = uuid.NewString()
	} else if _, stored, err = e.findDocument(id); err != nil {
		return "", nil, err
	}
	doc, err = e.compose(ctx, id, stored, body, sides...)
	return id, doc, err
}
