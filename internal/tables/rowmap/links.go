package rowmap

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/tables/expr"
)

// sampleAddress stands for the key and the URL of a file, in the document with which
// CheckLinks tries the mappings.
const sampleAddress = "couchflow-sample-address"

// CheckLinks implements [couchflow.LinkChecker] for a set of tables. A mapping stores the
// links if the key or the URL of a file reaches one of its columns, whatever the file's name.
func (s *Set) CheckLinks(q couchflow.LinkQuery) error {
	body := fmt.Sprintf(`{%s:{"couchflow-sample-name":{"url":%q,"key":%[2]q}}}`, rawjson.Quote(q.Field), sampleAddress)

	var errs []error
	for _, m := range s.mappings {
		sample := expr.NewScope(&couchflow.Change{ID: "sample"}, body)
		for _, root := range m.Roots {
			if root.Array == nil {
				root.hide(sample, expr.Transformed)
			}
		}
		if !anyStoresAddress(m.Roots, sample) {
			errs = append(errs, fmt.Errorf(`the mapping at %s has no column for them; `+
				`add one such as "files": {"path": "$.%s", "type": "json"}`, m.Location, q.Field))
		}
	}
	matchesAll := func(m *Mapping) bool { return m.IDPrefix == "" && m.Condition == nil }
	if q.AllDocuments && !slices.ContainsFunc(s.mappings, matchesAll) {
		errs = append(errs, errors.New("the mappings do not match every document"))
	}
	return errors.Join(errs...)
}

// anyStoresAddress reports whether sampleAddress reaches a column of the parts or of their children.
func anyStoresAddress(parts []*Part, outer *expr.Scope) bool {
	b := rowBuilder{realColumns: DeclaredColumns}
	for _, p := range parts {
		scopes, _ := b.scopes(p, outer) // A part that fails has no rows.
		for _, scope := range scopes {
			hasAddress := func(c Cell) bool { return c.Expr != nil && c.Expr.Preserves(scope, sampleAddress) }
			if slices.ContainsFunc(p.Cells, hasAddress) || anyStoresAddress(p.Children, scope) {
				return true
			}
			if p.Overflow != nil && strings.Contains(p.claim(scope).Value(), sampleAddress) {
				return true
			}
		}
	}
	return false
}
