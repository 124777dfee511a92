package suite

import (
	"fmt"
	"reflect"
	"time"
)

// Difference describes the first field in which got differs from want, or returns "" if there is
// none. Times are equal if they are the same instant, and an empty slice equals nil.
func Difference[T any](got, want T) string {
	return difference(reflect.TypeFor[T]().Name(), reflect.ValueOf(got), reflect.ValueOf(want))
}

func difference(path string, got, want reflect.Value) string {
	var isSame bool
	switch wantTime, isTime := reflect.TypeAssert[time.Time](want); {
	case isTime:
		isSame = wantTime.Equal(got.Interface().(time.Time))
	case want.Kind() == reflect.Pointer && !got.IsNil() && !want.IsNil():
		return difference(path, got.Elem(), want.Elem())
	case want.Kind() == reflect.Struct:
		return fieldDifference(path, got, want)
	case want.Kind() == reflect.Slice && got.Len() == 0:
		isSame = want.Len() == 0
	default:
		isSame = reflect.DeepEqual(got.Interface(), want.Interface())
	}
	if isSame {
		return ""
	}
	return fmt.Sprintf("%s is %.300s, and should be %.300s", path, describe(got), describe(want))
}

func fieldDifference(path string, got, want reflect.Value) string {
	for field := range want.Type().Fields() {
		if !field.IsExported() {
			continue
		}
		if found := difference(path+"."+field.Name, got.FieldByIndex(field.Index), want.FieldByIndex(field.Index)); found != "" {
			return found
		}
	}
	return ""
}

func describe(v reflect.Value) string {
	if v.Kind() == reflect.String || v.Kind() == reflect.Slice && v.Type().Elem().Kind() == reflect.Uint8 {
		return fmt.Sprintf("%q", v.Interface())
	}
	return fmt.Sprintf("%+v", v.Interface())
}
