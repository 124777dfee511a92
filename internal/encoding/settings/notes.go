package settings

import (
	"cmp"
	"errors"
	"fmt"
	"reflect"
	"regexp"
	"slices"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/errs"
)

// A Mistake is something wrong with one key. It never shows a value that could be a secret.
type Mistake struct {
	File    string `json:"-"`
	Line    int    `json:"-"`
	Key     string `json:"key"`
	Message string `json:"message"`
}

// Mistakes are all that is wrong with a file or a request.
type Mistakes []Mistake

func (m Mistakes) Error() string {
	lines := make([]string, len(m))
	for i, mistake := range m {
		if lines[i] = mistake.Message; mistake.Key != "" {
			lines[i] = mistake.Key + ": " + lines[i]
		}
		if mistake.File != "" {
			lines[i] = fmt.Sprintf("%s:%d: %s", mistake.File, mistake.Line, lines[i])
		}
	}
	return strings.Join(lines, "\n")
}

// MistakesOf returns those that an error of a [Reader] is.
func MistakesOf(err error) Mistakes {
	mistakes, _ := errors.AsType[Mistakes](err)
	return mistakes
}

// maxNotes keeps a request that is nothing but mistakes from taking minutes.
const maxNotes = 1000

// add leaves out what has been noted, since several jobs may share a block.
func (m *Mistakes) add(note Mistake) {
	if len(*m) < maxNotes && !slices.Contains(*m, note) {
		*m = append(*m, note)
	}
}

// Mistake notes one.
func (r *Reader) Mistake(n *Node, format string, args ...any) {
	r.mistakes.add(Mistake{r.File, n.Line, n.Path, fmt.Sprintf(format, args...)})
}

// Warn notes that a key may not do what was meant.
func (r *Reader) Warn(n *Node, message string) { r.doubts.add(Mistake{Key: n.Path, Message: message}) }

// Unused notes that keys have no effect, if they are given.
func (r *Reader) Unused(reason string, nodes ...*Node) {
	for _, n := range nodes {
		if n.Given() {
			r.unused.add(Mistake{Key: n.Path, Message: reason})
		}
	}
}

// Err returns the [Mistakes] in the order of their lines, or nil.
func (r *Reader) Err() error {
	if len(r.mistakes) == 0 {
		return nil
	}
	slices.SortStableFunc(r.mistakes, func(a, b Mistake) int { return cmp.Compare(a.Line, b.Line) })
	return r.mistakes
}

// Warnings has one for each reason that keys are ignored, and those of Warn.
func (r *Reader) Warnings() (warnings []string) {
	var reasons []string
	keys := map[string][]string{}
	for _, m := range r.unused {
		if keys[m.Message] == nil {
			reasons = append(reasons, m.Message)
		}
		keys[m.Message] = append(keys[m.Message], m.Key)
	}
	for _, reason := range reasons {
		warnings = append(warnings, fmt.Sprintf("ignored, since %s: %s", reason, strings.Join(keys[reason], ", ")))
	}
	for _, m := range r.doubts {
		warnings = append(warnings, m.Key+": "+m.Message)
	}
	return warnings
}

// Names finds keys by the names that they have in Go.
type Names map[string]*Node

// Add takes in the keys of some structs, as they were read from n. If several keys
// of one block have the same name in Go, the name stands for the one that is given.
func (names Names) Add(n *Node, targets ...any) Names {
	fields, _ := fieldsOf(targets...)
	isGiven := map[string]bool{}
	for _, f := range fields {
		child := n.Get(f.keys...)
		if f.Type.Kind() == reflect.Struct {
			names.Add(child, f.value.Addr().Interface())
			continue
		}
		for name := range strings.FieldsSeq(f.goName()) {
			if !isGiven[name] {
				names[name] = child
				isGiven[name] = child.Given()
			}
		}
	}
	return names
}

var (
	goName      = regexp.MustCompile(`\b[A-Z][A-Za-z]*(\.[A-Z][A-Za-z]*)*`)
	packageName = regexp.MustCompile(`^[a-z0-9]+: `)
)

// Blame notes each line of a constructor's error, in the words of the config, at the
// first key that it names, or else at block.
func (r *Reader) Blame(err error, block *Node, names Names) {
	if err == nil {
		return
	}
	if _, hasField := errors.AsType[*couchflow.FieldError](err); hasField {
		r.reportFieldErrors(err, block, names)
		return
	}
	for line := range strings.Lines(err.Error()) {
		line = packageName.ReplaceAllString(line, "")
		var at *Node
		line = goName.ReplaceAllStringFunc(strings.TrimSpace(line), func(name string) string {
			n := names[name]
			if n == nil {
				return name
			}
			at = cmp.Or(at, n)
			return n.Name
		})
		at = cmp.Or(at, block)
		// A value that could not be read has been reported already.
		if !slices.ContainsFunc(r.unreadable, func(n *Node) bool { return n.Path == at.Path }) {
			r.Mistake(at, "%s", strings.TrimPrefix(line, at.Name+": "))
		}
	}
}

// reportFieldErrors reports each field error in the tree of err at the key that set the field.
func (r *Reader) reportFieldErrors(err error, block *Node, names Names) {
	switch err := err.(type) { //nolint:errorlint // This walks the tree.
	case *couchflow.FieldError:
		message := err.Err.Error()
		if formatted, ok := err.Err.(*errs.FormattedError); ok { //nolint:errorlint // A wrapper adds text of its own.
			message = formatted.Renamed(names.keyOf)
		}
		at := names[err.Field]
		if at == nil {
			at, message = block, err.Field+": "+message
		}
		if !slices.ContainsFunc(r.unreadable, func(n *Node) bool { return n.Path == at.Path }) {
			r.Mistake(at, "%s", message)
		}
	case interface{ Unwrap() []error }:
		for _, inner := range err.Unwrap() {
			r.Blame(inner, block, names)
		}
	default:
		r.Blame(errors.Unwrap(err), block, names)
	}
}

// keyOf returns the config key of a Go field, or else its Go name.
func (names Names) keyOf(goName string) string {
	if node := names[goName]; node != nil {
		return node.Name
	}
	return goName
}
