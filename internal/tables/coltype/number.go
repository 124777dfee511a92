package coltype

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/cockroachdb/apd/v3"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// maxDigits bounds a number that is written out, since 1e99999 is short as JSON.
const maxDigits = 1000

var errOutOfRange = errors.New("the number is out of the column's range")

// ParseNumber reads a JSON number exactly.
func ParseNumber(text string) (*apd.Decimal, error) {
	if len(text) <= maxDigits {
		d, _, err := apd.NewFromString(text)
		if err == nil && d.Form == apd.Finite && max(d.Exponent, -d.Exponent) <= maxDigits {
			return NormalizeZero(d), nil
		}
	}
	return nil, fmt.Errorf("the number has more than %d digits", maxDigits)
}

// NormalizeZero keeps a zero from being written -0 or 000.
func NormalizeZero(d *apd.Decimal) *apd.Decimal {
	if d.IsZero() {
		d.Negative = false
		d.Exponent = min(d.Exponent, 0)
	}
	return d
}

// convertNumber also accepts a string that holds a JSON number, which "007" is not.
func (t *Type) convertNumber(value, text string) (string, error) {
	switch {
	case value == "true" || value == "false":
		return convertBoolean(value, text)
	case !rawjson.IsNumber(text):
		return "", mismatchError(value, "a number")
	case t.Kind == Integer && len(text) < 19 && !strings.ContainsAny(text, ".eE") && text != "-0":
		return text, t.checkRange(text)
	}
	d, err := ParseNumber(text)
	if err != nil {
		return "", err
	}
	var reduced apd.Decimal
	reduced.Reduce(d)
	if t.Kind == Integer {
		if reduced.Exponent < 0 {
			return "", errors.New("the number has a fraction; use round() or parseInt() to drop it")
		}
		text = reduced.Text('f')
		return text, t.checkRange(text)
	}
	if err := t.checkDigits(&reduced); err != nil {
		return "", err
	}
	if t.Kind == Float && !fitsFloat(&reduced, t.Single) || t.BinaryNumbers && ExactNumber(text) == nil {
		return "", errors.New("the number has more digits than a floating-point value keeps")
	}
	if t.Kind == Float {
		return reduced.Text('G'), nil
	}
	return d.Text('f'), nil
}

func (t *Type) checkRange(text string) error {
	if text[0] == '-' {
		if n, err := strconv.ParseInt(text, 10, 64); err != nil || n < t.Min {
			return errOutOfRange
		}
	} else if n, err := strconv.ParseUint(text, 10, 64); err != nil || n > t.Max {
		return errOutOfRange
	}
	return nil
}

func (t *Type) checkDigits(reduced *apd.Decimal) error {
	digits, decimals := int(reduced.NumDigits()), -int(reduced.Exponent)
	switch {
	case reduced.IsZero():
	case t.Significant > 0 && digits > t.Significant:
		return fmt.Errorf("the number has %d digits, and the column keeps %d", digits, t.Significant)
	case t.Significant > 0 && max(digits-decimals, decimals) > 125: // Oracle's range
		return errOutOfRange
	case t.Precision == 0: // The column has no limit.
	case decimals > t.Scale:
		return fmt.Errorf("the number has %d decimal places, and the column keeps %d; use round() to drop them", decimals, t.Scale)
	case digits-decimals > t.Precision-t.Scale:
		return errOutOfRange
	}
	return nil
}

// fitsFloat reports whether the nearest float, written with as many digits, is
// the same number. So 0.1 fits, and 9007199254740993 does not.
func fitsFloat(reduced *apd.Decimal, single bool) bool {
	bits := 64
	if single {
		bits = 32
	}
	f, err := strconv.ParseFloat(reduced.Text('G'), bits)
	if err != nil {
		return false
	}
	back, err := ParseNumber(strconv.FormatFloat(f, 'e', int(reduced.NumDigits())-1, bits))
	return err == nil && back.Cmp(reduced) == 0
}

// ExactNumber returns a JSON number as an int64 or a float64, or nil if that would change it.
func ExactNumber(text string) any {
	if n, err := strconv.ParseInt(text, 10, 64); err == nil {
		return n
	}
	d, err := ParseNumber(text)
	if err != nil {
		return nil
	}
	d.Reduce(d)
	if !fitsFloat(d, false) {
		return nil
	}
	f, _ := d.Float64() // fitsFloat has ruled out an error.
	return f
}
