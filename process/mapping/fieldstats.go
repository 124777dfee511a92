package mapping

import (
	"cmp"
	"maps"
	"regexp"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/tidwall/gjson"
)

// maxFieldNames bounds the different names that are counted in one set of objects.
const maxFieldNames = 5000

// A field is a name that some of a set of objects have, with its values that are not null.
type field struct {
	name   string
	values []string
	// owners has, for each value, the index of its object.
	owners []int
}

// readFields returns the fields of some objects, the most common first, and the number of members
// that it left out. Those are the members whose names look like data, and the rarest of very many.
func readFields(objects []string) (fields []*field, leftOut int) {
	byName := map[string]*field{}
	for name := range frequentNames(objects) {
		byName[name] = &field{name: name}
	}
	for i, object := range objects {
		for name, value := range gjson.Parse(object).All() {
			f := byName[name.Str]
			if f == nil {
				leftOut++
				continue
			}
			if last := len(f.owners) - 1; last >= 0 && f.owners[last] == i { // Of members with one name, readers take the last.
				f.values, f.owners = f.values[:last], f.owners[:last]
			}
			if value.Type != gjson.Null {
				f.values = append(f.values, value.Raw)
				f.owners = append(f.owners, i)
			}
		}
	}
	fields = slices.DeleteFunc(slices.Collect(maps.Values(byName)), func(f *field) bool { return len(f.values) == 0 })
	slices.SortFunc(fields, func(a, b *field) int {
		return cmp.Or(len(b.values)-len(a.values), strings.Compare(a.name, b.name))
	})
	return fields, leftOut
}

// frequentNames counts the names that do not look like data. It keeps to maxFieldNames by the
// algorithm of Misra and Gries, which forgets only rare names.
func frequentNames(objects []string) map[string]int {
	counts := map[string]int{}
	for _, object := range objects {
		for name := range gjson.Parse(object).Keys() {
			switch {
			case counts[name.Str] > 0:
				counts[name.Str]++
			case looksLikeData(name.Str) || !utf8.ValidString(name.Str):
			case len(counts) < maxFieldNames:
				counts[name.Str] = 1
			default:
				for known := range counts {
					counts[known]--
				}
				maps.DeleteFunc(counts, func(_ string, count int) bool { return count == 0 })
			}
		}
	}
	return counts
}

// dataMarks are found in dates, email addresses, URLs and the ids of documents.
var dataMarks = regexp.MustCompile(`\d{4}-\d\d|.@.+\.|://|::|:\d+$|^org\.couchdb\.user:`)

// looksLikeData reports whether text is a number, a date, an id or an address, rather than a word
// that a programmer chose.
func looksLikeData(text string) bool {
	var letters, digits, run, longestRun, switches int
	var previous rune
	for _, r := range text {
		switch {
		case unicode.IsDigit(r):
			digits++
			run++
		case unicode.IsLetter(r):
			letters++
			run = 0
		default:
			run = 0
		}
		if unicode.IsDigit(r) && unicode.IsLetter(previous) || unicode.IsLetter(r) && unicode.IsDigit(previous) {
			switches++
		}
		longestRun = max(longestRun, run)
		previous = r
	}
	isHexID := len(text) >= 12 && strings.Trim(text, "0123456789abcdefABCDEF") == ""
	if digits > 0 && letters == 0 || longestRun >= 5 || switches >= 6 || isHexID {
		return true
	}
	return (digits >= 6 || strings.ContainsAny(text, "@:")) && dataMarks.MatchString(text)
}

// A record is what a set of objects have in common.
type record struct {
	// fields leaves out the members whose names are data, such as ids, dates and user names.
	fields []*field
	// isDictionary is set if most members have such names.
	isDictionary bool
}

func readRecord(objects []string) record {
	fields, dataMembers := readFields(objects)
	isKey := dictionaryKeys(fields, len(objects))
	var r record
	fieldMembers := 0
	for _, f := range fields {
		if isKey[f] {
			dataMembers += len(f.values)
		} else {
			fieldMembers += len(f.values)
			r.fields = append(r.fields, f)
		}
	}
	r.isDictionary = dataMembers > fieldMembers
	return r
}

// dictionaryKeys finds the names that are data although they look like words, as user names do.
// There are many of them, each is in few of the objects, and their values are alike.
func dictionaryKeys(fields []*field, objects int) map[*field]bool {
	const (
		manyNames     = 12
		veryManyNames = 40
	)
	isKey := map[*field]bool{}
	mark := func(family []*field, limit int) {
		if len(family) > limit {
			for _, f := range family {
				isKey[f] = true
			}
		}
	}
	byType, byShape := map[string][]*field{}, map[string][]*field{}
	members := 0
	for _, f := range fields {
		members += len(f.values)
		if len(f.values) > 1 && len(f.values)*20 >= objects {
			continue
		}
		value := gjson.Parse(f.values[0])
		byType[jsonType(value)] = append(byType[jsonType(value)], f)
		if value.Type == gjson.JSON {
			byShape[shapeOf(value)] = append(byShape[shapeOf(value)], f)
		}
	}
	for _, family := range byShape {
		mark(family, manyNames)
	}
	if objects == 1 { // Every name is rare, so that says little.
		if len(byType) == 1 {
			mark(fields, 2*maxColumns)
		}
		return isKey
	}
	for _, family := range byType {
		mark(family, veryManyNames)
	}

	// A record has some field in most of its objects, or fields of several types.
	isOtherType := func(f *field) bool {
		return jsonType(gjson.Parse(f.values[0])) != jsonType(gjson.Parse(fields[0].values[0]))
	}
	switch {
	case len(fields) == 0 || len(fields[0].values)*2 > objects || slices.ContainsFunc(fields, isOtherType):
	case members == len(fields): // No name comes twice.
		mark(fields, 4)
	case members*5 < len(fields)*objects:
		mark(fields, manyNames)
	}
	return isKey
}

func jsonType(value gjson.Result) string {
	switch {
	case value.IsBool():
		return "boolean"
	case value.Type == gjson.JSON:
		return value.Raw[:1]
	}
	return value.Type.String()
}

// shapeOf returns the same text for objects with the same names, and for arrays of such objects.
func shapeOf(value gjson.Result) string {
	switch {
	case value.IsArray():
		return "[" + shapeOf(value.Get("0"))
	case value.IsObject():
		var names []string
		for name := range value.Keys() {
			names = append(names, name.Raw)
		}
		slices.Sort(names)
		return "{" + strings.Join(names, ",")
	}
	return jsonType(value)
}
