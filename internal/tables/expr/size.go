package expr

import (
	"errors"
	"regexp"
	"strings"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// maxGrowth is how many bytes transforms may add to a value.
const maxGrowth = 64 << 20

var errTooLarge = errors.New("the value would grow by more than the limit of 64 MiB")

// checkSize refuses a value that is far larger than the document that it is made of.
func checkSize(bytes int, s *Scope) error {
	if bytes > maxGrowth+2*len(s.change.Doc) {
		return errTooLarge
	}
	return nil
}

// replaceText returns the result of [strings.ReplaceAll] as JSON. It refuses a huge result before making it.
func replaceText(text, old, replacement string) (string, error) {
	if strings.Count(text, old)*(len(replacement)-len(old)) > maxGrowth {
		return "", errTooLarge
	}
	return rawjson.Quote(strings.ReplaceAll(text, old, replacement)), nil
}

// replacePattern is like replaceText, for a pattern and a template with groups.
func replacePattern(text string, pattern *regexp.Regexp, template string) (string, error) {
	mayBeHuge := (len(text)+1)*len(template) > maxGrowth
	if mayBeHuge {
		groups := strings.Count(template, "${")
		growth := 0
		pattern.ReplaceAllStringFunc(text, func(match string) string {
			growth += len(template) + (groups-1)*len(match)
			return ""
		})
		if growth > maxGrowth {
			return "", errTooLarge
		}
	}
	return rawjson.Quote(pattern.ReplaceAllString(text, template)), nil
}
