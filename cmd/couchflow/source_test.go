package main

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestParseSource(t *testing.T) {
	const orders = "http://localhost:5984/orders"
	for text, want := range map[string]sourceAddress{
		"localhost:5984/orders/":                                   {url: orders},
		"me:p%40s%3A$s@localhost:5984/orders":                      {url: orders, username: "me", password: "p@s:$s"},
		"http://me:p@s@localhost:5984/orders/_changes":             {url: orders, username: "me", password: "p@s"},
		"http://localhost:5984/orders?user=me&password=a%26b":      {url: orders, username: "me", password: "a&b"},
		"http://localhost:5984/_utils/#database/orders/_all_docs":  {url: orders},
		"https://host/couch/_utils/index.html#/database/a%2Fb/doc": {url: "https://host/couch/a%2Fb"},
		"https://gateway:4984/shop.sales.orders":                   {url: "https://gateway:4984/shop.sales.orders"},
	} {
		got, err := parseSource(text, originFlags{})
		require.NoError(t, err, text)
		require.Equal(t, want, got, text)
	}
}

func TestParseSourceTakesAServerForManyDatabases(t *testing.T) {
	for text, want := range map[string]string{
		"localhost:5984/_all_dbs":              "http://localhost:5984",
		"https://host/couch":                   "https://host/couch/",
		"https://host/couch/_utils/#/_all_dbs": "https://host/couch/",
	} {
		got, err := parseSource(text, originFlags{databases: []string{"userdb-*"}})
		require.NoError(t, err, text)
		require.Equal(t, want, got.url, text)
	}
}

func TestParseSourceQuotesNoPassword(t *testing.T) {
	for text, want := range map[string]string{
		"me:hunter2@db.example.com/orders":        "must start with http:// or https://",
		"http://me:hunter2@host/_utils/#/_config": "names no database",
		"http://me:12/hunter2@host/orders":        "write / as %2F",
		"http://me:12?hunter2@host/orders":        "write ? as %3F",
		"http://me:12#hunter2@host/orders":        "write # as %23",
		"http://host/orders?token=hunter2":        "cannot have a query",
		"postgres://me:hunter2@host/orders":       "must start with http://",
	} {
		_, err := parseSource(text, originFlags{})
		require.ErrorContains(t, err, want, text)
		require.NotContains(t, err.Error(), "hunter2", text)
	}
}
