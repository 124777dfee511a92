package settings

import (
	"cmp"
	"reflect"
	"slices"
	"strings"
	"time"
)

var (
	blockType    = reflect.TypeFor[Block]()
	nodeType     = reflect.TypeFor[*Node]()
	durationType = reflect.TypeFor[time.Duration]()
)

// A field is one key of a block.
type field struct {
	reflect.StructField
	value reflect.Value
	// keys are its spellings, the main one first.
	keys []string
}

func (f field) is(trait string) bool {
	return slices.Contains(strings.Split(f.Tag.Get("is"), ","), trait)
}

// choices is nil if it may have any value.
func (f field) choices() []string {
	if list, ok := f.Tag.Lookup("enum"); ok {
		return strings.Split(list, ",")
	}
	return nil
}

// goName is what the errors of a driver call it.
func (f field) goName() string { return cmp.Or(f.Tag.Get("as"), f.Name) }

// fieldsOf returns the keys of some structs, given by pointer, and of those that
// they embed, and their Blocks.
func fieldsOf(targets ...any) (fields []field, blocks []reflect.Value) {
	var visit func(reflect.Value)
	visit = func(v reflect.Value) {
		for i := range v.NumField() {
			f := field{StructField: v.Type().Field(i), value: v.Field(i)}
			switch key, _, _ := strings.Cut(f.Tag.Get("json"), ","); {
			case f.Type == blockType:
				blocks = append(blocks, f.value)
			case f.Anonymous && f.Type.Kind() == reflect.Struct:
				visit(f.value)
			case f.IsExported() && key != "" && key != "-":
				f.keys = append([]string{key}, strings.Fields(f.Tag.Get("alias"))...)
				fields = append(fields, f)
			}
		}
	}
	for _, target := range targets {
		if v := reflect.Indirect(reflect.ValueOf(target)); v.Kind() == reflect.Struct && v.CanAddr() {
			visit(v)
		}
	}
	return fields, blocks
}

// Keys returns all the spellings of the keys of some structs, and of those nested in
// them. With a trait, such as "secret", it returns only the keys that have it.
func Keys(trait string, targets ...any) (keys []string) {
	fields, _ := fieldsOf(targets...)
	for _, f := range fields {
		if trait == "" || f.is(trait) {
			keys = append(keys, f.keys...)
		}
		if f.Type.Kind() == reflect.Struct {
			keys = append(keys, Keys(trait, f.value.Addr().Interface())...)
		}
	}
	return keys
}
