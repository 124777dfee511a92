package settings

import (
	"reflect"
	"slices"
	"strings"
	"time"
)

var (
	nodeType     = reflect.TypeFor[*Node]()
	durationType = reflect.TypeFor[time.Duration]()
)

// A Field is a struct field that a key sets.
type Field struct {
	reflect.StructField
	Key string
	// Aliases are the key's other spellings. The decoder does not accept them.
	Aliases []string

	value reflect.Value
}

// Is reports whether the field's "is" tag lists the given trait.
func (f Field) Is(trait string) bool {
	return slices.Contains(strings.Split(f.Tag.Get("is"), ","), trait)
}

// Nested returns a pointer to the field if it is a struct, and otherwise nil.
func (f Field) Nested() any {
	if f.Type.Kind() != reflect.Struct {
		return nil
	}
	return f.value.Addr().Interface()
}

// choices returns the values that the field may have, or nil if it may have any.
func (f Field) choices() []string {
	if list, ok := f.Tag.Lookup("enum"); ok {
		return strings.Split(list, ",")
	}
	return nil
}

// Fields returns the fields of the structs that targets point to, including the fields
// of embedded structs.
func Fields(targets ...any) (fields []Field) {
	for _, target := range targets {
		if v := reflect.Indirect(reflect.ValueOf(target)); v.Kind() == reflect.Struct && v.CanAddr() {
			fields = append(fields, structFields(v)...)
		}
	}
	return fields
}

func structFields(target reflect.Value) (fields []Field) {
	for field, value := range target.Fields() {
		key, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		switch {
		case field.Anonymous && field.Type.Kind() == reflect.Struct:
			fields = append(fields, structFields(value)...)
		case field.IsExported() && key != "" && key != "-":
			fields = append(fields, Field{field, key, strings.Fields(field.Tag.Get("alias")), value})
		}
	}
	return fields
}

// Keys returns the keys of the targets, with their aliases.
func Keys(targets ...any) (keys []string) {
	for _, f := range Fields(targets...) {
		keys = append(append(keys, f.Key), f.Aliases...)
	}
	return keys
}

// KeysWith returns the keys and aliases, at any depth, that have the given trait.
// The empty trait selects them all.
func KeysWith(trait string, targets ...any) (keys []string) {
	for _, f := range Fields(targets...) {
		if trait == "" || f.Is(trait) {
			keys = append(append(keys, f.Key), f.Aliases...)
		}
		keys = append(keys, KeysWith(trait, f.Nested())...)
	}
	return keys
}
