package rawjson

import "strings"

// DeeperThan reports whether text nests more than limit objects and arrays.
func DeeperThan(text string, limit int) bool {
	if len(text) <= limit || strings.Count(text, "[")+strings.Count(text, "{") <= limit {
		return false
	}
	depth := 0
	quoted := false
	for i := 0; i < len(text); i++ {
		switch c := text[i]; {
		case c == '\\':
			i++
		case c == '"':
			quoted = !quoted
		case quoted:
		case c == ']' || c == '}':
			depth--
		case c == '[' || c == '{':
			depth++
			if depth > limit {
				return true
			}
		}
	}
	return false
}
