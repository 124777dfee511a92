package couch

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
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
		{Config{URL: "http://host/db.s.c"}, "http://host", "/db.s.c/", ":"},
		{Config{URL: "http://host/db.c"}, "http://host", "/db._default.c/", ":"},
		{Config{URL: "http://host/db._default._default"}, "http://host", "/db/", ":"},
		{Config{URL: "http://host", Database: "db", Scope: "s", Collection: "c"}, "http://host", "/db.s.c/", ":"},
		{Config{URL: "http://u:old@host/db", Password: "new"}, "http://host", "/db/", "u:new"},
	} {
		s, err := New(tt.cfg)
		require.NoError(t, err)
		require.Equal(t, []string{tt.server, tt.path, tt.user}, []string{s.db.client.address, s.db.path(""), s.cfg.Username + ":" + s.cfg.Password})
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

func TestNewReportsEveryInvalidField(t *testing.T) {
	_, err := New(Config{URL: "http://host", PageSize: -1, Heartbeat: 10, Password: "p"})
	for _, want := range []string{"no database", "PageSize", "Heartbeat", "no username"} {
		require.ErrorContains(t, err, want)
	}
}

func TestOptionsThatCannotWorkAreNamed(t *testing.T) {
	token := func(context.Context) (string, error) { return "", nil }
	for want, cfg := range map[string]Config{
		"CouchDB has no websocket feed; it has continuous, eventsource, longpoll, normal":       {Server: CouchDB, Feed: FeedWebSocket},
		"Sync Gateway has no eventsource feed; it has continuous, longpoll, normal, webso":      {Server: SyncGateway, Feed: "sse"},
		"Edge Server has no websocket feed":                                                     {Server: EdgeServer, Feed: FeedWebSocket},
		"Channels: CouchDB does not support this option; it supports DocIDs, AllLeaves, Filter": {Server: CouchDB, Channels: []string{"a"}},
		"ActiveOnly: CouchDB does not support":                                                  {Server: CouchDB, ActiveOnly: true},
		"Collection: CouchDB does not support":                                                  {Server: CouchDB, Collection: "c"},
		"Selector: App Services does not support this option; it supports DocIDs, ActiveOnly":   {Server: AppServices, Selector: []byte(`{}`)},
		"Session: Edge Server does not support":                                                 {Server: EdgeServer, SessionCookie: "x"},
		"Revocations: the websocket feed does not report them":                                  {Feed: FeedWebSocket, Revocations: true},
		`Server: there is no server "mongo"; use couchdb`:                                       {Server: "mongo"},
		`Feed: there is no feed mode "push"; use longpoll`:                                      {Feed: "push"},
		"Scope: needs Collection":                                                               {Scope: "s"},
		"must be database.collection":                                                           {Database: "a.b.c.d"},
		`FilterParams must have "view"`:                                                         {Filter: "_view"},
		"DocIDs: cannot be combined with Filter":                                                {DocIDs: []string{"a"}, Filter: "a/b"},
		"DocIDs: is an empty list":                                                              {DocIDs: []string{}},
		"cannot have a comma":                                                                   {Channels: []string{"a,b"}},
		"Selector: is not a JSON object":                                                        {Selector: []byte(`[]`)},
		"must have the form design/name":                                                        {Filter: "_design/app/f"},
		`cannot set "since"`:                                                                    {Filter: "a/b", FilterParams: map[string]string{"since": "0"}},
		"Session: logging in for a session needs a username":                                    {Session: true},
		"Token: cannot be combined":                                                             {Token: token, Username: "u"},
	} {
		cfg.URL = "http://host/db"
		_, err := New(cfg)
		require.ErrorContains(t, err, want)
		require.ErrorAs(t, err, new(*couchflow.FieldError))
	}
}

func TestIdentityOfAFilterIgnoresSpellingAndHidesValues(t *testing.T) {
	identity := func(cfg Config) string {
		cfg.URL = "http://host/db"
		s, err := New(cfg)
		require.NoError(t, err)
		require.NotContains(t, s.filter.identity, "private")
		return s.filter.identity
	}
	require.Equal(t, identity(Config{Channels: []string{"a", "private"}}), identity(Config{Channels: []string{"private", "a", "a"}}))
	require.Equal(t, identity(Config{Selector: []byte(`{"a":1,"b":"private"}`)}), identity(Config{Selector: []byte(`{ "b": "private", "a": 1 }`)}))

	seen := map[string]bool{}
	for _, cfg := range []Config{
		{}, {Origin: "other"}, {Channels: []string{"a"}}, {Channels: []string{"b"}}, {DocIDs: []string{"a"}}, {Selector: []byte(`{"a":1}`)}, {Selector: []byte(`{"a":2}`)},
		{Filter: "a/b"}, {Filter: "a/b", FilterParams: map[string]string{"k": "private"}},
	} {
		require.False(t, seen[identity(cfg)], cfg)
		seen[identity(cfg)] = true
	}
}

func TestWhereTheFeedGoesOnAfterAFirstLoad(t *testing.T) {
	for since, want := range map[string]string{"120": "100", "100": "100", "40": "40", "0": "0", "90:15": "90:15", "110:15": "100", "95::120": "95", "105::120": "100"} {
		stored := position{since: since, load: activeOnlyLoad, until: "100"}.String()
		require.Equal(t, position{since: want}, parsePosition(stored).afterLoad(), stored)
	}
}
