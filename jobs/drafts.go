package jobs

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"net/http"

	"github.com/google/uuid"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/encoding/settings"
)

// A sample of documents fits in a request to infer a mapping.
const (
	sampledDocs  = 500
	sampledBytes = maxBodyBytes / 2
)

func (m *Manager) testJob(c *call, j *job) (any, error) {
	def := m.snapshot(j).def
	reply := m.tested(c.Context(), def)
	reply["job_id"] = def.id
	return reply, nil
}

func (m *Manager) tested(ctx context.Context, def *definition) object {
	failures, status, warnings := failuresOf(m.check(ctx, def)), "ok", []string{}
	if len(failures) > 0 {
		status = "failed"
	}
	if def.config != nil {
		warnings = append(warnings, def.config.Warnings...)
		if def.config.Output == "http" && len(failures) == 0 {
			warnings = append(warnings, "the output's host answers, but its path and login were not tried, since a request could set something off")
		}
	}
	return object{"status": status, "failures": failures, "warnings": warnings}
}

func failuresOf(err error) []object {
	failures := []object{}
	if joined, ok := err.(interface{ Unwrap() []error }); ok {
		for _, err := range joined.Unwrap() {
			failures = append(failures, failuresOf(err)...)
		}
	} else if failure, ok := errors.AsType[*couchflow.Error](err); ok {
		failures = append(failures, object{"stage": failure.Stage, "error": failure.Err.Error()})
	} else if err != nil {
		failures = append(failures, object{"stage": "config", "error": err.Error()})
	}
	return failures
}

// draft returns the document that saving a request would give, with the sides that are asked for.
func (m *Manager) draft(c *call, sides ...string) (id string, doc *settings.Node, _ error) {
	body, err := c.body()
	if err != nil {
		return "", nil, err
	}
	stored := &settings.Node{Kind: '{'}
	if id = body.Get("id").Text; id != "" {
		_, def, err := m.find(id)
		if err == nil {
			stored, err = def.editable()
		}
		if err != nil {
			return "", nil, err
		}
	}
	id = cmp.Or(id, uuid.NewString())
	doc, err = m.compose(c.Context(), id, stored, body, sides...)
	return id, doc, err
}

func (m *Manager) testDraft(c *call) (any, error) {
	id, doc, err := m.draft(c, "input", "output")
	if err != nil {
		return nil, err
	}
	def := m.definitionOf(id, doc.JSON())
	if def.err != nil {
		return nil, def.err
	}
	return m.tested(c.Context(), def), nil
}

func (l list) testDraft(c *call) (any, error) {
	entry, err := c.body()
	if err != nil {
		return nil, err
	}
	stored, err := l.m.records.List(c.Context(), l.name())
	if err != nil {
		return nil, err
	}
	read, mistakes := l.read(entry, stored)
	if len(mistakes) > 0 {
		return nil, mistakes
	}
	read.ID, read.Name = uuid.NewString(), "draft"
	return l.m.tested(c.Context(), fromConfig(read, byAPI)), nil
}

func (m *Manager) sampleDraft(c *call) (any, error) {
	_, doc, err := m.draft(c, "input")
	if err != nil {
		return nil, err
	}
	read, err := m.loader.Entry("", firstOf(doc, "inputs"))
	if err != nil {
		return nil, err
	} else if read.Server() == nil {
		return nil, invalid("samples are read only from a CouchDB or Couchbase server, and the input names none")
	}
	ctx, cancel := context.WithTimeout(m.readOnly(c.Context()), checkTimeout)
	defer cancel()
	docs, err := driverutil.SampleDocuments(read.WithKeys(ctx), read.Server(), sampledDocs, sampledBytes)
	if err != nil {
		return nil, refuse(http.StatusBadGateway, "source_failed", "%w", err)
	}
	return object{"docs": append([]json.RawMessage{}, docs...)}, nil
}
