// Package suite holds what the exported conformance suites share. Users' tests link it, so it
// imports no test library.
package suite

import (
	"bytes"
	"context"
	"encoding/json"
	"reflect"
	"testing"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/engine/optional"
)

// A Case is a claim about a driver, and the function that checks it on a subject of type S.
type Case[S any] struct {
	Claim string
	Check func(S)
}

// Run runs each case as a subtest, on a new subject.
func Run[S any](t *testing.T, cases []Case[S], newSubject func(*testing.T) S) {
	t.Helper()
	for _, c := range cases {
		t.Run(c.Claim, func(t *testing.T) { c.Check(newSubject(t)) })
	}
}

// A Harness calls a driver as a pipeline would. Each suite's subject embeds one.
type Harness struct {
	T *testing.T
	// Ctx has the pipeline's [couchflow.Env].
	Ctx context.Context
}

// caseTimeout only ends a case whose driver hangs, so it is long.
const caseTimeout = 5 * time.Minute

// NewHarness returns a harness for the given job.
func NewHarness(t *testing.T, job string) Harness {
	ctx, cancel := context.WithTimeout(t.Context(), caseTimeout)
	t.Cleanup(cancel)
	return Harness{T: t, Ctx: couchflow.ContextWithEnv(ctx, couchflow.Env{Job: job})}
}

// WithEnv returns a harness whose Env is changed by edit.
func (h Harness) WithEnv(edit func(*couchflow.Env)) Harness {
	env := couchflow.EnvFrom(h.Ctx)
	edit(&env)
	return Harness{T: h.T, Ctx: couchflow.ContextWithEnv(h.Ctx, env)}
}

// Must ends the case if err is not nil.
func (h Harness) Must(what string, err error) {
	h.T.Helper()
	if err != nil {
		h.T.Fatalf("%s: %v", what, err)
	}
}

// Cancelled returns a context that has already ended.
func (h Harness) Cancelled() context.Context {
	ctx, cancel := context.WithCancel(h.Ctx)
	cancel()
	return ctx
}

// ExpectTransient checks that err is a transient failure.
func (h Harness) ExpectTransient(what string, err error) {
	h.T.Helper()
	if err == nil {
		h.T.Errorf("%s should fail as transient, and succeeded", what)
	} else if class := couchflow.ClassOf(err); class != couchflow.ClassTransient {
		h.T.Errorf("%s should fail as transient, and is %s: %v", what, class, err)
	}
}

// BeginOutage calls a target's CutOff, or skips the case if that is nil.
func (h Harness) BeginOutage(cutOff func() (restore func())) (restore func()) {
	h.T.Helper()
	if cutOff == nil {
		h.T.Skip("the target has no CutOff")
	}
	return cutOff()
}

// ExpectOutage checks that a call fails as transient. A driver may wait for its server,
// so the call has a timeout, as it would in a pipeline.
func (h Harness) ExpectOutage(what string, call func(context.Context) error) {
	h.T.Helper()
	ctx, cancel := context.WithTimeout(h.Ctx, time.Second)
	defer cancel()
	h.ExpectTransient(what+" in an outage", call(ctx))
}

// MustRecover repeats a call until it succeeds, to allow for connections that an outage has broken.
func (h Harness) MustRecover(what string, call func(context.Context) error) {
	h.T.Helper()
	const attempts = 20
	var err error
	for range attempts {
		err = call(h.Ctx)
		if err == nil || couchflow.ClassOf(err) != couchflow.ClassTransient {
			break
		}
	}
	h.Must(what+" after an outage", err)
}

// Parse decodes a JSON object, and keeps the digits of its numbers.
func (h Harness) Parse(doc []byte) (members map[string]any) {
	h.T.Helper()
	decoder := json.NewDecoder(bytes.NewReader(doc))
	decoder.UseNumber()
	h.Must("parse a body as a JSON object", decoder.Decode(&members))
	return members
}

// ExpectMembers checks that a body has each member of want, which is a JSON object, with exactly its value.
func (h Harness) ExpectMembers(c couchflow.Change, want []byte) {
	h.T.Helper()
	got := h.Parse(c.Doc)
	for name, value := range h.Parse(want) {
		if !reflect.DeepEqual(got[name], value) {
			h.T.Errorf("the member %s of document %.40q is %.100v, and should be %.100v", name, c.ID, got[name], value)
		}
	}
}

// Start starts the driver, if it is a [couchflow.Starter].
func Start[D any](h Harness, driver D) {
	h.T.Helper()
	if starter, ok := optional.As[couchflow.Starter](driver); ok {
		h.Must("Start", starter.Start(h.Ctx, couchflow.EnvFrom(h.Ctx)))
	}
}

// CheckAndStart checks the driver, if it is a [couchflow.Checker], and then starts it.
func CheckAndStart[D any](h Harness, driver D) {
	h.T.Helper()
	if checker, ok := optional.As[couchflow.Checker](driver); ok {
		h.Must("Check before Start", checker.Check(h.Ctx))
	}
	Start(h, driver)
}

// AsOrSkip returns the driver's optional interface I, or skips the case if it has none.
func AsOrSkip[I, D any](h Harness, driver D) I {
	h.T.Helper()
	found, ok := optional.As[I](driver)
	if !ok {
		h.T.Skipf("the driver does not implement %v", reflect.TypeFor[I]())
	}
	return found
}

// SimilarJobs returns job ids that a careless store would confuse.
func SimilarJobs() []string {
	return []string{"a", "A", "a/b", "a%2Fb", "a~2Fb", "a b", "a+b", "a_b", "é?#"}
}
