package expr

import (
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// anyValueJSON is [couchflow.AnyValue] as JSON.
const anyValueJSON = `"` + couchflow.AnyValue + `"`

// ContainsAnyValue reports whether a JSON text holds [couchflow.AnyValue], with or without escapes.
func ContainsAnyValue(value string) bool {
	return strings.Contains(value, couchflow.AnyValue) || strings.Contains(value, `\ufdd0any\ufdd0`) || strings.Contains(value, `\uFDD0any\uFDD0`)
}

// isUnknown reports whether a transform cannot be applied to a value, because a part of the value is not known.
func (s *Scope) isUnknown(value string) bool { return s.HasAnyValue && ContainsAnyValue(value) }

// IsAnyValue reports whether nothing is known of a value.
func (s *Scope) IsAnyValue(value string) bool {
	return s.isUnknown(value) && !rawjson.IsContainer(value)
}
