package testenv

import (
	"maps"
	"slices"
	"testing"
)

// FakeEdgeName is the name of couchtest's Edge Server in [Servers].
const FakeEdgeName = "couchtest as Edge Server"

// Servers returns a function for each server, real and fake, by its name. The function creates
// an empty database there, or skips the test.
func Servers() map[string]func(testing.TB) *Couch {
	return map[string]func(testing.TB) *Couch{
		"couchtest":                 FakeCouch,
		"CouchDB":                   RealCouch,
		"couchtest as Sync Gateway": func(t testing.TB) *Couch { return FakeGateway(t).NewDatabase(t, "") },
		"Sync Gateway":              func(t testing.TB) *Couch { return RealGateway(t).NewDatabase(t, "") },
		FakeEdgeName:                FakeEdge,
	}
}

// EachServer runs a test against every server, real and fake.
func EachServer(t *testing.T, test func(*testing.T, *Couch)) {
	t.Helper()
	servers := Servers()
	for _, name := range slices.Sorted(maps.Keys(servers)) {
		t.Run(name, func(t *testing.T) { test(t, servers[name](t)) })
	}
}

// For returns the same database for a subtest, which its failures then end.
func (c *Couch) For(t testing.TB) *Couch {
	shared := *c
	shared.t = t
	return &shared
}
