// Package testapi calls the control API, and validates each request and reply against its OpenAPI file.
package testapi

import (
	"bytes"
	"io"
	"net/http"
	"strings"
	"sync"
	"testing"

	"github.com/getkin/kin-openapi/openapi3"
	"github.com/getkin/kin-openapi/openapi3filter"
	"github.com/getkin/kin-openapi/routers"
	"github.com/getkin/kin-openapi/routers/legacy"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

// A Client is safe for concurrent use, as long as its fields are not changed.
type Client struct {
	// Base is the API's address, with its prefix.
	Base, Token string
	Spec        *openapi3.T

	t      testing.TB
	router routers.Router
	called sync.Map // of the operations that have succeeded
}

// New fetches the OpenAPI file from the API itself, once that is ready.
func New(t testing.TB, base, token string) *Client {
	t.Helper()
	c := &Client{Base: base, Token: token, t: t}
	c.AwaitReady()
	_, _, text := c.send(http.MethodGet, "/api/openapi.yaml", "")
	var err error
	c.Spec, err = openapi3.NewLoader().LoadFromData(text)
	require.NoError(t, err)
	c.router, err = legacy.NewRouter(c.Spec)
	require.NoError(t, err)
	return c
}

// AwaitReady waits until the manager runs.
func (c *Client) AwaitReady() {
	testenv.Eventually(c.t, "the API is ready", func() bool {
		status, _, _ := c.send(http.MethodGet, "/_status", "")
		return status == http.StatusOK
	})
}

func (c *Client) send(method, path, body string) (status int, header http.Header, reply []byte) {
	req := c.newRequest(method, c.Base+path, body)
	resp, err := http.DefaultClient.Do(req)
	require.NoError(c.t, err)
	defer func() { _ = resp.Body.Close() }()
	reply, err = io.ReadAll(resp.Body)
	require.NoError(c.t, err)
	return resp.StatusCode, resp.Header, reply
}

func (c *Client) newRequest(method, address, body string) *http.Request {
	req, err := http.NewRequestWithContext(c.t.Context(), method, address, strings.NewReader(body))
	require.NoError(c.t, err)
	req.Close = true
	req.Header.Set("Content-Type", "application/json")
	req.Header.Set("Authorization", "Bearer "+c.Token)
	return req
}

// Call makes a request, given as "METHOD /path", and requires the given status. The reply
// must match the OpenAPI file, and so must a request that succeeds.
func (c *Client) Call(status int, request string, body ...string) gjson.Result {
	c.t.Helper()
	method, path, _ := strings.Cut(request, " ")
	got, header, reply := c.send(method, path, strings.Join(body, ""))
	require.Equal(c.t, status, got, "%s: %s", request, reply)

	req := c.newRequest(method, strings.ReplaceAll(path, "%2F", "_"), strings.Join(body, ""))
	route, params, err := c.router.FindRoute(req)
	require.NoError(c.t, err, request)
	isListed := route.Operation.Responses.Status(status) != nil
	require.True(c.t, isListed || status == http.StatusUnauthorized, "%s: the OpenAPI file does not list %d", request, status)
	input := &openapi3filter.RequestValidationInput{
		Request: req, Route: route, PathParams: params,
		Options: &openapi3filter.Options{AuthenticationFunc: openapi3filter.NoopAuthenticationFunc},
	}
	if status < 300 {
		require.NoError(c.t, openapi3filter.ValidateRequest(c.t.Context(), input), request)
		c.called.Store(method+" "+route.Path, true)
	}
	require.NoError(c.t, openapi3filter.ValidateResponse(c.t.Context(), &openapi3filter.ResponseValidationInput{
		RequestValidationInput: input, Status: got, Header: header, Body: io.NopCloser(bytes.NewReader(reply)),
	}), request)
	return gjson.Result{Type: gjson.JSON, Raw: strings.TrimSpace(string(reply))}
}

// OK is Call for the status 200.
func (c *Client) OK(request string, body ...string) gjson.Result {
	c.t.Helper()
	return c.Call(http.StatusOK, request, body...)
}

// Await waits until a member of a job's state has a value, and returns that state.
func (c *Client) Await(job, member, want string) (state gjson.Result) {
	c.t.Helper()
	defer func() {
		if c.t.Failed() {
			c.t.Log("its state:", state.Raw)
		}
	}()
	testenv.Eventually(c.t, "the job's "+member+" is "+want, func() bool {
		state = c.OK("GET /api/jobs/" + job + "/state")
		return state.Get(member).String() == want
	})
	return state
}

// Operations returns the operations in the OpenAPI file, as "METHOD /path", and the
// subset that this client has not called successfully yet.
func (c *Client) Operations() (all, uncalled []string) {
	for path, item := range c.Spec.Paths.Map() {
		for method := range item.Operations() {
			all = append(all, method+" "+path)
			if _, called := c.called.Load(method + " " + path); !called {
				uncalled = append(uncalled, method+" "+path)
			}
		}
	}
	return all, uncalled
}
