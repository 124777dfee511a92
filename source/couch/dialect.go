package couch

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/protocol/httpauth"
	"github.com/couchflow/couchflow/internal/protocol/httpx"
)

// A dialect is all that differs between servers. No other code asks which
// server it is talking to.
type dialect struct {
	server Server
	name   string
	// modes maps the modes that it has to their feed parameter.
	modes map[FeedMode]string
	// options are those of optionsInUse that it has.
	options []string

	// hasCache is set if the feed comes from a cache, which gets a write a little after the
	// server has acknowledged it.
	hasCache bool
	// overshoots is set if the last_seq of a full, filtered page can lie past unsent matches.
	overshoots bool
	// tunable is set if it has seq_interval and buffer_response.
	tunable bool
	// filtersIDs is set if its _doc_ids filter can be trusted. Sync Gateway's
	// reads the documents one by one, and so can move past a write to the first.
	filtersIDs bool
	// waitIncludesQuery is set if the timeout of a waiting request also ends its query.
	waitIncludesQuery bool
	// hasStableSequences is set if a change has the same sequence whenever it is read.
	hasStableSequences bool
	// listsLeaves is set if the feed is asked for each document's leaves, unless a filter searches.
	listsLeaves bool
	// keepsLocalDocs is set if it has _local documents.
	keepsLocalDocs bool
	// unauthorized explains a 401 that may have another cause than the password.
	unauthorized string

	cookie    string
	loginPath func(database string) string
	infoPath  func(couchflow.Keyspace) string
	stateOf   func(databaseInfo, couchflow.Keyspace) (databaseState, error)
	// updates returns how many updates a database must have had to give a sequence.
	updates func(seq string) uint64
	// hasPassed reports whether a feed at since is known to have given every row up to end.
	hasPassed func(since, end string) bool
	newKeeper func(*Source) historyKeeper

	// fetch asks for the bodies of changes at their revisions, and passes on
	// those that it gets, in order, for as long as found returns true.
	fetch func(s *Source, ctx context.Context, wanted []couchflow.Change, found func(doc string) bool) error
	// current returns the present state of a document; see [Source.current].
	current func(s *Source, ctx context.Context, seen couchflow.Change) (*couchflow.Change, error)

	files fileQuirks
}

func dialectOf(server Server) (*dialect, error) {
	modes := map[FeedMode]string{FeedLongpoll: "longpoll", FeedNormal: "normal", FeedContinuous: "continuous"}
	databasePath := func(k couchflow.Keyspace) string { return "/" + httpx.Escape(k.Database) + "/" }
	numberedKeeper := func(s *Source) historyKeeper { return numberedHistory{s} }
	switch server {
	case CouchDB:
		modes[FeedEventSource] = "eventsource"
		return &dialect{
			server: server, name: "CouchDB", modes: modes,
			options: []string{"AllLeaves", "Filter", "IncludeDesignDocs", "Selector", "Session"},
			tunable: true, overshoots: true, filtersIDs: true, keepsLocalDocs: true, listsLeaves: true,
			cookie: "AuthSession", loginPath: func(string) string { return "/_session" },
			infoPath: databasePath, stateOf: couchDBState, updates: leadingNumber,
			hasPassed: func(string, string) bool { return false }, newKeeper: func(s *Source) historyKeeper { return shardHistory{s} },
			fetch: (*Source).fetchAsJSON, current: (*Source).currentFromQuorum, files: couchDBQuirks(),
		}, nil
	case SyncGateway, AppServices:
		modes[FeedWebSocket] = "websocket"
		return &dialect{
			server: server, name: map[Server]string{SyncGateway: "Sync Gateway", AppServices: "App Services"}[server], modes: modes,
			options:  []string{"ActiveOnly", "AllLeaves", "Channels", "Collection", "Revocations", "Session"},
			hasCache: true, keepsLocalDocs: true, unauthorized: "this server also says so of a database that does not exist",
			cookie: "SyncGatewaySession", loginPath: func(database string) string { return "/" + httpx.Escape(database) + "/_session" },
			infoPath: databasePath, stateOf: gatewayState, updates: largestNumber,
			hasPassed: hasPassedNumber, newKeeper: numberedKeeper, waitIncludesQuery: true, hasStableSequences: true,
			fetch: (*Source).fetchAsMultipart, current: (*Source).currentFromGateway, files: gatewayQuirks(),
		}, nil
	case EdgeServer:
		modes[FeedEventSource] = "sse"
		return &dialect{
			server: server, name: "Edge Server", modes: modes,
			options:  []string{"ActiveOnly", "Collection"},
			infoPath: func(k couchflow.Keyspace) string { return "/" + httpx.Escape(k.String()) },
			stateOf:  edgeState, updates: largestNumber, hasPassed: hasPassedNumber, newKeeper: numberedKeeper,
			fetch: (*Source).fetchSingly, current: (*Source).currentFromGet, files: edgeQuirks(),
		}, nil
	}
	return nil, driverutil.FieldErrorf("Server", "there is no server %q; use %s, %s, %s or %s", server, CouchDB, SyncGateway, AppServices, EdgeServer)
}

// optionsInUse tells, for each option that some server lacks, whether c sets it.
func optionsInUse(c Config) map[string]bool {
	return map[string]bool{
		"ActiveOnly": c.ActiveOnly, "AllLeaves": c.AllLeaves, "Channels": len(c.Channels) > 0, "Collection": c.keyspace().Collection != "",
		"Filter": c.Filter != "", "IncludeDesignDocs": c.IncludeDesignDocs, "Revocations": c.Revocations, "Selector": len(c.Selector) > 0,
		"Session": c.Session || c.SessionCookie != "",
	}
}

// check returns a [*couchflow.FieldError] for each option of c that the server lacks, since
// servers tend to ignore such options silently. When the server is detected while a job
// runs, ctx gives the fields their config keys.
func (d *dialect) check(ctx context.Context, c Config) error {
	var unsupported []error
	if d.modes[c.Feed] == "" {
		var modes []string
		for _, mode := range slices.Sorted(maps.Keys(d.modes)) {
			modes = append(modes, string(mode))
		}
		err := driverutil.FieldErrorf(errs.SettingName(ctx, "Feed"), "%s has no %s feed; it has %s", d.name, c.Feed, strings.Join(modes, ", "))
		unsupported = append(unsupported, err)
	}

	format := "%s does not support this option; it supports %s" + strings.Repeat(", %s", len(d.options))
	args := []any{d.name, errs.Field(errs.SettingName(ctx, "DocIDs"))}
	for _, option := range d.options {
		args = append(args, errs.Field(errs.SettingName(ctx, option)))
	}
	inUse := optionsInUse(c)
	for _, option := range slices.Sorted(maps.Keys(inUse)) {
		if inUse[option] && !slices.Contains(d.options, option) {
			unsupported = append(unsupported, driverutil.FieldErrorf(errs.SettingName(ctx, option), format, args...))
		}
	}
	return errors.Join(unsupported...)
}

// detect asks the root page what the server is. One that wants a login first
// still names itself in a header.
func detect(ctx context.Context, c *client) (Server, error) {
	var root struct {
		CouchDB string
		Vendor  struct{ Name string }
	}
	err := c.call(ctx, get("/"), &root)
	name := root.Vendor.Name
	if refused, ok := errors.AsType[*statusError](err); ok && couchflow.ClassOf(err) == couchflow.ClassFatal {
		name = refused.server
	}
	if hasStatus(err, http.StatusUnauthorized) && c.sendsPassword { // A second try would count towards a lockout.
		return "", err
	}
	switch name = strings.ReplaceAll(name, " ", ""); {
	case strings.Contains(name, "SyncGateway") && strings.Contains(c.address, ".apps.cloud.couchbase.com"):
		return AppServices, nil
	case strings.Contains(name, "SyncGateway"):
		return SyncGateway, nil
	case strings.Contains(name, "EdgeServer"):
		return EdgeServer, nil
	case strings.HasPrefix(name, "CouchDB") || root.CouchDB != "":
		return CouchDB, nil
	case err == nil:
		err = c.wrap(get("/"), notFromServer(errors.New("the reply is not that of a known server")))
	}
	_, isAboutLogin := errors.AsType[*httpauth.Error](err)
	if couchflow.ClassOf(err) == couchflow.ClassFatal && !isAboutLogin && !hasStatus(err, http.StatusUnauthorized) {
		err = fmt.Errorf("%w; if the URL is right and only its root page is hidden, set %s", err, errs.SettingName(ctx, "Server"))
	}
	return "", err
}
