package expr

import (
	"errors"
	"regexp"

	"github.com/cockroachdb/apd/v3"

	"github.com/couchflow/couchflow/internal/tables/coltype"
)

func numberTransforms() []*transform {
	rounding := func(absent int) func(*params) applier {
		return func(p *params) applier {
			places := p.integer(0, absent, -100, 100)
			return onNumber(func(d *apd.Decimal) (string, error) { return round(d, places, apd.RoundHalfUp) })
		}
	}
	return []*transform{
		{canonical: "parseInt", result: coltype.Integer, build: always(onNumber(func(d *apd.Decimal) (string, error) { return round(d, 0, apd.RoundDown) }))},
		{canonical: "parseFloat", result: coltype.Float, build: always(onNumber(func(d *apd.Decimal) (string, error) { return d.Text('f'), nil }))},
		{canonical: "to_decimal", aliases: []string{"toFixed"}, usage: ",places", maxArgs: 1, result: coltype.Decimal, build: rounding(2)},
		{canonical: "round", usage: ",places", maxArgs: 1, result: coltype.Decimal, build: rounding(0)},
	}
}

var numberSyntax = regexp.MustCompile(`^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$`)

// onNumber adapts a function of a number, which may be written as people do: "+07.".
func onNumber(f func(*apd.Decimal) (string, error)) applier {
	return parsing(func(text string) (string, error) {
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

func round(d *apd.Decimal, places int, way apd.Rounder) (string, error) {
	context := apd.BaseContext.WithPrecision(3000) // More than ParseNumber lets in.
	context.Rounding = way
	if _, err := context.Quantize(d, d, int32(-places)); err != nil {
		return "", errors.New("the number is too large")
	}
	return coltype.PlainZero(d).Text('f'), nil
}
