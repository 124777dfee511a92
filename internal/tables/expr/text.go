package expr

import (
	"encoding/hex"
	"errors"
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/cases"
	"golang.org/x/text/language"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/tables/coltype"
)

func textTransforms() []*transform {
	edit := func(f func(string) string, name string, aliases ...string) *transform {
		return &transform{canonical: name, aliases: aliases, result: coltype.Text, build: withoutParams(mapText(f))}
	}
	test := func(name, usage string, build func(*params) func(string) bool) *transform {
		return &transform{
			canonical: name, usage: usage, minArgs: 1, maxArgs: 1, takesNull: true, result: coltype.Boolean,
			build: func(p *params) applier { return predicate(build(p)) },
		}
	}
	affix := func(has func(text, affix string) bool) func(*params) func(string) bool {
		return func(p *params) func(string) bool { return func(text string) bool { return has(text, p.text(0, "")) } }
	}
	return []*transform{
		edit(strings.TrimSpace, "trim"),
		edit(func(s string) string { return strings.TrimLeftFunc(s, unicode.IsSpace) }, "trimStart"),
		edit(func(s string) string { return strings.TrimRightFunc(s, unicode.IsSpace) }, "trimEnd"),
		edit(strings.ToLower, "lowercase", "toLowerCase", "lower"),
		edit(strings.ToUpper, "uppercase", "toUpperCase", "upper"),
		edit(func(s string) string { return cases.Title(language.Und).String(s) }, "propercase"),
		{canonical: "left", usage: ",count", maxArgs: 1, result: coltype.Text, build: func(p *params) applier {
			return substring(0, p.integer(0, 1, 0, math.MaxInt32))
		}},
		{canonical: "right", usage: ",count", maxArgs: 1, result: coltype.Text, build: func(p *params) applier {
			count := p.integer(0, 1, 0, math.MaxInt32)
			return substring(-count, count)
		}},
		{canonical: "substring", usage: ",start,length", minArgs: 1, maxArgs: 2, result: coltype.Text, build: func(p *params) applier {
			return substring(p.integer(0, 0, math.MinInt32, math.MaxInt32), p.integer(1, math.MaxInt32, 0, math.MaxInt32))
		}},
		{canonical: "replace", usage: `,"old","new"`, minArgs: 2, maxArgs: 2, result: coltype.Text, build: func(p *params) applier {
			return onText(func(s string) (string, error) { return replaceText(s, p.text(0, ""), p.text(1, "")) })
		}},
		{canonical: "replace_regex", usage: `,"pattern","new"`, minArgs: 2, maxArgs: 2, result: coltype.Text, build: buildReplaceRegex},
		test("regex_match", `,"pattern"`, func(p *params) func(string) bool { return p.pattern(0).MatchString }),
		test("startsWith", `,"text"`, affix(strings.HasPrefix)),
		test("endsWith", `,"text"`, affix(strings.HasSuffix)),
		{canonical: "from_hex", result: coltype.Text, build: withoutParams(onText(fromHex))},
		{canonical: "split", usage: `,"separator"`, maxArgs: 1, result: coltype.JSON, build: func(p *params) applier {
			return onText(func(text string) (string, error) { return rawjson.Marshal(strings.Split(text, p.text(0, ","))) })
		}},
	}
}

func buildReplaceRegex(p *params) applier {
	pattern := p.pattern(0)
	template := templateOf(p.text(1, ""))
	for _, group := range numberedGroup.FindAllStringSubmatch(template, -1) {
		if n, _ := strconv.Atoi(group[1]); pattern != nil && n > pattern.NumSubexp() {
			p.err = fmt.Errorf("the pattern has no group %d; write $$ for a dollar sign", n)
		}
	}
	return onText(func(s string) (string, error) { return replacePattern(s, pattern, template) })
}

// fromHex decodes text such as the user's name in the name of a CouchDB per-user database.
func fromHex(text string) (string, error) {
	decoded, err := hex.DecodeString(text)
	if err != nil || !utf8.Valid(decoded) {
		return "", errors.New("the value is not the hex form of UTF-8 text")
	}
	return rawjson.Quote(string(decoded)), nil
}

func mapText(edit func(string) string) applier {
	return onText(func(text string) (string, error) { return rawjson.Quote(edit(text)), nil })
}

// predicate returns an applier that tests text, and that gives false for a missing value.
func predicate(test func(string) bool) applier {
	apply := onText(func(text string) (string, error) { return strconv.FormatBool(test(text)), nil })
	return func(value string, _ []string) (string, error) {
		if rawjson.IsNull(value) {
			return "false", nil
		}
		return apply(value, nil)
	}
}

// substring takes length characters from start, which counts from the end if negative.
func substring(start, length int) applier {
	return mapText(func(text string) string {
		runes := []rune(text)
		from := start
		if from < 0 {
			from = max(len(runes)+from, 0)
		}
		runes = runes[min(from, len(runes)):]
		return string(runes[:min(length, len(runes))])
	})
}

var numberedGroup = regexp.MustCompile(`\$\$|\$\{(\d+)\}`)

var groupOrDollar = regexp.MustCompile(`[\\$]\d|\$[{$]?`)

// templateOf lets a replacement name a group as \1 or $1, whatever follows it,
// and keeps other dollar signs, where Go would take them for empty groups.
func templateOf(replacement string) string {
	return groupOrDollar.ReplaceAllStringFunc(replacement, func(token string) string {
		switch token {
		case "$", "$$":
			return "$$"
		case "${":
			return token
		}
		return "${" + token[1:] + "}"
	})
}
