package coltype

import (
	"regexp"
	"strconv"
	"strings"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// The digits that PostgreSQL's numeric holds before and after the point.
const (
	maxNumericWhole    = 131072
	maxNumericFraction = 16383
)

// escape matches a surrogate pair, half of one, or the start of any other escape.
var escape = regexp.MustCompile(`\\u[dD][89abAB]..\\u[dD][c-fC-F]..|\\u[dD][89a-fA-F]..|\\.`)

// QuoteRefused returns valid JSON in a form that the column holds. A number that jsonb would refuse
// becomes a string, and half a surrogate pair becomes the six characters of its escape.
func (t *Type) QuoteRefused(value string) string {
	if !t.ParsesJSON || !mayBeRefused(value) {
		return value
	}
	return stringOrNumber.ReplaceAllStringFunc(value, func(token string) string {
		switch {
		case token[0] == '"':
			return escape.ReplaceAllStringFunc(token, quoteHalfPair)
		case exceedsNumeric(token):
			return rawjson.Quote(token)
		}
		return token
	})
}

// mayBeRefused is a quick test that most JSON fails. It looks for a surrogate, a long exponent or a long run of digits.
func mayBeRefused(value string) bool {
	digits, maxRun := 0, maxDigits
	for i := range len(value) {
		switch c := value[i]; {
		case c >= '0' && c <= '9':
			digits++
			if digits > maxRun {
				return true
			}
		case c == 'e' || c == 'E':
			digits, maxRun = 0, len("9999")
		case c != '+' && c != '-':
			digits, maxRun = 0, maxDigits
		}
	}
	return strings.Contains(value, `\ud`) || strings.Contains(value, `\uD`)
}

func quoteHalfPair(match string) string {
	if len(match) == len(`\ud800`) {
		return `\` + match
	}
	return match
}

func exceedsNumeric(number string) bool {
	mantissa, exponentText, hasExponent := strings.Cut(strings.ToLower(number), "e")
	exponent, err := strconv.ParseInt(exponentText, 10, 32)
	if hasExponent && err != nil {
		return true
	}
	whole, fraction, _ := strings.Cut(strings.TrimPrefix(mantissa, "-"), ".")
	return int64(len(whole))+exponent > maxNumericWhole || int64(len(fraction))-exponent > maxNumericFraction
}
