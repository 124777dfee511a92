// Package leaks_test proves that what a step removes from a document is stored nowhere.
package leaks_test

import (
	"context"
	"crypto/md5"
	"encoding/base64"
	"encoding/json"
	"flag"
	"fmt"
	"math/rand/v2"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/jobs"
	"github.com/couchflow/couchflow/process"
	"github.com/couchflow/couchflow/source/couch"
)

var seed = flag.Uint64("leaks.seed", 1, "chooses the documents, and which step meets which sink")

const (
	marker = "zqxmarker"
	// privateFile is attached, and oldFile was moved out of the source earlier.
	privateFile = marker + ".png"
	oldFile     = marker + "-old.png"
	// privateContent is the content of every private file.
	privateContent = marker + marker + marker
)

func encode(data []byte) string { return base64.StdEncoding.EncodeToString(data) }

func privateDigest() []byte {
	sum := md5.Sum([]byte(privateContent))
	return sum[:]
}

// traces returns the forms in which the marker or a private file could show.
func traces() []string {
	forms := []string{marker, encode(privateDigest())[:20], fmt.Sprintf("%x", privateDigest())}
	for shift := range 3 { // In base64, text looks different at each of three offsets.
		forms = append(forms, encode([]byte(marker[shift:shift+6])))
	}
	return forms
}

type named[T any] struct {
	name  string
	value T
}

type patient struct {
	Secret      string                     `json:"secret"`
	Scan        json.RawMessage            `json:"scan,omitempty"`
	Report      json.RawMessage            `json:"report,omitempty"`
	Links       json.RawMessage            `json:"attachments_external,omitempty"`
	Attachments map[string]json.RawMessage `json:"_attachments,omitempty"`
}

func scrub(_ context.Context, p *patient) error {
	*p = patient{Attachments: p.Attachments}
	delete(p.Attachments, privateFile)
	delete(p.Attachments, oldFile)
	return nil
}

// newSteps returns steps that each remove all that is private, and keep the file public.png.
func newSteps(t *testing.T) []named[couchflow.Transformer] {
	stubs := []string{"_attachments['" + privateFile + "']", "_attachments['" + oldFile + "']"}
	fields := []string{"secret", "scan", "report", "attachments_external"}
	return []named[couchflow.Transformer]{
		{"Keep", process.Keep("type", "_attachments['public.png']")},
		{"Drop", process.Drop(slices.Concat(stubs, fields)...)},
		{"Hash", process.Chain(process.Hash([]byte("key"), fields...), process.Drop(stubs...))},
		{"Typed", process.Typed(scrub)},
		{"Chain", process.Chain(process.Rename("secret", "moved.secret"), process.Drop("moved"), process.Typed(scrub))},
		{"FilterField", process.FilterField("type", "public")},
		{"Filter", process.Filter(func(c couchflow.Change) bool { return strings.HasPrefix(c.ID, "public") }).OrRemove()},
		{"mapping", process.Chain(process.Drop(stubs...),
			testsql.Mapping(t, `{"output_format": "json", "mapping": {"kind": "$.type", "files": "$._attachments"}}`))},
	}
}

// privateMembers returns the JSON members of a private document. Not every one has every kind of file.
func privateMembers(random *rand.Rand, secret string) string {
	data := encode([]byte(privateContent))
	link := fmt.Sprintf(`{"url":"file:///%s","key":"%[1]s","content_type":"image/png","length":27,"digest":"md5-%s"}`, marker, encode(privateDigest()))
	members := []string{
		`"type":"patient","secret":` + secret,
		fmt.Sprintf(`"_attachments":{"public.png":{"content_type":"image/png","data":"b2s="},%q:{"content_type":"image/png","data":%q}}`, privateFile, data),
	}
	for _, member := range []string{
		fmt.Sprintf(`"scan":{"@type":"blob","content_type":"image/png","data":%q}`, data),
		fmt.Sprintf(`"report":{"files":[{"name":%q,"data":%q}]}`, privateFile, data),
		fmt.Sprintf(`"attachments_external":{%q:%s,%q:%[2]s}`, privateFile, link, oldFile),
	} {
		if random.IntN(4) > 0 {
			members = append(members, member)
		}
	}
	return strings.Join(members, ",")
}

// fillDatabase fills a database. A document's id says where it is to fail.
func fillDatabase(db *testenv.Couch, random *rand.Rand) {
	const public = `"type":"public","_attachments":{"public.png":{"content_type":"image/png","data":"b2s="}}`
	secret := `"` + marker + `"`
	var docs []string
	add := func(id, members string) { docs = append(docs, fmt.Sprintf(`{"_id":%q,%s}`, id, members)) }
	for _, outcome := range []string{"passes", "fails-at-transform", "fails-at-upload", "fails-at-sink", "fails-at-write-back", "fails-at-after-write"} {
		add("public-"+outcome, public)
		add("private-"+outcome, privateMembers(random, secret))
		add("deleted-"+outcome, `"_deleted":true,`+privateMembers(random, secret))
	}
	add("private-wrong-type", privateMembers(random, `{`+secret+`:1}`))
	add("private-not-base64", fmt.Sprintf(`"type":"patient","report":{"files":{%s:"%s!"}}`, secret, marker))
	add("private-too-deep", privateMembers(random, strings.Repeat("[", 20_001)+secret+strings.Repeat("]", 20_001)))
	random.Shuffle(len(docs), func(i, j int) { docs[i], docs[j] = docs[j], docs[i] })
	db.Bulk(docs...)
}

// newFileQueue returns a queue with dead letters that have the whole body, as the first release stored them.
func newFileQueue(t *testing.T, f *fixture, origin string) couchflow.DLQ {
	queue := dlq.NewFile(filepath.Join(f.dir, "dead.jsonl"))
	t.Cleanup(func() { require.NoError(t, queue.Close()) })
	for _, id := range []string{"private-passes", "private-fails-at-transform", "private-too-deep"} {
		c := couchflow.Change{ID: id, Origin: origin, Doc: []byte(`{"secret":"` + marker + `"}`), Attachments: []couchflow.Attachment{{Name: privateFile}}}
		require.NoError(t, queue.Put(t.Context(), []couchflow.DeadLetter{{Job: jobID, Change: c, Stage: couchflow.StageTransform}}))
	}
	return queue
}

// A trial is one combination of components.
type trial struct {
	step         couchflow.Transformer
	openSink     func(*testing.T, *fixture) couchflow.Sink
	hasFileQueue bool
	copiesFiles  bool
}

func (tr trial) newJob(t *testing.T, f *fixture, db *testenv.Couch, random *rand.Rand) jobs.Job {
	source, err := couch.New(couch.Config{URL: db.URL, Origin: "clinic"})
	require.NoError(t, err)
	fails := couchflow.TransformerFunc(func(_ context.Context, c couchflow.Change) (couchflow.Change, error) {
		return c, f.fault("transform", c.ID)
	})
	steps := []couchflow.Transformer{process.Set("seen", true), tr.step}
	steps = slices.Insert(steps, random.IntN(len(steps)+1), couchflow.Transformer(fails))

	job := jobs.Job{ID: jobID, Options: []couchflow.Option{
		couchflow.WithSource(source),
		couchflow.WithTransformers(steps...),
		couchflow.WithSink(faultySink{tr.openSink(t, f), f, f.newBuffer("the changes")}),
		couchflow.WithAfterWrite(func(_ context.Context, c couchflow.Change) error { return f.fault("after-write", c.ID) }),
	}}
	if tr.hasFileQueue {
		job.DLQ = newFileQueue(t, f, "clinic")
	}
	if tr.copiesFiles {
		files, err := attach.New(attach.Config{
			Source:        faultyWriter{source, f},
			Store:         faultyStore{f.newStore(t, "files"), f},
			EmbeddedField: "report.files",
			Spool:         attach.Spool{Always: true, Threshold: 1, Dir: filepath.Join(f.dir, "spool")},
			WriteBack:     attach.WriteBack{Actions: []attach.Action{attach.DeleteAttachments}},
		})
		require.NoError(t, err)
		job.Options = append(job.Options, couchflow.WithAttachments(files))
	}
	return job
}

func (tr trial) run(t *testing.T, random *rand.Rand) {
	db := testenv.RealCouch(t)
	fillDatabase(db, random)
	f := newFixture(t)
	require.NoError(t, f.manager.Add(tr.newJob(t, f, db, random)))

	wantStages := []string{"after_write", "sink", "source", "transform"}
	if tr.copiesFiles {
		wantStages = slices.Insert(wantStages, 1, "attachments")
	}
	require.NoError(t, f.manager.CatchUp(t.Context()))
	requireNoTrace(t, f)

	var stages []string
	for _, deadLetter := range f.replay(t) {
		stages = append(stages, deadLetter.Get("stage").Str)
	}
	requireNoTrace(t, f)
	slices.Sort(stages)
	require.Equal(t, wantStages, slices.Compact(stages))

	f.isHealed.Store(true)
	deadLetters := f.replay(t)
	require.NoError(t, f.manager.CatchUp(t.Context()))
	requireNoTrace(t, f)
	for _, deadLetter := range deadLetters {
		require.NotContains(t, deadLetter.Get("doc_id").Str, "fails-at", deadLetter.Raw)
	}
	if tr.copiesFiles {
		require.Contains(t, f.places["the changes"](), "attachments/public-passes/", "a file that the step keeps is copied")
	}
	require.Contains(t, string(db.Must(http.MethodGet, "/private-passes", "")), `"`+privateFile+`":{"content_type"`, "the source keeps a file that was not copied")
}

func requireNoTrace(t *testing.T, f *fixture) {
	t.Helper()
	for place, content := range f.contents(t) {
		for _, trace := range traces() {
			if at := strings.Index(content, trace); at >= 0 {
				t.Fatalf("%s has what a step removed: %q", place, content[max(at-150, 0):at+len(trace)])
			}
		}
	}
}

func TestWhatAStepRemovesIsStoredNowhere(t *testing.T) {
	random := rand.New(rand.NewPCG(*seed, 0))
	steps := newSteps(t)
	// In each round, every step meets another sink. Every step gets both queues.
	for round := range 2 {
		sinkOrder := random.Perm(len(sinks))
		for i, step := range steps {
			sink := sinks[sinkOrder[i%len(sinks)]]
			tr := trial{step: step.value, openSink: sink.value, hasFileQueue: (round+i)%2 == 0, copiesFiles: round == 0 || random.IntN(2) == 0}
			trialRandom := rand.New(rand.NewPCG(*seed, random.Uint64()))
			t.Run(step.name+" to "+sink.name, func(t *testing.T) {
				t.Parallel()
				tr.run(t, trialRandom)
			})
		}
	}
}
