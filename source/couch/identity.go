package couch

import (
	"cmp"
	"context"
	"fmt"
	"net/url"
	"strings"
	"time"

	"github.com/couchflow/couchflow"
)

// Identify asks the server which instance of the database it has. A database that is
// deleted and created again is another instance. It also reads the filter function or view, if there is one.
func (s *Source) Identify(ctx context.Context) (couchflow.Identity, error) {
	state, err := s.db.state(ctx)
	if err != nil {
		return couchflow.Identity{}, err
	}
	if s.marks != nil {
		s.identified.Store(&identifiedState{state: state, at: time.Now()})
	}
	filterVersion, err := s.design.readVersion(ctx)
	if err != nil {
		return couchflow.Identity{}, err
	}
	return couchflow.Identity{
		FilterVersion:     filterVersion,
		Feed:              s.db.keyspace.String() + s.filter.identity,
		Instance:          state.instance,
		Server:            string(s.db.dialect().server),
		Database:          s.db.keyspace.Database,
		SkipsHistory:      s.cfg.skipsHistory(),
		TombstoneLifetime: cmp.Or(s.cfg.TombstoneLifetime, s.db.dialect().tombstoneLifetime),
	}, nil
}

// An identifiedState is the state that Identify has read for an origin of a [MultiSource]. The
// pipeline identifies an origin before each of its short feeds, which need not ask again.
type identifiedState struct {
	state databaseState
	at    time.Time
}

// stateForFeed returns the state of the database, for a feed that is about to be opened. It takes what Identify
// has just read, once, unless the position is further. That state could then pass for a restore.
func (s *Source) stateForFeed(ctx context.Context, req couchflow.OpenRequest) (databaseState, error) {
	known := s.identified.Swap(nil)
	if known == nil || time.Since(known.at) > minRestoreTime || updateCount(known.state.end) < updateCount(parsePosition(req.Position).since) {
		return s.db.state(ctx)
	}
	return known.state, nil
}

// DiffersOnlyInFilter implements [couchflow.FilterChanger]. [Config.IncludeDesignDocs] counts as a filter.
func (s *Source) DiffersOnlyInFilter(feed string) bool {
	keyspace, query, _ := strings.Cut(feed, "?")
	settings, err := url.ParseQuery(query)
	origin := cmp.Or(settings.Get(originSetting), keyspace)
	return err == nil && keyspace == s.db.keyspace.String() && origin == s.cfg.Origin
}

// Version implements [couchflow.Versioner]. It covers the settings that change a document's body.
func (s *Source) Version() string {
	version := fmt.Sprintf("conflicts=%t hides_passwords=%t", s.cfg.AllLeaves, s.cfg.hidesPasswords())
	if s.cfg.hidesPasswords() && s.cfg.IncludeHashSettings {
		version += " hash_settings"
	}
	return version
}
