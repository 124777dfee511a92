package mapping

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/tables/expr"
)

// These limits keep inferred tables within what every database accepts, and few enough to review.
const (
	// maxKinds bounds the kinds of document, and the forms of one kind.
	maxKinds = 100
	// maxTables is the number of tables beyond which no form or array gets one.
	maxTables = 500
	// maxArrays bounds the tables for arrays under one table.
	maxArrays = 20
	// maxColumns is what fits in a row of InnoDB, which keeps short texts within the row.
	maxColumns = 120
	// maxNesting bounds the objects that a column's path enters, and the arrays that a table's path enters.
	maxNesting = 3
)

// InferOptions guide [Infer]. The zero value is valid.
type InferOptions struct {
	// KindField is the field whose value tells kinds of document apart, as a name or as a path
	// such as meta.kind. By default it is the field that best predicts which other fields a document has.
	KindField string
	// Except are paths to keep out of the tables, such as password or $.users[*].token. They
	// get no column, and the overflow columns leave them out.
	Except []string
	// LinksField is the field in which the job will put its links to attachments, usually
	// attachments_external. If it is set, each kind's table gets the JSON column attachment_links.
	LinksField string
	// KeyByOrigin gives every table the column origin, as the first of its key. A job with many
	// databases needs that, and [Extend] does the same for the tables that it adds later.
	KeyByOrigin bool
}

// Infer proposes mappings for documents like the samples. Each kind of document gets a table, with
// a column for each field and a child table for each array. If one kind holds many forms, each form
// gets a child table for its own fields. A document of any other kind goes to the table other_documents.
//
// Every table has an overflow column for the values that have no column or do not fit one, so the
// mappings also store documents that are unlike the samples. [Extend] gives such values columns later.
//
// The order of the samples does not matter. Samples that no mapping could read are left out.
func Infer(samples []json.RawMessage, opts InferOptions) ([]Mapping, error) {
	docs := readSamples(samples)
	if len(docs) == 0 {
		return nil, errors.New("mapping: there is no document to infer from")
	}
	except, err := parseExcept(opts.Except)
	if err != nil {
		return nil, err
	}
	selector, err := chooseSelector(docs, opts.KindField, except)
	if err != nil {
		return nil, err
	}
	catchAll := "other_documents"
	if selector == nil {
		catchAll = "docs"
	}
	var links []Column
	if opts.LinksField != "" {
		links = []Column{{Name: "attachment_links", Path: childPath(nil, opts.LinksField).String(), Type: "json"}}
	}
	root := newRootTable(catchAll, links...)
	root.Columns[len(root.Columns)-1].Except = formatPaths(except)
	if opts.KeyByOrigin {
		root = keyedByOrigin(root)
	}
	e, err := newExtension([]Mapping{{Tables: []Table{root}}}, nil)
	if err != nil {
		return nil, err
	}
	e.newTables[catchAll] = true
	e.rootColumns = links
	return e.extend(docs, selector)
}

// chooseSelector returns what tells the kinds of document apart, or nil if there are no kinds.
// It takes no field within except, since the table that a row is in would give away its value.
func chooseSelector(docs []document, kindField string, except []rawjson.Path) (*selector, error) {
	if kindField == "" {
		return findKinds(docs, except), nil
	}
	path := kindField
	hasMember := func(doc document) bool { return gjson.Get(doc.body, gjson.Escape(kindField)).Exists() }
	if slices.ContainsFunc(docs, hasMember) {
		path = childPath(nil, kindField).String()
	}
	if steps, err := rawjson.Parse(path); err == nil && isWithinAny(steps, except) {
		return nil, fmt.Errorf("mapping: the kind field %s is to be left out, but the names of the tables would show its values", kindField)
	}
	s, err := newSelector(Match{Field: strings.TrimPrefix(path, "$.")}, nil)
	if err != nil {
		return nil, fmt.Errorf("mapping: the kind field: %w", err)
	}
	if kinds := len(s.group(docs)); kinds == 0 || kinds > maxKinds {
		return nil, fmt.Errorf("mapping: the samples must have from 1 to %d different values in %s, and have %d", maxKinds, kindField, kinds)
	}
	return s, nil
}

// A document is a sample whose body is a valid JSON object. Its origin may be unknown.
type document struct{ id, origin, body string }

func (d document) scope() *expr.Scope {
	return expr.NewScope(&couchflow.Change{ID: d.id, Origin: d.origin}, d.body)
}

func readSamples(samples []json.RawMessage) []document {
	changes := make([]couchflow.Change, len(samples))
	for i, sample := range samples {
		changes[i].Doc = sample
	}
	return readChanges(changes)
}

// readChanges leaves out tombstones and invalid samples. It sorts the rest, so that nothing
// depends on the order in which they came.
func readChanges(samples []couchflow.Change) []document {
	var docs []document
	for _, sample := range samples {
		body, err := rawjson.Body(sample.Doc)
		if err == nil && gjson.Get(body, "_deleted").Type != gjson.True {
			docs = append(docs, document{id: gjson.Get(body, "_id").Str, origin: sample.Origin, body: body})
		}
	}
	slices.SortFunc(docs, func(a, b document) int { return strings.Compare(a.body, b.body) })
	return docs
}

func bodies(docs []document) []string {
	texts := make([]string, len(docs))
	for i, doc := range docs {
		texts[i] = doc.body
	}
	return texts
}

// overflowName is the name of the overflow column in an inferred table.
const overflowName = "extra"

// keyedByOrigin adds the origin to a result of newRootTable. It comes first in the key, so that
// the key finds the rows of one origin.
func keyedByOrigin(root Table) Table {
	root.Columns = slices.Insert(root.Columns, 1, Column{Name: "origin", Path: "$._origin"})
	root.PrimaryKey = slices.Insert(root.PrimaryKey, 0, "origin")
	return root
}

// newRootTable returns a table with a row for each document, and only the given columns for its fields.
func newRootTable(name string, columns ...Column) Table {
	first := []Column{{Name: "doc_id", Path: "$._id"}, {Name: "doc_rev", Path: "$._rev"}}
	last := []Column{{Name: overflowName, Path: "$", Overflow: true}}
	return Table{Name: name, PrimaryKey: []string{"doc_id"}, Columns: slices.Concat(first, columns, last)}
}
