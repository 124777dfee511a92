package errs

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestUnfold(t *testing.T) {
	folded := errors.New("failed to connect:\n\ta: refused\n\ta: refused\n\tb: refused")
	require.EqualError(t, Unfold(folded), "failed to connect: a: refused; b: refused")
	require.ErrorIs(t, Unfold(folded), folded)

	joined := errors.Join(errors.New("a"), errors.New("b"))
	require.Same(t, joined, Unfold(joined))
	require.NoError(t, Unfold(nil))
}
