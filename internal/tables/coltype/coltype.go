// Package coltype converts JSON values to what a SQL column holds, and fails
// if the conversion would not be exact. Its errors never quote a value.
package coltype

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// A Kind is a family of column types.
type Kind int

// The kinds. Unstated is the kind of a column that a mapping gives no type, and of a real
// column that cannot be written exactly.
const (
	Unstated Kind = iota
	Text
	Integer
	Decimal
	Float
	Boolean
	Date
	Time
	Timestamp
	JSON
	UUID
	Array
	// Dynamic holds numbers as numbers and text as text.
	Dynamic
	// Opaque is given text, which the server parses.
	Opaque
)

// In reports whether k is one of the given kinds.
func (k Kind) In(kinds ...Kind) bool { return slices.Contains(kinds, k) }

// A Type says what a column can hold. Limits that are zero do not apply.
type Type struct {
	Kind Kind
	// Name is the type as it is written in SQL.
	Name string
	// Variant tells the sink how to bind a value.
	Variant string

	MaxChars, MaxBytes int
	MaxRune            rune
	// Padded is set if the column drops trailing spaces.
	Padded bool
	// Choices are the values of an enum.
	Choices []string
	// NoNUL is set if U+0000 cannot be stored, and EmptyIsNull if "" cannot.
	NoNUL, EmptyIsNull bool

	// Min and Max bound an Integer.
	Min int64
	Max uint64
	// Precision is all the digits of a number, and Scale those after the point.
	// For a time, Scale is the digits of a fraction of a second.
	Precision, Scale int
	// Significant bounds the digits of a number whose point can be anywhere.
	Significant int
	// Single is set for a Float of 32 bits.
	Single bool
	// BinaryNumbers is set where every number is kept as an int64 or a float64.
	BinaryNumbers bool
	// PrefersBinary is set where a number is kept as an int64 or a float64 if that is exact, and otherwise as text.
	PrefersBinary bool
	// ValidatesJSON is set for JSON that the server refuses unless it is valid.
	ValidatesJSON bool
	// ParsesJSON is set for PostgreSQL's jsonb, which refuses half a surrogate pair, and a number beyond the range of numeric.
	ParsesJSON bool
	// NumericAffinity is set for JSON that is kept as text, unless it is one number.
	NumericAffinity bool

	// Layout is the time layout in which a Timestamp is bound, in UTC.
	Layout string
	// Element is the type of the elements of an Array.
	Element *Type
}

// Convert returns the text to bind for a JSON value that is not null. A Boolean
// is 1 or 0, and a Dynamic stays JSON.
func (t *Type) Convert(value string) (string, error) {
	if t.Kind == JSON {
		return value, t.checkJSON(value)
	}
	text, err := rawjson.Text(value)
	if err != nil {
		return "", err
	}
	switch t.Kind {
	case Integer, Decimal, Float:
		return t.convertNumber(value, text)
	case Boolean:
		return convertBoolean(value, text)
	case Date, Timestamp:
		return t.convertTimestamp(value, text)
	case Time:
		return t.convertTimeOfDay(text)
	case UUID:
		if !uuidSyntax.MatchString(text) {
			return "", errors.New("the value is not a UUID")
		}
		return strings.ToLower(text), nil
	case Array:
		return t.convertArray(value)
	case Dynamic:
		return value, nil
	}
	return text, t.checkText(text)
}

var uuidSyntax = regexp.MustCompile(`^(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$`)

// ConvertStored returns what Convert would give for a value that the column returned as text.
func (t *Type) ConvertStored(text string) (string, error) {
	if t.Padded {
		text = strings.TrimRight(text, " ")
	}
	if t.Kind == Dynamic {
		return t.Convert(text)
	}
	return t.Convert(rawjson.Quote(text))
}

// Comparable returns one text for all the results of Convert that mean the same.
func (t *Type) Comparable(text string) string {
	if t.Kind.In(Decimal, Dynamic) && rawjson.IsNumber(text) && strings.Contains(text, ".") && !strings.ContainsAny(text, "eE") {
		return strings.TrimSuffix(strings.TrimRight(text, "0"), ".")
	}
	return text
}

func (t *Type) checkText(text string) error {
	switch {
	case t.MaxBytes > 0 && len(text) > t.MaxBytes:
		return fmt.Errorf("the text has %d bytes, and the column holds %d", len(text), t.MaxBytes)
	case t.MaxChars > 0 && len(text) > t.MaxChars && utf8.RuneCountInString(text) > t.MaxChars:
		return fmt.Errorf("the text has %d characters, and the column holds %d", utf8.RuneCountInString(text), t.MaxChars)
	case t.MaxRune > 0 && strings.ContainsFunc(text, func(r rune) bool { return r > t.MaxRune }):
		return errors.New("the text has a character that the column's character set may lack")
	case t.Padded && strings.HasSuffix(text, " "):
		return errors.New("the text ends in a space, which the column would drop")
	case t.Choices != nil && !slices.Contains(t.Choices, text):
		return errors.New("the value is none of the column's choices")
	}
	return nil
}

func (t *Type) checkJSON(value string) error {
	if !utf8.ValidString(value) {
		return errors.New("the text is not valid UTF-8")
	}
	if t.BinaryNumbers && rawjson.DeeperThan(value, rawjson.MaxDepth) {
		return errors.New("the value is nested too deeply")
	}
	if (t.BinaryNumbers || t.NumericAffinity && rawjson.IsNumber(value)) && !numbersFitBinary(gjson.Parse(value)) {
		return errors.New("a number in the value would be rounded")
	}
	return t.checkText(value)
}

func numbersFitBinary(value gjson.Result) (fit bool) {
	if value.Type != gjson.JSON {
		return value.Type != gjson.Number || ExactNumber(value.Raw) != nil
	}
	fit = true
	value.ForEach(func(_, child gjson.Result) bool {
		fit = numbersFitBinary(child)
		return fit
	})
	return fit
}

func convertBoolean(value, text string) (string, error) {
	switch text {
	case "true", "1":
		return "1", nil
	case "false", "0":
		return "0", nil
	}
	return "", mismatchError(value, "true, false, 1 or 0")
}

// convertArray returns a PostgreSQL array literal.
func (t *Type) convertArray(value string) (string, error) {
	if value[0] != '[' {
		return "", mismatchError(value, "an array")
	}
	var elements []string
	for i, element := range gjson.Parse(value).Array() {
		if element.Type == gjson.Null {
			elements = append(elements, "NULL")
			continue
		}
		text, err := t.Element.Convert(element.Raw)
		if err != nil {
			return "", fmt.Errorf("element %d: %w", i, err)
		}
		elements = append(elements, `"`+strings.ReplaceAll(strings.ReplaceAll(text, `\`, `\\`), `"`, `\"`)+`"`)
	}
	return "{" + strings.Join(elements, ",") + "}", nil
}

func mismatchError(value, wanted string) error {
	return fmt.Errorf("the value is %s, and not %s", rawjson.Describe(value), wanted)
}
