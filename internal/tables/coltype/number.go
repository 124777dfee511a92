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
		if d, _, err := apd.NewFromString(text); err == nil && d.Form == apd.Finite && max(d.Exponent, -d.Exponent) <= maxDigits {
			return PlainZero(d), nil
		}
	}
	return nil, fmt.Errorf("the number has more than %d digits", maxDigits)
}

// PlainZero keeps a zero from being written -0 or 000.
func PlainZero(d *apd.Decimal) *apd.Decimal {
	if d.IsZero() {
		d.Negative, d.Exponent = false, min(d.Exponent, 0)
	}
	return d
}

// number takes a string too if it is a number as JSON writes them, so not "007".
func (t *Type) number(value, text string) (string, error) {
	switch {
	case value == "true" || value == "false":
		return boolean(value, text)
	case !rawjson.IsNumber(text):
		return "", mismatch(value, "a number")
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
	if t.Kind == Float && !fitsFloat(&reduced, t.Single) || t.BinaryNumbers && Binary(text) == nil {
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
	case t.Precision == 0:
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

// Binary returns a JSON number as an int64 or a float64, or nil if that would change it.
func Binary(text string) any {
	if n, err := strconv.ParseInt(text, 10, 64); err == nil {
		return n
	}
	d, err := ParseNumber(text)
	if err != nil {
		return nil
	}
	if d.Reduce(d); !fitsFloat(d, false) {
		return nil
	}
	f, _ := d.Float64() // It fits.
	return f
}
