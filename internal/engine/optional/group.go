package optional

import (
	"context"
	"errors"
)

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
