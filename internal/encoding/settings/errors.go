package settings

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/errs"
)

// A ValidationError says what is wrong with one key. It never shows a value that could be a secret.
type ValidationError struct {
	File    string `json:"-"`
	Line    int    `json:"-"`
	Key     string `json:"key"`
	Message string `json:"message"`
}

// ValidationErrors are all the validation errors of a file or a request.
type ValidationErrors []ValidationError

func (list ValidationErrors) Error() string {
	lines := make([]string, len(list))
	for i, e := range list {
		lines[i] = e.Message
		if e.Key != "" {
			lines[i] = e.Key + ": " + lines[i]
		}
		if e.File != "" {
			lines[i] = fmt.Sprintf("%s:%d: %s", e.File, e.Line, lines[i])
		}
	}
	return strings.Join(lines, "\n")
}

// ValidationErrorsOf returns the validation errors in err, or nil if it has none.
func ValidationErrorsOf(err error) ValidationErrors {
	list, _ := errors.AsType[ValidationErrors](err)
	return list
}

// maxErrors keeps a request that consists of nothing but errors from taking minutes.
const maxErrors = 1000

// add skips duplicates, which arise when several jobs share a block.
func (list *ValidationErrors) add(e ValidationError) {
	if len(*list) < maxErrors && !slices.Contains(*list, e) {
		*list = append(*list, e)
	}
}

// Errorf records a validation error at the key n for each line of the message.
func (r *Reader) Errorf(n *Node, format string, args ...any) {
	for line := range strings.SplitSeq(strings.TrimSpace(fmt.Sprintf(format, args...)), "\n") {
		r.errors.add(ValidationError{r.File, n.Line, n.Path, strings.TrimSpace(line)})
	}
}

// Ignore records a warning that the given keys have no effect. It skips those without a
// value. The reason completes the sentence "ignored, since ...".
func (r *Reader) Ignore(reason string, nodes ...*Node) {
	for _, n := range nodes {
		if n.Given() {
			r.ignored.add(ValidationError{Key: n.Path, Message: reason})
		}
	}
}

// Err returns the validation errors in the order of their lines, or nil if there are none.
func (r *Reader) Err() error {
	if len(r.errors) == 0 {
		return nil
	}
	slices.SortStableFunc(r.errors, func(a, b ValidationError) int { return cmp.Compare(a.Line, b.Line) })
	return r.errors
}

// Warnings returns the warnings. Keys that are ignored for the same reason share one.
func (r *Reader) Warnings() (warnings []string) {
	var reasons []string
	keys := map[string][]string{}
	for _, ignored := range r.ignored {
		if keys[ignored.Message] == nil {
			reasons = append(reasons, ignored.Message)
		}
		keys[ignored.Message] = append(keys[ignored.Message], ignored.Key)
	}
	for _, reason := range reasons {
		warnings = append(warnings, fmt.Sprintf("ignored, since %s: %s", reason, strings.Join(keys[reason], ", ")))
	}
	for _, warning := range r.warnings {
		warnings = append(warnings, warning.Key+": "+warning.Message)
	}
	return warnings
}

// FieldKeys maps the Go name of a field to the key that sets the field.
type FieldKeys map[string]*Node

// Add adds the fields of the targets, which were decoded from n, and returns the map. If
// several fields of a block have one Go name, the name maps to the first key with a value.
func (keys FieldKeys) Add(n *Node, targets ...any) FieldKeys {
	isGiven := map[string]bool{}
	for _, f := range Fields(targets...) {
		key := n.Get(f.Key)
		if nested := f.Nested(); nested != nil {
			keys.Add(key, nested)
			continue
		}
		for goName := range strings.FieldsSeq(cmp.Or(f.Tag.Get("as"), f.Name)) {
			if !isGiven[goName] {
				keys[goName] = key
				isGiven[goName] = key.Given()
			}
		}
	}
	return keys
}

// writtenKey returns the key that sets a field as the user spelled it, which is the last
// part of its path. If no key sets the field, it returns the Go name.
func (keys FieldKeys) writtenKey(goName string) string {
	if key := keys[goName]; key != nil {
		return key.Path[strings.LastIndex(key.Path, ".")+1:]
	}
	return goName
}

// Report records the error of a constructor whose settings were decoded from block. Each
// [couchflow.FieldError] in err is reported at the key that set its field. Any other error
// is reported at block, with its text unchanged.
func (r *Reader) Report(err error, block *Node, keys FieldKeys) {
	for _, err := range split(err) {
		at := block
		message := err.Error()
		if invalid, ok := errors.AsType[*couchflow.FieldError](err); ok {
			message = invalid.Err.Error()
			if formatted, ok := invalid.Err.(*errs.FormattedError); ok { //nolint:errorlint // A wrapper adds text of its own.
				message = formatted.Renamed(keys.writtenKey)
			}
			if key := keys[invalid.Field]; key != nil {
				at = key
			} else if invalid.Field != "" {
				message = invalid.Field + ": " + message
			}
		}
		if !slices.Contains(r.undecodable, at.Path) { // Otherwise this error only follows from an earlier one.
			r.Errorf(at, "%s", message)
		}
	}
}

// ReportAtLines records the error of a parser that was given [Reader.JSON] of n.
// Each [couchflow.FieldError] in err is reported at the key n, but on its own line.
func (r *Reader) ReportAtLines(err error, n *Node) {
	for _, err := range split(err) {
		at := *n
		if invalid, ok := errors.AsType[*couchflow.FieldError](err); ok {
			at.Line = cmp.Or(invalid.Line, n.Line)
			err = &couchflow.FieldError{Field: invalid.Field, Err: invalid.Err}
		}
		r.Errorf(&at, "%v", err)
	}
}

// split returns the [couchflow.FieldError] values in the tree of err, and beside them,
// whole, each branch of the tree that holds none.
func split(err error) (parts []error) {
	first, hasField := errors.AsType[*couchflow.FieldError](err)
	joined, isJoined := err.(interface{ Unwrap() []error })
	switch {
	case err == nil:
		return nil
	case !hasField || err == error(first): //nolint:errorlint // This tests the root of the tree.
		return []error{err}
	case !isJoined:
		return split(cmp.Or[error](errors.Unwrap(err), first))
	}
	for _, branch := range joined.Unwrap() {
		parts = append(parts, split(branch)...)
	}
	return parts
}
