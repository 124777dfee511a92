package errs

// WithMessage returns an error with that text, which wraps cause.
func WithMessage(cause error, text string) error { return reworded{cause, text} }

type reworded struct {
	cause error
	text  string
}

func (e reworded) Unwrap() error { return e.cause }

func (e reworded) Error() string { return e.text }
