package couch_test

import (
	"encoding/base64"
	"fmt"
	"log"
	"net/http"
	"net/url"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/source/couch"
)

// When a filter function throws, CouchDB sends a second response that quotes the request's
// headers. If the connection is kept, net/http prints that through the standard logger.
func TestAFilterThatThrowsLeaksNoCredentials(t *testing.T) {
	output := &testenv.Buffer{}
	defer log.SetOutput(log.Writer())
	log.SetOutput(output)

	db := testenv.RealCouch(t)
	db.Must(http.MethodPut, "/_design/d", `{"filters": {
		"always": "function(doc) { return doc.absent.length }",
		"later": "function(doc) { return doc._id != 'last' || doc.absent.length }"
	}}`)
	db.Fill("doc", 3)
	db.Put("last", `"n":1`)
	address, err := url.Parse(db.URL)
	require.NoError(t, err)
	password, _ := address.User.Password()
	basic := base64.RawStdEncoding.EncodeToString([]byte(address.User.Username() + ":" + password))

	for _, cfg := range []couch.Config{{Filter: "d/always"}, {Filter: "d/later"}, {Filter: "d/always", Session: true}} {
		cfg.URL = db.URL
		source, _, err := readOnce(t, cfg, logTo(output))
		require.Error(t, err)
		_, rereadErr := source.Reread(t.Context(), couchflow.Change{ID: "last", Origin: db.Name})
		require.Error(t, rereadErr)
		_, _ = fmt.Fprintln(output, err, rereadErr)
	}
	for _, secret := range []string{"Unsolicited response", basic, "AuthSession"} {
		require.NotContains(t, output.String(), secret)
	}
}
