package coltype

import (
	"math"
	"regexp"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// Normalize returns one text for a result of Convert, and for the text that the column returns
// once it has stored that result. Different values keep different texts. It leaves alone the kinds
// JSON, for which there is [Type.SameJSON], and Array and Opaque, which only the server can normalize.
func (t *Type) Normalize(text string) string {
	switch t.Kind {
	case Text:
		if t.Padded {
			return strings.TrimRight(text, " ")
		}
	case Integer, Boolean, Decimal:
		return t.normalizeNumber(text)
	case Float:
		return t.normalizeFloat(text)
	case Dynamic:
		return t.normalizeDynamic(text)
	case Date, Time, Timestamp, UUID:
		if converted, err := t.ConvertStored(text); err == nil {
			return converted
		}
	}
	return text
}

// StoredText returns the content of a stored value that was written from a string.
func (t *Type) StoredText(stored string) string {
	if t.Kind == Dynamic {
		return strings.TrimPrefix(t.Normalize(stored), `"`)
	}
	return t.Normalize(stored)
}

func (t *Type) normalizeNumber(text string) string {
	switch {
	case text == "true":
		return "1"
	case text == "false":
		return "0"
	case t.BinaryNumbers || t.PrefersBinary:
		text = binaryForm(text)
	}
	if n, err := strconv.ParseInt(text, 10, 64); err == nil {
		return strconv.FormatInt(n, 10)
	}
	d, err := ParseNumber(text)
	if err != nil {
		return text
	}
	d.Reduce(d)
	return d.Text('f')
}

func (t *Type) normalizeFloat(text string) string {
	f, err := strconv.ParseFloat(text, 64)
	if err != nil {
		return text
	}
	if t.Single {
		f = float64(float32(f))
	}
	return strconv.FormatFloat(f, 'g', -1, 64)
}

// normalizeDynamic puts a quote before a value that is stored as text, since "1" is not 1.
func (t *Type) normalizeDynamic(value string) string {
	if value == "true" || value == "false" || rawjson.IsNumber(value) && ExactNumber(value) != nil {
		return t.normalizeNumber(value)
	}
	if parsed := gjson.Parse(value); parsed.Type == gjson.String {
		return `"` + parsed.Str
	}
	return `"` + value
}

// binaryForm returns one text for the numbers that [ExactNumber] makes the same, such
// as 0.1 and 0.10000000000000001. It returns any other text unchanged.
func binaryForm(text string) string {
	f, isFloat := ExactNumber(text).(float64)
	switch {
	case !isFloat:
		return text
	case f == math.Trunc(f) && math.Abs(f) < 1<<63: // The database may have made an integer of it.
		return strconv.FormatInt(int64(f), 10)
	}
	return strconv.FormatFloat(f, 'g', -1, 64)
}

// stringOrNumber matches strings too, so that the digits in a string are not taken for a number.
var stringOrNumber = regexp.MustCompile(`"(?:[^"\\]|\\.)*"|-?\d[\d.eE+-]*`)

// SameJSON reports whether the column's stored text is what it makes of the JSON value want,
// in which the string wildcard matches any value.
func (t *Type) SameJSON(want, stored, wildcard string) bool {
	if rawjson.Match(want, stored, wildcard) {
		return true
	}
	if !t.BinaryNumbers && (!t.NumericAffinity || !rawjson.IsNumber(want)) {
		return false
	}
	return rawjson.Match(stringOrNumber.ReplaceAllStringFunc(want, binaryForm), stringOrNumber.ReplaceAllStringFunc(stored, binaryForm), wildcard)
}
