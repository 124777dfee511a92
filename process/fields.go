package process

import (
	"cmp"
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"fmt"
	"slices"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

func checkNotIDOrRev(paths ...rawjson.Path) error {
	isIDOrRev := func(p rawjson.Path) bool { return len(p) == 1 && (p[0].Name == "_id" || p[0].Name == "_rev") }
	return errorIf(slices.ContainsFunc(paths, isIDOrRev), "_id and _rev cannot be overwritten, since the change still carries them")
}

// Drop removes the fields at the paths, from tombstones too.
func Drop(paths ...string) couchflow.Transformer {
	parsed, err := parsePaths(paths...)
	return newStep("Drop", editing(func(_ context.Context, body string) (string, error) {
		return prune(body, parsed, false), nil
	}), err).withSettings(asSet(paths)...)
}

// Keep removes all fields but those at the paths, from tombstones too. It always
// keeps _id, _rev, _deleted and _removed.
func Keep(paths ...string) couchflow.Transformer {
	parsed, err := parsePaths(paths...)
	for _, name := range []string{"_id", "_rev", "_deleted", "_removed"} {
		parsed = append(parsed, rawjson.Path{{Name: name}})
	}
	return newStep("Keep", editing(func(_ context.Context, body string) (string, error) {
		return prune(body, parsed, true), nil
	}), err).withSettings(asSet(paths)...)
}

// prune drops what the paths lead to. With keep, it drops all that is not on the way there instead.
func prune(text string, paths []rawjson.Path, keep bool) string {
	isAtPathEnd := slices.ContainsFunc(paths, func(p rawjson.Path) bool { return len(p) == 0 })
	var c *rawjson.Container
	if !isAtPathEnd && len(paths) > 0 {
		c = rawjson.Open(text)
	}
	if c == nil {
		if isAtPathEnd == keep {
			return text
		}
		return ""
	}
	for i, child := range c.Children {
		var further []rawjson.Path
		for _, p := range paths {
			if rest, ok := p.Follow(c, i); ok {
				further = append(further, rest)
			}
		}
		c.Set(i, prune(child.Value, further, keep))
	}
	return c.String()
}

// Hash replaces each value at the paths, in tombstones too, with its HMAC-SHA256
// under key, in hexadecimal. Equal values stay equal, so they can still be joined
// on, but cannot be guessed without the key. A string is hashed as its content,
// anything else as its compact JSON, and null stays null.
func Hash(key []byte, paths ...string) couchflow.Transformer {
	parsed, err := parsePaths(paths...)
	key = slices.Clone(key)
	hash := func(text string) string {
		value := gjson.Parse(text)
		switch value.Type {
		case gjson.Null:
			return text
		case gjson.String:
			text = value.Str
		case gjson.JSON:
			text = value.Get("@ugly").Raw
		}
		mac := hmac.New(sha256.New, key)
		mac.Write([]byte(text))
		return fmt.Sprintf(`"%x"`, mac.Sum(nil))
	}
	s := newStep("Hash", editing(func(_ context.Context, body string) (string, error) {
		for _, p := range parsed {
			body = p.Edit(body, hash)
		}
		return body, nil
	}), err, errorIf(len(key) == 0, "the key is empty"), checkNotIDOrRev(parsed...))
	// A few digits of one hash are enough to notice a new key, and show less than any stored value does.
	keyMark := hash(`"couchflow version"`)[1:9]
	return s.withSettings(keyMark).withSettings(asSet(paths)...)
}

// Set gives the field at path a value, in tombstones too, and creates the objects
// that lead to it. It rejects a document that has something other than an object in their place.
func Set(path string, value any) couchflow.Transformer {
	parsed, err := parsePaths(path)
	text, valueErr := rawjson.Marshal(value)
	return newStep("Set", editing(func(_ context.Context, body string) (string, error) {
		return put(body, parsed[0], text, path)
	}), err, valueErr, checkNotIDOrRev(parsed...)).withSettings(path, text)
}

// put sets value at p in text. A name is created where it is missing; an index
// or a wildcard reaches only what is there.
func put(text string, p rawjson.Path, value, pathText string) (string, error) {
	if len(p) == 0 {
		return value, nil
	}
	if rawjson.IsNull(text) {
		if !hasOnlyNames(p) {
			return text, nil
		}
		text = "{}"
	}
	c := rawjson.Open(text)
	if c == nil {
		return "", couchflow.Reject(fmt.Errorf("process: cannot set %s, since a field on the way is no object", pathText))
	}
	p = p.Within(c)
	if p[0].Kind == rawjson.ByName && !c.IsArray && c.Find(p[0].Name) < 0 {
		created, err := put("", p[1:], value, pathText)
		c.Put(p[0].Name, created)
		return c.String(), err
	}
	for i, child := range c.Children {
		if rest, ok := p.Follow(c, i); ok {
			edited, err := put(child.Value, rest, value, pathText)
			if err != nil {
				return "", err
			}
			c.Set(i, edited)
		}
	}
	return c.String(), nil
}

func hasOnlyNames(p rawjson.Path) bool {
	return !slices.ContainsFunc(p, func(s rawjson.Step) bool { return s.Kind != rawjson.ByName })
}

// Rename moves the field at one path to another, in tombstones too, replacing
// what is there. If only the last name differs, the field stays in its place, and
// the paths may have wildcards. Otherwise they must lead to a single field.
func Rename(from, to string) couchflow.Transformer {
	parsed, err := parsePaths(from, to)
	if err != nil {
		return newStep("Rename", nil, err)
	}
	source, target := parsed[0], parsed[1]
	parent := source[:len(source)-1]
	oldName, newName := source[len(source)-1], target[len(target)-1]
	inPlace := slices.Equal(parent, target[:len(target)-1]) && oldName.Kind == rawjson.ByName && newName.Kind == rawjson.ByName
	err = cmp.Or(
		checkNotIDOrRev(target),
		errorIf(slices.Equal(source, target), "the two paths are the same"),
		errorIf(!inPlace && !hasOnlyNames(slices.Concat(source, target)), "paths with an index or a wildcard may differ only in their last name"),
	)

	return newStep("Rename", editing(func(_ context.Context, body string) (string, error) {
		if inPlace {
			return parent.Edit(body, func(text string) string { return renameIn(text, oldName.Name, newName.Name) }), nil
		}
		values := source.Values(body)
		if len(values) == 0 {
			return body, nil
		}
		withoutSource := source.Edit(body, func(string) string { return "" })
		moved, err := put(withoutSource, target, values[0], to)
		if err == nil && (len(values) > 1 || len(target.Values(moved)) != 1) {
			err = couchflow.Reject(fmt.Errorf("process: cannot move %s to %s, since an array is in the way", from, to))
		}
		return moved, err
	}), err).withSettings(from, to)
}

func renameIn(text, from, to string) string {
	c := rawjson.Open(text)
	if c == nil {
		return text
	}
	if c.Find(from) >= 0 {
		c.Put(to, "")
	}
	for i, child := range c.Children {
		if c.IsArray {
			c.Set(i, renameIn(child.Value, from, to))
		} else if child.Name == from {
			c.Rename(i, to)
		}
	}
	return c.String()
}
