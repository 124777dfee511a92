package couch

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/protocol/httpx"
)

// explainAbsence makes err a [couchflow.ErrOriginDeleted] if db is an origin of a [MultiSource], and
// err is the server's own word that db does not exist. It returns any other error as it is.
func explainAbsence(ctx context.Context, db *database, err error) error {
	reply := serverError(err)
	if !db.client.readsOrigins || reply == nil || !reply.deniesExistence() || errors.Is(err, couchflow.ErrOriginDeleted) {
		return err
	}
	if db.dialect().describesDatabases {
		if objection := askNodesAboutDeletion(ctx, db); objection != nil {
			return couchflow.Transient(fmt.Errorf("couch: one node says that %s does not exist, but %s", db.keyspace, objection.Error()))
		}
	}
	return withCause(err, couchflow.ErrOriginDeleted)
}

// askNodesAboutDeletion returns a reason to doubt that the database is gone from a cluster, or nil. A node that was
// away denies the databases that were created meanwhile. Only a server admin may ask the other nodes.
func askNodesAboutDeletion(ctx context.Context, db *database) error {
	var membership struct {
		Nodes []string `json:"cluster_nodes"`
	}
	err := db.client.readJSON(ctx, getRequest("/_membership"), &membership)
	switch {
	case err != nil && !isRefusal(err):
		return fmt.Errorf("the other nodes cannot be asked: %w", err)
	case len(membership.Nodes) <= 1:
		return nil
	}
	var silence error
	hasTombstone := false
	denials := 0
	for _, node := range membership.Nodes {
		r := getRequest("/_node/" + httpx.Escape(node) + "/_dbs/" + httpx.Escape(db.keyspace.Database))
		r.noCache = true
		err := db.client.readJSON(ctx, r, &struct{}{})
		switch {
		case err == nil:
			return fmt.Errorf("the node %s has it", node)
		case isMissingDocument(err):
			denials++
			hasTombstone = hasTombstone || serverError(err).reason == "deleted"
		case !isRefusal(err), hasStatus(err, http.StatusNotFound): // A node that is down is not found.
			silence = fmt.Errorf("the node %s cannot be asked: %w", node, err)
		}
	}
	if hasTombstone && 2*denials > len(membership.Nodes) { // Otherwise the silent nodes may have created it again.
		return nil
	}
	return silence
}
