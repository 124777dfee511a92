package blobkit_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"runtime"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
)

func busy(retryAfter string) error {
	return blobkit.Reply{Status: http.StatusServiceUnavailable, Header: http.Header{"Retry-After": {retryAfter}}}.Classify(errors.New("busy"))
}

func TestWaitingPartStopsWithItsUpload(t *testing.T) {
	damaged := errors.New("the digest is wrong")
	for name, tt := range map[string]struct {
		rest        io.Reader
		cancelAfter time.Duration
		want        error
		wantAfter   time.Duration
	}{
		"the caller cancels": {rest: strings.NewReader(""), cancelAfter: time.Second, want: context.Canceled, wantAfter: time.Second},
		"the body fails":     {rest: iotest.ErrReader(damaged), cancelAfter: time.Hour, want: damaged},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				ctx, cancel := context.WithCancel(t.Context())
				defer cancel()
				time.AfterFunc(tt.cancelAfter, cancel)
				aborts := 0
				parts := blobkit.Uploader{
					MaxParts: 10,
					Send:     func(context.Context, int, []byte) error { return busy("60") },
					Abort:    func(context.Context) error { aborts++; return nil },
				}
				body := io.MultiReader(bytes.NewReader(make([]byte, blobkit.PartSize+100)), tt.rest)
				began := time.Now()
				require.ErrorIs(t, parts.Upload(ctx, blobkit.NewBody(ctx, blob.Object{Body: body})), tt.want)
				require.Equal(t, tt.wantAfter, time.Since(began))
				require.Equal(t, 1, aborts)
			})
		})
	}
}

func TestWaitingPartsHoldUpTheBody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		aborts := 0
		parts := blobkit.Uploader{
			MaxParts: 10,
			Send:     func(context.Context, int, []byte) error { return busy("") },
			Abort:    func(context.Context) error { aborts++; return busy("") },
		}
		source := bytes.NewReader(make([]byte, 5*blobkit.PartSize))
		err := parts.Upload(t.Context(), blobkit.NewBody(t.Context(), blob.Object{Body: source}))
		require.Equal(t, blob.ReasonServerError, blobkit.ReasonOf(err))
		require.Greater(t, source.Len(), blobkit.PartSize, "a fourth part was read")
		require.Equal(t, 5, aborts, "the abort is retried too")
	})
}

// A user's transport or credentials run within Send.
func TestAPartThatDoesNotReturnAbortsTheUpload(t *testing.T) {
	for want, fault := range map[string]func(){"panic: boom": func() { panic("boom") }, "ended its goroutine": runtime.Goexit} {
		var ending string
		parts := blobkit.Uploader{
			MaxParts: 10,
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
