package coltype_test

import (
	"math"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/tables/coltype"
)

func TestConversionIsExactOrAnError(t *testing.T) {
	integer := coltype.Type{Kind: coltype.Integer, Min: math.MinInt64, Max: math.MaxInt64}
	for _, tt := range []struct {
		to coltype.Type
		// A result that starts with ! is a part of the error.
		results map[string]string
	}{
		{integer, map[string]string{
			"9007199254740993": "9007199254740993", "-9223372036854775808": "-9223372036854775808", "1.0": "1", "1e3": "1000", "-0": "0", `"42"`: "42", "true": "1",
			"1.7": "!fraction", "9223372036854775808": "!range", "1e999999999": "!digits", `"007"`: "!a string", `" 1"`: "!a string", `""`: "!a string", "[1]": "!an array",
		}},
		{coltype.Type{Kind: coltype.Integer, Max: math.MaxUint64}, map[string]string{"18446744073709551615": "18446744073709551615", "-1": "!range"}},
		{coltype.Type{Kind: coltype.Decimal, Precision: 5, Scale: 2}, map[string]string{
			"999.99": "999.99", "1.100": "1.100", "1e-2": "0.01", "0.000": "0.000", "0e3": "0", "1.005": "!3 decimal places", "1000": "!range",
		}},
		{coltype.Type{Kind: coltype.Decimal, Precision: 2, Scale: -2}, map[string]string{"1200": "1200", "1250": "!places"}},
		{coltype.Type{Kind: coltype.Decimal, Significant: 38}, map[string]string{"12345678901234567.89": "12345678901234567.89", strings.Repeat("1", 39): "!39 digits", "1e130": "!range"}},
		{coltype.Type{Kind: coltype.Decimal, BinaryNumbers: true}, map[string]string{"9007199254740993": "9007199254740993", "19.95": "19.95", "12345678901234567.89": "!floating"}},
		{coltype.Type{Kind: coltype.Float}, map[string]string{
			"0.1": "0.1", "1.1000000000000001": "1.1000000000000001", "1e300": "1E+300", "0": "0", "9007199254740993": "!floating", "1e400": "!floating", "1e-400": "!floating",
		}},
		{coltype.Type{Kind: coltype.Float, Single: true}, map[string]string{"3.14": "3.14", "3.14159265": "!floating"}},
		{coltype.Type{Kind: coltype.Boolean}, map[string]string{"true": "1", "0": "0", `"false"`: "0", "2": "!a number", `"yes"`: "!a string"}},
		{coltype.Type{Kind: coltype.Text}, map[string]string{
			`"2026-03-01T10:15:00+02:00"`: "2026-03-01T10:15:00+02:00", "1.10": "1.10", `{"a": 1}`: `{"a": 1}`, `"\ud83d\ude00\\ud800"`: `😀\ud800`,
			`"\ud83d"`: "!Unicode", `"\ude00\ud83d"`: "!Unicode", `"\ud83d\n"`: "!Unicode", "\"\xff\"": "!Unicode",
		}},
		{coltype.Type{Kind: coltype.Text, MaxChars: 2, MaxBytes: 5, MaxRune: 0xffff, Padded: true}, map[string]string{
			`"éé"`: "éé", `"abc"`: "!3 characters", `"€€"`: "!6 bytes", `"😀"`: "!character set", `"a "`: "!space",
		}},
		{coltype.Type{Kind: coltype.Text, Choices: []string{"new"}}, map[string]string{`"new"`: "new", `"NEW"`: "!choices", "1": "!choices"}},
		{coltype.Type{Kind: coltype.Date}, map[string]string{
			`"2026-03-01"`: "2026-03-01", `"2026-03-01T00:00:00.000Z"`: "2026-03-01", `"2026-03-01T00:00:00+02:00"`: "!time of day",
			`"2026-02-30"`: "!not a date", `"0000-01-01"`: "!not a date", `"03/01/2026"`: "!not a date", "20260301": "!from_epoch",
		}},
		{coltype.Type{Kind: coltype.Timestamp, Scale: 3, Layout: time.RFC3339Nano}, map[string]string{
			`"2026-03-01T10:15:00.120+02:00"`: "2026-03-01T08:15:00.12Z", `"2026-03-01 10:15"`: "2026-03-01T10:15:00Z", `"2026-03-01T10:15:00.1234Z"`: "!to_iso8601(,3)",
		}},
		{coltype.Type{Kind: coltype.Time}, map[string]string{`"10:15"`: "10:15:00", `"10:15:00.5"`: "!0 digits", `"25:00"`: "!not a time"}},
		{coltype.Type{Kind: coltype.JSON, BinaryNumbers: true}, map[string]string{`{"a":[1.5,"1e999"]}`: `{"a":[1.5,"1e999"]}`, `{"a":[1,123456789012345678901234567890]}`: "!rounded"}},
		{coltype.Type{Kind: coltype.UUID}, map[string]string{`"A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11"`: "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11", `"x"`: "!UUID"}},
		{coltype.Type{Kind: coltype.Array, Element: &integer}, map[string]string{"[1,null]": `{"1",NULL}`, "[]": "{}", "[1,1.5]": "!element 1", "1": "!an array"}},
	} {
		for value, want := range tt.results {
			got, err := tt.to.Convert(value)
			if reason, fails := strings.CutPrefix(want, "!"); fails {
				require.ErrorContains(t, err, reason, value)
			} else {
				require.NoError(t, err, value)
				require.Equal(t, want, got, value)
			}
		}
	}
}

func TestParseDeclared(t *testing.T) {
	got, err := coltype.ParseDeclared("Decimal(12, 2)")
	require.NoError(t, err)
	require.Equal(t, coltype.Declared{Kind: coltype.Decimal, Size: 12, Scale: 2}, got)
	for _, text := range []string{"varchar", "integer(4)", "text(1,2)", "text(0)", "decimal(2,3)", "text; DROP TABLE x"} {
		_, err := coltype.ParseDeclared(text)
		require.ErrorContains(t, err, "is unknown", text)
	}
}
