package process

import (
	"errors"
	"slices"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// patch applies to original the difference between before and after, which are the
// encodings of a Go value, decoded from original, before and after an edit.
func patch(original, before, after string) (string, error) {
	if before == after {
		return original, nil
	}
	if before == "" { // The encoder left out the zero value.
		before = "{}"
	}
	doc, old, edited := rawjson.Open(original), rawjson.Open(before), rawjson.Open(after)
	switch {
	case doc == nil || old == nil || edited == nil || doc.IsArray != old.IsArray || doc.IsArray != edited.IsArray:
		return after, nil
	case doc.IsArray:
		return patchArray(doc, old, edited)
	}
	for _, child := range old.Children {
		if edited.Find(child.Name) < 0 {
			for _, i := range membersFor(doc, old, child.Name) {
				doc.Set(i, "")
			}
		}
	}
	for _, child := range edited.Children {
		oldValue := valueOf(old, child.Name)
		members := membersFor(doc, old, child.Name)
		if len(members) == 0 && oldValue != child.Value {
			doc.Put(child.Name, child.Value)
		}
		for _, i := range members {
			patched, err := patch(doc.Children[i].Value, oldValue, child.Value)
			if err != nil {
				return "", err
			}
			doc.Set(i, patched)
		}
	}
	return doc.String(), nil
}

func valueOf(c *rawjson.Container, name string) string {
	if i := c.Find(name); i >= 0 {
		return c.Children[i].Value
	}
	return ""
}

// membersFor returns the members of doc that the decoder took for name, which it
// matches without regard to case.
func membersFor(doc, decoded *rawjson.Container, name string) (indexes []int) {
	for i, c := range doc.Children {
		if c.Value != "" && (c.Name == name || strings.EqualFold(c.Name, name) && decoded.Find(c.Name) < 0) {
			indexes = append(indexes, i)
		}
	}
	return indexes
}

func patchArray(doc, old, edited *rawjson.Container) (string, error) {
	if len(doc.Children) != len(old.Children) { // T has a fixed-size array.
		return edited.String(), nil
	}
	from := matchElements(old, edited)
	switch {
	case from != nil, len(edited.Children) == 0:
	case onlyAppended(old, edited):
		for i := range old.Children {
			edited.Set(i, doc.Children[i].Value)
		}
		return edited.String(), nil
	case hasUnknownMembers(doc.String(), old.String()):
		return "", couchflow.Reject(errors.New("process: the edited elements of an array cannot be told apart, and have fields that the type lacks; " +
			"give their type an identifying field, or all fields"))
	default:
		from = guessElements(old, edited)
	}
	for i, origin := range from {
		if origin >= 0 {
			patched, err := patch(doc.Children[origin].Value, old.Children[origin].Value, edited.Children[i].Value)
			if err != nil {
				return "", err
			}
			edited.Set(i, patched)
		}
	}
	if len(from) != len(doc.Children) {
		return edited.String(), nil
	}
	for i, child := range edited.Children { // This keeps the space between them.
		doc.Set(i, child.Value)
	}
	return doc.String(), nil
}

// matchElements returns for each edited element its index in the old array, or -1 for a new
// element. It returns nil unless some member identifies the elements, and no other disagrees.
func matchElements(old, edited *rawjson.Container) (from []int) {
	if len(old.Children) == 0 {
		return nil
	}
	first := rawjson.Open(old.Children[0].Value)
	if first == nil {
		return nil
	}
	for _, member := range first.Children {
		switch by := matchByMember(member.Name, old, edited); {
		case by == nil:
		case from != nil && !slices.Equal(from, by):
			return nil
		default:
			from = by
		}
	}
	return from
}

// guessElements is like matchElements for elements that T describes in full. A wrong guess
// changes only how a value is spelled.
func guessElements(old, edited *rawjson.Container) []int {
	oldIndexes := map[string]int{}
	for i, child := range old.Children {
		oldIndexes[child.Value] = i
	}
	from := make([]int, len(edited.Children))
	for i, child := range edited.Children {
		oldIndex, isUnchanged := oldIndexes[child.Value]
		switch {
		case len(from) == len(old.Children) && (!isUnchanged || old.Children[i].Value == child.Value):
			from[i] = i
		case isUnchanged:
			from[i] = oldIndex
		default:
			from[i] = -1
		}
	}
	return from
}

// onlyAppended reports whether edited starts with all of old.
func onlyAppended(old, edited *rawjson.Container) bool {
	n := len(old.Children)
	isEqual := func(a, b rawjson.Child) bool { return a.Value == b.Value }
	return len(edited.Children) > n && slices.EqualFunc(old.Children, edited.Children[:n], isEqual)
}

// matchByMember matches the elements by the named member. It returns nil unless the member's
// values are distinct, and were only added or only taken away.
func matchByMember(name string, old, edited *rawjson.Container) (from []int) {
	key := func(element rawjson.Child) string {
		if c := rawjson.Open(element.Value); c != nil {
			return valueOf(c, name)
		}
		return ""
	}
	oldIndexes := map[string]int{}
	for i, element := range old.Children {
		oldIndexes[key(element)] = i
	}
	seen := map[string]bool{}
	found := 0
	for _, element := range edited.Children {
		k := key(element)
		seen[k] = true
		if oldIndex, ok := oldIndexes[k]; ok {
			from = append(from, oldIndex)
			found++
		} else {
			from = append(from, -1)
		}
	}
	if len(oldIndexes) < len(old.Children) || len(seen) < len(from) || found < min(len(from), len(oldIndexes)) {
		return nil
	}
	return from
}

// hasUnknownMembers reports whether original has a member, at any depth, that decoded lacks.
func hasUnknownMembers(original, decoded string) bool {
	doc, known := rawjson.Open(original), rawjson.Open(decoded)
	if doc == nil || known == nil {
		return false
	}
	for i, child := range doc.Children {
		if !doc.IsArray {
			i = slices.IndexFunc(known.Children, func(c rawjson.Child) bool { return strings.EqualFold(c.Name, child.Name) })
		}
		if i < 0 && slices.Contains([]string{`""`, "0", "false", "null", "[]", "{}"}, child.Value) {
			continue // As T would leave it out with omitempty.
		}
		if i < 0 || i >= len(known.Children) || hasUnknownMembers(child.Value, known.Children[i].Value) {
			return true
		}
	}
	return false
}
