package mapping

import (
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// maxSecretPaths keeps a warning short when the keys of an object are data.
const maxSecretPaths = 20

var (
	// wordBreak is what lies between the words of apiKey, api_key and api-key.
	wordBreak = regexp.MustCompile(`(\p{Ll}|\pN)(\p{Lu})|[^\pL\pN]+`)
	// secretName matches the end of a name, so password_changed_at and token_count do not count.
	secretName = regexp.MustCompile(`(password|passwd|passphrase|secret|token|credentials?|(api|private|secret|access|derived)_?key|(^|_)(pwd|pass))` +
		`(_?(hash|sha|digest|salt|\d+))*$`)
)

// SecretPaths returns, sorted, up to 20 paths whose names suggest a password, a token or a key,
// and at which some sample has text. An inferred mapping stores those like any other field, so
// warn of them, or put them in [InferOptions.Except]. Paths within except are left out.
//
// It judges only by names, so an empty result does not mean that the documents hold no secret.
func (s Samples) SecretPaths(except ...string) []string {
	excepted, _ := parseExcept(except) // Infer reports a malformed path.
	finder := secretFinder{except: excepted, isSecretName: map[string]bool{}, found: map[string]bool{}}
	for _, doc := range readSamples(s.Docs) {
		finder.visit(gjson.Parse(doc.body), nil, false)
	}
	return slices.Sorted(maps.Keys(finder.found))
}

// A secretFinder collects the paths for [Samples.SecretPaths].
type secretFinder struct {
	except       []rawjson.Path
	isSecretName map[string]bool // a cache
	found        map[string]bool
}

// visit looks at a value. isSecret is set if the last name of its path suggests a secret.
func (f secretFinder) visit(value gjson.Result, path rawjson.Path, isSecret bool) {
	switch {
	case len(f.found) == maxSecretPaths || isWithinAny(path, f.except):
	case isSecret && hasText(value):
		f.found[path.String()] = true
	case value.IsArray():
		for _, element := range value.ForEach {
			f.visit(element, elementPath(path), false)
		}
	case value.IsObject():
		for name, member := range value.ForEach {
			f.visit(member, childPath(path, name.Str), f.suggestsSecret(name.Str))
		}
	}
}

func (f secretFinder) suggestsSecret(name string) bool {
	isSecret, isKnown := f.isSecretName[name]
	if !isKnown {
		isSecret = secretName.MatchString(strings.ToLower(wordBreak.ReplaceAllString(name, "${1}_${2}")))
		f.isSecretName[name] = isSecret
	}
	return isSecret
}

// hasText reports whether a value is, or holds, a string that is not empty.
func hasText(value gjson.Result) bool {
	if value.Type != gjson.JSON {
		return value.Str != ""
	}
	for _, child := range value.ForEach {
		if hasText(child) {
			return true
		}
	}
	return false
}
