package testsoak_test

import (
	"crypto/md5"
	"encoding/json"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

const writesPerSecond = 40

// A writer is the application. Each document lists in "files" the MD5 of every file that
// it was given, so the source says what must be found even once they are moved out.
type writer struct {
	db             *testenv.Couch
	random         *rand.Rand
	orders         []string
	created, count int
	// expected has the content of each document as it was last written, or "" once it is
	// deleted. It lacks those whose last write had no answer, and those that are conflicted.
	expected   snapshot
	conflicted map[string]bool
	t          *testing.T
}

type document = map[string]any

func newWriter(t *testing.T, db *testenv.Couch, random *rand.Rand) *writer {
	return &writer{t: t, db: db, random: random, orders: testenv.Orders(500), expected: snapshot{}, conflicted: map[string]bool{}}
}

func (w *writer) start() (stop func()) { return repeat(w.t, w.write) }

// repeat calls write writesPerSecond times a second, until stop is called.
func repeat(t *testing.T, write func()) (stop func()) {
	var writing sync.WaitGroup
	stopping := make(chan struct{})
	writing.Go(func() {
		for tick := time.Tick(time.Second / writesPerSecond); ; {
			select {
			case <-stopping:
				return
			case <-tick:
				write()
			}
		}
	})
	stop = sync.OnceFunc(func() { close(stopping); writing.Wait() })
	t.Cleanup(stop)
	return stop
}

// write mostly makes new documents, whose loss no later change would hide, or changes
// recent ones, which the worker may be processing.
func (w *writer) write() {
	choice := w.random.IntN(100)
	if choice < 45 || w.created == 0 {
		w.created++
		w.save(w.revised(document{"_id": idOf(w.created)}), true)
		return
	}
	id := idOf(w.created - w.random.IntN(min(w.created, 10)))
	if choice%4 == 0 {
		id = idOf(1 + w.random.IntN(w.created))
	}
	status, text, err := w.db.Do(http.MethodGet, "/"+id, "")
	rev := gjson.GetBytes(text, "_rev").Str
	switch {
	case err != nil || status != http.StatusOK && status != http.StatusNotFound:
	case status == http.StatusNotFound:
		w.save(w.revised(document{"_id": id}), true)
	case choice < 55: // With conflicts, this makes another revision the winner.
		w.save(document{"_id": id, "_rev": rev, "_deleted": true}, true)
	case choice < 63: // A conflicting revision of the same generation, as a phone would push it.
		generation, _, _ := strings.Cut(rev, "-")
		w.save(w.revised(document{"_id": id, "_rev": fmt.Sprintf("%s-%016x%016x", generation, w.random.Uint64(), w.random.Uint64())}), false)
	default:
		w.save(w.revised(members(text)), true)
	}
}

func idOf(n int) string { return fmt.Sprint("order-", n) }

// members splits a JSON object into its members, whose values stay as raw text.
func members(text []byte) document {
	doc := document{}
	for name, value := range gjson.ParseBytes(text).ForEach {
		doc[name.Str] = json.RawMessage(value.Raw)
	}
	return doc
}

// revised gives doc another order's content, and perhaps a file, which may replace one.
func (w *writer) revised(doc document) document {
	content := members([]byte(w.orders[w.random.IntN(len(w.orders))]))
	delete(content, "_id")
	maps.Copy(doc, content)
	if w.random.IntN(4) > 0 {
		return doc
	}
	return w.withFile(doc, w.random.IntN(60_000))
}

func (w *writer) withFile(doc document, size int) document {
	file := make([]byte, size)
	for i := range file {
		file[i] = 'a' + byte(w.random.UintN(26))
	}
	kind := [][2]string{{"photo.jpg", "image/jpeg"}, {"notes.txt", "text/plain"}}[w.random.IntN(2)] // CouchDB compresses the second.
	for member, value := range map[string]any{"files": fmt.Sprintf("%x", md5.Sum(file)), "_attachments": document{"content_type": kind[1], "data": file}} {
		old, _ := doc[member].(json.RawMessage)
		byName := members(old)
		byName[kind[0]] = value
		doc[member] = byName
	}
	return doc
}

func (w *writer) save(doc document, isNewEdit bool) {
	body, _ := json.Marshal(document{"docs": []document{doc}, "new_edits": isNewEdit}) // It is made of JSON.
	status, reply, _ := w.db.Do(http.MethodPost, "/_bulk_docs", string(body))
	written := gjson.GetBytes(body, "docs.0")
	id := written.Get("_id").Str
	refusal := gjson.GetBytes(reply, "0.error").Str
	isDone := status == http.StatusCreated && refusal == "" && gjson.ValidBytes(reply)
	if !isNewEdit {
		w.conflicted[id] = true
	}
	if isDone {
		w.count++
	}
	switch {
	case w.conflicted[id] || !isDone && refusal != "conflict":
		delete(w.expected, id)
	case isDone && written.Get("_deleted").Bool():
		w.expected[id] = ""
	case isDone:
		w.expected[id] = without(written.Raw, "_rev", "_attachments", linksField)
	}
}

// addFile makes a document with a file that is large enough for the spool.
func (w *writer) addFile() { w.save(w.withFile(document{"_id": "last"}, 50_000), true) }

// touch makes a change that has no file.
func (w *writer) touch() { w.db.Put("touched", `"type":"note"`) }
