// Package filerefs tells which of a document's files its body still refers to after the
// transformers. A reference counts if it is in its place, or was moved unchanged.
package filerefs

import (
	"slices"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// blobRoot starts the name of every blob, as it does on Sync Gateway.
const blobRoot = "blob_"

// Segment returns the name or index of child i of c, escaped as in a JSON pointer.
func Segment(c *rawjson.Container, i int) string {
	if c.IsArray {
		return strconv.Itoa(i)
	}
	return pointerEscaper.Replace(c.Children[i].Name)
}

var pointerEscaper = strings.NewReplacer("~", "~0", "/", "~1")

// EditBlobs replaces each Couchbase Lite blob in a body with what edit returns. A blob is
// named as Sync Gateway names its attachment.
func EditBlobs(body string, edit func(name, blob string) string) string {
	var walk func(value, name string) string
	walk = func(value, name string) string {
		if !rawjson.IsContainer(value) || !strings.Contains(value, `"@type"`) {
			return value
		}
		c := rawjson.Open(value)
		isRoot := name == blobRoot
		if !isRoot && isBlob(c, value) {
			return edit(name, value)
		}
		for i, child := range c.Children {
			if !isRoot || child.Name != "_attachments" {
				c.Set(i, walk(child.Value, name+"/"+Segment(c, i)))
			}
		}
		return c.String()
	}
	return walk(body, blobRoot)
}

func isBlob(c *rawjson.Container, value string) bool {
	i := c.Find("@type")
	return i >= 0 && c.Children[i].Value == `"blob"` && contentOf(value) != ""
}

// contentOf returns what identifies the content of a stub or a blob.
func contentOf(reference string) string {
	if digest := gjson.Get(reference, "digest").Str; digest != "" {
		return digest
	}
	return gjson.Get(reference, "data").Str
}

// An index has the references to files in one body.
type index struct {
	text string
	// stubs has the members of _attachments by name.
	stubs map[string]string
	// blobs has each blob's content by its name, and blobNames is the reverse.
	blobs     map[string]string
	blobNames map[string][]string
	// texts counts the strings at any depth, and objects has the members that are objects
	// with a digest or data, by name. Both are filled by scan.
	texts   map[string]int
	objects map[string][]string
}

// newIndex indexes a body. The index is empty if the body is not a JSON object.
func newIndex(body []byte) *index {
	x := &index{stubs: map[string]string{}, blobs: map[string]string{}, blobNames: map[string][]string{}}
	text, err := rawjson.Body(body)
	if err != nil {
		return x
	}
	x.text = text
	for name, stub := range gjson.Get(text, "_attachments").ForEach {
		if stub.IsObject() {
			x.stubs[name.Str] = stub.Raw
		}
	}
	EditBlobs(text, func(name, blob string) string {
		content := contentOf(blob)
		x.blobs[name] = content
		x.blobNames[content] = append(x.blobNames[content], name)
		return blob
	})
	return x
}

// scan reads the whole body, which is needed only once a reference has left its place.
func (x *index) scan() *index {
	if x.texts != nil {
		return x
	}
	x.texts = map[string]int{}
	x.objects = map[string][]string{}
	var visit func(name, value gjson.Result) bool
	visit = func(name, value gjson.Result) bool {
		switch value.Type {
		case gjson.String:
			x.texts[value.Str]++
		case gjson.JSON:
			if value.IsObject() && contentOf(value.Raw) != "" {
				x.objects[name.Str] = append(x.objects[name.Str], value.Raw)
			}
			value.ForEach(visit)
		}
		return true
	}
	visit(gjson.Result{}, gjson.Parse(x.text))
	return x
}

// An Edit is a body before and after the transformers. It is not safe for concurrent use.
type Edit struct{ before, after *index }

// Compare returns the edit that turned before into after.
func Compare(before, after []byte) Edit { return Edit{newIndex(before), newIndex(after)} }

// KeepsAttachment reports whether the named attachment still has its stub, and its blob if
// it had one. It returns true for a name that never had a stub.
func (e Edit) KeepsAttachment(name string) bool {
	stub, hadStub := e.before.stubs[name]
	if !hadStub {
		return true
	}
	if !e.keepsStub(name, stub) {
		return false
	}
	if _, hadBlob := e.before.blobs[name]; hadBlob {
		return e.KeepsBlob(name)
	}
	blobs := e.before.blobNames[contentOf(stub)]
	return len(blobs) == 0 || slices.ContainsFunc(blobs, e.KeepsBlob)
}

func (e Edit) keepsStub(name, stub string) bool {
	if now, isInPlace := e.after.stubs[name]; isInPlace {
		return contentOf(now) == contentOf(stub)
	}
	// A link has the name and digest of its file too, so the whole stub must be equal.
	return slices.ContainsFunc(e.after.scan().objects[name], func(moved string) bool {
		return gjson.Get(moved, "@ugly").Raw == gjson.Get(stub, "@ugly").Raw
	})
}

// KeepsBlob reports whether the named blob is in its place, or all blobs with its content
// are still somewhere.
func (e Edit) KeepsBlob(name string) bool {
	content := e.before.blobs[name]
	return e.after.blobs[name] == content || len(e.after.blobNames[content]) >= len(e.before.blobNames[content])
}

// CountText returns how many strings of the body equal text, before and after.
func (e Edit) CountText(text string) (before, after int) {
	return e.before.scan().texts[text], e.after.scan().texts[text]
}
