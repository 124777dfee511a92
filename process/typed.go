package process

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/jsonpath"
)

// Typed decodes each document into a T with encoding/json, and lets edit change
// it or return [couchflow.ErrSkip]. Tombstones pass without a call.
//
// Only what edit changed is written back, so T need not know every field. The
// exception is an array whose length changed: it is written as T has it, apart
// from the elements that are unchanged. Numbers decode into an interface as
// [json.Number]. A document that does not fit T is rejected.
func Typed[T any](edit func(ctx context.Context, doc *T) error) couchflow.Transformer {
	apply := editing(func(ctx context.Context, _ couchflow.Change, body string) (string, error) {
		var doc T
		decoder := json.NewDecoder(strings.NewReader(body))
		decoder.UseNumber()
		if err := decoder.Decode(&doc); err != nil {
			return "", misfit(doc, err)
		}
		before, err := jsonpath.Marshal(&doc)
		if err == nil {
			err = edit(ctx, &doc)
		}
		if err != nil {
			return "", err
		}
		after, err := jsonpath.Marshal(&doc)
		return patch(body, before, after), err
	})
	return newStep("Typed", func(ctx context.Context, c couchflow.Change) (couchflow.Change, error) {
		if c.Op != couchflow.Upsert {
			return c, nil
		}
		return apply(ctx, c)
	}, mistakeIf(edit == nil, "the function is nil"))
}

// misfit leaves out the decoder's message, which may quote the value.
func misfit(doc any, err error) error {
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		kind, _, _ := strings.Cut(wrong.Value, " ")
		return couchflow.Reject(fmt.Errorf("process: the field %s of %T is a %s, which the document's %s does not fit", wrong.Field, doc, wrong.Type, kind))
	}
	return couchflow.Reject(fmt.Errorf("process: the document does not fit %T: a field failed with a %T", doc, err))
}

// patch applies to original the difference between before and after, which are
// how a Go value that was decoded from it encoded.
func patch(original, before, after string) string {
	if before == after {
		return original
	}
	doc, old, edited := jsonpath.Open(original), jsonpath.Open(before), jsonpath.Open(after)
	switch {
	case old == nil || edited == nil || old.IsArray != edited.IsArray:
		return after
	case doc == nil || doc.IsArray != old.IsArray || doc.IsArray && len(doc.Children) != len(old.Children):
		return after
	case doc.IsArray:
		return patchArray(doc, old, edited)
	}
	for _, child := range old.Children {
		if i := findMember(doc, old, child.Name); i >= 0 && edited.Find(child.Name) < 0 {
			doc.Put(doc.Children[i].Name, "")
		}
	}
	for _, child := range edited.Children {
		was := ""
		if j := old.Find(child.Name); j >= 0 {
			was = old.Children[j].Value
		}
		if i := findMember(doc, old, child.Name); i >= 0 {
			doc.Put(doc.Children[i].Name, patch(doc.Children[i].Value, was, child.Value))
		} else if was != child.Value {
			doc.Put(child.Name, child.Value)
		}
	}
	return doc.String()
}

// findMember returns the member of doc that the decoder took for name, which it
// matches without regard to case.
func findMember(doc, decoded *jsonpath.Container, name string) int {
	if i := doc.Find(name); i >= 0 {
		return i
	}
	return slices.IndexFunc(doc.Children, func(c jsonpath.Child) bool {
		return c.Value != "" && strings.EqualFold(c.Name, name) && decoded.Find(c.Name) < 0
	})
}

// patchArray follows an unchanged element to wherever it has moved. A changed one
// is taken for that in its place, if the length is the same and that has not moved.
func patchArray(doc, old, edited *jsonpath.Container) string {
	places, moved := map[string][]int{}, make([]bool, len(old.Children))
	sameLength := len(edited.Children) == len(old.Children)
	stays := func(i int) bool { return sameLength && old.Children[i].Value == edited.Children[i].Value }
	for i, child := range old.Children {
		if !stays(i) {
			places[child.Value] = append(places[child.Value], i)
		}
	}
	var changed []int
	for i, child := range edited.Children {
		switch from := places[child.Value]; {
		case stays(i):
			edited.Set(i, doc.Children[i].Value)
		case len(from) > 0:
			edited.Set(i, doc.Children[from[0]].Value)
			moved[from[0]], places[child.Value] = true, from[1:]
		default:
			changed = append(changed, i)
		}
	}
	for _, i := range changed {
		if sameLength && !moved[i] {
			edited.Set(i, patch(doc.Children[i].Value, old.Children[i].Value, edited.Children[i].Value))
		}
	}
	if !sameLength {
		return edited.String()
	}
	for i, child := range edited.Children {
		doc.Set(i, child.Value)
	}
	return doc.String()
}
