package couch_test

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/source/couch"
)

func inChannels(channels ...string) string {
	return `"channels":["` + strings.Join(channels, `","`) + `"]`
}

// ops describes the latest change of each id.
func (f *follower) ops(ids ...string) string {
	var ops []string
	for _, id := range ids {
		if c := f.Last(id); c.ID == "" {
			ops = append(ops, "none")
		} else {
			ops = append(ops, c.Op.String())
		}
	}
	return strings.Join(ops, " ")
}

func TestDocumentThatLeftTheFilteredChannelIsRemovedThoughReadable(t *testing.T) {
	parallelUnlessRealGateway(t)
	testenv.EachGateway(t, func(t *testing.T, db *testenv.Couch) {
		db.Grant("a", "b")
		ids := []string{"moved", "both", "gone", "back", "other"}
		for _, id := range ids[:4] {
			db.Put(id, inChannels("a"))
		}
		db.Put("other", inChannels("b"))
		followers := []*follower{follow(t, couch.Config{URL: db.URL, Channels: []string{"a"}}), follow(t, couch.Config{URL: db.URL, Channels: []string{"a"}, IDsOnly: true})}
		for _, f := range followers {
			f.catchUp()
		}
		db.Put("moved", inChannels("z"))
		db.Put("both", inChannels("b"))
		db.Delete("gone")
		db.Put("back", inChannels("z"))
		db.Put("back", inChannels("a"))
		for _, f := range followers {
			f.catchUp(removeUnmatched)
			require.Equal(t, "remove remove delete upsert none", f.ops(ids...))
			require.Equal(t, []string{"back"}, f.ids(), "no _user/ row, and no stub")
			require.NotContains(t, string(f.Last("both").Doc), "channels")
		}

		cfg := followers[0].cfg
		require.Equal(t, []couchflow.Op{couchflow.Remove, couchflow.Remove, couchflow.Delete},
			[]couchflow.Op{reread(t, cfg, db, "moved"), reread(t, cfg, db, "both"), reread(t, cfg, db, "gone")})
	})
}

func TestChannelsWorkInEveryMode(t *testing.T) {
	parallelUnlessRealGateway(t)
	testenv.EachGateway(t, func(t *testing.T, db *testenv.Couch) {
		pipelines := liveInEachMode(t, db, couch.Config{URL: db.URL, Channels: []string{"a", "c"}})
		db.Put("b", inChannels("b"))
		rev := db.Put("c", inChannels("c"))
		for f := range pipelines {
			f.await("c", rev)
			require.Len(t, f.Changes(), 1)
		}
	})
}

// stopAfter is a sink that fails for good once it has stored n changes.
func stopAfter(f *follower, n int) couchflow.Sink {
	return couchflow.SinkFunc(func(ctx context.Context, b couchflow.Batch) error {
		if len(f.Changes()) >= n {
			return couchflow.Fatal(errors.New("enough"))
		}
		return f.Write(ctx, b)
	})
}

func TestBackfillAndRevocationResumeFromCompoundSequences(t *testing.T) {
	parallelUnlessRealGateway(t)
	testenv.EachGateway(t, func(t *testing.T, db *testenv.Couch) {
		db.Grant("a")
		for i := range 10 {
			db.Put(fmt.Sprint("late", i), inChannels("b"))
		}
		db.Put("kept", inChannels("a", "b"))
		for _, idsOnly := range []bool{false, true} {
			db.Grant("a")
			f := follow(t, couch.Config{URL: db.URL, PageSize: 2, Revocations: true, IDsOnly: idsOnly})
			f.catchUp()
			for _, step := range []struct {
				channels []string
				live     int
			}{{[]string{"a", "b"}, 11}, {[]string{"a"}, 1}} {
				db.Grant(step.channels...)
				p := f.pipelineTo(stopAfter(f, len(f.Changes())+5), couchflow.WithSequential())
				require.ErrorContains(t, p.CatchUp(t.Context()), "enough")
				require.Regexp(t, `^\d+:\d+$`, p.Status().Position)
				f.catchUp()
				require.Len(t, f.ids(), step.live)
			}
			require.Equal(t, "remove upsert", f.ops("late9", "kept"))
		}
	})
}

func TestActiveOnlyMissesNoDeleteMadeDuringTheFirstLoad(t *testing.T) {
	parallelUnlessRealGateway(t)
	testenv.EachGateway(t, func(t *testing.T, db *testenv.Couch) {
		db.Put("old", `"n":1`)
		db.Delete("old")
		db.Fill("doc", 12)
		f := follow(t, couch.Config{URL: db.URL, ActiveOnly: true, PageSize: 3})
		p := f.pipelineTo(stopAfter(f, 7), couchflow.WithSequential())
		require.ErrorContains(t, p.CatchUp(t.Context()), "enough")
		require.Regexp(t, `^active_only \d+ [1-9]`, p.Status().Position)

		loaded := f.Changes()[0].ID
		db.Delete(loaded)
		db.Put("after the delete", `"n":1`)
		f.catchUp()
		require.Equal(t, "none delete", f.ops("old", loaded))

		db.Delete("after the delete")
		f.catchUp()
		testenv.RequireSame(t, db.Docs(), f.Docs(t))
	})
}

func TestPageThatAServerErrorEndsEarlyLosesNothing(t *testing.T) {
	parallelUnlessRealGateway(t)
	testenv.EachGateway(t, func(t *testing.T, db *testenv.Couch) {
		db.Fill("doc", 12)
		for _, activeOnly := range []bool{false, true} {
			f := follow(t, couch.Config{ActiveOnly: activeOnly, URL: corruptFeed(t, db, 1, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
				if activeOnly {
					_, _ = io.WriteString(w, `{"results":[],"last_seq":"0"}`)
					return
				}
				r.URL.RawQuery = "limit=2&" + r.URL.RawQuery
				server.ServeHTTP(w, r)
			})})
			f.catchUp()
			require.Len(t, f.ids(), 12)
		}
	})
}

func TestCollectionsHaveTheirOwnFeeds(t *testing.T) {
	parallelUnlessRealGateway(t)
	for name, gateway := range map[string]func(testing.TB) testenv.Gateway{"couchtest": testenv.FakeGateway, "Sync Gateway": testenv.RealGateway} {
		t.Run(name, func(t *testing.T) {
			db := gateway(t).NewDatabase(t, `,"scopes":{"s":{"collections":{"c1":{},"c2":{}}}}`)
			db.Must(http.MethodPut, "/_user/alice", `{"collection_access":{"s":{"c1":{"admin_channels":["c1"]}}}}`)
			db.In("s.c1").Put("a", `"in":1`)
			db.In("s.c2").Put("b", `"in":2`)

			f := follow(t, couch.Config{URL: db.URL, Scope: "s", Collection: "c1", Session: true, IDsOnly: true})
			f.catchUp()
			require.Equal(t, []string{"a"}, f.ids())
			require.Equal(t, couchflow.Keyspace{Database: db.Name, Scope: "s", Collection: "c1"}, f.Last("a").Keyspace)
			require.Equal(t, db.Name+".s.c1", f.Last("a").Origin)

			f.cfg = couch.Config{URL: db.In("s.c1").URL}
			f.catchUp()
			f.cfg.URL = db.In("s.c2").URL
			require.ErrorIs(t, f.pipeline().CatchUp(t.Context()), couchflow.ErrSourceChanged)
			require.ErrorContains(t, newSource(t, couch.Config{URL: db.URL}).Check(t.Context()), "keyspace "+db.Name+" not found")
			require.ErrorContains(t, newSource(t, couch.Config{URL: db.URL + "_x"}).Check(t.Context()), "also says so of a database that does not exist")
		})
	}
}

func TestPositionPastTheEndOfSyncGateway(t *testing.T) {
	parallelUnlessRealGateway(t)
	testenv.EachGateway(t, func(t *testing.T, db *testenv.Couch) {
		db.Fill("doc", 3)
		for _, position := range []string{"5000", "2::5000", "5000:2"} {
			f := follow(t, couch.Config{URL: db.URL})
			require.NoError(t, f.store.Save(t.Context(), couchflow.Checkpoint{Job: "test", Position: position}))
			require.ErrorIs(t, f.pipeline().Run(t.Context()), couchflow.ErrSourceReset)
			f.catchUp(couchflow.WithStartOver())
			require.Len(t, f.ids(), 3)
		}

		// In a cluster, update_seq is only the last that this node handed out.
		f := follow(t, couch.Config{URL: rewriting(t, db, unchanged, func(_ *http.Request, reply []byte) []byte {
			return regexp.MustCompile(`"update_seq":\d+`).ReplaceAll(reply, []byte(`"update_seq":1`))
		})})
		f.catchUp()
		f.catchUp()
	})
}

func recording(t *testing.T, name string) (http.Header, string) {
	file, err := os.Open("testdata/sg-" + name + ".http")
	require.NoError(t, err)
	defer func() { require.NoError(t, file.Close()) }()
	resp, err := http.ReadResponse(bufio.NewReader(file), nil)
	require.NoError(t, err)
	defer func() { require.NoError(t, resp.Body.Close()) }()
	body, err := io.ReadAll(resp.Body)
	require.NoError(t, err)
	return resp.Header, string(body)
}

// playBack serves a recording of the feed, and then an empty one.
func playBack(t *testing.T, feed string) couch.Config {
	mux := http.NewServeMux()
	mux.HandleFunc("/db/{$}", func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, `{"update_seq":16}`) })
	mux.HandleFunc("/db/_bulk_get", func(w http.ResponseWriter, _ *http.Request) {
		header, body := recording(t, "bulk-get")
		w.Header().Set("Content-Type", header.Get("Content-Type"))
		_, _ = io.WriteString(w, body)
	})
	mux.HandleFunc("/db/_changes", func(w http.ResponseWriter, r *http.Request) {
		if since := r.URL.Query().Get("since"); since != "0" {
			feed = fmt.Sprintf(`{"results":[],"last_seq":%q}`, since)
		}
		_, _ = io.WriteString(w, feed)
	})
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	return couch.Config{URL: server.URL + "/db", Server: couch.SyncGateway}
}

func TestRecordingsOfSyncGateway(t *testing.T) {
	t.Parallel()
	_, normal := recording(t, "changes-normal")
	f := follow(t, playBack(t, normal))
	f.catchUp()
	require.Equal(t, "none upsert upsert remove upsert delete", f.ops("_user/alice", "order:1", "photo:1", "moved:1", "both:1", "gone:1"))
	require.Contains(t, string(f.Last("order:1").Doc), "9007199254740993")
	require.Contains(t, f.Last("photo:1").Attachments, couchflow.Attachment{
		Name: "log.csv", ContentType: "text/csv", Digest: "sha1-swZpcpbUvk5jAsfZ3t/6eg3SrC0=", Length: -1, RevPos: 1,
	})

	_, revoked := recording(t, "changes-revoked")
	f = follow(t, playBack(t, revoked))
	f.catchUp(couchflow.WithUnmatched(couchflow.RemoveUnmatched))
	require.Equal(t, []string{"remove remove", "16:10"}, []string{f.ops("late:1", "late:2"), f.Last("late:1").Seq})

	// The bulk reply has a nested multipart, a stub, and errors for other ids.
	_, continuous := recording(t, "changes-continuous")
	f = follow(t, playBack(t, `{"results":[`+strings.Join(strings.Fields(continuous)[:4], ",")+`],"last_seq":"5"}`))
	f.catchUp()
	require.Equal(t, "upsert upsert remove", f.ops("order:1", "photo:1", "moved:1"))
	require.Len(t, f.Last("photo:1").Attachments, 5)
}

// outline keeps of a reply what does not depend on hashes and clocks.
func outline(reply string) (rows []string) {
	list := gjson.Get(reply, "results").Array()
	if !strings.HasPrefix(reply, `{"results"`) {
		list = gjson.Get(reply, "..@this").Array()
	}
	for _, row := range list {
		generation, _, _ := strings.Cut(row.Get("changes.0.rev").Str, "-")
		rows = append(rows, generation+row.Get("{seq,id,deleted,removed,revoked,doc._id,doc._removed,doc._deleted,doc.channels}").Raw)
	}
	return append(rows, gjson.Get(reply, "last_seq").Raw)
}

// TestCouchtestMatchesTheRecordings repeats the writes that they were made from.
func TestCouchtestMatchesTheRecordings(t *testing.T) {
	t.Parallel()
	gateway := testenv.FakeGateway(t)
	db := gateway.NewEmptyDatabase(t, "")
	db.Grant("a", "c")
	for _, write := range [][]string{
		{"order:1", "a"}, {"photo:1", "a"}, {"moved:1", "a"}, {"moved:1", "z"}, {"both:1", "a", "c"}, {"both:1", "a"},
		{"gone:1", "a"}, {"gone:1"}, {"late:1", "b"}, {"late:2", "b"}, {"order:2", "a"},
	} {
		if len(write) == 1 {
			db.Delete(write[0])
		} else {
			db.Put(write[0], inChannels(write[1:]...))
		}
	}
	alice := *db
	alice.AdminURL = db.URL
	matches := func(name, query string) {
		_, want := recording(t, "changes-"+name)
		require.Equal(t, outline(want), outline(string(alice.Must(http.MethodGet, "/_changes?"+query, ""))), name)
	}
	matches("normal", "include_docs=true")
	matches("continuous", "feed=continuous&timeout=1")
	db.Grant("a", "b", "c")
	matches("backfill", "since=12")
	db.Put("unseen:1", inChannels("z"))
	db.Put("unseen:2", inChannels("z"))
	db.Grant("a", "c")
	matches("revoked", "since=13&revocations=true&include_docs=true")

	status, _, err := alice.Do(http.MethodPost, "/_bulk_get", `{"docs":[]}`)
	require.NoError(t, err)
	require.Equal(t, http.StatusNotAcceptable, status, "it has no JSON form")
}
