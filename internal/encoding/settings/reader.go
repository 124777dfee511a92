package settings

import (
	"bytes"
	"errors"
	"math"
	"os"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/agnivade/levenshtein"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// LegacyKeys only tuned the Python worker. They may stand anywhere.
func LegacyKeys() []string {
	return []string{
		"threads", "couchbase_lite", "collect", "throttle_feed", "continuous_catchup_limit", "flood_threshold",
		"optimize_initial_sync", "every_n_docs", "log_response_times", "health_check", "dlq_inflight_on_shutdown",
	}
}

// Legacy is the reason to ignore them.
const Legacy = "they only tuned the Python worker"

// A Reader reads the blocks of one file or request, and gathers what is wrong with them.
type Reader struct {
	// File is empty for a request.
	File string
	// FromAPI refuses the keys that are tagged config_only.
	FromAPI bool
	// Expand replaces ${NAME} in strings with that environment variable.
	Expand bool
	// Locate turns a path as it is written into the one to use.
	Locate func(path string) (string, error)
	// Inputs are the files and folders to read that keys have named.
	Inputs []string

	mistakes, unused, doubts Mistakes
	unreadable               []*Node
}

// Object reads n, which may be absent, into some structs, given by pointer. other,
// unless it is nil, is offered each key that they lack.
func (r *Reader) Object(n *Node, other func(*Node) bool, targets ...any) {
	if n.Kind != '{' && n.Given() {
		r.wrongKind(n, "an object")
	}
	fields, blocks := fieldsOf(targets...)
	for _, block := range blocks {
		block.Set(reflect.ValueOf(Block{n}))
	}
	var known []string
	for _, f := range fields {
		known = append(known, f.keys...)
		r.field(n, f)
	}
	for _, child := range n.Children {
		switch {
		case n.Kind != '{' || IsComment(child.Name):
		case slices.Contains(known, child.Name):
		case slices.Contains(LegacyKeys(), child.Name):
			r.Unused(Legacy, child)
		case other == nil || !other(child):
			r.Mistake(child, "the key is unknown%s", Suggest(child.Name, known))
		}
	}
}

// CheckKeys notes each key that is given twice, at any depth. Whatever looks at such a
// key might otherwise see another value than the job does.
func (r *Reader) CheckKeys(n *Node) {
	seen := map[string]bool{}
	for _, child := range n.Children {
		if n.Kind == '{' && seen[child.Name] && !IsComment(child.Name) {
			r.Mistake(child, "the key is given twice")
		}
		seen[child.Name] = true
		r.CheckKeys(child)
	}
}

// IsComment reports whether a key is for people and editors.
func IsComment(key string) bool {
	return key == "$schema" || key == "description" || strings.HasPrefix(key, "_comment")
}

// Suggest returns the end of a sentence that names the nearest of some names.
func Suggest(name string, known []string) string {
	if len(known) == 0 || len(name) > 100 {
		return ""
	}
	distance := func(other string) int {
		if d := levenshtein.ComputeDistance(strings.ToLower(name), other); !strings.Contains(other, name) && !strings.Contains(name, other) {
			return 2 * d
		}
		return 3
	}
	return "; the nearest is " + slices.MinFunc(known, func(a, b string) int { return distance(a) - distance(b) })
}

func (r *Reader) field(block *Node, f field) {
	n := block.Get(f.keys...)
	for _, key := range f.keys {
		if other := block.Get(key); other.Given() && (!n.Given() || n.IsDefault && !other.IsDefault) {
			n = other
		} else if other.Given() && other.IsDefault == n.IsDefault && !strings.EqualFold(other.Text, n.Text) {
			r.Mistake(other, "it is another spelling of %s, and differs from that", n.Name)
		}
	}
	isEmpty := n.Kind == 0 || n.Kind == '"' && n.Text == "" && !f.is("blank")
	switch fallback, hasDefault := f.Tag.Lookup("default"); {
	case f.Type == nodeType:
		f.value.Set(reflect.ValueOf(n))
	case f.Type.Kind() == reflect.Struct:
		r.Object(n, nil, f.value.Addr().Interface())
	case f.is("required") && !n.Given():
		r.refuse(n, "it is required")
	case f.is("config_only") && r.FromAPI && !isEmpty:
		r.refuse(n, "it can be set only in a config file, not through the API")
	case isEmpty && hasDefault:
		r.value(&Node{Path: n.Path, Line: n.Line, Kind: '"', Text: fallback}, f, f.value)
	case !isEmpty:
		r.value(n, f, f.value)
	}
}

func (r *Reader) value(n *Node, f field, v reflect.Value) {
	switch {
	case v.Kind() == reflect.Slice:
		items := n.Children
		if n.Kind != '[' {
			items = []*Node{n}
		}
		v.Set(reflect.MakeSlice(v.Type(), len(items), len(items)))
		for i, item := range items {
			r.value(item, f, v.Index(i))
		}
	case v.Kind() == reflect.Map && n.Kind == '{':
		v.Set(reflect.MakeMap(v.Type()))
		for _, child := range n.Children {
			item := reflect.New(v.Type().Elem()).Elem()
			r.value(child, f, item)
			v.SetMapIndex(reflect.ValueOf(child.Name), item)
		}
	case v.Kind() == reflect.Map:
		r.wrongKind(n, "an object")
	case n.Kind == '{' || n.Kind == '[' || n.Kind == 'n':
		r.wrongKind(n, "a single value")
	default:
		if text, ok := r.Text(n); ok {
			r.scalar(n, text, f, v)
		}
	}
}

// scalar takes a number or a boolean in quotes too, as variables give them.
func (r *Reader) scalar(n *Node, text string, f field, v reflect.Value) {
	word := strings.ToLower(strings.TrimSpace(text))
	number, err := strconv.ParseFloat(word, 64)
	lowest, _ := strconv.ParseFloat(f.Tag.Get("min"), 64)
	switch {
	case v.Kind() == reflect.Bool && word != "true" && word != "false":
		r.refuse(n, "it must be true or false")
	case v.Kind() == reflect.Bool:
		v.SetBool(word == "true")
	case f.choices() != nil && !slices.Contains(f.choices(), word):
		r.refuse(n, "it is %.40q, and must be one of %s", text, strings.Join(f.choices(), ", "))
	case f.choices() != nil:
		v.SetString(word)
	case v.Kind() == reflect.String && text == "" && !f.is("blank"): // A variable was empty.
		v.SetString(f.Tag.Get("default"))
	case v.Kind() == reflect.String && (f.is("path") || f.is("folder") || f.is("file")):
		v.SetString(r.path(n, text, f))
	case v.Kind() == reflect.String:
		v.SetString(text)
	case err != nil || !rawjson.IsNumber(word):
		r.refuse(n, "it must be a number, without a unit or separators")
	case number < lowest:
		r.refuse(n, "it must be at least %g", lowest)
	case v.Type() == durationType && strings.HasSuffix(f.keys[0], "_ms"):
		r.setInt(n, v, math.Ceil(number*float64(time.Millisecond)))
	case v.Type() == durationType:
		r.setInt(n, v, math.Ceil(number*float64(time.Second)))
	case v.CanFloat():
		v.SetFloat(number)
	default:
		r.setInt(n, v, number)
	}
}

func (r *Reader) setInt(n *Node, v reflect.Value, number float64) {
	switch {
	case number != math.Trunc(number):
		r.refuse(n, "it must be a whole number")
	case number >= 1<<62 || v.CanInt() && v.OverflowInt(int64(number)) || v.CanUint() && v.OverflowUint(uint64(number)):
		r.refuse(n, "it is too large")
	case v.CanInt():
		v.SetInt(int64(number))
	case v.CanUint():
		v.SetUint(uint64(number))
	default:
		r.refuse(n, "the driver's field has the type %v, which cannot be read", v.Type())
	}
}

func (r *Reader) path(n *Node, text string, f field) string {
	path, err := r.Locate(text)
	switch top, _ := r.Locate("."); {
	case err != nil:
	case IsNoPath(text):
		err = errors.New("it must be a path, and neither :memory: nor a URL")
	case f.is("file"):
		_, err = os.Stat(path)
	case f.is("path") && path == top: // The files beside it would be outside.
		err = errors.New("it must name a file, not the folder")
	}
	if err != nil {
		r.refuse(n, "%v", err)
		return ""
	} else if f.is("file") {
		r.Inputs = append(r.Inputs, path)
	}
	return path
}

// IsNoPath reports whether text is what people put where a path belongs, but is none.
func IsNoPath(text string) bool {
	return strings.Contains(text, "://") || strings.Contains(text, ":memory:")
}

var variable = regexp.MustCompile(`\$?\$\{[A-Za-z_]\w*\}`)

// Text returns a scalar's, and whether it has all its variables. $${NAME} stands for ${NAME}.
func (r *Reader) Text(n *Node) (text string, ok bool) {
	if ok = true; !r.Expand {
		if variable.MatchString(n.Text) {
			r.Warn(n, "a job made through the API has no variables, so its ${...} is taken as text")
		}
		return n.Text, ok
	} else if strings.Contains(variable.ReplaceAllString(n.Text, ""), "${") {
		r.Warn(n, "only ${NAME} is a variable, so its ${...} is taken as text")
	}
	return variable.ReplaceAllStringFunc(n.Text, func(match string) string {
		if strings.HasPrefix(match, "$$") {
			return match[1:]
		}
		value, isSet := os.LookupEnv(match[2 : len(match)-1])
		if !isSet {
			ok = false
			r.refuse(n, "the environment variable %s is not set", match[2:len(match)-1])
		}
		return value
	}), ok
}

// Word returns a choice, such as a mode, that decides how its block is read.
func (r *Reader) Word(n *Node) string {
	text, _ := r.Text(n)
	return strings.ToLower(strings.TrimSpace(text))
}

// JSON returns a node with its variables replaced, and each value on the line where it was written.
func (r *Reader) JSON(n *Node) []byte {
	line := n.Line
	return n.appendTo(bytes.Repeat([]byte("\n"), max(line-1, 0)), &line, func(n *Node) string {
		text, _ := r.Text(n)
		return text
	})
}

func (r *Reader) refuse(n *Node, format string, args ...any) {
	r.unreadable = append(r.unreadable, n)
	r.Mistake(n, format, args...)
}

func (r *Reader) wrongKind(n *Node, wanted string) {
	r.refuse(n, "it is %s, and must be %s", rawjson.Describe(string(n.JSON())), wanted)
}
