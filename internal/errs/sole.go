package errs

import "errors"

// SoleCause returns err, or the error inside it, for which match is true, if that is
// all that err says. A skip or a BatchError lets changes pass, so it must not
// hide another error that is joined to it, or a class that is put on it.
func SoleCause(err error, match func(error) bool) error {
	for err != nil && !match(err) {
		switch wrapper := err.(type) { //nolint:errorlint // Each link is looked at.
		case classifiedError:
			return nil
		case interface{ Unwrap() []error }:
			if len(wrapper.Unwrap()) != 1 {
				return nil
			}
			err = wrapper.Unwrap()[0]
		default:
			err = errors.Unwrap(err)
		}
	}
	return err
}
