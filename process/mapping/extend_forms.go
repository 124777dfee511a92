package mapping

import (
	"slices"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// A formPlan has the forms of a kind that have no table yet.
type formPlan struct {
	selector *selector
	// container is the path of the object with each form's own fields, which may be the document.
	container   rawjson.Path
	hasOverflow bool
	missing     []kind
}

// planForms finds the forms among a root table's documents, and keeps their fields out of that table.
// It returns nil if the documents have no forms.
func (t *tableTree) planForms(root *tableNode) *formPlan {
	if root.array != nil || t.parentKey(root) == nil {
		return nil
	}
	var existing []*tableNode
	var matches []Match
	for _, n := range t.nodes {
		if n.parent == root && n.array == nil && n.match != nil && n.match.Condition != nil {
			existing = append(existing, n)
			matches = append(matches, t.spec(n).Match)
		}
	}
	plan := &formPlan{hasOverflow: true}
	switch {
	case len(existing) > 0:
		plan.selector = commonSelector(matches, t.opts)
		plan.container, plan.hasOverflow = existing[0].part, hasOverflow(*t.spec(existing[0]))
	case hasOverflow(*t.spec(root)): // It is where the fields of an unknown form go.
		// In a kind that has had no forms, new fields often come first with one user, place or version.
		isNewKind := t.newTables[t.spec(root).Name]
		plan.selector, plan.container = findForms(root.docs, func(c *candidate) bool {
			// The table that a row is in would give away a hidden value.
			return (isNewKind || c.hasUsualName()) && !t.isHidden(c.field.path)
		})
	}
	if plan.selector == nil {
		return nil
	}

	forms := plan.selector.group(root.docs)
	kept := []rawjson.Path{plan.container}
	if len(plan.container) == 0 {
		kept = ownFields(forms, plan.selector)
	}
	for _, path := range kept {
		t.claims = append(t.claims, claim{path: path, kind: keepsForChild})
	}
	for _, form := range forms {
		hasForm := func(n *tableNode) bool {
			return slices.ContainsFunc(n.match.Values, func(value string) bool { return rawjson.Equal(value, form.label) })
		}
		if !slices.ContainsFunc(existing, hasForm) {
			plan.missing = append(plan.missing, form)
		}
	}
	plan.missing = plan.missing[:min(len(plan.missing), max(maxKinds-len(existing), 0))]
	return plan
}

// ownFields returns the fields at the top of the documents that most forms lack, or only one has.
func ownFields(forms []kind, by *selector) (paths []rawjson.Path) {
	counts := map[string]int{}
	for _, form := range forms {
		for _, f := range readRecord(bodies(form.docs)).fields {
			counts[f.name]++
		}
	}
	for _, input := range by.condition.Inputs() {
		if len(input.Steps) > 0 {
			delete(counts, input.Steps[0].Name)
		}
	}
	for name, count := range counts {
		if count == 1 || count*2 <= len(forms) {
			paths = append(paths, childPath(nil, name))
		}
	}
	return paths
}

// addForms adds a table for each missing form that has a field with no column.
func (t *tableTree) addForms(root *tableNode, plan *formPlan) {
	const newForm = "new" // No claim is limited to this form.
	forms := slices.DeleteFunc(plan.missing, func(form kind) bool {
		n := &tableNode{parent: root, scopes: []rawjson.Path{nil, nil}, form: newForm, part: plan.container, docs: form.docs}
		return len(t.propose(n, plan.hasOverflow, maxArrays)) == 0
	})
	forms = forms[:min(len(forms), t.roomForTables())]
	sortKinds(forms)
	var wanted [][]string
	for _, form := range forms {
		wanted = append(wanted, append([]string{t.spec(root).Name}, plan.selector.nameFor(form.label)...))
	}
	overflow := Column{Name: overflowName, Path: plan.container.String(), Overflow: true}
	for _, path := range coverageOf(t.claims, plan.container, newForm, true).hidden {
		overflow.Except = append(overflow.Except, slices.Concat(plan.container, path).String())
	}
	slices.Sort(overflow.Except)
	overflow.Except = slices.Compact(overflow.Except)
	for i, name := range t.nameTables(wanted) {
		child := t.newChildTable(root, name, "")
		child.Match = plan.selector.matchFor(forms[i].label)
		if plan.hasOverflow {
			child.Columns = append(child.Columns, overflow)
		}
		t.addChild(root, child, forms[i].docs)
	}
}
