package couch

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestURLs(t *testing.T) {
	for _, tt := range []struct {
		cfg                Config
		server, path, user string
	}{
		{Config{URL: "http://host:5984/orders"}, "http://host:5984", "/orders/", ":"},
		{Config{URL: " https://u:p%40ss@host/couch/orders/ "}, "https://host/couch", "/orders/", "u:p@ss"},
		{Config{URL: "http://host/a%2Fb%2Bc"}, "http://host", "/a%2Fb%2Bc/", ":"},
		{Config{URL: "http://host/couch/", Database: "a/b+c"}, "http://host/couch", "/a%2Fb%2Bc/", ":"},
		{Config{URL: "http://host/orders", Database: "orders"}, "http://host", "/orders/", ":"},
		{Config{URL: "http://u:old@host/db", Password: "new"}, "http://host", "/db/", "u:new"},
	} {
		s, err := New(tt.cfg)
		require.NoError(t, err)
		require.Equal(t, []string{tt.server, tt.path, tt.user}, []string{s.client.address, s.path(""), s.cfg.Username + ":" + s.cfg.Password})
	}
}

func TestBadURLsAreNamedWithoutTheirPassword(t *testing.T) {
	for url, want := range map[string]string{
		"":                                  "is empty",
		"localhost:5984/db":                 "must start with http",
		"couch://u:hunter2@host/db":         "must start with http",
		"http://u:hunter2@host":             "no database",
		"http://u:hunter2@host/db/_changes": "not _changes",
		"http://u:hunter2%@host/db":         "percent-encoded",
		"http://u:hunter2/x@host/db":        "percent-encoded",
		"http://u:12/hunter2@host/db":       "write / as %2F",
		"http://u:12#hunter2@host/db":       "write # as %23",
		"http://u:12?hunter2@host/db":       "write ? as %3F",
	} {
		_, err := New(Config{URL: url})
		require.ErrorContains(t, err, want)
		require.NotContains(t, err.Error(), "hunter2")
	}
}

func TestNewReportsEveryMistake(t *testing.T) {
	_, err := New(Config{URL: "http://host", PageSize: -1, Heartbeat: 10, Password: "p"})
	for _, want := range []string{"no database", "PageSize", "Heartbeat", "no username"} {
		require.ErrorContains(t, err, want)
	}
}
