package mapping

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/tables/expr"
	"github.com/couchflow/couchflow/internal/tables/rowmap"
)

// Compile checks mappings and prepares them for use. Its error has a line for
// each mistake.
func Compile(mappings []Mapping, opts ...Option) (*Set, error) {
	return newCompiler(opts).compile(mappings)
}

type compiler struct {
	transforms expr.Transforms
	mistakes   []error
	tables     []*sharedTable
}

func newCompiler(opts []Option) *compiler {
	c := &compiler{transforms: expr.Builtin()}
	for _, opt := range opts {
		opt(c)
	}
	return c
}

func (c *compiler) note(err error) {
	if err != nil {
		c.mistakes = append(c.mistakes, err)
	}
}

// A place is where in the mappings a mistake is.
type place struct {
	c     *compiler
	file  string
	line  int
	trail string
}

func (p place) at(line int) place {
	p.line = cmp.Or(line, p.line)
	return p
}

func (p place) within(what, name string, line int) place {
	p.trail += ": " + strings.TrimSpace(what+" "+name)
	return p.at(line)
}

func (p place) String() string {
	if p.line > 0 {
		return fmt.Sprintf("%s:%d%s", p.file, p.line, p.trail)
	}
	return p.file + p.trail
}

func (p place) mistake(format string, args ...any) {
	p.c.note(fmt.Errorf("%s: "+format, append([]any{p}, args...)...))
}

// check notes each of the errors that err joins.
func (p place) check(err error) {
	if joined, ok := err.(interface{ Unwrap() []error }); ok {
		for _, err := range joined.Unwrap() {
			p.check(err)
		}
	} else if err != nil {
		p.mistake("%w", err)
	}
}

func (c *compiler) compile(mappings []Mapping) (*Set, error) {
	if len(mappings) == 0 && len(c.mistakes) == 0 {
		c.note(errors.New(`there is no mapping, or all are turned off by "active": false`))
	}
	var compiled []*rowmap.Mapping
	var places []place
	for i, spec := range mappings {
		here := place{c: c, file: cmp.Or(spec.Name, fmt.Sprint("mapping ", i+1)), line: spec.line}
		m := c.match(here.within("match", "", spec.Match.line), spec.Match)
		m.Place = here.String()
		if j := slices.IndexFunc(compiled, func(earlier *rowmap.Mapping) bool { return shadows(earlier, m) }); j >= 0 {
			here.mistake("no document can reach it, since %s matches them first; put the narrower mapping first, or join the two", places[j])
		}
		switch {
		case (len(spec.Tables) == 0) == (len(spec.Fields) == 0):
			here.mistake(`it needs either "tables" or, for JSON output, "mapping"`)
		case len(spec.Fields) > 0:
			m.Fields = c.fields(here, spec.Fields)
		default:
			c.parts(here, m, spec.Tables)
		}
		compiled, places = append(compiled, m), append(places, here)
	}
	if i := slices.IndexFunc(compiled, func(m *rowmap.Mapping) bool { return m.Fields != nil }); i >= 0 && len(c.tables) > 0 {
		places[i].mistake("JSON output cannot be in one set with tables; load it apart, as a transformer")
	}
	if len(c.mistakes) > 0 {
		return nil, errors.Join(c.mistakes...)
	}
	return (*Set)(rowmap.NewSet(compiled, c.orderedTables())), nil
}

func (c *compiler) match(here place, spec Match) *rowmap.Mapping {
	m := &rowmap.Mapping{IDPrefix: spec.IDPrefix}
	if spec.Field == "" && spec.Expression == "" && spec.Value == nil {
		return m
	}
	path, chain := spec.Field, spec.Expression
	switch {
	case (path == "") == (chain == "") || spec.Value == nil:
		here.mistake("it needs a value, and either a field or an expression")
		path, chain = "$", ""
	case strings.HasPrefix(chain, "$"):
		path, chain = chain, ""
	case strings.HasPrefix(path, "["):
		path = "$" + path
	case path != "" && !strings.HasPrefix(path, "$.") && !strings.HasPrefix(path, "$["):
		path = "$." + path
	}
	test, err := expr.Compile(path, chain, 0, c.transforms)
	here.check(err)
	text, err := rawjson.Marshal(spec.Value)
	for _, value := range gjson.Parse(text).Array() {
		m.Values = append(m.Values, value.Raw)
	}
	if spec.Value != nil && (err != nil || len(m.Values) == 0 || slices.ContainsFunc(m.Values, rawjson.IsContainer)) {
		here.mistake("the value must be a string, number or boolean, or a list of those")
	}
	m.Test = test
	return m
}

// shadows reports whether a matches all that b does.
func shadows(a, b *rowmap.Mapping) bool {
	if !strings.HasPrefix(b.IDPrefix, a.IDPrefix) {
		return false
	}
	isNew := func(value string) bool {
		return !slices.ContainsFunc(a.Values, func(taken string) bool { return rawjson.Equal(value, taken) })
	}
	return a.Test == nil || len(b.Values) > 0 && a.Test.String() == b.Test.String() && !slices.ContainsFunc(b.Values, isNew)
}

func (c *compiler) fields(here place, specs []Column) (fields []rowmap.Field) {
	for _, spec := range specs {
		here := here.within("field", spec.Name, spec.line)
		e, err := expr.Compile(spec.Path, spec.Transform, 0, c.transforms)
		if here.check(err); spec.Type != "" {
			here.mistake("only a column has a type; convert a field with a transform")
		}
		if slices.ContainsFunc(fields, func(f rowmap.Field) bool { return f.Name == spec.Name }) {
			here.mistake("it is given twice")
		}
		fields = append(fields, rowmap.Field{Name: spec.Name, Expr: e})
	}
	return fields
}
