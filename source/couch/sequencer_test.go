package couch_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/source/couch"
)

func TestAddressIsTheHostNameAndThePath(t *testing.T) {
	for want, cfg := range map[string]couch.Config{
		"couchdb/medic":                {URL: "http://admin:secret@CouchDB:5984/medic/"},
		"cht.example.org/medic-users":  {URL: "https://cht.example.org", Database: "medic-users"},
		"example.org/behind/proxy/app": {URL: "https://example.org:443/behind/proxy/app"},
		"[::1]/team%2Fa$(1)+":          {URL: "http://[::1]:5984", Database: "team/a$(1)+"},
	} {
		require.Equal(t, want, newSource(t, cfg).Address())
	}
}

func TestSequenceIsBareAndNeverAheadOfALoad(t *testing.T) {
	source := newSource(t, couch.Config{URL: "http://localhost/db"})
	for position, want := range map[string]string{"": "0", "12-g1A": "12-g1A", "first_load 90-g1B 12-g1A": "0", "active_only 90 12": "0"} {
		require.Equal(t, want, source.Sequence(position))
	}
}

func TestAFilterNeedsNoDesignDocumentsToBeComplete(t *testing.T) {
	require.ErrorContains(t, newSource(t, couch.Config{URL: "http://localhost/db"}).CheckComplete(), "IncludeDesignDocs")
	require.NoError(t, newSource(t, couch.Config{URL: "http://localhost/db", Selector: []byte(`{"type":"person"}`)}).CheckComplete())
}
