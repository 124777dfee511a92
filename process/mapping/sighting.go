package mapping

import (
	"cmp"
	"math"
	"regexp"
	"strings"
	"time"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow/internal/tables/coltype"
)

// A sighting sums up the values that the samples have in one place. Null says nothing.
type sighting struct {
	values, objects, arrays, strings, numbers, booleans int
	// unfit has the types that one of the values would not convert to.
	unfit map[string]bool

	names   []string // of the members, as first seen
	members map[string]*sighting
	element *sighting
}

// zonedTime leaves out local times, which a timestamp would take for UTC.
var zonedTime = regexp.MustCompile(`T.*(Z|[+-]\d\d:?\d\d)$`)

func (s *sighting) add(value gjson.Result, depth int) {
	if value.Type == gjson.Null {
		return
	}
	switch s.values++; {
	case depth > (maxNesting+2)*(maxNesting+2): // No column or table goes so deep.
	case value.IsObject():
		s.objects++
		value.ForEach(func(name, member gjson.Result) bool {
			s.member(name.Str).add(member, depth+1)
			return true
		})
	case value.IsArray():
		s.arrays, s.element = s.arrays+1, cmp.Or(s.element, &sighting{})
		for _, element := range value.Array() {
			s.element.add(element, depth+1)
		}
	case value.Type == gjson.String:
		s.strings++
		s.try("date", len(value.Str) == len(time.DateOnly), coltype.Type{Kind: coltype.Date}, value)
		s.try("timestamp", !s.unfit["timestamp"] && zonedTime.MatchString(value.Str), coltype.Type{Kind: coltype.Timestamp, Scale: 6}, value)
	case value.Type == gjson.Number:
		s.numbers++
		s.try("integer", !strings.ContainsAny(value.Raw, ".eE"), coltype.Type{Kind: coltype.Integer, Min: math.MinInt64, Max: math.MaxInt64}, value)
		s.try("decimal", true, coltype.Type{Kind: coltype.Decimal, Precision: 65, Scale: 30, Significant: 38}, value)
		s.try("float", true, coltype.Type{Kind: coltype.Float}, value)
	default:
		s.booleans++
	}
}

// try notes whether a value suits a type, as the narrowest database has it.
func (s *sighting) try(name string, looksRight bool, t coltype.Type, value gjson.Result) {
	if s.unfit[name] {
		return
	}
	if _, err := t.Convert(value.Raw); err != nil || !looksRight {
		if s.unfit == nil {
			s.unfit = map[string]bool{}
		}
		s.unfit[name] = true
	}
}

func (s *sighting) member(name string) *sighting {
	if s.members == nil {
		s.members = map[string]*sighting{}
	}
	if s.members[name] == nil {
		s.members[name], s.names = &sighting{}, append(s.names, name)
	}
	return s.members[name]
}

// isRecord reports whether the values are objects whose names are fields. In a
// dictionary they are data: many, and each in few of the objects.
func (s *sighting) isRecord() bool {
	present := 0
	for _, member := range s.members {
		present += member.values
	}
	isDictionary := len(s.names) > maxColumns || len(s.names) > 12 && present*5 < len(s.names)*s.objects
	return s.objects == s.values && len(s.names) > 0 && !isDictionary
}

// isList reports whether the values are arrays of records, or of scalars.
func (s *sighting) isList() bool {
	return s.arrays == s.values && s.arrays > 0 && (s.element.isRecord() || s.element.typeName() != "json")
}

// typeName returns nothing for text, which is the default.
func (s *sighting) typeName() string {
	var candidates []string
	switch s.values {
	case 0:
		return "json"
	case s.booleans:
		return "boolean"
	case s.numbers:
		candidates = []string{"integer", "decimal", "float"}
	case s.strings:
		candidates = []string{"date", "timestamp"}
	default:
		return "json"
	}
	for _, name := range candidates {
		if !s.unfit[name] {
			return name
		}
	}
	return ""
}
