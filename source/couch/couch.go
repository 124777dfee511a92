// Package couch reads the _changes feed of CouchDB, Couchbase Sync Gateway,
// Capella App Services and Couchbase Edge Server.
//
// It catches up in pages whose size follows that of the documents, and then
// waits for changes in the way that [Config.Feed] names. Bodies are passed on
// byte for byte, without being decoded, except that the accounts in _users lose
// their password hashes.
//
// The feed gives the latest state of each document, not every revision, and a
// purge never appears in it.
package couch

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/protocol/httpx"
)

// A Source reads one keyspace. It is safe for concurrent use, and several
// pipelines may share it.
type Source struct {
	cfg      Config
	keyspace couchflow.Keyspace
	filter   filter
	client   *client
	dialect  atomic.Pointer[dialect] // nil until the server is known
	// cachedEverywhere is a sequence of Sync Gateway that every node has had time to cache.
	cachedEverywhere atomic.Uint64
	habits           searchHabits
}

var _ interface {
	couchflow.Source
	couchflow.Identifier
	couchflow.Rereader
	couchflow.Checker
	couchflow.SingleOrigin
	couchflow.CheckpointDependent
} = (*Source)(nil)

// New returns a source for the keyspace that cfg names. It does no I/O, and
// reports all the mistakes in cfg together. Options that the server lacks are
// among them if cfg names the server, and are otherwise found on connecting.
func New(cfg Config) (*Source, error) {
	var v driverutil.Validator
	address := cfg.resolve(&v)
	s := &Source{cfg: cfg, keyspace: cfg.keyspace(), client: newClient(address, cfg), filter: newFilter(cfg, &v)}
	if cfg.Server != "" {
		_, err := s.adopt(context.Background(), cfg.Server)
		v.Join(err)
	}
	if err := v.Err("couch"); err != nil {
		return nil, err
	}
	return s, nil
}

// connect returns the server's dialect, which it asks for the first time.
func (s *Source) connect(ctx context.Context) (*dialect, error) {
	if d := s.dialect.Load(); d != nil {
		return d, nil
	}
	server, err := detect(ctx, s.client)
	if err != nil {
		return nil, err
	}
	d, err := s.adopt(ctx, server)
	if err != nil {
		return nil, couchflow.Fatal(fmt.Errorf("couch: %w", err))
	}
	return d, nil
}

func (s *Source) adopt(ctx context.Context, server Server) (*dialect, error) {
	d, err := dialectOf(server)
	if err == nil {
		err = d.check(ctx, s.cfg)
	}
	if err != nil {
		return nil, err
	}
	s.client.session.speak(d, s.keyspace.Database)
	s.dialect.Store(d)
	return d, nil
}

// Keyspace returns the one that the source reads.
func (s *Source) Keyspace() couchflow.Keyspace { return s.keyspace }

// Origin implements [couchflow.SingleOrigin].
func (s *Source) Origin() (string, couchflow.Keyspace) { return s.cfg.Origin, s.keyspace }

// CheckWithoutCheckpoint implements [couchflow.CheckpointDependent].
func (s *Source) CheckWithoutCheckpoint() error {
	if s.cfg.Since != "now" || s.cfg.LiveOnly {
		return nil
	}
	return errors.New(`with Since "now", a job that has lost its checkpoint skips what was written meanwhile; if only live changes matter, set LiveOnly`)
}

// path returns the address of something in the keyspace.
func (s *Source) path(rest string) string {
	return "/" + httpx.Escape(s.keyspace.String()) + "/" + rest
}

// Identify asks the server which incarnation of the database it has.
func (s *Source) Identify(ctx context.Context) (couchflow.Identity, error) {
	state, err := s.state(ctx)
	if err != nil {
		return couchflow.Identity{}, err
	}
	return couchflow.Identity{
		Feed: s.keyspace.String() + s.filter.identity, Instance: state.instance,
		Server: string(s.dialect.Load().server), Database: s.keyspace.Database,
	}, nil
}

// Open starts a feed.
func (s *Source) Open(ctx context.Context, req couchflow.OpenRequest) (couchflow.Feed, error) {
	defer s.client.keepAlive()()
	state, err := s.state(ctx)
	if err != nil {
		return nil, err
	}
	from, chosen, err := s.startingPoint(ctx, req, state)
	if err != nil {
		return nil, err
	}
	guard, from, err := newFeedGuard(ctx, s, state, historyOf(req, state), from)
	if err != nil {
		return nil, err
	}
	f := newFeed(ctx, s, guard, from, req)
	if s.filter.runsFunction() || s.filter.searches() && req.Unmatched {
		f.sieve = newSieve(s, guard, req, f.sizer.pageBytes)
		f.sieve.hasAsked = from.isLoading() // The load runs the filter.
	}
	if chosen {
		f.announce()
	}
	return f, nil
}

// startingPoint also reports whether the point depends on the present moment,
// and so must be saved before anything else.
func (s *Source) startingPoint(ctx context.Context, req couchflow.OpenRequest, state databaseState) (_ position, chosen bool, _ error) {
	beginning := s.cfg.Since == "" || s.cfg.Since == "0"
	switch {
	case req.Position != "":
		return parsePosition(req.Position), false, nil
	case req.Unmatched && req.FirstLoad && s.filter.searches() && (req.FromBeginning || beginning):
		return firstLoadUntil(state), false, nil
	case req.FromBeginning, beginning && !s.cfg.ActiveOnly:
		return position{since: "0"}, false, nil
	case !beginning && s.cfg.Since != "now":
		return position{since: s.cfg.Since}, false, nil
	case state.end == "":
		return position{}, false, couchflow.Fatal(fmt.Errorf(`couch: the server does not say where %s ends, which %s and %s "now" need`,
			s.keyspace, errs.SettingName(ctx, "ActiveOnly"), errs.SettingName(ctx, "Since")))
	case beginning:
		return position{since: "0", load: load{kind: activeOnlyLoad, until: state.end}}, true, nil
	}
	return position{since: state.end}, true, nil
}

// Check tests the address, the credentials, the keyspace and the filter, by
// asking for the changes from now on. It also fails for a channel that shows the
// account no document, which a running feed only warns of.
func (s *Source) Check(ctx context.Context) error {
	state, err := s.state(ctx)
	if err != nil {
		return err
	}
	from := position{since: state.end}
	if since := s.cfg.Since; from.since == "" || since != "" && since != "now" && since != "0" {
		if from, _, err = s.startingPoint(ctx, couchflow.OpenRequest{}, state); err != nil {
			return err
		}
	}
	if s.filter.channels != nil { // A channel's first document may have just been written.
		if err := s.awaitCache(ctx, state.end); err != nil {
			return err
		}
	}
	guard, from, err := newFeedGuard(ctx, s, state, &history{}, from)
	if err != nil {
		return err
	}
	f := newFeed(ctx, s, guard, from, couchflow.OpenRequest{PageBytes: 1})
	f.goal.hasAwaitedCache = true // One page is all that is wanted.
	_, err = f.Next(ctx)
	if warnings := channelWarnings(guard.channels.doubtful); err == nil && len(warnings) > 0 {
		err = errors.New("couch: " + strings.Join(warnings, "; "))
	}
	return errors.Join(err, f.Close())
}

func get(path string) request { return request{method: http.MethodGet, path: path} }
