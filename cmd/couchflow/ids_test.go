package main

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAPrintedIDNamesItsDocument(t *testing.T) {
	for id, printed := range map[string]string{
		"order:17":    `order:17`,
		`dom\new`:     `dom\new`,
		`nul\u0000`:   `nul\u0000`,
		`"a"`:         `"a"`,
		`""`:          `""`,
		"nul\x00":     `"nul\u0000"`,
		"a\\b\n":      `"a\\b\n"`,
		"a  ":         `"a  "`,
		"-":           `"-"`,
		`"nul\u0000"`: `"\"nul\\u0000\""`,
	} {
		require.Equal(t, printed, formatID(id))
		require.Equal(t, id, parseID(printed))
	}
}
