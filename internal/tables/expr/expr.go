// Package expr evaluates the paths and transforms of mappings on JSON text.
// A value is JSON text too, and empty if it is missing. No error quotes a value.
package expr

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/tables/coltype"
)

// An Expr is a path or a literal, and the transforms that its value goes through.
type Expr struct {
	path    *Path
	literal string
	calls   []call
}

// A call is a transform with its arguments.
type call struct {
	name string // as the mapping wrote it
	*transform
	args  []*Expr
	apply applier
}

// Compile reads a path and a chain of transforms, for a scope that has depth
// ancestors. Without a path, the first transform must name a path.
func Compile(path, chain string, depth int, transforms Transforms) (*Expr, error) {
	e := &Expr{}
	p := parser{rest: chain, depth: depth, transforms: transforms}
	if path != "" || strings.TrimSpace(chain) == "" {
		e.path = p.path(path)
	}
	if strings.TrimSpace(chain) != "" {
		err := p.chain(e)
		if err == nil && p.rest != "" {
			err = p.expected("a dot")
		}
		if err != nil {
			p.errorf("the transform %q is malformed: %w", chain, err)
		}
	}
	return e, errors.Join(p.errs...)
}

// Eval returns the expression's value in a scope.
func (e *Expr) Eval(s *Scope) (value string, err error) {
	value = e.literal
	if e.path != nil {
		value = e.path.value(s)
	}
	for _, c := range e.calls {
		value, err = c.eval(value, s)
		if err == nil {
			err = checkSize(len(value), s)
		}
		if err != nil {
			return "", fmt.Errorf("%s: %w", c.name, err)
		}
	}
	return value, nil
}

// Preserves reports whether the value at the expression's path holds text, and still does after
// the transforms. It runs the transforms only if the path holds text.
func (e *Expr) Preserves(s *Scope, text string) bool {
	if e.path == nil || !strings.Contains(e.path.value(s), text) {
		return false
	}
	value, err := e.Eval(s)
	return err == nil && strings.Contains(value, text)
}

// LacksInput reports whether the expression's path leads to no value, whatever its transforms make of that.
func (e *Expr) LacksInput(s *Scope) bool { return e.path != nil && rawjson.IsNull(e.path.value(s)) }

func (c *call) eval(value string, s *Scope) (string, error) {
	if rawjson.IsNull(value) && !c.takesNull {
		return "", nil
	}
	if s.isUnknown(value) {
		return anyValueJSON, nil
	}
	var args []string
	if c.computedArgs {
		args = make([]string, len(c.args))
		size := len(value)
		for i, arg := range c.args {
			var err error
			if args[i], err = arg.Eval(s); err != nil {
				return "", err
			}
			size += len(args[i])
			if err := checkSize(size, s); err != nil {
				return "", err
			}
		}
	}
	if slices.ContainsFunc(args, s.isUnknown) {
		return anyValueJSON, nil
	}
	return c.apply(value, args)
}

// Type returns the type that the last transform gives, if that is known.
func (e *Expr) Type() coltype.Declared {
	for _, c := range slices.Backward(e.calls) {
		if c.canonical != "coalesce" {
			return coltype.Declared{Kind: c.result}
		}
	}
	return coltype.Declared{}
}

// Stringifies reports whether the value is a string that holds JSON.
func (e *Expr) Stringifies() bool {
	return len(e.calls) > 0 && e.calls[len(e.calls)-1].canonical == "json_stringify"
}

// IsPlain reports whether the expression has no transform.
func (e *Expr) IsPlain() bool { return len(e.calls) == 0 }

// Path returns the expression's path, or nil if it starts with a literal.
func (e *Expr) Path() *Path { return e.path }

// GivesOffset reports whether the expression is utc_offset() of its path.
func (e *Expr) GivesOffset() bool { return len(e.calls) == 1 && e.calls[0].canonical == "utc_offset" }

// ReadsOwnKey reports whether the value follows from the index or name of the scope's own element.
func (e *Expr) ReadsOwnKey() bool { return e.DependsOnlyOn("_key") && e.path.up == 0 }

// ReadsBody reports whether the expression reads a value of the body anywhere.
func (e *Expr) ReadsBody() bool { return e.Mentions("") }

// AsksForContainer reports whether the expression plainly asks for an array or an object, in a scope that has
// depth ancestors. That holds for a wildcard, the document, its _attachments and a transform that gives JSON.
func (e *Expr) AsksForContainer(depth int) bool {
	if e.Type().Kind == coltype.JSON {
		return true
	}
	if !e.IsPlain() || e.path == nil || e.path.IsSpecial() {
		return false
	}
	steps := e.path.steps
	return e.path.HasWildcard() || e.path.up == depth && (len(steps) == 0 || len(steps) == 1 && steps[0].Name == "_attachments")
}

// DependsOnlyOn reports whether the value follows from a special name, such as _id.
func (e *Expr) DependsOnlyOn(special string) bool {
	return e.path != nil && e.path.special == special && !slices.ContainsFunc(e.calls, func(c call) bool {
		return slices.ContainsFunc(c.args, func(arg *Expr) bool { return !arg.isLiteral() })
	})
}

// Mentions reports whether the expression reads a special name anywhere.
func (e *Expr) Mentions(special string) bool {
	return e.path != nil && e.path.special == special || slices.ContainsFunc(e.calls, func(c call) bool {
		return slices.ContainsFunc(c.args, func(arg *Expr) bool { return arg.Mentions(special) })
	})
}

func (e *Expr) isLiteral() bool { return e.path == nil && e.IsPlain() }

// OneToOne reports whether different strings surely give different values.
func (e *Expr) OneToOne() bool {
	return !slices.ContainsFunc(e.calls, func(c call) bool { return !c.oneToOne })
}

// RemovedText returns the text that a leading replace(text, "") takes out.
func (e *Expr) RemovedText() string {
	if e.IsPlain() || e.calls[0].canonical != "replace" || e.calls[0].args[1].literal != `""` {
		return ""
	}
	text, _ := rawjson.Text(e.calls[0].args[0].literal)
	return text
}

// String returns one text for all the ways to write the expression. The text is a part
// of a mapping's version, so a change to its form makes jobs backfill.
func (e *Expr) String() string {
	text := e.literal
	if e.path != nil {
		text = e.path.text
	}
	for _, c := range e.calls {
		text += fmt.Sprint(".", c.canonical, c.variant, c.args)
	}
	return text
}
