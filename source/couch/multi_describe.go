package couch

import (
	"context"
	"errors"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/couchflow/couchflow"
)

// failureRest is how many heartbeats pass before an origin that could not be described is asked about again.
const failureRest = 6

// A describer asks the server where origins end. It is safe for concurrent use.
type describer struct {
	source *MultiSource
	server *database
	// lacksBulkInfo is set once the server has refused _dbs_info to this account.
	lacksBulkInfo atomic.Bool

	mu sync.Mutex
	// resting has the origins that could not be described. One that hangs would hold up every sweep.
	resting map[string]rest
	// witness is the last origin that was described, or "".
	witness string
}

type rest struct {
	cause error
	until time.Time
}

// A description is what the server says about one origin. With an error it has only the origin.
type description struct {
	origin string
	err    error
	mark   couchflow.OriginMark
	// version differs from that of the previous description if the origin was written in between.
	// Where the server gives no version, hasNewRows says so instead.
	version    couchflow.OriginMark
	hasNewRows bool
	// mayLag is set if the mark may lack a write that the server has acknowledged.
	mayLag bool
}

func newDescriber(m *MultiSource) *describer {
	return &describer{source: m, server: m.server, resting: map[string]rest{}}
}

// describe returns a description of each origin, in their order. It fails only if the whole server does.
func (d *describer) describe(ctx context.Context, origins []string) ([]description, error) {
	descriptions := make([]description, len(origins))
	unknown := map[string]*description{}
	for i, origin := range origins {
		descriptions[i] = description{origin: origin, err: d.causeOfRest(origin)}
		if descriptions[i].err == nil {
			unknown[origin] = &descriptions[i]
		}
	}
	if err := d.describeInBulk(ctx, unknown); err != nil {
		return nil, err
	}
	for _, origin := range slices.Sorted(maps.Keys(unknown)) {
		*unknown[origin] = d.describeSingly(ctx, origin)
		if err := d.judge(ctx, *unknown[origin]); err != nil {
			return nil, err
		}
	}
	return descriptions, nil
}

// describeInBulk fills in the descriptions that _dbs_info gives, and deletes them from unknown. That reply
// says "not_found" of any database that the server fails to open, so only its descriptions are believed.
func (d *describer) describeInBulk(ctx context.Context, unknown map[string]*description) error {
	if len(unknown) == 0 || !d.server.dialect().describesDatabases || d.lacksBulkInfo.Load() {
		return nil
	}
	var entries []struct {
		Key  string
		Info databaseInfo
	}
	r := postRequest("/_dbs_info", map[string][]string{"keys": slices.Sorted(maps.Keys(unknown))})
	r.idleTimeout = d.server.cfg.Heartbeat
	err := d.server.client.readList(ctx, r, &entries)
	if isBadLogin(err) {
		return err
	}
	if isRefusal(err) && serverError(err) != nil {
		d.lacksBulkInfo.Store(true)
	}
	for _, entry := range entries {
		state, err := couchDBState(entry.Info, couchflow.Keyspace{})
		if wanted := unknown[entry.Key]; wanted != nil && err == nil {
			*wanted = d.source.marks.describe(entry.Key, state)
			d.setWitness(entry.Key)
			delete(unknown, entry.Key)
		}
	}
	return nil
}

func (d *describer) describeSingly(ctx context.Context, origin string) description {
	ctx, cancel := context.WithTimeout(ctx, d.server.cfg.Heartbeat)
	defer cancel()
	db := d.server.sibling(keyspaceOf(origin))
	if !db.dialect().describesDatabases {
		return d.probeFeed(ctx, db)
	}
	state, err := db.state(ctx)
	if err != nil {
		return description{origin: origin, err: err}
	}
	return d.source.marks.describe(origin, state)
}

// probeFeed asks for one row after the sequence at which a feed last caught up. The end of a database
// says nothing about its collections, and on Sync Gateway leaves out the writes to other nodes.
func (d *describer) probeFeed(ctx context.Context, db *database) description {
	origin, marks := db.cfg.Origin, d.source.marks
	since, isRecent := marks.lastCaughtUp(origin)
	r := db.changesRequest(since, 1)
	if d.source.filter.channels != nil {
		d.source.filter.addTo(&r)
	}
	rows, _, err := db.client.readRows(ctx, r)
	if err != nil {
		return description{origin: origin, err: explainAbsence(ctx, db, err)}
	}
	described := description{origin: origin, hasNewRows: len(rows) > 0 && since != "0", mayLag: true}
	if len(rows) == 0 && isRecent {
		described.mark = marks.markOfNumber(since)
	}
	return described
}

// judge returns the error of the whole server, if that is why an origin could not be described.
func (d *describer) judge(ctx context.Context, described description) error {
	err := described.err
	// Sync Gateway refuses the login for a database that does not exist, and each database has its own accounts.
	isLoginShared := !d.server.dialect().hasDatabaseSessions || d.server.keyspace.Database != ""
	switch {
	case err == nil:
		d.setWitness(described.origin)
		return nil
	case isBadLogin(err) && isLoginShared:
		return err
	case isAnswer(err): // A refusal is quick, and may end at any time.
		return nil
	}
	if err := d.askWitness(ctx, described.origin); !isAnswer(err) {
		return err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.resting[described.origin] = rest{cause: err, until: time.Now().Add(failureRest * d.server.cfg.Heartbeat)}
	return nil
}

// askWitness makes a request that does not depend on the origin that has failed.
func (d *describer) askWitness(ctx context.Context, failed string) error {
	d.mu.Lock()
	witness := d.witness
	d.mu.Unlock()
	if witness != "" && witness != failed && d.describeSingly(ctx, witness).err == nil {
		return nil
	}
	r := getRequest("/_session")
	r.noCache = true
	return d.server.client.readJSON(ctx, r, &struct{}{})
}

func (d *describer) setWitness(origin string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.witness = origin
}

// causeOfRest returns the error of an origin that is not asked about at present, or nil.
func (d *describer) causeOfRest(origin string) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if time.Now().After(d.resting[origin].until) {
		delete(d.resting, origin)
	}
	return d.resting[origin].cause
}

// isAnswer reports whether a request has succeeded, or was refused by the server itself.
func isAnswer(err error) bool { return err == nil || isRefusal(err) && serverError(err) != nil }

// isRefusal reports whether a request was answered with a status that a repeat would get too.
func isRefusal(err error) bool {
	reply, ok := errors.AsType[*statusError](err)
	return ok && reply.status/100 == 4 && couchflow.ClassOf(err) == couchflow.ClassFatal
}

// isBadLogin reports whether the server has refused the credentials themselves, and not
// what the account has asked for.
func isBadLogin(err error) bool {
	if !hasStatus(err, http.StatusUnauthorized) {
		return false
	}
	reply := serverError(err)
	return !reply.isAboutDatabase() && !strings.Contains(reply.reason, "admin")
}
