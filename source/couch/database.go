package couch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"

	"github.com/couchflow/couchflow"
)

// databaseInfo is what any of the servers says of a database.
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

// A databaseState is what a source needs of that.
type databaseState struct {
	instance string // empty if nothing tells incarnations apart
	end      string // empty if not known
	accuracy accuracy
	// copies and purges are CouchDB's: of each shard, and since the database was created.
	copies        int
	purges        uint64
	isPartitioned bool
}

// An accuracy says what a position beyond the end of a database proves.
type accuracy int

const (
	endIsExact accuracy = iota
	// endMayLag holds where each node gives the last sequence that it handed out
	// itself. The feed, which has those of all nodes, must confirm the end.
	endMayLag
	// endIsAHint holds where each copy of a shard counts for itself. A position beyond
	// the end then proves nothing.
	endIsAHint
)

var errNoDatabase = notFromServer(errors.New("the reply has no update_seq, so this is no database"))

func couchDBState(info databaseInfo, _ couchflow.Keyspace) (databaseState, error) {
	state := databaseState{end: string(info.UpdateSeq), accuracy: endIsExact}
	state.copies, state.isPartitioned = info.Cluster.Copies, info.Props.Partitioned
	state.purges = leadingNumber(string(info.PurgeSeq))
	// Before 3.3 the time is 0. CouchDB 1, with no "cluster", gives its last restart.
	if info.StartTime != "0" && info.Cluster.Copies > 0 {
		state.instance = string(info.StartTime)
	}
	if info.Cluster.Copies > 1 {
		state.accuracy = endIsAHint
	}
	if state.end == "" {
		return state, errNoDatabase
	}
	return state, nil
}

// gatewayState has no instance: the start time changes with each reload.
func gatewayState(info databaseInfo, _ couchflow.Keyspace) (databaseState, error) {
	switch {
	case info.State != "" && info.State != "Online": // Its update_seq is then 0.
		return databaseState{}, fmt.Errorf("the database is %s", info.State)
	case info.UpdateSeq == "":
		return databaseState{}, errNoDatabase
	}
	return databaseState{end: string(info.UpdateSeq), accuracy: endMayLag}, nil
}

// edgeState finds the end in a collection's reply, or in a whole database's.
func edgeState(info databaseInfo, k couchflow.Keyspace) (databaseState, error) {
	scope, collection := cmp.Or(k.Scope, "_default"), cmp.Or(k.Collection, "_default")
	end := cmp.Or(info.UpdateSeq, info.Collections[scope+"."+collection].UpdateSeq)
	if scope == "_default" {
		end = cmp.Or(end, info.Collections[collection].UpdateSeq)
	}
	return databaseState{instance: info.UUID, end: string(end)}, nil
}

func (s *Source) state(ctx context.Context) (databaseState, error) {
	d, err := s.connect(ctx)
	if err != nil {
		return databaseState{}, err
	}
	var info databaseInfo
	r := get(d.infoPath(s.keyspace))
	if err := s.client.call(ctx, r, &info); hasStatus(err, http.StatusUnauthorized) && d.unauthorized != "" {
		return databaseState{}, fmt.Errorf("%w (%s)", err, d.unauthorized)
	} else if err != nil {
		return databaseState{}, err
	}
	state, err := d.stateOf(info, s.keyspace)
	if err != nil {
		return state, s.client.wrap(r, err)
	}
	return state, nil
}

// checkPosition refuses a position beyond the end of the database. The server
// would accept it, and withhold new writes until they had passed it.
func (s *Source) checkPosition(ctx context.Context, state databaseState, at position) error {
	updates := s.dialect.Load().updates
	have, want := updates(state.end), updates(at.since)
	if state.end == "" || have >= want || state.accuracy == endIsAHint {
		return nil
	}
	if state.accuracy == endMayLag { // Without a row this can be a false alarm, which is better than a silent loss.
		if err := s.awaitCache(ctx, state.end); err != nil {
			return err
		}
		r := get(s.path("_changes"))
		r.query = url.Values{"since": {state.end}, "limit": {"1"}}
		hasLaterRow := false
		_, err := s.eachRow(ctx, r, func(*row) error {
			hasLaterRow = true
			return nil
		})
		if err != nil || hasLaterRow {
			return err
		}
	}
	return s.resetError(ctx, "has had %d updates, and the position is at %d", have, want)
}
