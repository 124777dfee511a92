package httpx_test

import (
	"errors"
	"fmt"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/httpx"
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

	downUntil              time.Time
	notFound, options      httpx.Reply
	proxyPage, proxyOption httpx.Reply
	hasHead                bool
}

func withService(t *testing.T, name string, test func(*testing.T, *service)) {
	t.Run(name, func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			page := reply(404, "Content-Type", "text/plain")
			test(t, &service{t: t, docs: map[string]bool{}, notFound: page, options: page, proxyPage: page, proxyOption: page})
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
	_, err := s.receiver.Write(name, func() (httpx.Reply, error) { return s.answer(http.MethodPut, name) })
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
	_, err := s.receiver.Delete(s.t.Context(), d)
	return err
}

// delete retries as a pipeline would, and returns how long that took.
func (s *service) delete(name string) time.Duration {
	began := time.Now()
	for err := s.tryDelete(name); err != nil; err = s.tryDelete(name) {
		require.True(s.t, errors.Is(err, httpx.ErrOutage) || errors.Is(err, httpx.ErrUnconfirmed), err)
		require.Less(s.t, time.Since(began), 24*time.Hour, "the delete never ends")
		advance(30 * time.Second)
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
		"of a service that answers OPTIONS": {5 * time.Hour, func(s *service) error {
			s.options = reply(405, "Allow", "PUT, DELETE")
			return s.tryDelete("unknown")
		}},
		"of a service that answers HEAD": {9 * time.Minute, func(s *service) error {
			s.hasHead = true
			return errors.Join(s.put("other"), s.tryDelete("unknown"))
		}},
		"with a page that the service does not use": {9 * time.Minute, func(s *service) error {
			s.proxyPage = reply(404, "Content-Type", "text/html")
			s.proxyOption = s.proxyPage
			s.load(1, 1)
			return nil
		}},
		"long after other 404s were believed": {55 * time.Second, func(s *service) error {
			defer advance(time.Hour)
			s.load(1, 1)
			return s.tryDelete("unknown")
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
			require.ErrorIs(t, s.tryDelete("a"), httpx.ErrOutage)
			advance(time.Minute)
		}
		require.Zero(t, s.delete("a"))
		require.False(t, s.docs["a"])
	})
	withService(t, "a success ends a hold at once", func(t *testing.T, s *service) {
		took := make(chan time.Duration)
		go func() { took <- s.delete("unknown") }()
		synctest.Wait()
		_, err := s.receiver.Write("b", func() (httpx.Reply, error) { return reply(200), nil })
		require.NoError(t, err)
		require.Zero(t, <-took)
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
	withService(t, "without any evidence, a load waits once", func(t *testing.T, s *service) {
		require.InDelta(t, 62, s.load(10, 500).Seconds(), 3)
	})
	withService(t, "the long hold ends too, and is served once", func(t *testing.T, s *service) {
		require.NoError(t, s.put("first"))
		advance(time.Hour)
		require.InDelta(t, 10.5, s.load(10, 500).Minutes(), 0.5)
	})
}
