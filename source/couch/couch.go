// Package couch reads the _changes feed of CouchDB, Couchbase Sync Gateway,
// Capella App Services and Couchbase Edge Server.
//
// It catches up in pages whose size follows the size of the documents, and then
// waits for changes in the way that [Config.Feed] names. Bodies are passed on
// byte for byte, without being decoded, except that the accounts in _users lose
// their password hashes.
//
// [New] reads one database or collection, and [NewMulti] reads many, such as a database for each user.
//
// The feed gives the latest state of each document, not every revision, and a
// purge never appears in it. [couchflow.Pipeline.Verify] finds what the feed cannot show.
package couch

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/errs"
)

// A Source reads one keyspace. It is safe for concurrent use, and several
// pipelines may share it.
type Source struct {
	cfg    *Config
	filter *filter

	db        *database       // detects the server, and makes the requests that need no filter
	search    *searcher       // reads pages that the server may be slow to find
	channels  *channelChecker // asks about Sync Gateway's channels
	design    *designReader   // notices edits of a filter function or view
	decoder   *changeDecoder  // turns rows and bodies into changes
	documents *documentReader // reads the documents that the feed gave no body for

	// The rest is set only if the source is an origin of a [MultiSource].
	marks      *markKeeper
	identified atomic.Pointer[identifiedState]
}

var _ interface {
	couchflow.Source
	couchflow.Identifier
	couchflow.Rereader
	couchflow.BulkRereader
	couchflow.Lister
	couchflow.FilterChanger
	couchflow.Versioner
	couchflow.Checker
	couchflow.SingleOrigin
	couchflow.CheckpointDependent
} = (*Source)(nil)

// New returns a source for the keyspace that cfg names. It does no I/O, and reports all
// the invalid fields of cfg together. An option that the server lacks is reported here
// if cfg names the server, and otherwise on connecting.
func New(cfg Config) (*Source, error) {
	var v driverutil.Validator
	address, err := cfg.splitURL()
	v.Join(err)
	cfg.resolve(&v)
	filter := newFilter(&cfg, &v)
	db := newDatabase(address, &cfg, &v)
	if err := v.Err("couch"); err != nil {
		return nil, err
	}
	return newSource(db, filter), nil
}

func newSource(db *database, filter *filter) *Source {
	s := &Source{cfg: db.cfg, filter: filter, db: db}
	s.search = &searcher{db: s.db, filter: s.filter}
	s.channels = &channelChecker{db: s.db, search: s.search, names: s.filter.channels}
	s.design = &designReader{db: s.db, function: s.filter.function}
	s.decoder = newChangeDecoder(s.cfg, s.filter, s.db.dialect)
	s.documents = &documentReader{db: s.db, filter: s.filter, search: s.search, channels: s.channels, decoder: s.decoder}
	return s
}

// Keyspace returns the keyspace that the source reads.
func (s *Source) Keyspace() couchflow.Keyspace { return s.db.keyspace }

// Origin implements [couchflow.SingleOrigin].
func (s *Source) Origin() (string, couchflow.Keyspace) { return s.cfg.Origin, s.db.keyspace }

// CheckWithoutCheckpoint implements [couchflow.CheckpointDependent].
func (s *Source) CheckWithoutCheckpoint() error {
	if s.cfg.Since != "now" || s.cfg.LiveOnly {
		return nil
	}
	return errors.New(`with Since "now", a job that has lost its checkpoint skips what was written meanwhile; if only live changes matter, set LiveOnly`)
}

// Open starts a feed at the position in req, or else at [Config.Since].
func (s *Source) Open(ctx context.Context, req couchflow.OpenRequest) (couchflow.Feed, error) {
	release := s.db.client.keepConnections()
	defer release()
	feed, err := s.open(ctx, req)
	return feed, explainAbsence(ctx, s.db, err)
}

func (s *Source) open(ctx context.Context, req couchflow.OpenRequest) (couchflow.Feed, error) {
	state, err := s.stateForFeed(ctx, req)
	if err != nil {
		return nil, err
	}
	from, mustSave, err := s.startPosition(ctx, req, state)
	if err != nil {
		return nil, err
	}
	guard, from, err := newFeedGuard(ctx, s, state, historyOf(req, state), from)
	if err != nil {
		return nil, err
	}
	f := newFeed(ctx, s, guard, from, req)
	if s.marks != nil {
		f.marker = s.marks.newMarker(s.db, state)
		f.goal.hasAwaitedCache = s.marks.takeRoutine(s.cfg.Origin)
	}
	if s.filter.runsFunction() || s.filter.searches() && req.Unmatched {
		f.matcher = newMatcher(s, &guard.state, matcherOptions{removesUnmatched: req.Unmatched, withBodies: !s.cfg.IDsOnly, pageBytes: f.sizer.pageBytes})
		f.matcher.hasRunFilter = from.isLoading() // The initial load runs the filter.
	}
	// The first page then has only the position.
	if mustSave || req.Position == "" && s.cfg.skipsHistory() {
		f.buffered = &pageBuilder{page: couchflow.Page{Position: from.String()}}
	}
	return f, nil
}

// startPosition returns where a feed starts. It sets mustSave if the position depends on
// Since or on the present moment, and so must be saved before any change is delivered.
func (s *Source) startPosition(ctx context.Context, req couchflow.OpenRequest, state databaseState) (from position, mustSave bool, err error) {
	sinceBeginning := !s.cfg.skipsHistory()
	switch {
	case req.Position != "":
		return parsePosition(req.Position), false, nil
	case req.Unmatched && req.FirstLoad && s.filter.searches() && (req.FromBeginning || sinceBeginning):
		return filteredLoadStart(state), false, nil
	case req.FromBeginning, sinceBeginning && !s.cfg.ActiveOnly:
		return position{since: "0"}, false, nil
	case s.cfg.startsAtSequence():
		// A sequence that the server refuses must not be saved, or correcting Since would not help.
		_, _, err := s.search.readRows(ctx, s.db.changesRequest(s.cfg.Since, 1))
		return position{since: s.cfg.Since}, true, err
	case state.end == "":
		return position{}, false, couchflow.Fatal(fmt.Errorf(`couch: the server does not say where %s ends, which %s and %s "now" need`,
			s.db.keyspace, errs.SettingName(ctx, "ActiveOnly"), errs.SettingName(ctx, "Since")))
	case sinceBeginning:
		return position{since: "0", load: activeOnlyLoad, until: state.end}, true, nil
	}
	return position{since: state.end}, true, nil
}

// Check tests the address, the credentials, the keyspace and the filter, by
// asking for the changes from now on. It also fails for a channel that shows the
// account no document, which a running feed only warns of.
func (s *Source) Check(ctx context.Context) error { return errs.WithRemedies(s.check(ctx), remedy) }

func (s *Source) check(ctx context.Context) error {
	state, err := s.db.state(ctx)
	if err != nil {
		return err
	}
	from := position{since: state.end}
	if state.end == "" || s.cfg.startsAtSequence() {
		from, _, err = s.startPosition(ctx, couchflow.OpenRequest{}, state)
		if err != nil {
			return err
		}
	}
	if s.filter.channels != nil { // A channel's first document may have just been written.
		if err := s.db.awaitCache(ctx, state.end); err != nil {
			return err
		}
	}
	guard, from, err := newFeedGuard(ctx, s, state, &history{}, from)
	if err != nil {
		return err
	}
	f := newFeed(ctx, s, guard, from, couchflow.OpenRequest{PageBytes: 1})
	f.goal.hasAwaitedCache = true // The check needs only one page.
	_, err = f.Next(ctx)
	if warnings := guard.channels.warnings(); err == nil && len(warnings) > 0 {
		err = errors.New("couch: " + strings.Join(warnings, "; "))
	}
	return errors.Join(err, f.Close())
}
