package rowmap

import (
	"unicode"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/tables/expr"
)

// Drift calls visit for the [Mapping.Gaps] of a document, with * for each member name that may be a value.
func (s *Set) Drift(m *Mapping, document *expr.Scope, visit func(couchflow.DriftPath)) {
	m.Gaps(document, func(gap expr.Gap) {
		visit(couchflow.DriftPath{Table: s.tables[gap.Table].Name, Path: s.names.fold(gap.Path), Type: gap.Type, IsMisfit: gap.IsMisfit})
	})
}

// A vocabulary has the member names in the paths of some mappings. It is true for
// a name that is followed by .* somewhere, which shows an object with values for names.
type vocabulary map[string]bool

func vocabularyOf(mappings []*Mapping) vocabulary {
	v := vocabulary{}
	for _, m := range mappings {
		v.addExpr(m.Condition)
		for _, root := range m.Roots {
			v.addPart(root)
		}
	}
	return v
}

func (v vocabulary) addPart(p *Part) {
	if p.Array != nil {
		v.add(p.Array)
	}
	if p.Filter != nil {
		v.addExpr(p.Filter.Condition)
	}
	if p.Overflow != nil {
		v.add(p.Overflow.Path)
		v.add(p.Overflow.Except...)
	}
	for _, cell := range p.Cells {
		v.addExpr(cell.Expr)
	}
	for _, child := range p.Children {
		v.addPart(child)
	}
}

func (v vocabulary) addExpr(e *expr.Expr) {
	if e != nil {
		v.add(e.Paths()...)
	}
}

func (v vocabulary) add(paths ...*expr.Path) {
	for _, path := range paths {
		steps := path.Steps()
		for i, step := range steps {
			if step.Kind == rawjson.ByName {
				v[step.Name] = v[step.Name] || i+1 < len(steps) && steps[i+1].Kind == rawjson.EachChild
			}
		}
	}
}

// fold returns a path as text, with * for each name that the mappings lack and that may be a value.
// Only a wildcard can have led through such a name, so only the last can be that of a new field.
func (v vocabulary) fold(path rawjson.Path) string {
	text := append(make([]byte, 0, 64), '$')
	isInKeyedObject := false
	for i, step := range path {
		isKeyedObject, isKnown := v[step.Name]
		isField := (isKnown || i == len(path)-1 && !isInKeyedObject) && looksLikeField(step.Name)
		switch {
		case step.Kind == rawjson.EachElement:
			text = append(text, "[*]"...)
		case step.Kind == rawjson.ByName && isField:
			text = append(append(text, '.'), step.Name...)
		case step.Kind == rawjson.ByName && isKnown:
			text = append(text, path[i : i+1].String()[1:]...)
		default:
			text = append(text, ".*"...)
		}
		isInKeyedObject = isKeyedObject
	}
	return string(text)
}

// looksLikeField reports whether a name is words joined as programmers join them. That is false for numbers,
// dates, ids, hashes, e-mail addresses, URLs, file names and names with spaces.
func looksLikeField(name string) bool {
	const maxLength, maxDigits, minRandomLength = 48, 2, 12
	var length, digits, upper, lower int
	for _, r := range name {
		switch {
		case unicode.IsUpper(r):
			upper++
		case unicode.IsLetter(r) || unicode.IsMark(r):
			lower++
		case unicode.IsDigit(r) && length > 0:
			digits++
		case r == '_', r == '-' && length > 0, (r == '$' || r == '@') && length == 0:
		default:
			return false
		}
		length++
	}
	isRandom := length >= minRandomLength && lower > 0 && upper*3 > length
	return upper+lower > 0 && length <= maxLength && digits <= maxDigits && !isRandom
}
