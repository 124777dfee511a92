package blobkit_test

import (
	"bytes"
	"context"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/blobkit"
)

// A user's transport or credentials run within Send.
func TestAPartThatDoesNotReturnAbortsTheUpload(t *testing.T) {
	for want, fault := range map[string]func(){"panic: boom": func() { panic("boom") }, "ended its goroutine": runtime.Goexit} {
		var ending string
		parts := blobkit.Parts{
			Max: 10,
			Send: func(_ context.Context, number int, _ []byte) error {
				if number == 2 {
					fault()
				}
				return nil
			},
			Commit: func(context.Context, int) error { ending = "commit"; return nil },
			Abort:  func(context.Context) error { ending = "abort"; return nil },
		}
		const size = blobkit.PartSize + 1
		err := parts.Upload(t.Context(), blobkit.NewBody(t.Context(), blob.Object{Body: bytes.NewReader(make([]byte, size)), Size: size}))
		require.ErrorContains(t, err, want)
		require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))
		require.Equal(t, "abort", ending)
	}
}
