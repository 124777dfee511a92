package blobkey

import (
	"crypto/sha256"
	"fmt"
	"strings"
	"unicode/utf8"
)

const (
	// hashMark is in no escaped value, since an escape has hex digits after its %.
	hashMark = "%~"
	// hashSize is the length of hashMark and of 160 bits in hex.
	hashSize = len(hashMark) + 40
)

// escapeRules say how to escape a value at one position in a key.
type escapeRules struct {
	// separator is escaped too, unless it is 0. A zero byte is escaped anyway.
	separator rune
	// escapesHiddenStart escapes a leading underscore or dot.
	escapesHiddenStart bool
	// endsSegment escapes a trailing dot.
	endsSegment bool
	maxBytes    int
}

// escape returns a value as a part of a segment. Whatever some store or tool would misread
// becomes %XX. A result over maxBytes is truncated, and ends in a hash of the value.
func (e escapeRules) escape(value string) string {
	var text []byte
	keptIfHashed := 0
	for i := 0; i < len(value) && len(text) <= e.maxBytes; {
		r, size := utf8.DecodeRuneInString(value[i:])
		isHiddenStart := e.escapesHiddenStart && i == 0 && (r == '_' || r == '.')
		isTrailingDot := e.endsSegment && i == len(value)-1 && r == '.'
		if r == e.separator || isUnsafe(r) || isHiddenStart || isTrailingDot {
			for _, b := range []byte(value[i : i+size]) {
				text = fmt.Appendf(text, "%%%02X", b)
			}
		} else {
			text = append(text, value[i:i+size]...)
		}
		i += size
		if len(text) <= e.maxBytes-hashSize {
			keptIfHashed = len(text)
		}
	}
	if len(text) <= e.maxBytes {
		return string(text)
	}
	return fmt.Sprintf("%s%s%.20x", text[:keptIfHashed], hashMark, sha256.Sum256([]byte(value)))
}

// Escape returns a value as the end of a segment, in at most maxBytes.
func Escape(value string, maxBytes int) string {
	return escapeRules{endsSegment: true, maxBytes: maxBytes}.escape(value)
}

// isUnsafe reports whether a rune must be escaped. It uses fixed ranges, since the tables of
// package unicode change with Go.
func isUnsafe(r rune) bool {
	switch {
	case r <= ' ', r >= 0x7f && r <= 0xa0: // controls and spaces
	case r >= 0xe000 && r <= 0xf8ff, r >= 0xe0000: // private use and tags
	case r >= 0xfdd0 && r <= 0xfdef, r >= 0xfff0 && r <= 0xffff, r&0xfffe == 0xfffe: // noncharacters, and invalid UTF-8
	default:
		return strings.ContainsRune("%/\\?#*\"<>|[]{}^`", r)
	}
	return true
}
