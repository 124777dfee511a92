package errs

import (
	"slices"
	"strings"
)

// Unfold joins the indented lines of err's message into one line, without repeats. PostgreSQL's
// driver gives each attempt to connect such a line, and tries an address with TLS and without.
func Unfold(err error) error {
	if err == nil {
		return nil
	}
	heading, lines, isFolded := strings.Cut(err.Error(), "\n\t")
	if !isFolded {
		return err
	}
	return WithMessage(err, heading+" "+strings.Join(slices.Compact(strings.Split(lines, "\n\t")), "; "))
}
