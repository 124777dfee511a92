package errs

// WithMessage returns an error that has the given message and wraps cause.
func WithMessage(cause error, message string) error { return messageError{cause, message} }

type messageError struct {
	cause   error
	message string
}

func (e messageError) Error() string { return e.message }

func (e messageError) Unwrap() error { return e.cause }

// Marshalable wraps err so that JSON encodes it as its message. It returns nil for nil.
func Marshalable(err error) error {
	if _, isWrapped := err.(marshalableError); err == nil || isWrapped { //nolint:errorlint // Only the outermost error is encoded.
		return err
	}
	return marshalableError{err}
}

type marshalableError struct{ error }

func (e marshalableError) Unwrap() error { return e.error }

func (e marshalableError) MarshalText() ([]byte, error) { return []byte(e.Error()), nil }
