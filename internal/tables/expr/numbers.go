package expr

import (
	"errors"
	"regexp"

	"github.com/cockroachdb/apd/v3"

	"github.com/couchflow/couchflow/internal/tables/coltype"
)

func numberTransforms() []*transform {
	rounding := func(fallback int) func(*params) applier {
		return func(p *params) applier {
			places := p.integer(0, fallback, -100, 100)
			return onNumber(func(d *apd.Decimal) (string, error) { return round(d, places, apd.RoundHalfUp) })
		}
	}
	truncate := func(d *apd.Decimal) (string, error) { return round(d, 0, apd.RoundDown) }
	format := func(d *apd.Decimal) (string, error) { return d.Text('f'), nil }
	return []*transform{
		{canonical: "parseInt", result: coltype.Integer, build: withoutParams(onNumber(truncate))},
		{canonical: "parseFloat", result: coltype.Float, build: withoutParams(onNumber(format))},
		{canonical: "to_decimal", aliases: []string{"toFixed"}, usage: ",places", maxArgs: 1, result: coltype.Decimal, build: rounding(2)},
		{canonical: "round", usage: ",places", maxArgs: 1, result: coltype.Decimal, build: rounding(0)},
	}
}

var numberSyntax = regexp.MustCompile(`^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$`)

// onNumber adapts a function of a number, which may be written as people do: "+07.".
func onNumber(f func(*apd.Decimal) (string, error)) applier {
	return onTrimmedText(func(text string) (string, error) {
		if !numberSyntax.MatchString(text) {
			return "", errors.New("the value is not a number")
		}
		d, err := coltype.ParseNumber(text)
		if err != nil {
			return "", err
		}
		return f(d)
	})
}

func round(d *apd.Decimal, places int, rounding apd.Rounder) (string, error) {
	context := apd.BaseContext.WithPrecision(3000) // More than ParseNumber lets in.
	context.Rounding = rounding
	if _, err := context.Quantize(d, d, int32(-places)); err != nil {
		return "", errors.New("the number is too large")
	}
	return coltype.NormalizeZero(d).Text('f'), nil
}
