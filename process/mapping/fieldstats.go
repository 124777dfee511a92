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

// fieldStats summarizes the values that the samples have at one path. It ignores nulls.
type fieldStats struct {
	values, objects, arrays, strings, numbers, booleans int
	// incompatible has the types that one of the values would not convert to.
	incompatible map[string]bool

	names   []string // of the members, as first seen
	members map[string]*fieldStats
	element *fieldStats
}

func newFieldStats() *fieldStats {
	return &fieldStats{incompatible: map[string]bool{}, members: map[string]*fieldStats{}}
}

// zonedTime leaves out local times, which a timestamp would take for UTC.
var zonedTime = regexp.MustCompile(`T.*(Z|[+-]\d\d:?\d\d)$`)

func (s *fieldStats) add(value gjson.Result, depth int) {
	if value.Type == gjson.Null {
		return
	}
	s.values++
	switch {
	case depth > (maxNesting+2)*(maxNesting+2): // No column or table goes so deep.
	case value.IsObject():
		s.objects++
		for name, member := range value.All() {
			if s.members[name.Str] == nil {
				s.members[name.Str] = newFieldStats()
				s.names = append(s.names, name.Str)
			}
			s.members[name.Str].add(member, depth+1)
		}
	case value.IsArray():
		s.arrays++
		s.element = cmp.Or(s.element, newFieldStats())
		for _, element := range value.Array() {
			s.element.add(element, depth+1)
		}
	case value.Type == gjson.String:
		s.strings++
		s.checkType("date", len(value.Str) == len(time.DateOnly), coltype.Type{Kind: coltype.Date}, value)
		s.checkType("timestamp", !s.incompatible["timestamp"] && zonedTime.MatchString(value.Str), coltype.Type{Kind: coltype.Timestamp, Scale: 6}, value)
	case value.Type == gjson.Number:
		s.numbers++
		s.checkType("integer", !strings.ContainsAny(value.Raw, ".eE"), coltype.Type{Kind: coltype.Integer, Min: math.MinInt64, Max: math.MaxInt64}, value)
		s.checkType("decimal", true, coltype.Type{Kind: coltype.Decimal, Precision: 65, Scale: 30, Significant: 38}, value)
		s.checkType("float", true, coltype.Type{Kind: coltype.Float}, value)
	default:
		s.booleans++
	}
}

// checkType marks a type as incompatible unless the value fits it in every database.
func (s *fieldStats) checkType(name string, looksRight bool, t coltype.Type, value gjson.Result) {
	if !s.incompatible[name] {
		_, err := t.Convert(value.Raw)
		s.incompatible[name] = err != nil || !looksRight
	}
}

// isRecord reports whether the values are objects whose names are fields. In a
// dictionary the names are data: there are many, and each is in few of the objects.
func (s *fieldStats) isRecord() bool {
	present := 0
	for _, member := range s.members {
		present += member.values
	}
	isDictionary := len(s.names) > maxColumns || len(s.names) > 12 && present*5 < len(s.names)*s.objects
	return s.objects == s.values && len(s.names) > 0 && !isDictionary
}

// isList reports whether the values are arrays of records, or of scalars.
func (s *fieldStats) isList() bool {
	return s.arrays == s.values && s.arrays > 0 && (s.element.isRecord() || s.element.typeName() != "json")
}

// typeName returns the column type for the values. For text, the default, it returns "".
func (s *fieldStats) typeName() string {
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
		if !s.incompatible[name] {
			return name
		}
	}
	return ""
}
