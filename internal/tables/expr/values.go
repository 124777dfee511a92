package expr

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/tables/coltype"
)

// valueTransforms returns the transforms that also take arrays and objects.
func valueTransforms() []*transform {
	return []*transform{
		concatTransform(0),
		{canonical: "toString", oneToOne: true, result: coltype.Text, build: withoutParams(toString)},
		{canonical: "join", usage: `,"separator"`, maxArgs: 1, result: coltype.Text, build: func(p *params) applier {
			return func(value string, _ []string) (string, error) { return joinTexts(elementsOf(value), p.text(0, ",")) }
		}},
		{canonical: "includes", usage: ",part", minArgs: 1, maxArgs: 1,
			computedArgs: true, takesNull: true, result: coltype.Boolean, build: withoutParams(includes)},
		{canonical: "coalesce", usage: ",default,...", minArgs: 1, maxArgs: math.MaxInt,
			computedArgs: true, takesNull: true, build: withoutParams(coalesce)},
		{canonical: "length", result: coltype.Integer, build: withoutParams(length)},
		{canonical: "json_stringify", oneToOne: true, result: coltype.Text, build: withoutParams(stringifyJSON)},
		{canonical: "json_parse", result: coltype.JSON, build: withoutParams(parseJSON)},
		{canonical: "sha256", oneToOne: true, result: coltype.Text, build: withoutParams(hash)},
	}
}

func toString(value string, _ []string) (string, error) { return joinTexts([]string{value}, "") }

func stringifyJSON(value string, _ []string) (string, error) {
	if !utf8.ValidString(value) {
		return rawjson.Text(value)
	}
	return rawjson.Quote(gjson.Get(value, "@ugly").Raw), nil
}

func hash(value string, _ []string) (string, error) {
	text, err := rawjson.Text(value)
	return fmt.Sprintf(`"%x"`, sha256.Sum256([]byte(text))), err
}

// elementTransform returns the transform for an index after a call. The index counts from the end if negative.
func elementTransform() *transform {
	return &transform{canonical: "element", maxArgs: 1, build: func(p *params) applier {
		index := p.integer(0, 0, math.MinInt32, math.MaxInt32)
		return func(value string, _ []string) (string, error) {
			elements := elementsOf(value)
			i := index
			if i < 0 {
				i += len(elements)
			}
			if i < 0 || i >= len(elements) {
				return "", nil
			}
			return elements[i], nil
		}
	}}
}

// elementsOf returns the elements of an array. Any other value counts as an array of one element.
func elementsOf(value string) (elements []string) {
	for _, element := range gjson.Parse(value).Array() {
		elements = append(elements, element.Raw)
	}
	return elements
}

// joinTexts makes a string of values, in which null counts as no text.
func joinTexts(values []string, separator string) (string, error) {
	texts := make([]string, len(values))
	for i, value := range values {
		if rawjson.IsNull(value) {
			continue
		}
		var err error
		if texts[i], err = rawjson.Text(value); err != nil {
			return "", err
		}
	}
	return rawjson.Quote(strings.Join(texts, separator)), nil
}

// concatTransform returns a concat that puts the value at the given position among its arguments.
// The result is missing if the value and all the computed arguments are missing.
func concatTransform(at int) *transform {
	build := func(p *params) applier {
		return func(value string, args []string) (string, error) {
			missing := rawjson.IsNull(value)
			for i, arg := range args {
				missing = missing && (p.isLiteral[i] || rawjson.IsNull(arg))
			}
			if missing {
				return "", nil
			}
			return joinTexts(slices.Insert(args, at, value), "")
		}
	}
	return &transform{
		canonical: "concat", variant: at, usage: ",more,...", minArgs: 1, maxArgs: math.MaxInt,
		computedArgs: true, takesNull: true, oneToOne: true, result: coltype.Text, build: build,
	}
}

func includes(value string, args []string) (string, error) {
	if rawjson.IsNull(args[0]) {
		return "false", nil
	}
	if strings.HasPrefix(value, "[") {
		isWanted := func(element string) bool { return rawjson.Equal(element, args[0]) }
		return strconv.FormatBool(slices.ContainsFunc(elementsOf(value), isWanted)), nil
	}
	part, err := scalarText(args[0])
	if err != nil {
		return "", err
	}
	return predicate(func(text string) bool { return strings.Contains(text, part) })(value, nil)
}

func length(value string, _ []string) (string, error) {
	if rawjson.IsContainer(value) {
		return strconv.Itoa(len((&node{text: value}).parsedChildren())), nil
	}
	text, err := rawjson.Text(value)
	return strconv.Itoa(utf8.RuneCountInString(text)), err
}

func coalesce(value string, args []string) (string, error) {
	for _, arg := range args {
		if rawjson.IsNull(value) {
			value = arg
		}
	}
	return value, nil
}

func parseJSON(value string, _ []string) (string, error) {
	if value[0] != '"' {
		return value, nil
	}
	return onTrimmedText(func(text string) (string, error) {
		if rawjson.DeeperThan(text, rawjson.MaxDepth) || !gjson.Valid(text) {
			return "", errors.New("the text is not JSON, or is nested too deeply")
		}
		return text, nil
	})(value, nil)
}
