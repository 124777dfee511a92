package couch_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/source/couch"
)

// These are answers that the servers give only under load, in a cluster, or in a
// fault, and that a real one on loopback cannot be made to give.

// A script answers each request for the feed with its next text, and then with
// an empty page.
type script struct {
	mu      sync.Mutex
	info    string
	answers []string
	asked   []string
}

func (s *script) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	s.mu.Lock()
	defer s.mu.Unlock()
	since := r.URL.Query().Get("since")
	switch {
	case !strings.HasSuffix(r.URL.Path, "/_changes"):
		_, _ = io.WriteString(w, s.info)
	case len(s.answers) > 0 && isFeedRequest(r):
		_, _ = io.WriteString(w, s.answers[0])
		s.answers, s.asked = s.answers[1:], append(s.asked, since)
	case !r.URL.Query().Has("feed"):
		_, _ = fmt.Fprintf(w, `{"results":[],"last_seq":%q}`, since)
	}
}

func (s *script) follow(t *testing.T, cfg couch.Config) *follower {
	server := httptest.NewServer(s)
	t.Cleanup(server.Close)
	cfg.URL = server.URL + "/db"
	return follow(t, cfg)
}

func gatewayRow(seq, id string) string {
	return fmt.Sprintf(`{"seq":%s,"id":%q,"doc":{"_id":%[2]q,"_rev":"1-a"},"changes":[{"cv":"18f4@a+b/c"}]}`, seq, id)
}

func gatewayPage(seq, id string) string {
	return fmt.Sprintf(`{"results":[%s],"last_seq":"%s"}`, gatewayRow(seq, id), strings.Trim(seq, `"`))
}

func TestSequencesThatGoBackwardsAreKeptWholeAndInFeedOrder(t *testing.T) {
	t.Parallel()
	s := &script{info: `{"update_seq":600}`, answers: []string{gatewayPage(`"549::559"`, "a"), gatewayPage(`"3:11:2"`, "b"), gatewayPage(`550`, "late")}}
	f := s.follow(t, couch.Config{Server: couch.SyncGateway})
	p := f.pipeline()
	require.NoError(t, p.CatchUp(t.Context()))
	require.Equal(t, []string{"0", "549::559", "3:11:2"}, s.asked)
	require.Equal(t, "550", p.Status().Position, "not the highest")
	require.Equal(t, []string{"a", "b", "late"}, f.ids())
	require.Equal(t, "1-a", f.Last("a").Rev, "from the body, since the row has only a cv")
}

func TestErrorLineInAContinuousFeedIsReportedAndNothingLost(t *testing.T) {
	t.Parallel()
	row, empty := gatewayRow("1", "a"), `{"results":[],"last_seq":"0"}`
	s := &script{info: `{"update_seq":1}`, answers: []string{
		empty, empty, row + "\n" + `{"error":"Internal Server Error","reason":"bucket is gone"}` + "\n", gatewayPage("1", "a"),
	}}
	f := s.follow(t, couch.Config{Server: couch.SyncGateway, Feed: couch.FeedContinuous})
	p := f.pipeline()
	testenv.Run(t, p)
	f.await("a", "1-a")
	require.ErrorContains(t, p.Status().LastError, "bucket is gone")
}

func TestOfflineDatabaseIsAnOutageAndNoReset(t *testing.T) {
	t.Parallel()
	s := &script{info: `{"update_seq":0,"state":"Offline"}`}
	_, err := newSource(t, s.follow(t, couch.Config{Server: couch.SyncGateway}).cfg).Open(t.Context(), couchflow.OpenRequest{Position: "5000"})
	require.ErrorContains(t, err, "the database is Offline")
	require.Equal(t, couchflow.ClassTransient, couchflow.ClassOf(err))
}

func TestSingleReadThatGivesAnotherDocumentIsNotDelivered(t *testing.T) {
	t.Parallel()
	s := &script{info: `{"_id":"aA","_rev":"1-a","db_uuid":"x"}`, answers: []string{`{"results":[{"seq":1,"id":"a%41","changes":[{"rev":"1-a"}]}],"last_seq":1}`}}
	f := s.follow(t, couch.Config{Server: couch.EdgeServer, IDsOnly: true})
	err := f.pipeline(couchflow.WithPolicy(couchflow.StageSource, couchflow.Policy{MaxAttempts: 1})).CatchUp(t.Context())
	require.ErrorContains(t, err, "answered with another document")
	require.Empty(t, f.Changes())
}

func TestEdgeServerIsKnownByItsUUID(t *testing.T) {
	t.Parallel()
	s := &script{info: `{"db_uuid":"first","collections":{"_default._default":{"update_seq":7}}}`}
	f := s.follow(t, couch.Config{Server: couch.EdgeServer, Since: "now"})
	p := f.pipeline()
	require.NoError(t, p.CatchUp(t.Context()))
	require.Equal(t, "7", p.Status().Position)

	s.mu.Lock()
	s.info = strings.Replace(s.info, "first", "second", 1)
	s.mu.Unlock()
	require.ErrorIs(t, p.CatchUp(t.Context()), couchflow.ErrSourceReset)
}
