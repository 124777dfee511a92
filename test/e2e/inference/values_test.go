package inference_test

import (
	"encoding/json"
	"fmt"
	"math/big"
	"strconv"
	"strings"
	"time"
)

// An empty is an array or an object with nothing in it.
type empty string

const (
	emptyArray  empty = "[]"
	emptyObject empty = "{}"
)

// eachLeaf calls visit for each string, number, boolean and empty in a decoded value.
func eachLeaf(at location, value any, visit func(location, any)) {
	switch value := value.(type) {
	case nil:
	case map[string]any:
		if len(value) == 0 {
			visit(at, emptyObject)
		}
		for name, member := range value {
			eachLeaf(at.member(name), member, visit)
		}
	case []any:
		if len(value) == 0 {
			visit(at, emptyArray)
		}
		for i, element := range value {
			eachLeaf(at.element(strconv.Itoa(i)), element, visit)
		}
	default:
		visit(at, value)
	}
}

// isSame reports whether a stored leaf has the type and the value of a document's leaf.
func isSame(want, stored any) bool {
	switch stored := stored.(type) {
	case json.Number:
		number, isNumber := want.(json.Number)
		a, isValidA := new(big.Rat).SetString(string(number))
		b, isValidB := new(big.Rat).SetString(string(stored))
		return isNumber && isValidA && isValidB && a.Cmp(b) == 0
	case float64: // A float stands for its shortest digits, and also for its exact value.
		return isSame(want, json.Number(fmt.Sprint(stored))) || isSame(want, json.Number(new(big.Rat).SetFloat64(stored).RatString()))
	case time.Time:
		moment, isTime := parseZonedTime(want)
		return isTime && moment.Format(time.RFC3339Nano) == stored.Format(time.RFC3339Nano)
	}
	return want == stored
}

// parseZonedTime reads a leaf that is a time in ISO 8601, and states its offset.
func parseZonedTime(leaf any) (time.Time, bool) {
	text, _ := leaf.(string)
	text = strings.Replace(strings.ToUpper(text), " ", "T", 1)
	for _, clock := range []string{"15:04:05", "15:04"} {
		for _, zone := range []string{"Z07:00", "Z0700", "Z07"} {
			if moment, err := time.Parse("2006-01-02T"+clock+zone, text); err == nil {
				return moment, true
			}
		}
	}
	return time.Time{}, false
}

// parseInstant reads a timestamp as one of the engines returns it.
func parseInstant(text string) (time.Time, error) {
	if moment, err := time.Parse(time.RFC3339Nano, text); err == nil {
		return moment.UTC(), nil
	}
	return time.Parse(time.DateTime, text)
}

// parseCell returns the value of a column that is not NULL, as the mapping's type tells a reader to take it.
func parseCell(c column, stored cell) (value any, err error) {
	text := stored.String
	typeName, _, _ := strings.Cut(c.Type, "(")
	if c.Overflow {
		typeName = "json"
	}
	switch typeName {
	case "", "text":
		return text, nil
	case "integer", "decimal", "float":
		if stored.isFloat {
			return strconv.ParseFloat(text, 64)
		}
		return json.Number(text), nil
	case "boolean":
		return strconv.ParseBool(text)
	case "date":
		return strings.TrimSuffix(text, "T00:00:00Z"), nil
	case "timestamp":
		return parseInstant(text)
	case "json":
		err = decode([]byte(text), &value)
		return value, err
	}
	return nil, fmt.Errorf("the checker does not know the type %q", c.Type)
}

// withOffset returns an instant at an offset such as -05:00.
func withOffset(instant time.Time, offset string) (time.Time, error) {
	zone, err := time.ParseInLocation("Z07:00", offset, time.UTC)
	return instant.In(zone.Location()), err
}

// isEpochOf reports whether a leaf counts the time from 1970 to an instant, in the unit of a
// from_epoch transform. The instant may lack a fraction of a microsecond.
func isEpochOf(leaf any, instant time.Time, transform string) bool {
	perSecond := int64(1)
	for unit, n := range map[string]int64{"ms": 1e3, "us": 1e6, "ns": 1e9} {
		if strings.Contains(transform, unit) {
			perSecond = n
		}
	}
	count, isNumber := new(big.Rat).SetString(strings.TrimSpace(fmt.Sprint(leaf)))
	if !isNumber {
		return false
	}
	gap := new(big.Rat).Quo(count, big.NewRat(perSecond, 1))
	gap.Sub(gap, big.NewRat(instant.Unix(), 1))
	gap.Sub(gap, big.NewRat(int64(instant.Nanosecond()), 1e9))
	return gap.Abs(gap).Cmp(big.NewRat(1, 1e6)) < 0
}
