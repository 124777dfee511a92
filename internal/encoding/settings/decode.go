package settings

import (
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

// A Reader decodes the blocks of one file or request. It collects errors instead of
// stopping at the first. The zero value can decode any struct that has no paths.
type Reader struct {
	// File is the name to show in errors. It is empty for a request.
	File string
	// FromAPI refuses the keys that are tagged config_only.
	FromAPI bool
	// Expand replaces ${NAME} in strings with that environment variable.
	Expand bool
	// ResolvePath turns a path as it is written into the path to use.
	ResolvePath func(path string) (string, error)
	// InputFiles collects the paths in the keys that are tagged file.
	InputFiles []string

	errors, ignored, warnings ValidationErrors
	// undecodable holds the paths of the values that could not be decoded.
	undecodable []string
}

// Decode decodes the object n, which may be absent, into the structs that targets point
// to. A key that none of them has is an error.
func (r *Reader) Decode(n *Node, targets ...any) {
	members := r.Members(n)
	for _, target := range targets {
		if block, ok := target.(interface{ setNode(*Node) }); ok {
			block.setNode(n)
		}
	}
	var known []string
	for _, f := range Fields(targets...) {
		known = append(known, f.Key)
		r.decodeField(n.Get(f.Key), f)
	}
	r.checkDuplicates(n)
	for _, member := range members {
		if !IsComment(member.Name) && !slices.Contains(known, member.Name) {
			r.Errorf(member, "the key is unknown%s", suggestKey(member.Name, known))
		}
	}
}

// Members returns the members of an object. Any other value is an error.
func (r *Reader) Members(n *Node) []*Node { return r.children(n, '{', "an object") }

// Elements returns the elements of an array. Any other value is an error.
func (r *Reader) Elements(n *Node) []*Node { return r.children(n, '[', "a list") }

func (r *Reader) children(n *Node, kind byte, wanted string) []*Node {
	if n.Kind == kind {
		return n.Children
	}
	if n.Given() {
		r.refuseKind(n, wanted)
	}
	return nil
}

// CheckKeys records an error for each key that is given twice, at any depth. Otherwise a
// check of such a key might see one value while the job uses the other.
func (r *Reader) CheckKeys(n *Node) {
	r.checkDuplicates(n)
	for _, child := range n.Children {
		r.CheckKeys(child)
	}
}

func (r *Reader) checkDuplicates(n *Node) {
	seen := map[string]bool{}
	for _, child := range n.Children {
		if n.Kind == '{' && seen[child.Name] && !IsComment(child.Name) {
			r.Errorf(child, "the key is given twice")
		}
		seen[child.Name] = true
	}
}

// IsComment reports whether a key is meant for people or editors.
func IsComment(key string) bool {
	return key == "$schema" || key == "description" || strings.HasPrefix(key, "_comment")
}

// suggestKey returns the end of an error message that names the known key nearest to name.
func suggestKey(name string, known []string) string {
	if len(known) == 0 || len(name) > 100 {
		return ""
	}
	distance := func(key string) int {
		if strings.Contains(key, name) || strings.Contains(name, key) {
			return 3 // Between one typo and two.
		}
		return 2 * levenshtein.ComputeDistance(strings.ToLower(name), key)
	}
	return "; the nearest is " + slices.MinFunc(known, func(a, b string) int { return distance(a) - distance(b) })
}

func (r *Reader) decodeField(n *Node, f Field) {
	isEmpty := n.Kind == 0 || n.Kind == '"' && n.Text == "" && !f.Is("blank")
	fallback, hasDefault := f.Tag.Lookup("default")
	switch {
	case f.Type == nodeType:
		f.value.Set(reflect.ValueOf(n))
	case f.Nested() != nil:
		r.Decode(n, f.Nested())
	case f.Is("required") && !n.Given():
		r.refuse(n, "it is required")
	case f.Is("config_only") && r.FromAPI && !isEmpty:
		r.refuse(n, "it can be set only in a config file, not through the API")
	case isEmpty && hasDefault:
		r.decodeValue(&Node{Path: n.Path, Line: n.Line, Kind: '"', Text: fallback}, f, f.value)
	case !isEmpty:
		r.decodeValue(n, f, f.value)
	}
}

// decodeValue decodes n into target, which is the field f or an element of it.
func (r *Reader) decodeValue(n *Node, f Field, target reflect.Value) {
	switch {
	case target.Kind() == reflect.Slice:
		items := n.Children
		if n.Kind != '[' {
			items = []*Node{n}
		}
		target.Set(reflect.MakeSlice(target.Type(), len(items), len(items)))
		for i, item := range items {
			r.decodeValue(item, f, target.Index(i))
		}
	case target.Kind() == reflect.Map && n.Kind == '{':
		target.Set(reflect.MakeMap(target.Type()))
		for _, child := range n.Children {
			item := reflect.New(target.Type().Elem()).Elem()
			r.decodeValue(child, f, item)
			target.SetMapIndex(reflect.ValueOf(child.Name), item)
		}
	case target.Kind() == reflect.Map:
		r.refuseKind(n, "an object")
	case n.Kind == '{' || n.Kind == '[' || n.Kind == 'n':
		r.refuseKind(n, "a single value")
	default:
		if text, ok := r.expand(n); ok {
			r.decodeScalar(n, text, f, target)
		}
	}
}

// decodeScalar accepts a number or a boolean in quotes too, because variables are strings.
func (r *Reader) decodeScalar(n *Node, text string, f Field, target reflect.Value) {
	word := strings.ToLower(strings.TrimSpace(text))
	switch {
	case target.Kind() == reflect.Bool && word != "true" && word != "false":
		r.refuse(n, "it must be true or false")
	case target.Kind() == reflect.Bool:
		target.SetBool(word == "true")
	case f.choices() != nil && !slices.Contains(f.choices(), word):
		r.refuse(n, "it is %.40q, and must be one of %s", text, strings.Join(f.choices(), ", "))
	case f.choices() != nil:
		target.SetString(word)
	case target.Kind() != reflect.String:
		r.decodeNumber(n, word, f, target)
	case text == "" && !f.Is("blank"): // A variable was empty.
		target.SetString(f.Tag.Get("default"))
	case f.Is("path") || f.Is("folder") || f.Is("file"):
		target.SetString(r.decodePath(n, text, f))
	default:
		target.SetString(text)
	}
}

func (r *Reader) decodeNumber(n *Node, text string, f Field, target reflect.Value) {
	written, err := strconv.ParseFloat(text, 64)
	lowest, _ := strconv.ParseFloat(f.Tag.Get("min"), 64)
	number := written
	if target.Type() == durationType {
		unit := time.Second
		if strings.HasSuffix(f.Key, "_ms") {
			unit = time.Millisecond
		} else if strings.HasSuffix(f.Key, "_hours") {
			unit = time.Hour
		}
		number = math.Ceil(written * float64(unit))
	}
	switch {
	case err != nil || !rawjson.IsNumber(text):
		r.refuse(n, "it must be a number, without a unit or separators")
	case written < lowest:
		r.refuse(n, "it must be at least %g", lowest)
	case target.CanFloat():
		target.SetFloat(number)
	case number != math.Trunc(number):
		r.refuse(n, "it must be a whole number")
	case number >= 1<<62, target.CanInt() && target.OverflowInt(int64(number)), target.CanUint() && target.OverflowUint(uint64(number)):
		r.refuse(n, "it is too large")
	case target.CanInt():
		target.SetInt(int64(number))
	case target.CanUint():
		target.SetUint(uint64(number))
	default:
		r.refuse(n, "the driver's field has the type %v, which cannot be decoded", target.Type())
	}
}

func (r *Reader) decodePath(n *Node, text string, f Field) string {
	path, err := r.ResolvePath(text)
	baseDir, _ := r.ResolvePath(".")
	switch {
	case err != nil:
	case IsURLOrMemory(text):
		err = errors.New("it must be a path, and neither :memory: nor a URL")
	case f.Is("file"):
		_, err = os.Stat(path)
	case f.Is("path") && path == baseDir: // The files made beside it would be outside the directory.
		err = errors.New("it must name a file, not the directory")
	}
	if err != nil {
		r.refuse(n, "%v", err)
		return ""
	}
	if f.Is("file") {
		r.InputFiles = append(r.InputFiles, path)
	}
	return path
}

// IsURLOrMemory reports whether text is a URL or SQLite's :memory:, which people
// sometimes write where a path belongs.
func IsURLOrMemory(text string) bool {
	return strings.Contains(text, "://") || strings.Contains(text, ":memory:")
}

var variable = regexp.MustCompile(`\$?\$\{[A-Za-z_]\w*\}`)

// expand returns the text of a scalar with its variables replaced, and whether they are
// all set. $${NAME} stands for the text ${NAME}.
func (r *Reader) expand(n *Node) (string, bool) {
	if !r.Expand {
		if variable.MatchString(n.Text) {
			r.warnings.add(ValidationError{Key: n.Path, Message: "a job made through the API has no variables, so its ${...} is taken as text"})
		}
		return n.Text, true
	}
	if strings.Contains(variable.ReplaceAllString(n.Text, ""), "${") {
		r.warnings.add(ValidationError{Key: n.Path, Message: "only ${NAME} is a variable, so its ${...} is taken as text"})
	}
	allAreSet := true
	text := variable.ReplaceAllStringFunc(n.Text, func(match string) string {
		if strings.HasPrefix(match, "$$") {
			return match[1:]
		}
		name := strings.Trim(match, "${}")
		value, isSet := os.LookupEnv(name)
		if !isSet {
			allAreSet = false
			r.refuse(n, "the environment variable %s is not set; export it in this shell, or add it to the service's environment", name)
		}
		return value
	})
	return text, allAreSet
}

// EscapeVariables returns the string that stands for text where variables are replaced.
func EscapeVariables(text string) string {
	return variable.ReplaceAllStringFunc(text, func(match string) string { return strings.Replace(match, "${", "$${", 1) })
}

// Text returns the text of a scalar, with its variables replaced.
func (r *Reader) Text(n *Node) string {
	text, _ := r.expand(n)
	return text
}

// Keyword returns [Reader.Text] trimmed and in lower case. It is for a value, such as a
// mode, that decides how the rest of its block is decoded.
func (r *Reader) Keyword(n *Node) string { return strings.ToLower(strings.TrimSpace(r.Text(n))) }

// JSON returns n with its variables replaced, and each value on the line where it was written.
func (r *Reader) JSON(n *Node) []byte {
	w := jsonWriter{line: 1, expand: r.Text}
	w.moveTo(n.Line)
	w.write(n)
	return w.Bytes()
}

// refuse records that the value of n cannot be decoded.
func (r *Reader) refuse(n *Node, format string, args ...any) {
	r.undecodable = append(r.undecodable, n.Path)
	r.Errorf(n, format, args...)
}

func (r *Reader) refuseKind(n *Node, wanted string) {
	r.refuse(n, "it is %s, and must be %s", rawjson.Describe(string(n.JSON())), wanted)
}
