package coltype

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

// Declared is a type as a mapping states it, for any database.
type Declared struct {
	Kind Kind
	// Size is the characters of a text or the digits of a decimal, or 0 for as
	// many as the database allows. Scale is the digits after the point.
	Size, Scale int
}

var declaredSyntax = regexp.MustCompile(`^(\w+) *(?:\( *([1-9]\d{0,8}) *(?:, *(\d{1,4}) *)?\))?$`)

var kindsByName = map[string]Kind{
	"text": Text, "integer": Integer, "decimal": Decimal, "float": Float, "boolean": Boolean, "date": Date, "timestamp": Timestamp, "json": JSON,
}

// String returns one text for all the ways to write the type, or "" for a type that is not stated.
func (d Declared) String() string {
	for name, kind := range kindsByName {
		if kind == d.Kind {
			return fmt.Sprintf("%s(%d,%d)", name, d.Size, d.Scale)
		}
	}
	return ""
}

// ParseDeclared reads a type such as integer, text(80) or decimal(12,2).
func ParseDeclared(text string) (Declared, error) {
	if match := declaredSyntax.FindStringSubmatch(strings.ToLower(strings.TrimSpace(text))); match != nil {
		d := Declared{Kind: kindsByName[match[1]]}
		d.Size, _ = strconv.Atoi(match[2]) // No digits give 0.
		d.Scale, _ = strconv.Atoi(match[3])
		hasSize, hasScale := match[2] != "", match[3] != ""
		if d.Kind != Unstated && !hasSize || d.Kind == Text && !hasScale || d.Kind == Decimal && d.Scale <= d.Size {
			return d, nil
		}
	}
	return Declared{}, fmt.Errorf("the type %q is unknown; "+
		"use text, text(n), integer, decimal, decimal(p,s), float, boolean, date, timestamp or json", text)
}
