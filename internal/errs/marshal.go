package errs

// Marshalable returns err, or nil, such that it is encoded as its message.
func Marshalable(err error) error {
	if _, isWrapped := err.(text); err == nil || isWrapped { //nolint:errorlint // Only the outermost is encoded.
		return err
	}
	return text{err}
}

type text struct{ error }

func (t text) Unwrap() error { return t.error }

func (t text) MarshalText() ([]byte, error) { return []byte(t.Error()), nil }
