package settings

import (
	"encoding/json"
	"reflect"
	"regexp"
	"strings"
)

// A Schema is a JSON Schema.
type Schema = map[string]any

// Ref returns a reference to the named definition.
func Ref(name string) Schema { return Schema{"$ref": "#/$defs/" + name} }

// Describe returns the schema of an object with the keys of the targets. It also allows
// the ignored keys, at any depth. Its x-order lists the keys as declared, without aliases.
func Describe(ignored []string, targets ...any) Schema {
	properties, order := Schema{}, []string{}
	for _, f := range Fields(targets...) {
		order = append(order, f.Key)
		property := describeField(f, ignored)
		properties[f.Key] = property
		for _, alias := range f.Aliases {
			property["x-aliases"] = f.Aliases
			other := describeField(f, ignored)
			other["description"] = "Another spelling of " + f.Key + "."
			properties[alias] = other
		}
	}
	return Schema{
		"type": orNull("object"), "properties": properties, "x-order": order,
		"patternProperties":    Schema{`^(\$schema|description|_comment.*|` + strings.Join(ignored, "|") + `)$`: true},
		"additionalProperties": false,
	}
}

// traitKeywords maps each trait to the keyword that shows it. A required key is not marked
// with JSON Schema's own keyword, because a default block or an alias may supply it.
var traitKeywords = map[string]string{
	"secret": "writeOnly", "required": "x-required", "config_only": "x-config-only", "blank": "x-blank", "main": "x-main",
}

func describeField(f Field, ignored []string) Schema {
	s := describeType(f, f.Type, ignored)
	if doc := f.Tag.Get("doc"); doc != "" {
		s["description"] = doc
	}
	if fallback, ok := f.Tag.Lookup("default"); ok && f.Type.Kind() == reflect.String {
		s["default"] = fallback
	} else if ok {
		s["default"] = json.RawMessage(fallback)
	}
	for trait, keyword := range traitKeywords {
		if f.Is(trait) || trait == "main" && f.Is("required") {
			s[keyword] = true
		}
	}
	return s
}

// describeType allows a string for any scalar, because the string may be a variable.
func describeType(f Field, t reflect.Type, ignored []string) Schema {
	switch {
	case t == nodeType && f.Tag.Get("items") != "":
		return Schema{"type": orNull("array"), "items": Ref(f.Tag.Get("items"))}
	case t == nodeType && f.Tag.Get("schema") != "":
		return Ref(f.Tag.Get("schema"))
	case t == nodeType:
		return Schema{}
	case t.Kind() == reflect.Struct:
		return Describe(ignored, reflect.New(t).Interface())
	case t.Kind() == reflect.Slice:
		item := describeType(f, t.Elem(), ignored)
		return Schema{"anyOf": []Schema{{"type": "array", "items": item}, item}}
	case t.Kind() == reflect.Map:
		return Schema{"type": orNull("object"), "additionalProperties": describeType(f, t.Elem(), ignored)}
	case f.choices() != nil:
		return Choice(f.choices())
	case t.Kind() == reflect.String:
		return Schema{"type": orNull("string", "number")}
	case t.Kind() == reflect.Bool:
		return Schema{"type": orNull("boolean", "string")}
	case t == durationType || t.Kind() == reflect.Float64:
		return Schema{"type": orNull("number", "string")}
	}
	return Schema{"type": orNull("integer", "string")}
}

func orNull(types ...string) []string { return append(types, "null") }

var lowerCase = regexp.MustCompile(`[a-z]`)

// Choice returns the schema of a value that is one of words in any case, empty, or a variable.
func Choice(words []string) Schema {
	anyCase := lowerCase.ReplaceAllStringFunc(strings.Join(words, "|"), func(lower string) string {
		return "[" + lower + strings.ToUpper(lower) + "]"
	})
	return Schema{"anyOf": []Schema{{"enum": words}, {"type": orNull("string"), "pattern": `^(` + anyCase + `)?$|\$\{`}}}
}
