package couchflow

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
)

// This file forwards the optional interfaces of a sink to the members of a fan-out.

var _ interface {
	Mirror
	EmptyChecker
	Eraser
	Warner
	LinkChecker
	DestinationIdentifier
} = (*fanOut)(nil)

func memberError(index int, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("sink %d of the fan-out: %w", index+1, err)
}

// Mirrors reports whether any member does.
func (f *fanOut) Mirrors() bool {
	var byDefault UnmatchedAction
	return slices.ContainsFunc(f.members, func(m member) bool { return byDefault.appliesTo(m.sink) })
}

// IsEmpty reports whether all the members are that get the removals of unmatched documents.
func (f *fanOut) IsEmpty(ctx context.Context) (bool, error) {
	var unsupported error
	for i, m := range f.members {
		if !EnvFrom(ctx).Unmatched.appliesTo(m.sink) {
			continue
		}
		empty, err := isEmpty(ctx, m.sink)
		switch {
		case errors.Is(err, errors.ErrUnsupported):
			unsupported = err
		case err != nil || !empty:
			return false, memberError(i, err)
		}
	}
	return unsupported == nil, unsupported
}

// Erase goes on to the other members after one has failed.
func (f *fanOut) Erase(ctx context.Context, docs []Change) (Erasure, error) {
	var total Erasure
	var errs []error
	for i, m := range f.members {
		erasure, err := eraseFrom(ctx, m.sink, docs)
		total.Add(erasure)
		errs = append(errs, memberError(i, err))
	}
	return total, errors.Join(errs...)
}

// Warnings returns those of all the members.
func (f *fanOut) Warnings() (warnings []string) {
	for _, m := range f.members {
		warnings = append(warnings, warningsOf(m.sink)...)
	}
	return warnings
}

// Destination joins those of the members that have an instance.
func (f *fanOut) Destination() Destination {
	var names, instances, layouts []string
	for _, m := range f.members {
		if d := destinationOf(m.sink); d.Instance != "" {
			names = append(names, d.Name)
			instances = append(instances, d.Instance)
			layouts = append(layouts, d.Layout)
		}
	}
	return Destination{Name: strings.Join(names, " or "), Instance: strings.Join(instances, " "), Layout: strings.Join(layouts, " and ")}
}

// CheckLinks passes if every member stores the links, or one stores those of all documents.
func (f *fanOut) CheckLinks(q LinkQuery) error {
	var errs []error
	for i, m := range f.members {
		if checkLinks(m.sink, LinkQuery{Field: q.Field, AllDocuments: true}) == nil {
			return nil
		}
		errs = append(errs, memberError(i, checkLinks(m.sink, q)))
	}
	return errors.Join(errs...)
}
