// Package optional finds optional interfaces behind wrappers, and forwards them to groups of drivers.
package optional

// As returns the first value that implements I, starting at v and following
// methods of the form Unwrap() T.
func As[I, T any](v T) (I, bool) {
	for {
		if found, ok := any(v).(I); ok {
			return found, true
		}
		wrapper, ok := any(v).(interface{ Unwrap() T })
		if !ok {
			var none I
			return none, false
		}
		v = wrapper.Unwrap()
	}
}
