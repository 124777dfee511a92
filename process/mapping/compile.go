package mapping

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/encoding/settings"
	"github.com/couchflow/couchflow/internal/tables/expr"
	"github.com/couchflow/couchflow/internal/tables/rowmap"
)

// Compile checks mappings and prepares them for use. Its error joins a
// couchflow.FieldError for each problem.
func Compile(mappings []Mapping, opts ...Option) (*Set, error) {
	return newCompiler(opts).compile(mappings)
}

type compiler struct {
	transforms expr.Transforms
	errors     []error
	tables     []*sharedTable
	origin     origin
}

func newCompiler(opts []Option) *compiler {
	c := &compiler{transforms: expr.Builtin(), origin: origin{options: slices.Clone(opts)}}
	for _, opt := range opts {
		opt(c)
	}
	return c
}

func (c *compiler) addError(err error) {
	if err != nil {
		c.errors = append(c.errors, err)
	}
}

// A location is a position in the mappings, at which errors are reported.
type location struct {
	compiler *compiler
	file     string
	line     int
	// field is such as "table orders: column total".
	field string
}

// within returns the location of a part, such as a column. A line of 0 keeps the present line.
func (l location) within(kind, name string, line int) location {
	l.field = strings.TrimPrefix(l.field+": "+strings.TrimSpace(kind+" "+name), ": ")
	l.line = cmp.Or(line, l.line)
	return l
}

func (l location) String() string {
	if l.line > 0 {
		l.file = fmt.Sprintf("%s:%d", l.file, l.line)
	}
	return strings.TrimSuffix(l.file+": "+l.field, ": ")
}

func (l location) errorf(format string, args ...any) { l.addErrors(fmt.Errorf(format, args...)) }

// addErrors records err, or each of the errors that it joins. It ignores nil.
func (l location) addErrors(err error) {
	if joined, ok := err.(interface{ Unwrap() []error }); ok {
		for _, err := range joined.Unwrap() {
			l.addErrors(err)
		}
	} else if err != nil {
		l.compiler.addError(settings.LineError(l.file, l.line, l.field, err))
	}
}

func (l location) checkName(name string) {
	if strings.TrimSpace(name) != name || name == "" || strings.ContainsRune(name, 0) {
		l.errorf("the name %q is empty, has space around it, or holds NUL", name)
	}
}

func (c *compiler) compile(mappings []Mapping) (*Set, error) {
	if len(mappings) == 0 && len(c.errors) == 0 {
		c.addError(errors.New(`there is no mapping, or all are turned off by "active": false`))
	}
	var compiled []*rowmap.Mapping
	var locations []location
	for i, spec := range mappings {
		here := location{compiler: c, file: cmp.Or(spec.Name, fmt.Sprint("mapping ", i+1)), line: spec.line}
		m := &rowmap.Mapping{Filter: *c.compileMatch(here.within("match", "", spec.Match.line), spec.Match)}
		m.Location = here.String()
		if j := slices.IndexFunc(compiled, func(earlier *rowmap.Mapping) bool { return shadows(earlier, m) }); j >= 0 {
			here.errorf("no document can reach this mapping, since %s matches them first; put the narrower mapping first, or join the two", locations[j])
		}
		switch {
		case (len(spec.Tables) == 0) == (len(spec.Fields) == 0):
			here.errorf(`a mapping needs either "tables" or, for JSON output, "mapping"`)
		case len(spec.Fields) > 0:
			m.Fields = c.compileFields(here, spec.Fields)
		default:
			c.compileTables(here, m, spec.Tables)
		}
		compiled = append(compiled, m)
		locations = append(locations, here)
	}
	if i := slices.IndexFunc(compiled, func(m *rowmap.Mapping) bool { return m.Fields != nil }); i >= 0 && len(c.tables) > 0 {
		locations[i].errorf("JSON output cannot be in one set with tables; load it separately, as a transformer")
	}
	if len(c.errors) > 0 {
		return nil, errors.Join(c.errors...)
	}
	c.origin.mappings = copyMappings(mappings)
	return (*Set)(rowmap.NewSet(compiled, c.orderedTables(), c.origin)), nil
}

func (c *compiler) compileMatch(here location, spec Match) *rowmap.Filter {
	m := &rowmap.Filter{IDPrefix: spec.IDPrefix}
	if spec.Field == "" && spec.Expression == "" && spec.Value == nil {
		return m
	}
	path, chain := spec.Field, spec.Expression
	switch {
	case (path == "") == (chain == "") || spec.Value == nil:
		here.errorf("it needs a value, and either a field or an expression")
		path, chain = "$", ""
	case strings.HasPrefix(chain, "$"):
		path, chain = chain, ""
	case strings.HasPrefix(path, "["):
		path = "$" + path
	case path != "" && !strings.HasPrefix(path, "$.") && !strings.HasPrefix(path, "$["):
		path = "$." + path
	}
	test, err := expr.Compile(path, chain, 0, c.transforms)
	here.addErrors(err)
	for _, special := range []string{"_op", "_written_at"} {
		if test.Mentions(special) {
			here.errorf("$.%s is not a part of the document, so it cannot be matched; a field of that name is written like $['%[1]s']", special)
		}
	}
	text, err := rawjson.Marshal(spec.Value)
	for _, value := range gjson.Parse(text).Array() {
		m.Values = append(m.Values, value.Raw)
	}
	if spec.Value != nil && (err != nil || len(m.Values) == 0 || slices.ContainsFunc(m.Values, rawjson.IsContainer)) {
		here.errorf("the value must be a string, number or boolean, or a list of such values")
	}
	m.Condition = test
	return m
}

// shadows reports whether a matches every document that b matches.
func shadows(a, b *rowmap.Mapping) bool {
	if !strings.HasPrefix(b.IDPrefix, a.IDPrefix) {
		return false
	}
	isNew := func(value string) bool {
		return !slices.ContainsFunc(a.Values, func(taken string) bool { return rawjson.Equal(value, taken) })
	}
	return a.Condition == nil || len(b.Values) > 0 && a.Condition.String() == b.Condition.String() && !slices.ContainsFunc(b.Values, isNew)
}

func (c *compiler) compileFields(here location, specs []Column) (fields []rowmap.Field) {
	for _, spec := range specs {
		here := here.within("field", spec.Name, spec.line)
		e, err := expr.Compile(spec.Path, spec.Transform, 0, c.transforms)
		here.addErrors(err)
		if spec.Overflow || len(spec.Except) > 0 {
			here.errorf("only a column of a table can be an overflow")
		}
		if spec.Type != "" {
			here.errorf("only a column has a type; convert a field with a transform")
		}
		if slices.ContainsFunc(fields, func(f rowmap.Field) bool { return f.Name == spec.Name }) {
			here.errorf("it is given twice")
		}
		fields = append(fields, rowmap.Field{Name: spec.Name, Expr: e})
	}
	return fields
}
