package coltype

import (
	"math"
	"slices"
	"strings"
	"time"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// Type returns what a new column of the declared type holds in most databases.
func (d Declared) Type() *Type {
	switch d.Kind {
	case Unstated, Text:
		return &Type{Kind: Text, MaxChars: d.Size}
	case Integer:
		return &Type{Kind: Integer, Min: math.MinInt64, Max: math.MaxInt64}
	case Timestamp:
		return &Type{Kind: Timestamp, Scale: 6, Layout: time.RFC3339Nano}
	}
	return &Type{Kind: d.Kind, Precision: d.Size, Scale: d.Scale}
}

// IsBlank reports whether a JSON value is text of only white space in a column for numbers or
// dates. Forms send such text for a field that was not filled in, so it is stored as NULL.
func (t *Type) IsBlank(value string) bool {
	if !strings.HasPrefix(value, `"`) || !t.Kind.In(Integer, Decimal, Float, Date, Time, Timestamp) {
		return false
	}
	text, err := rawjson.Text(value)
	return err == nil && strings.TrimSpace(text) == ""
}

// Fits reports whether a JSON value that is not null would keep both its type and its meaning in the
// column. It is stricter than [Type.Convert], which takes 12 for text and a local time for UTC.
// declared is the kind that the mapping gives the column.
func (t *Type) Fits(value string, declared Kind) bool {
	converted, err := t.Convert(value)
	if err != nil {
		return false
	}
	isString := value[0] == '"'
	switch t.Kind {
	case JSON:
		return t.QuoteRefused(value) == value
	case Integer, Decimal, Float:
		return rawjson.IsNumber(value)
	case Boolean:
		return value == "true" || value == "false"
	case Date, Timestamp:
		text, _ := rawjson.Text(value)                                             // Convert has checked the text.
		if t.Kind == Date || declared == Date && len(text) == len(time.DateOnly) { // Oracle's DATE has a time.
			return len(text) == len(time.DateOnly)
		}
		return HasOffset(text)
	case UUID:
		return value == rawjson.Quote(converted)
	case Dynamic:
		return isString || rawjson.IsNumber(value) && ExactNumber(value) != nil
	case Array:
		return !slices.ContainsFunc(gjson.Parse(value).Array(), func(element gjson.Result) bool {
			return element.Type != gjson.Null && !t.Element.Fits(element.Raw, Unstated)
		})
	}
	return isString && (converted != "" || !t.EmptyIsNull)
}

// DropsOffset reports whether a value that fits is a time outside UTC, of which the column keeps only the instant.
func (t *Type) DropsOffset(value string) bool {
	if t.Kind != Timestamp || strings.HasSuffix(value, `Z"`) {
		return false
	}
	text, _ := rawjson.Text(value) // The value fits.
	moment, _ := ParseTime(text)
	_, offset := moment.Zone()
	return offset != 0
}
