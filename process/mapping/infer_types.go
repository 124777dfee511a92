package mapping

import (
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow/internal/tables/coltype"
)

// valueStats sorts the values at one path by their JSON type. It ignores nulls.
type valueStats struct {
	objects, arrays, texts, numbers []string
	booleans, blanks, total         int
	// hasOverflow is set if the table has a place for the values that do not fit their column.
	hasOverflow bool
}

func newValueStats(values []string, hasOverflow bool) *valueStats {
	s := &valueStats{hasOverflow: hasOverflow}
	for _, raw := range values {
		switch value := gjson.Parse(raw); {
		case value.Type == gjson.Null:
			continue
		case value.IsObject():
			s.objects = append(s.objects, raw)
		case value.IsArray():
			s.arrays = append(s.arrays, raw)
		case value.IsBool():
			s.booleans++
		case value.Type == gjson.Number:
			s.numbers = append(s.numbers, raw)
		case strings.TrimSpace(value.Str) == "":
			s.blanks++
		default:
			s.texts = append(s.texts, raw)
		}
		s.total++
	}
	return s
}

// isEnough reports whether count values justify a type. With an overflow column that is three in
// four of those that are not blank. Without one it is all, since any other would reject its document.
func (s *valueStats) isEnough(count int) bool {
	if !s.hasOverflow {
		return count > 0 && count == s.total
	}
	return count > 0 && count*4 >= (s.total-s.blanks)*3
}

// elements returns the statistics of what the arrays hold, for a table with an overflow column.
func (s *valueStats) elements() *valueStats {
	var values []string
	for _, array := range s.arrays {
		for element := range gjson.Parse(array).Values() {
			values = append(values, element.Raw)
		}
	}
	return newValueStats(values, true)
}

// A columnType is the type of a field's column, and what goes in a second column beside it.
type columnType struct {
	// name is "" for text, which is the default.
	name string
	// If transform is set, the second column has it, and its name ends in suffix.
	suffix, transform string
}

var jsonColumn = columnType{name: "json"}

// These types hold only what the column of that name holds in every database.
var (
	portableInteger   = coltype.Type{Kind: coltype.Integer, Min: math.MinInt64, Max: math.MaxInt64}
	portableDecimal   = coltype.Type{Kind: coltype.Decimal, Precision: 65, Scale: 30, Significant: 38}
	portableFloat     = coltype.Type{Kind: coltype.Float}
	portableDate      = coltype.Type{Kind: coltype.Date}
	portableTimestamp = coltype.Type{Kind: coltype.Timestamp, Scale: 6}
)

// columnType chooses the column for the values of the field with the given name.
func (s *valueStats) columnType(fieldName string) columnType {
	switch {
	case s.isEnough(s.booleans):
		return columnType{name: "boolean"}
	case s.isEnough(len(s.numbers)):
		return s.numberType(fieldName)
	case s.isEnough(len(s.texts)) || len(s.texts)+s.blanks == s.total:
		return s.textType()
	}
	return jsonColumn
}

func countFunc(values []string, test func(value string) bool) (count int) {
	for _, value := range values {
		if test(value) {
			count++
		}
	}
	return count
}

func fits(t coltype.Type, value string) bool {
	_, err := t.Convert(value)
	return err == nil
}

// zonedTime leaves out local times, which a timestamp would take for UTC.
var zonedTime = regexp.MustCompile(`^"\d{4}-\d\d-\d\d[Tt ]\d\d:.*([Zz]|[+-]\d\d(:?\d\d)?)"$`)

func (s *valueStats) textType() columnType {
	isDate := func(value string) bool { return len(value) == len(`""`+time.DateOnly) && fits(portableDate, value) }
	if s.isEnough(countFunc(s.texts, isDate)) {
		return columnType{name: "date"}
	}
	isTimestamp := func(value string) bool { return zonedTime.MatchString(value) && fits(portableTimestamp, value) }
	if s.isEnough(countFunc(s.texts, isTimestamp)) {
		return columnType{name: "timestamp", suffix: "offset", transform: "utc_offset()"}
	}
	isRFC3339 := func(value string) bool {
		_, err := time.Parse(`"`+time.RFC3339+`"`, value)
		return err == nil
	}
	if s.isEnough(countFunc(s.texts, isRFC3339)) {
		// No timestamp keeps nanoseconds, so the text stays. Without the layout, a local time would be taken for UTC.
		return columnType{suffix: "utc", transform: `to_iso8601(,6,"` + time.RFC3339 + `")`}
	}
	return columnType{}
}

// numberType returns the narrowest of the types that hold the most numbers.
func (s *valueStats) numberType(fieldName string) columnType {
	best, most := jsonColumn, 0
	for _, candidate := range []struct {
		name  string
		holds func(value string) bool
	}{
		{"integer", func(value string) bool { return !strings.ContainsAny(value, ".eE") && fits(portableInteger, value) }},
		{"decimal", func(value string) bool { return fits(portableDecimal, value) }},
		{"float", func(value string) bool { return fits(portableFloat, value) }},
	} {
		if most == len(s.numbers) {
			break
		}
		if count := countFunc(s.numbers, candidate.holds); count > most && s.isEnough(count) {
			best, most = columnType{name: candidate.name}, count
		}
	}
	unit := s.epochUnit(fieldName)
	if unit == "" || best == jsonColumn {
		return best
	}
	// A 0 that means "never", and any time up to 2100 in a larger unit, would fall in the first 50 days of 1970.
	best.suffix, best.transform = "utc", `from_epoch(,"`+unit+`",50)`
	if unit == "ns" || best.name != "integer" {
		best.transform += ".to_iso8601(,6)"
	}
	return best
}

var (
	timeWords = strings.Fields(`at on ts date dates datetime time times timestamp timestamps epoch when since until
		created updated modified deleted edited changed published posted reported received sent seen login
		start started end ended finished completed due deadline expires expiry expiration exp iat nbf ctime mtime dob born`)
	// notTimeWords mark a number that is about a time, and is not one.
	notTimeWords = strings.Fields(`id by count total duration elapsed spent taken bytes size offset`)
)

// epochUnit returns the unit in which the numbers are times from 1980 to 2100, if the name of
// their field suggests a time. Otherwise it returns "".
func (s *valueStats) epochUnit(fieldName string) string {
	var isTime bool
	for _, part := range splitSegment(fieldName) {
		word := strings.TrimPrefix(part, "_")
		if slices.Contains(notTimeWords, word) {
			return ""
		}
		isTime = isTime || slices.Contains(timeWords, word) || strings.HasSuffix(word, "time") || strings.HasSuffix(word, "date")
	}
	if !isTime {
		return ""
	}
	const from, to = 315532800, 4102444800
	counts := map[string]int{}
	unset := 0 // Programs write 0 or -1 for a time that has not come.
	units := []string{"s", "ms", "us", "ns"}
	for _, value := range s.numbers {
		number, _ := strconv.ParseFloat(value, 64) // A number that is too large is infinite, and in no range.
		if number == 0 || number == -1 {
			unset++
		}
		for _, unit := range units {
			if from <= number && number < to {
				counts[unit]++
			}
			number /= 1000
		}
	}
	for _, unit := range units {
		if counts[unit] > 0 && s.isEnough(counts[unit]+unset) {
			return unit
		}
	}
	return ""
}
