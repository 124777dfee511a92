package couch_test

import (
	"net/http"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/source/couch"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

func eachGateway(t *testing.T, test func(*testing.T, testenv.Gateway)) {
	parallelUnlessRealGateway(t)
	t.Run("couchtest", func(t *testing.T) { test(t, testenv.FakeGateway(t)) })
	t.Run("Sync Gateway", func(t *testing.T) { test(t, testenv.RealGateway(t)) })
}

// collectionsOf returns the config for some collections of the database at an address.
func collectionsOf(address string, collections ...string) couch.MultiConfig {
	cfg := manyOf(address)
	cfg.URL = address
	cfg.Collections = collections
	return cfg
}

func TestCollectionsOfAGateway(t *testing.T) {
	eachGateway(t, func(t *testing.T, gateway testenv.Gateway) {
		db := gateway.NewDatabase(t, `,"scopes":{"s":{"collections":{"c1":{},"c2":{},"d":{}}}}`)
		db.Must(http.MethodPut, "/_user/alice", `{"collection_access":{"s":{"c1":{"admin_channels":["c1"]},"c2":{"admin_channels":["c2"]}}}}`)
		c1, c2 := db.In("s.c1"), db.In("s.c2")
		c1.Put("a", `"n":1`)

		admin := newVisitor(t, collectionsOf(db.AdminURL, "s.c*", "t.*"))
		require.Equal(t, []string{c1.Name, c2.Name}, admin.origins())
		require.Equal(t, []string{"no collection matches t.*"}, admin.warnings)
		require.NoError(t, admin.source.Check(t.Context()))
		admin.close()
		require.Len(t, newVisitor(t, collectionsOf(db.AdminURL, "*")).sweep(), 3)
		require.ErrorContains(t, newMulti(t, collectionsOf(db.URL, "s.*")).Check(t.Context()), "a pattern in Collections needs the admin port")

		cfg := collectionsOf(db.URL, "s.c1", "s.c2", "s.typo")
		cfg.Session = true
		v := newVisitor(t, cfg)
		require.Equal(t, []string{c1.Name, c2.Name}, v.origins())
		require.Equal(t, []string{"the server has nothing named " + db.Name + ".s.typo"}, v.warnings)
		_, err := v.tryVisit(db.Name + ".s.typo")
		require.ErrorIs(t, err, couchflow.ErrOriginDeleted)
		changes := v.visit(c1.Name)
		require.Len(t, changes, 1)
		require.Equal(t, c1.Name, changes[0].Origin)
		require.Equal(t, couchflow.Keyspace{Database: db.Name, Scope: "s", Collection: "c1"}, changes[0].Keyspace)
		require.Empty(t, v.visit(c2.Name))

		v.awaitNotice(c2.Name, v.isCurrent)
		c2.Put("b", `"n":1`)
		v.awaitLive(c2.Name)
		require.Len(t, v.visit(c2.Name), 1)
		v.awaitNotice(c2.Name, v.isCurrent)
		v.awaitNotice(c1.Name, v.isCurrent)
	})
}

func TestDatabasesOfAGateway(t *testing.T) {
	eachGateway(t, func(t *testing.T, gateway testenv.Gateway) {
		db := gateway.NewDatabase(t, "")
		db.Put("a", `"n":1`)
		require.Equal(t, []string{db.Name}, newVisitor(t, manyOf(db.AdminURL, db.Name+"*")).origins())
		require.ErrorContains(t, newMulti(t, manyOf(db.URL, "*")).Check(t.Context()), "a pattern in Databases needs the admin port")

		// The public port refuses the login for a database that it lacks.
		v := newVisitor(t, manyOf(db.URL, db.Name, "absent"))
		require.Equal(t, []string{"absent", db.Name}, v.origins())
		require.Len(t, v.visit(db.Name), 1)
		_, err := v.tryVisit("absent")
		require.ErrorContains(t, err, "401")
		require.NotErrorIs(t, err, couchflow.ErrOriginDeleted)
	})
}

func TestOnlyAnAwaitedVisitWaitsForTheGatewaysCache(t *testing.T) {
	t.Parallel()
	db := testenv.FakeGateway(t).NewDatabase(t, `,"scopes":{"s":{"collections":{"quiet":{},"busy":{}}}}`)
	quiet, busy := db.In("s.quiet"), db.In("s.busy")
	var waits atomic.Int32
	address := testenv.Proxy(t, db.AdminURL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if r.URL.Query().Has("request_plus") {
			waits.Add(1)
		}
		server.ServeHTTP(w, r)
	})
	quiet.Put("a", `"n":1`)
	busy.Put("a", `"n":1`)
	v := newVisitor(t, collectionsOf(address, "s.quiet"))
	v.sweep()
	v.awaitNotice(quiet.Name, func(couchflow.OriginNotice) bool { return true }) // A later sweep changes nothing.
	v.visit(quiet.Name)
	require.EqualValues(t, 1, waits.Load())

	v.awaitNotice(quiet.Name, v.isCurrent)
	quiet.Put("b", `"n":1`)
	busy.Put("b", `"n":1`)
	v.awaitLive(quiet.Name)
	require.Len(t, v.visit(quiet.Name), 1)
	require.EqualValues(t, 1, waits.Load())
}

func TestCollectionsOfEdgeServer(t *testing.T) {
	t.Parallel()
	db, server := testenv.FakeCouchOf(t, couchtest.Config{Kind: couchtest.EdgeServer})
	server.DB(db.Name + ".s.c")
	db.In("s.c").Put("a", `"n":1`)
	v := newVisitor(t, collectionsOf(db.URL, "*"))
	require.Equal(t, []string{db.Name, db.Name + ".s.c"}, v.origins())
	require.Len(t, v.visit(db.Name+".s.c"), 1)
}
