package expr

import (
	"errors"
	"fmt"
	"math"
	"math/big"
	"strings"
	"time"

	"github.com/cockroachdb/apd/v3"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/tables/coltype"
)

func timeTransforms() []*transform {
	return []*transform{
		{canonical: "to_date", usage: `,"layout"`, maxArgs: 1, result: coltype.Date, build: func(p *params) applier {
			return onTime(p.layout(0), func(moment time.Time) string { return rawjson.Quote(moment.Format(time.DateOnly)) })
		}},
		{canonical: "to_iso8601", usage: `,digits,"layout"`, maxArgs: 2, result: coltype.Timestamp, build: func(p *params) applier {
			step := time.Duration(math.Pow10(9 - p.integer(0, 9, 0, 9)))
			return onTime(p.layout(1), func(moment time.Time) string { return quoteISO(moment.Truncate(step)) })
		}},
		{canonical: "utc_offset", result: coltype.Text, build: withoutParams(onTrimmedText(utcOffset))},
		{canonical: "to_epoch", usage: `,"unit"`, maxArgs: 1, result: coltype.Integer, build: func(p *params) applier {
			digits := p.unit()
			return onTime("", func(moment time.Time) string {
				n := big.NewInt(moment.Unix())
				n.Mul(n, big.NewInt(int64(math.Pow10(digits))))
				return n.Add(n, big.NewInt(int64(moment.Nanosecond()/int(math.Pow10(9-digits))))).String()
			})
		}},
		{canonical: "from_epoch", usage: `,"unit",days`, maxArgs: 2, result: coltype.Timestamp, build: func(p *params) applier {
			digits := p.unit()
			minSeconds := int64(p.integer(1, 0, 0, 100_000)) * 24 * 60 * 60
			return onNumber(func(d *apd.Decimal) (string, error) { return fromEpoch(d, digits, minSeconds) })
		}},
	}
}

// unit reads the first argument as a unit of time, and returns its digits of a second: 3 for ms.
func (p *params) unit() int {
	digits, known := map[string]int{"s": 0, "ms": 3, "us": 6, "ns": 9}[p.text(0, "s")]
	if !known {
		p.err = fmt.Errorf("the unit %q is none of s, ms, us and ns", p.text(0, ""))
	}
	return digits
}

// layout returns an argument that must be a Go layout with a whole date, if it is given.
func (p *params) layout(i int) string {
	layout := p.text(i, "")
	sample := time.Date(2031, 11, 23, 0, 0, 0, 0, time.UTC)
	parsed, err := time.Parse(layout, sample.Format(layout))
	if layout != "" && (err != nil || !parsed.Equal(sample)) {
		p.err = fmt.Errorf(`the layout %q must show how 2 January 2006 at 15:04:05 is written, such as "02/01/2006"`, layout)
	}
	return layout
}

// onTime adapts a function of a time, which is in a Go layout or else in ISO 8601.
func onTime(layout string, f func(time.Time) string) applier {
	return onTrimmedText(func(text string) (string, error) {
		if layout == "" {
			moment, err := coltype.ParseTime(text)
			return f(moment), err
		}
		moment, err := time.ParseInLocation(layout, text, time.UTC)
		if err != nil || !coltype.InRange(moment) {
			return "", fmt.Errorf("the text is not a date such as %s", layout)
		}
		// Go takes a name that it does not know, such as PST, for UTC.
		if zone, _ := moment.Zone(); zone != "" && zone != "UTC" && zone != "GMT" && !strings.Contains(layout, "07") {
			return "", errors.New("the time has the name of a zone, which is ambiguous, and no offset")
		}
		return f(moment), nil
	})
}

// utcOffset returns the offset that a time in ISO 8601 states, or a missing value if it states none.
func utcOffset(text string) (string, error) {
	moment, err := coltype.ParseTime(text)
	if err != nil || !coltype.HasOffset(text) {
		return "", err
	}
	return rawjson.Quote(moment.Format("-07:00")), nil
}

func quoteISO(moment time.Time) string { return rawjson.Quote(moment.UTC().Format(time.RFC3339Nano)) }

// fromEpoch returns a missing value for a time that is less than minSeconds from the start of 1970.
func fromEpoch(d *apd.Decimal, digits int, minSeconds int64) (string, error) {
	var whole, fraction apd.Decimal
	d.Exponent -= int32(digits)
	d.Modf(&whole, &fraction)
	fraction.Exponent += 9
	fraction.Modf(d, nil)
	seconds, err := whole.Int64()
	if err == nil && -minSeconds < seconds && seconds < minSeconds {
		return "", nil
	}
	nanoseconds, _ := d.Int64() // The fraction has nine digits at most.
	if moment := time.Unix(seconds, nanoseconds); err == nil && max(seconds, -seconds) < 1e12 && coltype.InRange(moment) {
		return quoteISO(moment), nil
	}
	return "", errors.New(`the time is not in the years 1 to 9999; for milliseconds, write from_epoch(,"ms")`)
}
