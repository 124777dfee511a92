package sinktest_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"maps"
	"strings"
	"sync"
	"testing"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/sink"
	"github.com/couchflow/couchflow/sink/sinktest"
)

type Patient struct {
	Name   string `json:"name"`
	Number int64  `json:"number"`
	Ward   string `json:"ward,omitempty"`
}

func newPatient(n int) any {
	p := Patient{Name: fmt.Sprint("Patient ", n), Number: 1<<53 + int64(n)}
	if n%2 == 1 {
		p.Ward = "A"
	}
	return p
}

type patientRow struct {
	Patient
	rev string
}

// A patientTable takes only patients, and can be verified. It is correct, unless it is given a flaw.
type patientTable struct {
	couchflow.Sink
	flaw string
	mu   sync.Mutex
	rows map[couchflow.DocKey]patientRow
}

func (p *patientTable) Unwrap() couchflow.Sink { return p.Sink }

func (p *patientTable) key(key couchflow.DocKey) couchflow.DocKey {
	if p.flaw == "trims ids" {
		key.ID = strings.TrimSpace(key.ID)
	}
	return key
}

func (p *patientTable) save(_ context.Context, events []sink.Event[Patient]) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	var failed couchflow.BatchError
	for i, e := range events {
		key := p.key(e.Key())
		switch {
		case e.Doc == nil:
			delete(p.rows, key)
			continue
		case e.Doc.Name == "":
			failed.Add(i, couchflow.Reject(errors.New("a patient needs a name")))
			continue
		case p.flaw == "rounds numbers":
			e.Doc.Number = int64(float64(e.Doc.Number))
		case p.flaw == "keeps an earlier ward" && e.Doc.Ward == "":
			e.Doc.Ward = p.rows[key].Ward
		}
		p.rows[key] = patientRow{*e.Doc, e.Rev}
	}
	return failed.Err()
}

func (p *patientTable) lookup(_ context.Context, key couchflow.DocKey) (json.RawMessage, error) {
	row, ok := p.rows[p.key(key)]
	if !ok {
		return nil, nil
	}
	return json.Marshal(row.Patient)
}

func (*patientTable) CheckVerifiable() error { return nil }

func (p *patientTable) List(ctx context.Context, _ couchflow.Depth) iter.Seq2[couchflow.StoredDoc, error] {
	return func(yield func(couchflow.StoredDoc, error) bool) {
		for key, row := range maps.Clone(p.rows) {
			if key.Origin == couchflow.EnvFrom(ctx).Origin && !yield(couchflow.StoredDoc{Key: key, Rev: row.rev}, nil) {
				return
			}
		}
	}
}

func (p *patientTable) Compare(_ context.Context, changes []couchflow.Change, depth couchflow.Depth) ([]couchflow.Verdict, error) {
	verdicts := make([]couchflow.Verdict, len(changes))
	for i, c := range changes {
		var want Patient
		if err := json.Unmarshal(c.Doc, &want); err != nil {
			return nil, err
		}
		row, isStored := p.rows[c.Key()]
		comparesFields := depth == couchflow.DepthContents && p.flaw != "compares no field"
		switch {
		case !isStored && c.Op == couchflow.Upsert:
			verdicts[i] = couchflow.VerdictMissing
		case isStored && (c.Op != couchflow.Upsert || row.rev != c.Rev || comparesFields && row.Patient != want):
			verdicts[i] = couchflow.VerdictStale
		default:
			verdicts[i] = couchflow.VerdictSame
		}
	}
	return verdicts, nil
}

func TestConformanceOfAStruct(t *testing.T) {
	sinktest.Run(t, func(*testing.T) sinktest.Target {
		table := &patientTable{flaw: testenv.Flaw(), rows: map[couchflow.DocKey]patientRow{}}
		table.Sink = sink.Mirror(sink.Typed(table.save))
		target := sinktest.Target{Sink: table, Lookup: table.lookup, NewDoc: newPatient, SeparatesOrigins: true}
		if table.flaw == "is tested with one document" {
			target.NewDoc = func(int) any { return newPatient(1) }
		}
		return target
	})
}

func TestSuiteFindsFlawsOfAStruct(t *testing.T) {
	testenv.RequireSuiteFindsFlaws(t, "TestConformanceOfAStruct", map[string]string{
		"trims ids":                   "similar ids stay apart",
		"rounds numbers":              "numbers and text are exact",
		"keeps an earlier ward":       "a write leaves nothing of the earlier body",
		"compares no field":           "an upsert is missing",
		"is tested with one document": "a written document can be read back",
	})
}
