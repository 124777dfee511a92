// Package optional finds optional interfaces behind wrappers, and forwards them to groups of drivers.
package optional

import (
	"context"
	"errors"
)

// As returns the first value that implements I, starting at v and following
// methods of the form Unwrap() T.
func As[I, T any](v T) (I, bool) {
	for {
		if found, ok := any(v).(I); ok {
			return found, true
		}
		wrapper, ok := any(v).(interface{ Unwrap() T })
		if !ok {
			var none I
			return none, false
		}
		v = wrapper.Unwrap()
	}
}

// A Group forwards Start and Check to drivers of type T. Env is couchflow.Env, which this
// package cannot name, since the root package imports it.
type Group[T, Env any] []T

type starter[Env any] interface {
	Start(context.Context, Env) error
}

// Start starts the members that can be started, in order.
func (g Group[T, Env]) Start(ctx context.Context, env Env) error {
	for _, member := range g {
		if starter, ok := As[starter[Env]](member); ok {
			if err := starter.Start(ctx, env); err != nil {
				return err
			}
		}
	}
	return nil
}

// Check returns the failures of all the members that can be checked.
func (g Group[T, Env]) Check(ctx context.Context) error {
	var errs []error
	for _, member := range g {
		if checker, ok := As[interface{ Check(context.Context) error }](member); ok {
			errs = append(errs, checker.Check(ctx))
		}
	}
	return errors.Join(errs...)
}
