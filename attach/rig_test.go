package attach_test

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"context"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"
	"go.opentelemetry.io/otel/metric"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/blob/fileblob"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testmetrics"
	"github.com/couchflow/couchflow/source/couch"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

// A rig is a database, a directory and a sink, with the state of one job. Each of its
// runs has a new handler, as after a restart.
type rig struct {
	t           *testing.T
	db          *testenv.Couch
	url, origin string
	designDocs  bool
	cfg         attach.Config
	// options replace the rig's own policy, if they have one.
	options []couchflow.Option

	root  string
	store *countingStore
	sink  testenv.Recorder
	// beforeSink, if it is set, is called with each change, and its error is the sink's.
	beforeSink  func(couchflow.Change) error
	checkpoints couchflow.CheckpointStore
	deadLetters couchflow.DLQ
	handler     *attach.Handler

	logs   testenv.Buffer
	meters metric.MeterProvider
	scrape func() string
}

func newRig(t *testing.T, db *testenv.Couch) *rig {
	r := &rig{t: t, db: db, url: db.URL, root: t.TempDir(), checkpoints: checkpoint.NewMemory(), deadLetters: dlq.NewMemory()}
	store, err := fileblob.New(fileblob.Config{Root: r.root})
	require.NoError(t, err)
	r.store = &countingStore{Store: store}
	r.cfg.Store, r.cfg.Spool.Dir = r.store, t.TempDir()
	r.meters, r.scrape = testmetrics.Prometheus(t)
	return r
}

func onFake(t *testing.T) *rig { return newRig(t, testenv.FakeCouch(t)) }

func onCouch(t *testing.T, test func(*testing.T, *rig)) {
	testenv.EachCouch(t, func(t *testing.T, db *testenv.Couch) { test(t, newRig(t, db)) })
}

func onGateway(t *testing.T, test func(*testing.T, *rig)) {
	testenv.EachGateway(t, func(t *testing.T, db *testenv.Couch) { test(t, newRig(t, db)) })
}

func onBoth(t *testing.T, test func(*testing.T, *rig)) {
	onCouch(t, test)
	onGateway(t, test)
}

func (r *rig) isCouchDB() bool { return r.db.Kind == couchtest.CouchDB }

func (r *rig) source(url string) *couch.Source {
	source, err := couch.New(couch.Config{URL: url, Origin: r.origin, IncludeDesignDocs: r.designDocs})
	require.NoError(r.t, err)
	return source
}

func (r *rig) setActions(actions ...attach.Action) {
	r.cfg.WriteBack.Actions, r.cfg.WriteBack.Deletes = actions, ""
	for _, action := range actions {
		switch action {
		case attach.DeleteDoc, attach.SetTTL:
			r.cfg.WriteBack.Deletes = attach.IgnoreDeletes
		case attach.Purge:
			r.cfg.WriteBack.Admin = r.source(r.db.AdminURL)
		}
	}
}

func (r *rig) pipeline() *couchflow.Pipeline {
	r.t.Helper()
	source, cfg := r.source(r.url), r.cfg
	cfg.Source = cmp.Or[attach.Source](cfg.Source, source)
	var err error
	r.handler, err = attach.New(cfg)
	require.NoError(r.t, err)
	sink := couchflow.SinkFunc(func(ctx context.Context, b couchflow.Batch) error {
		if r.beforeSink != nil {
			if err := r.beforeSink(b.Changes[0]); err != nil {
				return err
			}
		}
		return r.sink.Write(ctx, b)
	})
	p, err := couchflow.New("test", append([]couchflow.Option{
		couchflow.WithSource(source), couchflow.WithAttachments(r.handler), couchflow.WithSink(sink), couchflow.WithLimits(couchflow.Limits{MaxChanges: 1}),
		couchflow.WithCheckpoints(r.checkpoints), couchflow.WithDLQ(r.deadLetters), couchflow.WithMeterProvider(r.meters),
		couchflow.WithLogger(slog.New(slog.NewTextHandler(&r.logs, nil))),
		couchflow.WithPolicy(couchflow.StageAttachments, couchflow.Policy{MaxAttempts: 5, MinBackoff: time.Millisecond}),
	}, r.options...)...)
	require.NoError(r.t, err)
	return p
}

func (r *rig) run() error { return r.pipeline().CatchUp(r.t.Context()) }

// runUntilIdle runs until the feed has nothing more, which it never does if write-backs loop.
func (r *rig) runUntilIdle() {
	r.t.Helper()
	for range 6 {
		p := r.pipeline()
		require.NoError(r.t, p.CatchUp(r.t.Context()))
		if p.Status().Counts.Read == 0 {
			return
		}
	}
	r.t.Fatal("the feed never becomes idle")
}

// once does something just before the sink first gets a change: after its files are
// copied, and before its write-back.
func (r *rig) once(do func()) {
	do = sync.OnceFunc(do)
	r.beforeSink = func(couchflow.Change) error { do(); return nil }
}

// intercept puts handle in front of the server, for the requests whose "METHOD path?query" matches.
func (r *rig) intercept(pattern string, handle func(w http.ResponseWriter, r *http.Request, server http.Handler)) {
	matches := regexp.MustCompile(pattern).MatchString
	r.url = testenv.Proxy(r.t, r.url, func(w http.ResponseWriter, req *http.Request, server http.Handler) {
		if matches(req.Method + " " + req.URL.RequestURI()) {
			handle(w, req, server)
		} else {
			server.ServeHTTP(w, req)
		}
	})
}

// before does something ahead of the first request that matches.
func (r *rig) before(pattern string, do func()) {
	do = sync.OnceFunc(do)
	r.intercept(pattern, func(w http.ResponseWriter, req *http.Request, server http.Handler) { do(); server.ServeHTTP(w, req) })
}

func (r *rig) countRequests(pattern string) *atomic.Int64 {
	var n atomic.Int64
	r.intercept(pattern, func(w http.ResponseWriter, req *http.Request, server http.Handler) {
		n.Add(1)
		server.ServeHTTP(w, req)
	})
	return &n
}

// lose makes the server deny having the files whose names start with "lost".
func (r *rig) lose() {
	r.intercept(`^GET .*/lost`, func(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
		http.Error(w, `{"error":"not_found","reason":"Document is missing attachment"}`, http.StatusNotFound)
	})
	r.denyBulkReads()
}

// denyBulkReads leaves a file's own path as the only way to get it.
func (r *rig) denyBulkReads() {
	r.intercept(`_bulk_get\?attachments`, func(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
		w.Header().Set("Content-Type", "multipart/mixed; boundary=b")
		_, _ = fmt.Fprint(w, "--b\r\n\r\n{\"error\":\"not_found\"}\r\n--b--")
	})
}

// doc returns the source's document, which does not exist if it is gone.
func (r *rig) doc(id string) gjson.Result { return gjson.Parse(r.db.Docs()[id].Body) }

func (r *rig) generation(id string) string { return strings.Split(r.db.Docs()[id].Rev, "-")[0] }

func (r *rig) delivered(id string) gjson.Result { return gjson.ParseBytes(r.sink.Last(id).Doc) }

// linked returns the content behind each link of a document.
func (r *rig) linked(doc gjson.Result) map[string]string {
	r.t.Helper()
	contents := map[string]string{}
	for name, link := range doc.Get("attachments_external").Map() {
		content, err := os.ReadFile(filepath.Join(r.root, link.Get("key").Str))
		require.NoError(r.t, err)
		require.EqualValues(r.t, len(content), link.Get("length").Int())
		contents[name] = string(content)
	}
	return contents
}

// objects returns the directory's contents by key.
func (r *rig) objects() map[string]string {
	objects := map[string]string{}
	require.NoError(r.t, fs.WalkDir(os.DirFS(r.root), ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() && !strings.HasPrefix(name, ".couchflow") {
			var content []byte
			content, err = os.ReadFile(filepath.Join(r.root, name))
			objects[name] = string(content)
		}
		return err
	}))
	return objects
}

func (r *rig) deadLetterCauses() map[string]string {
	deadLetters, err := r.deadLetters.List(r.t.Context(), couchflow.DLQQuery{Job: "test"})
	require.NoError(r.t, err)
	causes := map[string]string{}
	for _, deadLetter := range deadLetters {
		causes[deadLetter.Change.ID] = deadLetter.Cause
	}
	return causes
}

// requireCounts requires some counters, named without attachments_ and _total.
func (r *rig) requireCounts(want map[string]int) {
	r.t.Helper()
	text, got := r.scrape(), map[string]int{}
	for name := range want {
		match := regexp.MustCompile(`(?m)^changes_worker_attachments_` + name + `(?:_total)?\{.*\} (\d+)$`).FindStringSubmatch(text)
		require.NotNil(r.t, match, "there is no %s", name)
		got[name], _ = strconv.Atoi(match[1])
	}
	require.Equal(r.t, want, got)
}

// requireSkipped requires the reasons that were counted, and the others to be shown as 0.
func (r *rig) requireSkipped(want map[string]int) {
	r.t.Helper()
	series := regexp.MustCompile(`(?m)^changes_worker_attachments_skipped_total\{.*reason="(\w+)".*\} (\d+)$`).FindAllStringSubmatch(r.scrape(), -1)
	require.Len(r.t, series, 8)
	got := map[string]int{}
	for _, match := range series {
		if n, _ := strconv.Atoi(match[2]); n > 0 {
			got[match[1]] = n
		}
	}
	require.Equal(r.t, want, got)
}

// A countingStore counts its uploads, and lets a test spoil them.
type countingStore struct {
	blob.Store
	puts atomic.Int64
	// beforePut and statErr may be set between runs.
	beforePut func(context.Context, blob.Object) error
	statErr   error
}

func (f *countingStore) Put(ctx context.Context, o blob.Object) error {
	if f.beforePut != nil {
		if err := f.beforePut(ctx, o); err != nil {
			return err
		}
	}
	f.puts.Add(1)
	return f.Store.Put(ctx, o)
}

func (f *countingStore) Stat(ctx context.Context, key string) (blob.Info, error) {
	if f.statErr != nil {
		return blob.Info{}, f.statErr
	}
	return f.Store.Stat(ctx, key)
}

func (f *countingStore) Get(ctx context.Context, key string) (io.ReadCloser, blob.Info, error) {
	return f.Store.(blob.Getter).Get(ctx, key)
}

// refuse fails the uploads whose key ends so.
func (f *countingStore) refuse(suffix string, err error) {
	f.beforePut = func(_ context.Context, o blob.Object) error {
		if strings.HasSuffix(o.Key, suffix) {
			return err
		}
		return nil
	}
}

// kept stands for an attachment that a write keeps.
const kept = "\x00kept"

// files are contents by name. A name that ends in .txt is text, in .pdf a PDF, and any other an image.
type files = map[string]string

// with returns the _attachments member for some files.
func with(contents files) string {
	stubs := map[string]any{}
	for name, content := range contents {
		contentType := cmp.Or(map[string]string{".txt": "text/plain; charset=utf-8", ".pdf": "application/pdf"}[filepath.Ext(name)], "image/png")
		stubs[name] = map[string]any{"content_type": contentType, "data": b64(content)}
		if content == kept {
			stubs[name] = map[string]any{"stub": true}
		}
	}
	text, _ := json.Marshal(stubs)
	return `"_attachments":` + string(text)
}

func b64(content string) string { return base64.StdEncoding.EncodeToString([]byte(content)) }

func gzipped(content string) string {
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	_, _ = w.Write([]byte(content))
	_ = w.Close()
	return packed.String()
}

func noise(size int) string {
	content := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(size)}).Read(content)
	return string(content)
}

func names(object gjson.Result) (list []string) {
	for name := range object.ForEach {
		if object.IsObject() {
			list = append(list, name.Str)
		}
	}
	return list
}

func quote(text string) string { return rawjson.Quote(text) }

// sinkCopy returns the body of the nth change that the sink got.
func (r *rig) sinkCopy(n int) gjson.Result { return gjson.ParseBytes(r.sink.Changes()[n].Doc) }
