package jobs

import (
	"encoding/json"
	"errors"
	"slices"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/settings"
	"github.com/couchflow/couchflow/process/mapping"
)

// Documents are the user's own, and so are not held to the rules of config.
type trial struct {
	Docs []json.RawMessage `json:"docs"`
	Text string            `json:"text"`
	Doc  json.RawMessage   `json:"doc"`
}

func (c *call) trial() (t trial, _ error) {
	data, err := c.read()
	if err != nil {
		return t, err
	} else if err := json.Unmarshal(data, &t); err != nil {
		return t, invalid("the body must be a JSON object with docs, or with text and doc")
	}
	return t, nil
}

func inferMapping(c *call) (any, error) {
	t, err := c.trial()
	if err != nil {
		return nil, err
	}
	mappings, err := mapping.Infer(t.Docs, mapping.InferOptions{})
	if err != nil {
		return nil, invalid("%w", err)
	}
	text, err := mapping.Marshal(mappings)
	return object{"text": string(text)}, err
}

type tableView struct {
	Name    string              `json:"name"`
	Columns []string            `json:"columns"`
	Rows    [][]json.RawMessage `json:"rows"`
}

func (m *Manager) previewMapping(c *call) (any, error) {
	t, err := c.trial()
	if err != nil {
		return nil, err
	}
	parsed, err := settings.Parse("line", []byte(t.Text))
	if err != nil {
		return nil, invalid("%w", err)
	} else if hasHugeObject(parsed) {
		return nil, errHugeObject
	}
	set, err := mapping.Parse("line", []byte(t.Text), m.loader.MappingOptions()...)
	if err != nil {
		return nil, invalid("%w", err)
	}
	reply := object{"mapping": json.RawMessage(parsed.JSON()), "tables": []tableView{}}
	if t.Doc == nil {
		return reply, nil
	}
	var head struct {
		ID  string `json:"_id"`
		Rev string `json:"_rev"`
	}
	if err := json.Unmarshal(t.Doc, &head); err != nil || head.ID == "" {
		return nil, invalid("the document must be an object with an _id")
	}
	change := couchflow.Change{ID: head.ID, Rev: head.Rev, Origin: "origin", Doc: t.Doc}
	if len(set.Tables()) > 0 {
		reply["tables"], err = tablesOf(set, change)
	} else if change, err = set.Transform(c.Context(), change); err == nil {
		reply["doc"] = change.Doc
	}
	if err != nil && !errors.Is(err, couchflow.ErrSkip) {
		reply["rejected"] = err.Error()
	}
	return reply, nil
}

func tablesOf(set *mapping.Set, change couchflow.Change) ([]tableView, error) {
	rows, err := set.Rows(change)
	tables := []tableView{}
	for _, row := range rows {
		i := slices.IndexFunc(tables, func(t tableView) bool { return t.Name == row.Table })
		if i < 0 {
			i, tables = len(tables), append(tables, tableView{Name: row.Table, Columns: row.Columns})
		}
		tables[i].Rows = append(tables[i].Rows, row.Values)
	}
	return tables, err
}
