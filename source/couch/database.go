package couch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/protocol/httpx"
)

// A database makes the requests to a keyspace that do not depend on the filter. It detects the
// kind of server on first use.
type database struct {
	cfg      *Config
	client   *client
	keyspace couchflow.Keyspace
	detected *atomic.Pointer[dialect] // holds nil until the server is known
}

// newDatabase returns the keyspace that cfg names, with a new client. It records in v each
// option that the server lacks, if cfg names the server.
func newDatabase(address string, cfg *Config, v *driverutil.Validator) *database {
	db := &database{cfg: cfg, keyspace: cfg.keyspace(), detected: &atomic.Pointer[dialect]{}}
	db.client = newClient(address, db)
	if cfg.Server != "" {
		v.Join(db.setServer(context.Background(), cfg.Server))
	}
	return db
}

// sibling returns another keyspace of the same server, which shares db's client and dialect.
func (db *database) sibling(k couchflow.Keyspace) *database {
	cfg := *db.cfg
	cfg.Database = k.Database
	cfg.Scope = k.Scope
	cfg.Collection = k.Collection
	cfg.Origin = k.String()
	return &database{cfg: &cfg, client: db.client, keyspace: k, detected: db.detected}
}

// dialect returns the server's dialect. A call of connect or state must have succeeded first.
func (db *database) dialect() *dialect { return db.detected.Load() }

// connect returns the server's dialect. The first call asks the server what it is.
func (db *database) connect(ctx context.Context) (*dialect, error) {
	if d := db.dialect(); d != nil {
		return d, nil
	}
	server, err := detectServer(ctx, db.client)
	if err != nil {
		return nil, err
	}
	if err := db.setServer(ctx, server); err != nil {
		return nil, couchflow.Fatal(fmt.Errorf("couch: %w", err))
	}
	return db.dialect(), nil
}

// setServer chooses the server's dialect, unless the Config sets an option that the server lacks.
func (db *database) setServer(ctx context.Context, server Server) error {
	d, err := dialectOf(server)
	if err != nil {
		return err
	}
	if err := d.check(ctx, db.cfg); err != nil {
		return err
	}
	db.detected.Store(d)
	return nil
}

// path returns the path of a resource in the keyspace. The resource must be escaped already.
func (db *database) path(resource string) string {
	return "/" + httpx.Escape(db.keyspace.String()) + "/" + resource
}

// changesRequest returns a request for at most limit rows of the feed, after the sequence since.
// Such a request may be repeated to see whether its answer changes, so no cache may answer it.
func (db *database) changesRequest(since string, limit int) request {
	r := getRequest(db.path("_changes"))
	r.query = url.Values{"since": {since}, "limit": {strconv.Itoa(limit)}}
	r.noCache = true
	return r
}

// docIDsRequest returns a request for the feed's rows of the given documents.
func (db *database) docIDsRequest(ids ...string) request {
	r := postRequest(db.path("_changes"), map[string][]string{"doc_ids": ids})
	r.query.Set("filter", "_doc_ids")
	return r
}

// currentRow returns the feed's row for one document, or an empty row if there is none.
func (db *database) currentRow(ctx context.Context, id string) (*row, trailer, error) {
	rows, end, err := db.client.readRows(ctx, db.docIDsRequest(id))
	return findRow(rows, id), end, err
}

// databaseInfo is a server's description of a database. Each server sets some of the fields.
type databaseInfo struct {
	UpdateSeq sequence `json:"update_seq"`
	PurgeSeq  sequence `json:"purge_seq"`
	StartTime sequence `json:"instance_start_time"`
	Cluster   struct {
		Copies int `json:"n"`
	} `json:"cluster"`
	Props       struct{ Partitioned bool } `json:"props"`
	State       string                     `json:"state"`
	UUID        string                     `json:"db_uuid"`
	Collections map[string]struct {
		UpdateSeq sequence `json:"update_seq"`
	} `json:"collections"`
}

// A databaseState is the part of a [databaseInfo] that a source needs, in one form for all servers.
type databaseState struct {
	instance string // changes when the database is created again; empty if the server has no such value
	end      string // the last sequence; empty if not known

	// Only CouchDB has these.
	copies        int    // of each shard
	purges        uint64 // since the database was created
	isPartitioned bool
}

var errNoDatabase = notFromServer(errors.New("the reply has no update_seq, so this is no database"))

func couchDBState(info databaseInfo, _ couchflow.Keyspace) (databaseState, error) {
	if info.UpdateSeq == "" {
		return databaseState{}, errNoDatabase
	}
	state := databaseState{
		end:           string(info.UpdateSeq),
		copies:        info.Cluster.Copies,
		purges:        leadingNumber(string(info.PurgeSeq)),
		isPartitioned: info.Props.Partitioned,
	}
	// Before 3.3 the time is 0. CouchDB 1, with no "cluster", gives the time of its last restart.
	if info.StartTime != "0" && info.Cluster.Copies > 0 {
		state.instance = string(info.StartTime)
	}
	return state, nil
}

// gatewayState returns a state without an instance, since the start time changes with each reload.
func gatewayState(info databaseInfo, _ couchflow.Keyspace) (databaseState, error) {
	switch {
	case info.State != "" && info.State != "Online": // Its update_seq is then 0.
		return databaseState{}, fmt.Errorf("the database is %s", info.State)
	case info.UpdateSeq == "":
		return databaseState{}, errNoDatabase
	}
	return databaseState{end: string(info.UpdateSeq)}, nil
}

// edgeState accepts the description of one collection, or of a whole database.
func edgeState(info databaseInfo, k couchflow.Keyspace) (databaseState, error) {
	scope := cmp.Or(k.Scope, "_default")
	collection := cmp.Or(k.Collection, "_default")
	end := cmp.Or(info.UpdateSeq, info.Collections[scope+"."+collection].UpdateSeq)
	if scope == "_default" {
		end = cmp.Or(end, info.Collections[collection].UpdateSeq)
	}
	return databaseState{instance: info.UUID, end: string(end)}, nil
}

// state asks the server for the present state of the database.
func (db *database) state(ctx context.Context) (databaseState, error) {
	d, err := db.connect(ctx)
	if err != nil {
		return databaseState{}, err
	}
	var info databaseInfo
	r := getRequest(d.infoPath(db.keyspace))
	err = db.client.readJSON(ctx, r, &info)
	if hasStatus(err, http.StatusUnauthorized) && d.unauthorizedHint != "" {
		err = fmt.Errorf("%w (%s)", err, d.unauthorizedHint)
	}
	if err != nil {
		return databaseState{}, explainAbsence(ctx, db, err)
	}
	state, err := d.parseState(info, db.keyspace)
	if err != nil {
		return state, db.client.wrap(r, err)
	}
	return state, nil
}

// tryOptional calls try, whose requests a deployment may not allow. A proxy may pass only GET
// or only some paths, and a hosted server may refuse an API that it lacks. If try is refused
// both before and after a request that works, that error is returned as blocked, and not as err.
func (db *database) tryOptional(ctx context.Context, try func() error) (blocked, err error) {
	isBlocked := func(err error) bool {
		reply, ok := errors.AsType[*statusError](err)
		return ok && couchflow.ClassOf(err) == couchflow.ClassFatal && reply.status/100 == 4 && !reply.isAboutDatabase()
	}
	if err := try(); !isBlocked(err) {
		return nil, err
	}
	if _, err := db.state(ctx); err != nil {
		return nil, err
	}
	err = try()
	if isBlocked(err) {
		return err, nil
	}
	return nil, err
}

// cacheDelay is how long Sync Gateway lets a missing sequence hold up its cache.
const cacheDelay = 5 * time.Second

// readOnceCached is [client.readRows] with request_plus. It reports whether the server has
// answered within the timeout.
//
// Each node of Sync Gateway serves its feed from a cache, which gets a write a little after
// the write is acknowledged. A request with request_plus waits for the cache. Only writes to
// the request's own channels wake it, so under other writes it would never end.
func (db *database) readOnceCached(ctx context.Context, r request, timeout time.Duration) (rows []row, answered bool, err error) {
	waitCtx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	r.query.Set("request_plus", "true")
	r.idleTimeout = 2 * timeout
	rows, _, err = db.client.readRows(waitCtx, r)
	if err != nil && waitCtx.Err() != nil {
		return nil, false, ctx.Err()
	}
	return rows, err == nil, err
}

// awaitCache gives the feed's cache time to get the writes up to a sequence.
func (db *database) awaitCache(ctx context.Context, seq string) error {
	if !db.dialect().hasCache {
		return nil
	}
	_, _, err := db.readOnceCached(ctx, db.changesRequest(seq, 1), min(db.cfg.Heartbeat/2, cacheDelay))
	return err
}

// resetError reports that the feed's position came from another database than this one.
// The cause is worded to follow the name of the keyspace.
func (db *database) resetError(ctx context.Context, cause string) error {
	return fmt.Errorf("couch: %w: %s %s; %s",
		couchflow.ErrSourceReset, db.keyspace, cause, errs.ResetRemedy(ctx, couchflow.EnvFrom(ctx).ManyOrigins))
}

func (db *database) restoredError(ctx context.Context) error {
	return db.resetError(ctx, "has lost updates that the job has read, so it was restored from a backup")
}
