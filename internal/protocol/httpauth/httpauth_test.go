package httpauth_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/auth"
	"github.com/couchflow/couchflow/internal/protocol/httpauth"
)

var errOutage = errors.New("the token service is down")

// A rig is a client whose server and provider are in memory, so that it runs on a
// fake clock. The provider's tokens are t1, t2 and so on, and last for an hour.
type rig struct {
	client *http.Client
	calls  atomic.Int32
	// provide, if set, runs before each token is made, and may fail in its place.
	provide func(context.Context) error
	// refuses says which requests get a 401.
	refuses func(*http.Request) bool

	mu   sync.Mutex
	sent []string // the Authorization header and the body of each request
}

func newRig() *rig {
	r := &rig{refuses: refuseToken("none")}
	r.use(httpauth.Config{Credentials: func(ctx context.Context) (auth.Credentials, error) {
		call := r.calls.Add(1)
		if r.provide != nil {
			if err := r.provide(ctx); err != nil {
				return auth.Credentials{}, err
			}
		}
		return auth.Credentials{Token: fmt.Sprint("t", call), Expires: time.Now().Add(time.Hour)}, nil
	}})
	return r
}

func (r *rig) use(cfg httpauth.Config) {
	r.client = httpauth.Client(&http.Client{Transport: r}, cfg.Source())
}

func refuseToken(token string) func(*http.Request) bool {
	return func(req *http.Request) bool { return req.Header.Get("Authorization") == "Bearer "+token }
}

func refuseAll(*http.Request) bool { return true }

func (r *rig) RoundTrip(req *http.Request) (*http.Response, error) {
	line := req.Header.Get("Authorization")
	if req.Body != nil {
		body, _ := io.ReadAll(req.Body)
		line += " " + string(body)
	}
	r.mu.Lock()
	r.sent = append(r.sent, line)
	r.mu.Unlock()
	if r.refuses(req) {
		return &http.Response{StatusCode: http.StatusUnauthorized, Body: io.NopCloser(strings.NewReader("refused"))}, nil
	}
	return &http.Response{StatusCode: http.StatusOK, Body: http.NoBody}, nil
}

func (r *rig) do(ctx context.Context, body io.Reader) (status int, err error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodPut, "http://server.test/", body)
	if err != nil {
		return 0, err
	}
	resp, err := r.client.Do(req)
	if err != nil {
		return 0, err
	}
	return resp.StatusCode, resp.Body.Close()
}

// expect makes a request, and checks the status of its reply.
func (r *rig) expect(t *testing.T, want int, body io.Reader) {
	t.Helper()
	status, err := r.do(t.Context(), body)
	assert.NoError(t, err)
	assert.Equal(t, want, status)
}

// stream returns a body that cannot be sent twice.
func stream() io.Reader { return io.MultiReader(strings.NewReader("stream")) }

func TestCredentialsAreKeptUntilShortlyBeforeTheyExpire(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig()
		for _, wait := range []time.Duration{0, 54 * time.Minute, 2 * time.Minute, time.Minute} {
			<-time.After(wait)
			r.expect(t, http.StatusOK, nil)
		}
		require.Equal(t, []string{"Bearer t1", "Bearer t1", "Bearer t2", "Bearer t2"}, r.sent)
	})
}

func TestCredentialsWithoutExpiryAreKeptUntilRefused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig()
		r.use(httpauth.Config{Credentials: func(context.Context) (auth.Credentials, error) {
			return auth.Credentials{Token: fmt.Sprint("t", r.calls.Add(1))}, nil
		}})
		r.expect(t, http.StatusOK, nil)
		<-time.After(1000 * time.Hour)
		r.refuses = refuseToken("t1")
		r.expect(t, http.StatusOK, nil)
		require.Equal(t, []string{"Bearer t1", "Bearer t1", "Bearer t2"}, r.sent)
	})
}

func TestValidTokenIsUsedThroughAnOutage(t *testing.T) {
	for name, outage := range map[string]func(context.Context) error{
		"failing": func(context.Context) error { return errOutage },
		"silent":  func(ctx context.Context) error { <-ctx.Done(); return errOutage },
	} {
		synctest.Test(t, func(t *testing.T) {
			var logs strings.Builder
			ctx := couchflow.ContextWithEnv(t.Context(), couchflow.Env{Logger: slog.New(slog.NewTextHandler(&logs, nil))})
			r := newRig()
			r.expect(t, http.StatusOK, nil)
			r.provide = outage
			<-time.After(56 * time.Minute)

			short, cancel := context.WithTimeout(ctx, 2*time.Second)
			defer cancel()
			for range 5 {
				_, err := r.do(short, nil)
				require.NoError(t, err, name)
			}
			require.Equal(t, "Bearer t1", r.sent[5], name)
			require.EqualValues(t, 2, r.calls.Load(), "a failed refresh is not repeated at once")
			require.Contains(t, logs.String(), errOutage.Error())

			<-time.After(5 * time.Minute)
			late, cancel := context.WithTimeout(ctx, time.Second)
			defer cancel()
			_, err := r.do(late, nil)
			require.ErrorIs(t, err, errOutage)
			require.Equal(t, couchflow.ClassTransient, couchflow.ClassOf(err))
			require.Len(t, r.sent, 6, "an expired token is not sent")
		})
	}
}

func TestRefusedSecretIsFatalBeforeTheTokenExpires(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig()
		r.expect(t, http.StatusOK, nil)
		r.provide = func(context.Context) error { return couchflow.Fatal(errors.New("revoked")) }
		<-time.After(56 * time.Minute)
		_, err := r.do(t.Context(), nil)
		require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))
	})
}

func TestConcurrentRefusalsShareOneRenewalAndItsFailure(t *testing.T) {
	for _, failure := range []error{nil, errOutage} {
		synctest.Test(t, func(t *testing.T) {
			r := newRig()
			r.expect(t, http.StatusOK, nil)
			r.provide = func(context.Context) error { <-time.After(time.Minute); return failure }
			r.refuses = func(req *http.Request) bool { <-time.After(time.Second); return refuseToken("t1")(req) }
			var requests sync.WaitGroup
			for range 20 {
				requests.Go(func() {
					status, err := r.do(t.Context(), nil)
					assert.ErrorIs(t, err, failure)
					assert.NotEqual(t, http.StatusUnauthorized, status)
				})
			}
			requests.Wait()
			require.EqualValues(t, 2, r.calls.Load())
		})
	}
}

func TestWaitingRequestTakesOverFromOneThatGaveUpOrPanicked(t *testing.T) {
	for _, panics := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			r := newRig()
			r.provide = func(ctx context.Context) error {
				if r.calls.Load() > 1 {
					return nil
				}
				<-ctx.Done()
				if panics {
					panic("in the provider")
				}
				return ctx.Err()
			}
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			go func() {
				defer func() { assert.Equal(t, panics, recover() != nil) }()
				_, err := r.do(ctx, nil)
				assert.ErrorIs(t, err, context.DeadlineExceeded)
			}()
			synctest.Wait()
			r.expect(t, http.StatusOK, nil)
			require.Equal(t, []string{"Bearer t2"}, r.sent)
		})
	}
}

func TestRefusedRequestIsRepeatedOnceWithItsBody(t *testing.T) {
	r := newRig()
	r.refuses = refuseAll
	r.expect(t, http.StatusUnauthorized, strings.NewReader("doc"))
	require.Equal(t, []string{"Bearer t1 doc", "Bearer t2 doc"}, r.sent)
}

func TestPasswordIsRepeatedOnlyIfItChanged(t *testing.T) {
	var rotations int
	for want, configs := range map[int][]httpauth.Config{
		1: {
			{Username: "u", Password: "p"},
			{Credentials: func(context.Context) (auth.Credentials, error) {
				return auth.Credentials{Username: "u", Password: "p"}, nil
			}},
		},
		2: {{Credentials: func(context.Context) (auth.Credentials, error) {
			rotations++
			return auth.Credentials{Username: "u", Password: fmt.Sprint(rotations)}, nil
		}}},
	} {
		for _, cfg := range configs {
			r := &rig{refuses: refuseAll}
			r.use(cfg)
			resp, err := r.client.Get("http://server.test/")
			require.NoError(t, err)
			body, err := io.ReadAll(resp.Body)
			require.NoError(t, errors.Join(err, resp.Body.Close()))
			require.Equal(t, "refused", string(body), "the caller can still read the server's reason")
			require.Len(t, r.sent, want)
		}
	}
}

func TestRefusedStreamIsTransientEachTimeATokenEnds(t *testing.T) {
	r := newRig()
	for _, token := range []string{"t1", "t2"} {
		r.refuses = refuseToken(token)
		_, err := r.do(t.Context(), stream())
		require.ErrorContains(t, err, "the credentials were renewed")
		require.Equal(t, couchflow.ClassTransient, couchflow.ClassOf(err))
		r.expect(t, http.StatusOK, stream())
	}
}

func TestStreamRefusedWithFreshCredentialsGetsThe401(t *testing.T) {
	r := newRig()
	r.refuses = func(req *http.Request) bool { return req.Body != nil }
	_, err := r.do(t.Context(), stream())
	require.ErrorContains(t, err, "the credentials were renewed")
	r.expect(t, http.StatusOK, nil) // A read that anyone may make proves nothing.
	r.expect(t, http.StatusUnauthorized, stream())

	r.use(httpauth.Config{Token: func(context.Context) (string, error) { return "fixed", nil }})
	r.expect(t, http.StatusUnauthorized, stream())
}

func TestUnusableCredentialsAreFatalAndNotSent(t *testing.T) {
	for want, credentials := range map[string]auth.Credentials{
		"neither a Token nor a Username": {Password: "hunter2"},
		"together with a Username":       {Token: "hunter2", Username: "u"},
		"control characters":             {Token: "hunter2\nhunter2"},
	} {
		r := newRig()
		r.use(httpauth.Config{Credentials: func(context.Context) (auth.Credentials, error) { return credentials, nil }})
		_, err := r.do(t.Context(), nil)
		require.ErrorContains(t, err, want)
		require.NotContains(t, err.Error(), "hunter2")
		require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))
		require.Empty(t, r.sent)
	}
}
