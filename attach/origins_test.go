package attach_test

import (
	"encoding/base64"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach"
	"github.com/couchflow/couchflow/blob/fileblob"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testserver"
	"github.com/couchflow/couchflow/sink"
	"github.com/couchflow/couchflow/source/couch"
)

// A manyRig is three real databases, each with a document "profile" whose file holds the database's name.
type manyRig struct {
	t      *testing.T
	server string
	dbs    []*testenv.Couch
	root   string
	sink   *sink.Memory
}

func newManyRig(t *testing.T) *manyRig {
	r := &manyRig{t: t, server: testenv.Shared(t, testserver.CouchDB), root: t.TempDir(), sink: sink.NewMemory()}
	for range 3 {
		db := testenv.NewCouch(t, r.server)
		content := base64.StdEncoding.EncodeToString([]byte(db.Name))
		db.Put("profile", fmt.Sprintf(`"_attachments":{"photo":{"content_type":"image/png","data":%q}}`, content))
		r.dbs = append(r.dbs, db)
	}
	return r
}

func (r *manyRig) source() *couch.MultiSource {
	cfg := couch.MultiConfig{Config: couch.Config{URL: r.server}}
	for _, db := range r.dbs {
		cfg.Databases = append(cfg.Databases, db.Name)
	}
	source, err := couch.NewMulti(cfg)
	require.NoError(r.t, err)
	return source
}

func (r *manyRig) pipeline(cfg attach.Config) *couchflow.Pipeline {
	source := r.source()
	var err error
	cfg.Source = attach.ByOrigin(source)
	cfg.Spool.Dir = r.t.TempDir()
	cfg.Store, err = fileblob.New(fileblob.Config{Root: r.root})
	require.NoError(r.t, err)
	handler, err := attach.New(cfg)
	require.NoError(r.t, err)
	p, err := couchflow.New("test", couchflow.WithSource(source), couchflow.WithAttachments(handler),
		couchflow.WithSink(r.sink), couchflow.WithCheckpoints(checkpoint.NewMemory()),
		couchflow.WithPolicy(couchflow.StageAttachments, couchflow.Policy{MaxAttempts: 3, MinBackoff: time.Millisecond}))
	require.NoError(r.t, err)
	return p
}

// fileOf returns the path of the file that the sink's copy of a database's document links to.
func (r *manyRig) fileOf(db *testenv.Couch) string {
	for _, doc := range r.sink.Docs() {
		if doc.Origin == db.Name {
			return filepath.Join(r.root, gjson.GetBytes(doc.Doc, "attachments_external.photo.key").Str)
		}
	}
	r.t.Fatal("the sink has no document of", db.Name)
	return ""
}

func (r *manyRig) requireCopied(db *testenv.Couch) {
	r.t.Helper()
	content, err := os.ReadFile(r.fileOf(db))
	require.NoError(r.t, err)
	require.Equal(r.t, db.Name, string(content))
}

func TestEachOriginGetsItsOwnFilesAndWriteBack(t *testing.T) {
	t.Parallel()
	r := newManyRig(t)
	p := r.pipeline(attach.Config{WriteBack: attach.WriteBack{Actions: []attach.Action{attach.DeleteAttachments}}})
	require.NoError(t, p.CatchUp(t.Context()))
	for _, db := range r.dbs {
		r.requireCopied(db)
		doc := gjson.ParseBytes(db.Must(http.MethodGet, "/profile", ""))
		require.False(t, doc.Get("_attachments.photo").Exists())
		require.True(t, strings.HasPrefix(doc.Get("attachments_external.photo.key").Str, "attachments/"+db.Name+"/profile/"))
	}
}

func TestFilesAreVerifiedAndErasedByOrigin(t *testing.T) {
	t.Parallel()
	r := newManyRig(t)
	p := r.pipeline(attach.Config{})
	require.NoError(t, p.CatchUp(t.Context()))
	require.NoError(t, os.Remove(r.fileOf(r.dbs[0])))

	opts := couchflow.VerifyOptions{Depth: couchflow.DepthContents, Origin: r.dbs[1].Name}
	result, err := p.Verify(t.Context(), opts)
	require.NoError(t, err)
	require.Zero(t, result.MissingFiles)
	result, err = p.Verify(t.Context(), couchflow.VerifyOptions{Depth: couchflow.DepthContents, Repair: true})
	require.NoError(t, err)
	require.EqualValues(t, 1, result.MissingFiles)

	erased := r.fileOf(r.dbs[1])
	_, err = p.EraseOrigin(t.Context(), r.dbs[1].Name)
	require.NoError(t, err)
	require.NoFileExists(t, erased)
	r.requireCopied(r.dbs[0])
	r.requireCopied(r.dbs[2])
}

func TestEachOriginIsPurgedInItsOwnDatabase(t *testing.T) {
	t.Parallel()
	r := newManyRig(t)
	require.NoError(t, r.pipeline(attach.Config{WriteBack: attach.WriteBack{Actions: []attach.Action{attach.Purge}}}).CatchUp(t.Context()))
	for _, db := range r.dbs {
		r.requireCopied(db)
		require.Empty(t, db.Docs())
	}
}

func TestAnOriginThatRefusesItsFilesHoldsUpNoOther(t *testing.T) {
	t.Parallel()
	for name, reply := range map[string]struct {
		status int
		body   string
	}{
		"forbidden": {http.StatusForbidden, `{"error":"forbidden","reason":"You are not allowed to access this db."}`},
		"deleted":   {http.StatusNotFound, `{"error":"not_found","reason":"Database does not exist."}`},
	} {
		t.Run(name, func(t *testing.T) {
			r := newManyRig(t)
			broken := r.dbs[0].Name
			r.server = testenv.Proxy(t, r.server, func(w http.ResponseWriter, req *http.Request, server http.Handler) {
				isForFiles := strings.Contains(req.URL.Path, "/profile") || req.URL.Query().Has("attachments")
				if !isForFiles || !strings.Contains(req.URL.Path, broken) {
					server.ServeHTTP(w, req)
					return
				}
				w.Header().Set("Content-Type", "application/json")
				w.Header().Set("Server", "CouchDB/3")
				w.WriteHeader(reply.status)
				_, _ = fmt.Fprint(w, reply.body)
			})
			_ = r.pipeline(attach.Config{}).CatchUp(t.Context()) // It fails unless the database counts as deleted.
			require.Len(t, r.sink.Docs(), 2, "the document is not delivered without its file")
			r.requireCopied(r.dbs[1])
			r.requireCopied(r.dbs[2])
		})
	}
}

func TestHandlerThatWouldMixOriginsIsRefused(t *testing.T) {
	many, err := couch.NewMulti(couch.MultiConfig{Config: couch.Config{URL: "http://127.0.0.1:1"}, Databases: []string{"a", "b"}})
	require.NoError(t, err)
	one, err := couch.New(couch.Config{URL: "http://127.0.0.1:1/a"})
	require.NoError(t, err)
	check := func(cfg attach.Config) error {
		handler, err := attach.New(cfg)
		if err != nil {
			return err
		}
		return handler.CheckManyOrigins(t.Context())
	}
	source := attach.ByOrigin(many)
	const key = "{doc_id}/{attachment_name}"
	require.NoError(t, check(attach.Config{Source: source}))
	require.NoError(t, check(attach.Config{Source: source, Key: key, AllowMixedOrigins: true}))
	require.ErrorContains(t, check(attach.Config{Source: source, Key: key}), "put {origin} in the Key")
	require.ErrorContains(t, check(attach.Config{Source: one}), "ByOrigin")
	require.ErrorContains(t, check(attach.Config{Source: attach.ByOrigin(nil)}), "no attachments")
	purgeOne := attach.WriteBack{Actions: []attach.Action{attach.Purge}, Admin: one}
	require.ErrorContains(t, check(attach.Config{Source: source, WriteBack: purgeOne}), "it must come from ByOrigin")
}
