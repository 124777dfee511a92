package expr

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/tables/coltype"
)

// An applier transforms a value. It is given args only if they are computed.
type applier func(value string, args []string) (string, error)

// A transform is a function that a mapping can call by name.
type transform struct {
	// canonical is the main name.
	canonical string
	aliases   []string
	// variant tells apart transforms of the same name.
	variant int
	// usage shows the arguments, and minArgs and maxArgs count the arguments after the value.
	usage            string
	minArgs, maxArgs int
	// computedArgs allows paths as arguments.
	computedArgs bool
	// takesNull is set if null and missing values do not simply stay missing.
	takesNull bool
	// oneToOne is set if different strings give different results.
	oneToOne bool
	result   coltype.Kind
	// build returns the applier for one call, when the mapping is compiled.
	build func(*params) applier
}

// Transforms are the transforms that a mapping may name, by their names in lower case.
type Transforms map[string]*transform

// Builtin returns the transforms that every mapping has.
func Builtin() Transforms {
	all := Transforms{}
	for _, t := range slices.Concat(textTransforms(), valueTransforms(), numberTransforms(), timeTransforms()) {
		for _, name := range append(t.aliases, t.canonical) {
			all[strings.ToLower(name)] = t
		}
	}
	return all
}

// Add makes a transform of a Go function. It replaces a transform of the same name, so
// that a program survives a later release which has that name built in.
func (all Transforms) Add(name string, f func(value any, args ...any) (any, error)) error {
	if f == nil || name == "" || nameToken.FindString(name) != name {
		return fmt.Errorf("the transform %q needs a function, and a name of letters, digits and underscores", name)
	}
	all[strings.ToLower(name)] = &transform{
		canonical: "func " + strings.ToLower(name), maxArgs: math.MaxInt, computedArgs: true, takesNull: true,
		build: withoutParams(func(value string, args []string) (result string, err error) {
			defer func() {
				if cause := recover(); cause != nil {
					err = fmt.Errorf("panic: %v", cause)
				}
			}()
			return callGo(f, append([]string{value}, args...))
		}),
	}
	return nil
}

func callGo(f func(any, ...any) (any, error), texts []string) (string, error) {
	values := make([]any, len(texts))
	for i, text := range texts {
		decoder := json.NewDecoder(strings.NewReader(cmp.Or(text, "null")))
		decoder.UseNumber()
		if decoder.Decode(&values[i]) != nil {
			return "", errors.New("the value cannot be decoded")
		}
	}
	result, err := f(values[0], values[1:]...)
	if err != nil {
		return "", err
	}
	return rawjson.Marshal(result)
}

// withoutParams returns the build function of a transform that has no literal parameters.
func withoutParams(apply applier) func(*params) applier {
	return func(*params) applier { return apply }
}

// scalarText returns the text of a string, number or boolean.
func scalarText(value string) (string, error) {
	if rawjson.IsContainer(value) {
		return "", fmt.Errorf("the value is %s, and not text", rawjson.Describe(value))
	}
	return rawjson.Text(value)
}

// onText adapts a function from text to JSON.
func onText(f func(text string) (string, error)) applier {
	return func(value string, _ []string) (string, error) {
		text, err := scalarText(value)
		if err != nil {
			return "", err
		}
		return f(text)
	}
}

// onTrimmedText is onText for a transform that parses the text. Blank text counts as missing,
// since forms send it for a field that was not filled in.
func onTrimmedText(f func(text string) (string, error)) applier {
	return onText(func(text string) (string, error) {
		text = strings.TrimSpace(text)
		if text == "" {
			return "", nil
		}
		return f(text)
	})
}
