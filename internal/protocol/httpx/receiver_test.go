package httpx_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/protocol/httpx"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testmetrics"
)

// advance lets the fake clock run.
func advance(d time.Duration) { <-time.After(d) }

func reply(status int, header ...string) httpx.Reply {
	r := httpx.Reply{Status: status, Header: http.Header{}}
	for i := 0; i < len(header); i += 2 {
		r.Header.Set(header[i], header[i+1])
	}
	return r
}

// A service stands behind a proxy that answers 404 until downUntil. Its own 404 looks
// the same by default, and it answers OPTIONS with one too. It runs on a fake clock.
type service struct {
	t        *testing.T
	receiver httpx.Receiver
	docs     map[string]bool
	requests int
	ctx      context.Context
	logs     testenv.Buffer
	scrape   func() string

	downUntil              time.Time
	notFound, options      httpx.Reply
	proxyPage, proxyOption httpx.Reply
	hasHead                bool
}

func withService(t *testing.T, name string, test func(*testing.T, *service)) {
	t.Run(name, func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			page := reply(404, "Content-Type", "text/plain")
			s := &service{t: t, docs: map[string]bool{}, notFound: page, options: page, proxyPage: page, proxyOption: page}
			env := couchflow.Env{Logger: slog.New(slog.NewTextHandler(&s.logs, nil))}
			env.MeterProvider, s.scrape = testmetrics.Prometheus(t)
			s.ctx = couchflow.ContextWithEnv(t.Context(), env)
			test(t, s)
		})
	})
}

func (s *service) goDown(d time.Duration) { s.downUntil = time.Now().Add(d) }

func (s *service) answer(method, name string) (httpx.Reply, error) {
	s.requests++
	isDown := time.Now().Before(s.downUntil)
	switch {
	case isDown && method == http.MethodOptions:
		return s.proxyOption, nil
	case isDown:
		return s.proxyPage, nil
	case method == http.MethodOptions:
		return s.options, nil
	case method != http.MethodPut && !s.docs[name]:
		return s.notFound, nil
	}
	s.docs[name] = method != http.MethodDelete
	return reply(200), nil
}

func (s *service) put(name string) error {
	_, err := s.receiver.Write(context.Background(), name, func() (httpx.Reply, error) { return s.answer(http.MethodPut, name) })
	return err
}

func (s *service) tryDelete(name string) error {
	d := httpx.Deletion{
		Name:    name,
		Delete:  func() (httpx.Reply, error) { return s.answer(http.MethodDelete, name) },
		Options: func() (httpx.Reply, error) { return s.answer(http.MethodOptions, name) },
	}
	if s.hasHead {
		d.Head = func(other string) (httpx.Reply, error) { return s.answer(http.MethodHead, other) }
	}
	_, err := s.receiver.Delete(s.ctx, d)
	return err
}

// delete retries as a pipeline would, and returns how long that took.
func (s *service) delete(name string) time.Duration {
	began := time.Now()
	for err := s.tryDelete(name); err != nil; err = s.tryDelete(name) {
		require.ErrorIs(s.t, err, httpx.ErrUnconfirmed)
		delay, isPostponed := errs.PostponedFor(err)
		require.True(s.t, isPostponed)
		require.Less(s.t, time.Since(began), 24*time.Hour, "the delete never ends")
		advance(delay)
	}
	return time.Since(began)
}

// load deletes documents that the service never had, in runs with a write after each.
func (s *service) load(runs, length int) (took time.Duration) {
	for run := range runs {
		for i := range length {
			took += s.delete(fmt.Sprint("gone", run, " ", i))
		}
		require.NoError(s.t, s.put(fmt.Sprint("live", run)))
	}
	return took
}

func TestDeleteOutlivesAnOutage(t *testing.T) {
	for name, tt := range map[string]struct {
		outage time.Duration
		before func(*service) error
	}{
		"at the very start":             {55 * time.Second, func(*service) error { return nil }},
		"of a document that was stored": {9 * time.Minute, func(s *service) error { return s.put("a") }},
		"after a quiet time": {9 * time.Minute, func(s *service) error {
			defer advance(time.Hour)
			return s.put("other")
		}},
		"of a service that answers OPTIONS": {9 * time.Minute, func(s *service) error {
			s.options = reply(405, "Allow", "PUT, DELETE")
			return s.tryDelete("unknown")
		}},
		"of a service that answers HEAD": {9 * time.Minute, func(s *service) error {
			s.hasHead = true
			return errors.Join(s.put("other"), s.tryDelete("unknown"))
		}},
		"whose 404 is like one that was just believed": {9 * time.Minute, func(s *service) error {
			s.load(1, 1)
			return s.put("other")
		}},
		"long after other 404s were believed": {9 * time.Minute, func(s *service) error {
			defer advance(time.Hour)
			s.load(1, 1)
			s.delete("unknown")
			return nil
		}},
		"long after a hold was given up": {5 * time.Minute, func(s *service) error {
			defer advance(time.Hour)
			err := s.put("a")
			s.goDown(time.Hour)
			require.ErrorIs(s.t, s.tryDelete("a"), httpx.ErrUnconfirmed)
			return err
		}},
		"behind a proxy that answers CORS requests": {55 * time.Second, func(s *service) error {
			s.proxyOption = reply(204, "Access-Control-Allow-Origin", "*")
			return nil
		}},
		"behind a proxy that refuses OPTIONS": {55 * time.Second, func(s *service) error {
			s.proxyOption = reply(405, "Content-Type", "text/html; charset=utf-8")
			return nil
		}},
	} {
		withService(t, name, func(t *testing.T, s *service) {
			s.docs["a"] = true
			require.NoError(t, tt.before(s))
			s.goDown(tt.outage)
			s.delete("a")
			require.False(t, s.docs["a"])
		})
	}
}

func TestWrites(t *testing.T) {
	withService(t, "a 404 is left to the caller until the service has worked", func(t *testing.T, s *service) {
		s.goDown(time.Hour)
		require.NoError(t, s.put("a"))
	})
	withService(t, "their 404s hold deletes without a limit", func(t *testing.T, s *service) {
		s.docs["a"] = true
		s.load(1, 1)
		s.goDown(time.Hour)
		for range 60 {
			require.ErrorIs(t, s.put("b"), httpx.ErrOutage)
			require.ErrorIs(t, s.tryDelete("a"), httpx.ErrUnconfirmed)
			advance(time.Minute)
		}
		require.Zero(t, s.delete("a"))
		require.False(t, s.docs["a"])
	})
	withService(t, "a success between two attempts confirms a 404", func(t *testing.T, s *service) {
		withoutRoute := s.options
		s.options = reply(405, "Allow", "PUT, DELETE")
		require.NoError(t, s.tryDelete("unknown"))
		s.options = withoutRoute
		require.ErrorIs(t, s.tryDelete("user:1"), httpx.ErrUnconfirmed)
		require.NoError(t, s.put("b"))
		require.NoError(t, s.tryDelete("user:1"))
		require.Empty(t, s.logs.String())
	})
	withService(t, "a success that began before the 404 confirms nothing", func(t *testing.T, s *service) {
		_, err := s.receiver.Write(context.Background(), "b", func() (httpx.Reply, error) {
			s.goDown(time.Hour)
			require.ErrorIs(t, s.tryDelete("a"), httpx.ErrUnconfirmed)
			return reply(200), nil
		})
		require.NoError(t, err)
		require.ErrorIs(t, s.tryDelete("a"), httpx.ErrUnconfirmed)
	})
	withService(t, "a success that overlaps a later attempt still confirms", func(t *testing.T, s *service) {
		require.ErrorIs(t, s.tryDelete("a"), httpx.ErrUnconfirmed)
		_, err := s.receiver.Write(context.Background(), "b", func() (httpx.Reply, error) {
			require.ErrorIs(t, s.tryDelete("a"), httpx.ErrUnconfirmed)
			return reply(200), nil
		})
		require.NoError(t, err)
		require.NoError(t, s.tryDelete("a"))
	})
	withService(t, "one that replaces a waiting delete does not confirm the next", func(t *testing.T, s *service) {
		require.ErrorIs(t, s.tryDelete("a"), httpx.ErrUnconfirmed)
		require.NoError(t, s.put("a"))
		s.goDown(time.Hour)
		require.ErrorIs(t, s.tryDelete("a"), httpx.ErrUnconfirmed)
	})
}

func TestUnknownDocumentsDoNotBlock(t *testing.T) {
	for name, options := range map[string]httpx.Reply{
		"OPTIONS is answered":      reply(200, "Allow", "PUT", "Content-Type", "text/html"),
		"OPTIONS is not allowed":   reply(405),
		"OPTIONS is not signed":    reply(401),
		"OPTIONS gets another 404": reply(404, "Content-Type", "application/json"),
	} {
		withService(t, name, func(t *testing.T, s *service) {
			s.options = options
			require.Zero(t, s.load(1, 1000))
			require.Equal(t, 3001, s.requests)
		})
	}
	withService(t, "a stored object answers HEAD", func(t *testing.T, s *service) {
		s.hasHead = true
		require.NoError(t, s.put("first"))
		require.Zero(t, s.load(10, 100))
	})
	withService(t, "without any sign, a run of deletes waits once and each is reported", func(t *testing.T, s *service) {
		require.InDelta(t, 61, s.load(1, 500).Seconds(), 1)
		require.InDelta(t, 10, s.load(1, 500).Minutes(), 0.25, "the service has now been seen to work")
		require.Equal(t, 1000, strings.Count(s.logs.String(), "level=WARN"))
		require.Regexp(t, `http_unconfirmed_deletes_total\S* 1000\n`, s.scrape())
	})
}
