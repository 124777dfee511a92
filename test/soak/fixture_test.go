package testsoak_test

import (
	"database/sql"
	"net/url"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testblob/minio"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testserver"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
)

// A fixture has servers of its own. The worker reaches each through a link, and the test directly.
type fixture struct {
	t                          *testing.T
	couch, postgres, mysql, s3 *server
	source                     *testenv.Couch
	documentsURL, ordersURL    string
	documents, orders          *sql.DB
	bucket                     *minio.Bucket
	// verified has the MD5 of each object that was read, by its key and tag.
	verified map[string]string
}

type server struct {
	*testserver.Server
	name string
	link *testenv.Link
}

func startServer(t *testing.T, kind testserver.Kind) *server {
	s := testenv.Private(t, kind)
	u, err := url.Parse(s.URL)
	require.NoError(t, err)
	return &server{s, kind.Name, testenv.NewLink(t, u.Host)}
}

func newFixture(t *testing.T) *fixture {
	start := func(kind testserver.Kind) *server { return startServer(t, kind) }
	s := &fixture{t: t, couch: start(testserver.CouchDB), postgres: start(testserver.PostgreSQL), mysql: start(testserver.MySQL), s3: start(testserver.MinIO), verified: map[string]string{}}
	s.source, s.bucket = testenv.NewCouch(t, s.couch.URL), minio.NewBucketAt(t, s.s3.URL)
	s.documentsURL, s.ordersURL = testsql.EmptyDatabase(t, s.postgres.URL), testsql.EmptyDatabase(t, s.mysql.URL)
	s.documents, s.orders = testsql.OpenPostgres(t, s.documentsURL), testsql.OpenMySQL(t, s.ordersURL, nil)
	s.documents.SetMaxIdleConns(0)
	s.orders.SetMaxIdleConns(0)
	return s
}

func (s *fixture) servers() []*server { return []*server{s.couch, s.postgres, s.mysql, s.s3} }

// via returns address with the link as its host.
func (s *server) via(address string) string {
	u, _ := url.Parse(address) // The test has connected to this address, so it is valid.
	u.Host = s.link.Address()
	return u.String()
}
