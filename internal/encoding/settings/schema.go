package settings

import (
	"encoding/json"
	"reflect"
	"regexp"
	"strings"
)

// A Schema is a JSON Schema.
type Schema = map[string]any

// Ref refers to a definition.
func Ref(name string) Schema { return Schema{"$ref": "#/$defs/" + name} }

// Describe returns the schema of an object with the keys of some structs. x-order
// lists them as they are declared, without their other spellings.
func Describe(targets ...any) Schema {
	properties, order := Schema{}, []string{}
	fields, _ := fieldsOf(targets...)
	for _, f := range fields {
		order, properties[f.keys[0]] = append(order, f.keys[0]), describeField(f)
		if len(f.keys) > 1 {
			properties[f.keys[0]].(Schema)["x-aliases"] = f.keys[1:]
		}
		for _, alias := range f.keys[1:] {
			other := describeField(f)
			other["description"] = "Another spelling of " + f.keys[0] + "."
			properties[alias] = other
		}
	}
	return Schema{
		"type": orNull("object"), "properties": properties, "x-order": order,
		"patternProperties":    Schema{`^(\$schema|description|_comment.*|` + strings.Join(LegacyKeys(), "|") + `)$`: true},
		"additionalProperties": false,
	}
}

func describeField(f field) Schema {
	s := describeType(f, f.Type)
	if doc := f.Tag.Get("doc"); doc != "" {
		s["description"] = doc
	}
	if fallback, ok := f.Tag.Lookup("default"); ok && f.Type.Kind() == reflect.String {
		s["default"] = fallback
	} else if ok {
		s["default"] = json.RawMessage(fallback)
	}
	if f.is("secret") {
		s["writeOnly"] = true
	}
	if f.is("required") { // A default block or another spelling may have it.
		s["x-required"] = true
	}
	if f.is("config_only") {
		s["x-config-only"] = true
	}
	if f.is("blank") {
		s["x-blank"] = true
	}
	if f.is("required") || f.is("main") {
		s["x-main"] = true
	}
	return s
}

// describeType allows a string for any scalar, since it may be a variable.
func describeType(f field, t reflect.Type) Schema {
	switch {
	case t == nodeType && f.Tag.Get("items") != "":
		return Schema{"type": orNull("array"), "items": Ref(f.Tag.Get("items"))}
	case t == nodeType && f.Tag.Get("schema") != "":
		return Ref(f.Tag.Get("schema"))
	case t == nodeType:
		return Schema{}
	case t.Kind() == reflect.Struct:
		return Describe(reflect.New(t).Interface())
	case t.Kind() == reflect.Slice:
		item := describeType(f, t.Elem())
		return Schema{"anyOf": []Schema{{"type": "array", "items": item}, item}}
	case t.Kind() == reflect.Map:
		return Schema{"type": orNull("object"), "additionalProperties": describeType(f, t.Elem())}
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

var letter = regexp.MustCompile(`[a-z]`)

// Choice is one of some words in any case, or empty, or a variable.
func Choice(words []string) Schema {
	anyCase := letter.ReplaceAllStringFunc(strings.Join(words, "|"), func(lower string) string { return "[" + lower + strings.ToUpper(lower) + "]" })
	return Schema{"anyOf": []Schema{{"enum": words}, {"type": orNull("string"), "pattern": `^(` + anyCase + `)?$|\$\{`}}}
}
