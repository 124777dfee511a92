package jobs

import (
	"encoding/json"
	"errors"
	"slices"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/settings"
	"github.com/couchflow/couchflow/process/mapping"
)

// A mappingRequest holds the user's own documents, which are not held to the rules of config.
type mappingRequest struct {
	Docs        []json.RawMessage `json:"docs"`
	KindField   string            `json:"kind_field"`
	KeyByOrigin bool              `json:"key_by_origin"`
	Text        string            `json:"text"`
	Doc         json.RawMessage   `json:"doc"`
}

func readMappingRequest(req *request) (mappingRequest, error) {
	var body mappingRequest
	data, err := req.readBody()
	if err != nil {
		return body, err
	}
	if err := json.Unmarshal(data, &body); err != nil {
		return body, invalid("the body must be a JSON object with docs and an optional kind_field, or with text and doc")
	}
	return body, nil
}

func inferMapping(req *request) (any, error) {
	body, err := readMappingRequest(req)
	if err != nil {
		return nil, err
	}
	mappings, err := mapping.Infer(body.Docs, mapping.InferOptions{KindField: body.KindField, KeyByOrigin: body.KeyByOrigin})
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

func previewMapping(req *request) (any, error) {
	body, err := readMappingRequest(req)
	if err != nil {
		return nil, err
	}
	parsed, err := settings.Parse("line", []byte(body.Text))
	if err != nil {
		return nil, invalid("%w", err)
	}
	if hasHugeObject(parsed) {
		return nil, errHugeObject
	}
	set, err := mapping.Parse("line", []byte(body.Text), req.manager.editor.loader.MappingOptions()...)
	if err != nil {
		return nil, invalid("%w", err)
	}
	reply := object{"mapping": json.RawMessage(parsed.JSON()), "tables": []tableView{}}
	if body.Doc == nil {
		return reply, nil
	}
	var head struct {
		ID  string `json:"_id"`
		Rev string `json:"_rev"`
	}
	if err := json.Unmarshal(body.Doc, &head); err != nil || head.ID == "" {
		return nil, invalid("the document must be an object with an _id")
	}
	change := couchflow.Change{ID: head.ID, Rev: head.Rev, Origin: "origin", Doc: body.Doc}
	if len(set.Tables()) > 0 {
		reply["tables"], err = viewTables(set, change)
	} else if change, err = set.Transform(req.Context(), change); err == nil {
		reply["doc"] = change.Doc
	}
	if err != nil && !errors.Is(err, couchflow.ErrSkip) {
		reply["rejected"] = err.Error()
	}
	return reply, nil
}

func viewTables(set *mapping.Set, change couchflow.Change) ([]tableView, error) {
	rows, err := set.Rows(change)
	tables := []tableView{}
	for _, row := range rows {
		i := slices.IndexFunc(tables, func(t tableView) bool { return t.Name == row.Table })
		if i < 0 {
			i = len(tables)
			tables = append(tables, tableView{Name: row.Table, Columns: row.Columns})
		}
		tables[i].Rows = append(tables[i].Rows, row.Values)
	}
	return tables, err
}
