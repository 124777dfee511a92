package attachtest_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach/attachtest"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

type document struct {
	rev   int
	files map[string][]byte
	// extra holds further members of the body.
	extra     map[string]any
	isDeleted bool
}

// A mover copies files from one map to another, and its write-back deletes their document. It is
// correct, unless it is given a flaw.
type mover struct {
	flaw   string
	isDown bool
	starts int

	mu     sync.Mutex
	docs   map[string]document
	copies map[string][]byte
}

func newMover(flaw string) *mover {
	return &mover{flaw: flaw, docs: map[string]document{}, copies: map[string][]byte{}}
}

func (m *mover) put(_ context.Context, id string, files map[string][]byte) error {
	m.docs[id] = document{rev: m.docs[id].rev + 1, files: files}
	return nil
}

func (m *mover) get(_ context.Context, id string) (couchflow.Change, error) {
	doc := m.docs[id]
	c := couchflow.Change{ID: id, Origin: "db", Rev: strconv.Itoa(doc.rev)}
	if doc.isDeleted {
		c.Op = couchflow.Delete
	}
	stubs := map[string]bool{}
	for name := range doc.files {
		stubs[name] = true
		c.Attachments = append(c.Attachments, couchflow.Attachment{Name: name})
	}
	members := map[string]any{"_id": id, "_rev": c.Rev, "_attachments": stubs}
	maps.Copy(members, doc.extra)
	var err error
	c.Doc, err = json.Marshal(members)
	return c, err
}

func (m *mover) key(id, name string) string {
	if m.flaw == "joins id and name" {
		return id + "/" + name
	}
	return fmt.Sprintf("%q %s", id, name)
}

func (m *mover) readCopy(_ context.Context, handled couchflow.Change, name string) ([]byte, error) {
	var body struct{ Links map[string]string }
	if err := json.Unmarshal(handled.Doc, &body); err != nil {
		return nil, err
	}
	content, ok := m.copies[body.Links[name]]
	if !ok {
		return nil, fs.ErrNotExist
	}
	return content, nil
}

func (m *mover) countCopies(context.Context) (int, error) { return len(m.copies), nil }

func (m *mover) damage(_ context.Context, handled couchflow.Change, name string) error {
	m.copies[m.key(handled.ID, name)] = []byte("rot")
	return nil
}

func (m *mover) cutOff() (restore func()) {
	m.isDown = true
	return func() { m.isDown = false }
}

func (m *mover) Start(context.Context, couchflow.Env) error {
	m.starts++
	if m.flaw == "empties its store at each start" {
		clear(m.copies)
	}
	return nil
}

func parse(body []byte) (members map[string]any) {
	decoder := json.NewDecoder(bytes.NewReader(body))
	decoder.UseNumber()
	_ = decoder.Decode(&members) // The suite's bodies are valid.
	return members
}

// withLinks returns the change for the sink.
func (m *mover) withLinks(req couchflow.AttachmentRequest) couchflow.Change {
	c := req.Change
	members := parse(c.Doc)
	switch m.flaw {
	case "starts from the source's body":
		members = parse(req.SourceDoc)
	case "rounds numbers":
		_ = json.Unmarshal(c.Doc, &members)
	case "drops the stubs":
		delete(members, "_attachments")
	}
	links := map[string]string{}
	for _, a := range c.Attachments {
		links[a.Name] = m.key(c.ID, a.Name)
	}
	members["links"] = links
	c.Doc, _ = json.Marshal(members) // What was decoded also encodes.
	return c
}

func (m *mover) Handle(ctx context.Context, req couchflow.AttachmentRequest) (couchflow.Handled, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	switch {
	case req.Change.Op != couchflow.Upsert && m.flaw == "fails for a tombstone":
		return couchflow.Handled{}, errors.New("no such document")
	case req.Change.Op != couchflow.Upsert:
		return couchflow.Handled{}, couchflow.ErrSkip
	case m.isDown && req.Previous != nil && m.flaw == "gives up in an outage", ctx.Err() != nil && m.flaw == "stops copying in silence":
		return couchflow.Handled{Change: req.Change}, nil
	case m.isDown:
		return couchflow.Handled{}, errors.New("down")
	case couchflow.EnvFrom(ctx).DryRun && m.flaw != "copies in a dry run":
		return couchflow.Handled{Change: req.Change}, nil
	case m.flaw == "copies removed files":
		req.Change.Attachments = append(req.Change.Attachments, req.Removed...)
	case m.flaw == "edits the request":
		req.Change.Attachments[0].Key = "key"
	}
	m.copyFiles(req)
	handled := couchflow.Handled{Change: m.withLinks(req)}
	if len(req.Change.Attachments) > 0 && len(req.Removed) == 0 || m.flaw == "deletes files without a copy" {
		handled.WriteBack = func(context.Context) error { return m.deleteDocument(req.Change) }
	}
	if m.flaw == "deletes before the sink has the document" {
		return handled, handled.WriteBack(ctx)
	}
	return handled, nil
}

func (m *mover) copyFiles(req couchflow.AttachmentRequest) {
	for _, a := range req.Change.Attachments {
		key, content := m.key(req.Change.ID, a.Name), m.docs[req.Change.ID].files[a.Name]
		if m.flaw == "cuts large files" {
			content = content[:min(len(content), 1<<16)]
		}
		if m.copies[key] == nil || m.flaw != "believes any copy" {
			m.copies[key] = content
		}
	}
}

func (m *mover) deleteDocument(c couchflow.Change) error {
	doc := m.docs[c.ID]
	switch {
	case doc.isDeleted && m.flaw == "cannot write back twice":
		return errors.New("no such document")
	case strconv.Itoa(doc.rev) != c.Rev && m.flaw != "deletes any revision":
		return nil
	}
	tombstone := document{rev: doc.rev + 1, isDeleted: true}
	if m.flaw == "writes the transformed body back" {
		tombstone.extra = parse(c.Doc)
	}
	m.docs[c.ID] = tombstone
	return nil
}

func (m *mover) HoldsState() bool { return m.flaw == "says that it holds state" }

func (m *mover) RequiredLinks() string {
	if m.flaw == "requires no links" {
		return ""
	}
	return "links"
}

func (m *mover) Version() string {
	if m.flaw == "counts starts in its version" {
		return strconv.Itoa(m.starts)
	}
	return "mover"
}

func (m *mover) VerifyFiles(_ context.Context, req couchflow.AttachmentRequest, _ couchflow.Depth) (couchflow.VerifiedFiles, error) {
	if req.Change.Op != couchflow.Upsert && m.flaw != "verifies what it would skip" {
		return couchflow.VerifiedFiles{}, couchflow.ErrSkip
	}
	verified := couchflow.VerifiedFiles{Change: m.withLinks(req)}
	for _, a := range req.Change.Attachments {
		content, ok := m.copies[m.key(req.Change.ID, a.Name)]
		if !ok || !bytes.Equal(content, m.docs[req.Change.ID].files[a.Name]) && m.flaw != "verifies no content" {
			verified.Missing++
		}
	}
	switch m.flaw {
	case "verifies without links":
		verified.Change = req.Change
	case "repairs while it verifies":
		m.copyFiles(req)
	}
	return verified, nil
}

func (m *mover) Erase(_ context.Context, docs []couchflow.Change) (couchflow.Erasure, error) {
	if m.starts == 0 && m.flaw == "erases only once started" {
		return couchflow.Erasure{}, errors.New("not started")
	}
	for _, c := range docs {
		prefix := m.key(c.ID, "")
		switch m.flaw {
		case "erases by prefix":
			prefix = `"` + c.ID
		case "erases only the current files":
			prefix = m.key(c.ID, "photo")
		}
		maps.DeleteFunc(m.copies, func(key string, _ []byte) bool { return strings.HasPrefix(key, prefix) })
	}
	return couchflow.Erasure{}, nil
}

func TestConformance(t *testing.T) {
	attachtest.Run(t, func(*testing.T) attachtest.Target {
		m := newMover(testenv.Flaw())
		return attachtest.Target{Handler: m, Put: m.put, Get: m.get, ReadCopy: m.readCopy, CountCopies: m.countCopies, Damage: m.damage, CutOff: m.cutOff}
	})
}

func TestSuiteFindsFlaws(t *testing.T) {
	testenv.RequireSuiteFindsFlaws(t, "TestConformance", map[string]string{
		"cuts large files":                         "each file is copied whole",
		"drops the stubs":                          "a document without files",
		"fails for a tombstone":                    "a delete or removal",
		"starts from the source's body":            "the sink gets the transformed body",
		"rounds numbers":                           "the sink gets the transformed body",
		"writes the transformed body back":         "the sink gets the transformed body",
		"copies removed files":                     "a file that a transformer removed",
		"deletes files without a copy":             "a file that a transformer removed",
		"believes any copy":                        "a replaced file",
		"joins id and name":                        "similar ids and names",
		"edits the request":                        "the request is not modified",
		"deletes before the sink has the document": "only a write-back changes the source",
		"cannot write back twice":                  "a write-back can be repeated",
		"deletes any revision":                     "a write-back takes no file",
		"stops copying in silence":                 "a cancelled call",
		"gives up in an outage":                    "an outage is transient",
		"empties its store at each start":          "starting again",
		"copies in a dry run":                      "a dry run writes nothing",

		"says that it holds state":      "a write-back that removes something",
		"requires no links":             "a write-back that removes something",
		"verifies without links":        "verifying gives the body",
		"repairs while it verifies":     "verifying counts a file",
		"verifies what it would skip":   "verifying skips the deletes",
		"verifies no content":           "a damaged copy",
		"erases by prefix":              "erasing takes every file",
		"erases only the current files": "erasing takes every file",
		"erases only once started":      "erasing needs no start",
		"counts starts in its version":  "the version is stable",
	})
}
