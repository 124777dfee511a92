package blobkey

import (
	"cmp"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/tables/expr"
)

// none stands for a value that is missing or empty.
const none = "~none"

// Values are what a key is made of.
type Values struct {
	Change *couchflow.Change
	Job    string
	Time   time.Time
	// Batch is the unique part of a batch's name.
	Batch string
	File  *couchflow.Attachment

	scope *expr.Scope
}

// A Placeholder is what a name in braces stands for.
type Placeholder struct {
	// value never returns an empty string.
	value func(*Values) (string, error)
	// width is set for a value that always has this length, and needs no escaping.
	width int
	// isVolatile is set if the value differs between the changes of one document.
	isVolatile bool
}

// stable returns a placeholder whose text is the same for all changes of a document.
func stable(value func(*Values) string) Placeholder {
	return Placeholder{value: func(v *Values) (string, error) { return cmp.Or(value(v), none), nil }}
}

// volatile returns a placeholder whose text can differ between the changes of a document.
func volatile(value func(*Values) string) Placeholder {
	p := stable(value)
	p.isVolatile = true
	return p
}

// common returns the placeholders that are not about a single change.
func common() map[string]Placeholder {
	clock := func(width int, format func(time.Time) string) Placeholder {
		return Placeholder{width: width, isVolatile: true, value: func(v *Values) (string, error) { return format(v.Time.UTC()), nil }}
	}
	layout := func(layout string) Placeholder {
		return clock(len(layout), func(t time.Time) string { return t.Format(layout) })
	}
	return map[string]Placeholder{
		"job_id":     stable(func(v *Values) string { return v.Job }),
		"origin":     stable(func(v *Values) string { return v.Change.Origin }),
		"database":   stable(func(v *Values) string { return v.Change.Keyspace.Database }),
		"scope":      stable(func(v *Values) string { return cmp.Or(v.Change.Keyspace.Scope, "_default") }),
		"collection": stable(func(v *Values) string { return cmp.Or(v.Change.Keyspace.Collection, "_default") }),
		"year":       layout("2006"), "month": layout("01"), "day": layout("02"), "hour": layout("15"),
		"iso_date":  layout("2006-01-02T15:04:05Z"),
		"timestamp": clock(10, func(t time.Time) string { return fmt.Sprintf("%010d", t.Unix()) }),
	}
}

// PerBatch returns the common placeholders and {batch}, whose values have the given width.
func PerBatch(width int) map[string]Placeholder {
	all := common()
	all["batch"] = Placeholder{width: width, isVolatile: true, value: func(v *Values) (string, error) { return v.Batch, nil }}
	return all
}

// PerChange returns the common placeholders, and the placeholders of a single change.
func PerChange() map[string]Placeholder {
	all := common()
	all["doc_id"] = stable(func(v *Values) string { return v.Change.ID })
	all["seq"] = volatile(func(v *Values) string { return v.Change.Seq })
	all["rev"] = volatile(func(v *Values) string {
		if v.Change.Op == couchflow.Remove { // A removal can have the same revision as a stored body.
			return v.Change.Rev + "-removed"
		}
		return v.Change.Rev
	})
	return all
}

// PerFile returns the placeholders of a single change, and of an attachment.
func PerFile() map[string]Placeholder {
	all := PerChange()
	all["attachment_name"] = stable(func(v *Values) string { return v.File.Name })
	all["content_type"] = volatile(func(v *Values) string { return v.File.ContentType })
	all["revpos"] = volatile(func(v *Values) string { return strconv.Itoa(v.File.RevPos) })
	all["length"] = volatile(func(v *Values) string { return strings.TrimPrefix(strconv.FormatInt(v.File.Length, 10), "-1") })
	all["digest"] = volatile(func(v *Values) string { return v.File.Digest })
	all["digest_hex"] = volatile(func(v *Values) string {
		_, encoded, _ := strings.Cut(v.File.Digest, "-")
		sum, err := base64.StdEncoding.DecodeString(encoded)
		if err != nil || len(sum) == 0 {
			sum = []byte(v.File.Digest)
		}
		return hex.EncodeToString(sum)
	})
	return all
}

// IsField reports whether a placeholder's name refers to a field of the document.
func IsField(name string) bool {
	return strings.HasPrefix(name, "doc.") || strings.HasPrefix(name, "doc[")
}

func find(name string, known map[string]Placeholder) (Placeholder, error) {
	if IsField(name) {
		return field("$" + strings.TrimPrefix(name, "doc"))
	}
	if placeholder, ok := known[name]; ok {
		return placeholder, nil
	}
	names := strings.Join(slices.Sorted(maps.Keys(known)), "}, {")
	return Placeholder{}, fmt.Errorf("the placeholder {%s} is unknown; there are {prefix}, {%s}, and fields such as {doc.tenant}", name, names)
}

func field(path string) (Placeholder, error) {
	e, err := expr.Compile(path, "", 0, expr.Transforms{})
	return Placeholder{isVolatile: true, value: func(v *Values) (string, error) {
		if v.scope == nil {
			body, err := rawjson.Body(v.Change.Doc)
			if err != nil {
				return "", err
			}
			v.scope = expr.NewScope(v.Change, body)
		}
		value, _ := e.Eval(v.scope) // Only a transform can fail.
		if rawjson.IsContainer(value) {
			return "", errors.New("the value is " + rawjson.Describe(value) + ", and cannot be in a key")
		}
		if rawjson.IsNull(value) {
			return none, nil
		}
		text, err := rawjson.Text(value)
		return cmp.Or(text, none), err
	}}, err
}
