// Package checkpointtest is the conformance suite for checkpoint stores and leasers. Every store of
// package checkpoint passes it, and yours can too:
//
//	func TestConformance(t *testing.T) {
//		checkpointtest.Run(t, func(t *testing.T) checkpointtest.Target {
//			return checkpointtest.Target{Store: newEmptyStore(t)}
//		})
//	}
package checkpointtest

import (
	"context"
	"errors"
	"reflect"
	"testing"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/suite"
)

// A Target is a store with nothing in it.
type Target struct {
	Store couchflow.CheckpointStore
	// Reopen, if it is set, returns a new store on the same storage, as the next process would have.
	// The suite does not use the earlier store again.
	Reopen func() couchflow.CheckpointStore
	// CutOff, if it is set, makes the storage unreachable until restore is called.
	CutOff func() (restore func())
}

// Run checks the contract of [couchflow.CheckpointStore], and the contracts of [couchflow.Leaser],
// [couchflow.OriginStore], [couchflow.ServerIdentifier] and [couchflow.VolatileStore] if the store
// has them. It calls newTarget once for each case, and starts the store itself.
func Run(t *testing.T, newTarget func(t *testing.T) Target) {
	t.Helper()
	newSubject := func(t *testing.T) *subject {
		return &subject{Target: newTarget(t), Harness: suite.NewHarness(t, job)}
	}
	suite.Run(t, append(cases(), originCases()...), func(t *testing.T) *subject {
		s := newSubject(t)
		suite.CheckAndStart(s.Harness, s.Store)
		return s
	})
	suite.Run(t, casesBeforeStart(), newSubject)
	RunLeaser(t, func(t *testing.T) couchflow.Leaser {
		s := newSubject(t)
		return suite.AsOrSkip[couchflow.Leaser](s.Harness, s.Store)
	})
}

const job = "checkpointtest"

// A subject is a target under test.
type subject struct {
	Target
	suite.Harness
}

func (s *subject) save(c couchflow.Checkpoint) {
	s.T.Helper()
	s.Must("Save", s.Store.Save(s.Ctx, c))
}

func (s *subject) expectStored(want couchflow.Checkpoint) {
	s.T.Helper()
	got, err := s.Store.Load(s.Ctx, want.Job)
	s.Must("Load", err)
	if found := suite.Difference(got, want); found != "" {
		s.T.Errorf("for the job %q, %s", want.Job, found)
	}
}

func (s *subject) expectNone(job string) {
	s.T.Helper()
	if _, err := s.Store.Load(s.Ctx, job); !errors.Is(err, couchflow.ErrNoCheckpoint) {
		s.T.Errorf("Load of the job %q should fail with ErrNoCheckpoint, and gave %v", job, err)
	}
}

// loadSaved loads the checkpoint of a job that has one, and returns the store's error.
func (s *subject) loadSaved(ctx context.Context) error {
	s.T.Helper()
	_, err := s.Store.Load(ctx, job)
	if errors.Is(err, couchflow.ErrNoCheckpoint) {
		s.T.Errorf("a failed Load gave ErrNoCheckpoint, so the job would read its feed from the beginning: %v", err)
	}
	return err
}

// at returns a checkpoint with few fields.
func at(position string, epoch int64) couchflow.Checkpoint {
	return couchflow.Checkpoint{Job: job, Position: position, Epoch: epoch, SavedAt: time.Date(2026, 12, 25, 4, 0, 0, 0, time.UTC)}
}

// full returns a checkpoint in which every field is set, including those of later releases.
func full() couchflow.Checkpoint {
	c := at("12-g1AAAA", 0)
	fillZeroFields(reflect.ValueOf(&c).Elem(), "")
	return c
}

// fillZeroFields gives each field of a struct that has no value a value of its own.
func fillZeroFields(v reflect.Value, path string) {
	for i := range v.NumField() {
		field, name := v.Field(i), path+v.Type().Field(i).Name
		if !field.IsZero() || !field.CanSet() {
			continue
		}
		switch field.Kind() {
		case reflect.String:
			field.SetString(`the "` + name + `" é`)
		case reflect.Int64:
			field.SetInt(1<<53 + 2*int64(i) + 1) // No float64 has this value.
		case reflect.Bool:
			field.SetBool(true)
		case reflect.Struct:
			fillZeroFields(field, name+".")
		}
	}
}
