package rawjson

import (
	"errors"
	"fmt"
	"math/big"
	"strconv"
	"strings"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/tidwall/gjson"
)

// MaxDepth bounds the work on a body, which can be its size times its depth.
const MaxDepth = 256

// Body checks that a document is a JSON object within [MaxDepth], and returns its text.
func Body(doc []byte) (string, error) {
	text := strings.Trim(string(doc), " \t\r\n")
	if DeeperThan(text, MaxDepth) {
		return "", fmt.Errorf("the body is nested deeper than the limit of %d levels", MaxDepth)
	}
	if !strings.HasPrefix(text, "{") || !gjson.Valid(text) {
		return "", errors.New("the body is not a JSON object")
	}
	return text, nil
}

// IsNull reports whether a value is null or absent.
func IsNull(value string) bool { return value == "" || value == "null" }

// IsContainer reports whether a value is an object or an array.
func IsContainer(value string) bool { return value != "" && (value[0] == '{' || value[0] == '[') }

// IsNumber reports whether text is a JSON number.
func IsNumber(text string) bool {
	isDigit := func(c byte) bool { return '0' <= c && c <= '9' }
	return text != "" && (text[0] == '-' || isDigit(text[0])) && isDigit(text[len(text)-1]) && gjson.Valid(text)
}

var errNotUnicode = errors.New("the text is not valid Unicode")

// Text returns the content of a string, and any other value as it is written.
// It refuses what decoders turn into U+FFFD: bad UTF-8, and half a surrogate pair.
func Text(value string) (string, error) {
	switch {
	case !utf8.ValidString(value):
		return "", errNotUnicode
	case !strings.HasPrefix(value, `"`):
		return value, nil
	case !strings.Contains(value, `\`):
		return value[1 : len(value)-1], nil
	case hasLoneSurrogate(value):
		return "", errNotUnicode
	}
	return gjson.Parse(value).Str, nil
}

func hasLoneSurrogate(text string) bool {
	unitAt := func(i int) rune {
		if !strings.HasPrefix(text[i:], `\u`) {
			return 0
		}
		unit, _ := strconv.ParseUint(text[i+2:i+6], 16, 16) // The text is valid JSON.
		return rune(unit)
	}
	for i := 0; i < len(text); i++ {
		if text[i] != '\\' {
			continue
		}
		if first := unitAt(i); utf16.IsSurrogate(first) {
			i += 6
			if utf16.DecodeRune(first, unitAt(i)) == utf8.RuneError {
				return true
			}
		}
		i++
	}
	return false
}

// Equal reports whether two values are the same scalar. Numbers are compared
// exactly, and never equal a string.
func Equal(x, y string) bool {
	a, b := gjson.Parse(x), gjson.Parse(y)
	if a.Type != b.Type || a.Type != gjson.Number {
		return a.Type == b.Type && a.Type != gjson.JSON && a.Str == b.Str
	}
	if a.Raw == b.Raw || a.Num != b.Num { // Equal floats prove nothing, but unequal ones do.
		return a.Raw == b.Raw
	}
	p, pFits := new(big.Rat).SetString(a.Raw)
	q, qFits := new(big.Rat).SetString(b.Raw)
	return pFits && qFits && p.Cmp(q) == 0
}

// Describe names the kind of a value, for an error that must not quote it.
func Describe(value string) string {
	switch {
	case IsNull(value):
		return "null"
	case value[0] == '"':
		return "a string"
	case value[0] == '{':
		return "an object"
	case value[0] == '[':
		return "an array"
	case value == "true" || value == "false":
		return "a boolean"
	}
	return "a number"
}
