package dashboard_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/couchflow/couchflow/test/testbrowser"
)

func TestLoginFormShowsOAuthKeysAndNoTokenFile(t *testing.T) {
	s := newSite(t)
	s.OK("PUT /api/outputs_http/hook", `{"mode":"http","http":{"target_url":"https://hook.test",
		"target_auth":{"token_url":"https://login.test/token","client_id":"couchflow","client_secret":"hunter2"}}}`)
	b := s.signIn(t)
	b.Click("Outputs")
	b.Click("hook")
	b.See("Client secret")
	assert.Equal(t, "https://login.test/token", b.Value("http.target_auth.token_url"))
	assert.Empty(t, b.Value("http.target_auth.client_secret"))

	b.Click("More about login")
	b.See("IAM API key")
	assert.False(t, testbrowser.Eval[bool](b, `document.querySelector("[name$=token_file]") !== null`))
	b.Fill("http.target_auth.scopes", "orders")
	b.Click("Save")
	b.See("Saved.")
	assert.Equal(t, `["orders"]`, s.OK("GET /api/outputs_http").Get("src.0.http.target_auth.scopes").Raw)
}
