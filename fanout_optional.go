package couchflow

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/couchflow/couchflow/internal/engine/optional"
)

// A fan-out forwards these optional interfaces to its members.
var _ interface {
	Limiter
	Mirror
	EmptyChecker
	Eraser
	Warner
	LinkChecker
	DestinationIdentifier
	StateHolder
	Versioner
	ServerIdentifier
	ProgressKeeper
	DriftReporter
	OriginChecker
} = (*fanOut)(nil)

// Limits allows batches as large as the slowest member can write in a few rounds, so
// that a write does not run into its timeout.
func (f *fanOut) Limits() Limits {
	const rounds = 4
	l := Limits{Concurrency: math.MaxInt}
	smallestCapacity := math.MaxInt
	for _, m := range f.members {
		l.MaxChanges = max(l.MaxChanges, m.limits.MaxChanges)
		l.MaxBytes = max(l.MaxBytes, m.limits.MaxBytes)
		l.Concurrency = min(l.Concurrency, m.limits.Concurrency)
		l.EveryChange = l.EveryChange || m.limits.EveryChange
		l.EverySeq = l.EverySeq || m.limits.EverySeq
		l.Occurrences = l.Occurrences || m.limits.Occurrences
		smallestCapacity = min(smallestCapacity, min(m.limits.MaxChanges, fanOutStride)*m.limits.Concurrency*rounds)
		if wait := m.limits.MaxWait; wait > 0 {
			l.MaxWait = min(cmp.Or(l.MaxWait, wait), wait)
		}
	}
	l.MaxChanges = min(l.MaxChanges, smallestCapacity)
	return l
}

// Mirrors reports whether any member mirrors.
func (f *fanOut) Mirrors() bool {
	var byDefault UnmatchedAction
	return slices.ContainsFunc(f.members, func(m member) bool { return byDefault.removesFrom(m.sink) })
}

// IsEmpty reports whether every member that gets the removals of unmatched documents is empty.
func (f *fanOut) IsEmpty(ctx context.Context) (bool, error) {
	var unsupported error
	for i, m := range f.members {
		if !EnvFrom(ctx).Unmatched.removesFrom(m.sink) {
			continue
		}
		empty, err := as[EmptyChecker](m.sink).IsEmpty(ctx)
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

// Warnings returns the warnings of all the members.
func (f *fanOut) Warnings() (warnings []string) {
	for _, m := range f.members {
		warnings = append(warnings, as[Warner](m.sink).Warnings()...)
	}
	return warnings
}

// WatchDrift watches all the members.
func (f *fanOut) WatchDrift(ctx context.Context, report func(*Change, DriftPath)) context.Context {
	for _, m := range f.members {
		ctx = as[DriftReporter](m.sink).WatchDrift(ctx, report)
	}
	return ctx
}

// Destination joins the destinations of the members that have an instance.
func (f *fanOut) Destination() Destination {
	var names, instances, layouts []string
	for _, m := range f.members {
		if d := as[DestinationIdentifier](m.sink).Destination(); d.Instance != "" {
			names = append(names, d.Name)
			instances = append(instances, d.Instance)
			layouts = append(layouts, d.Layout)
		}
	}
	return Destination{Name: strings.Join(names, " or "), Instance: strings.Join(instances, " "), Layout: strings.Join(layouts, " and ")}
}

// CheckLinks passes if every member stores the links, or one member stores the links of all documents.
func (f *fanOut) CheckLinks(q LinkQuery) error {
	var errs []error
	for i, m := range f.members {
		if as[LinkChecker](m.sink).CheckLinks(LinkQuery{Field: q.Field, AllDocuments: true}) == nil {
			return nil
		}
		errs = append(errs, memberError(i, as[LinkChecker](m.sink).CheckLinks(q)))
	}
	return errors.Join(errs...)
}

// CheckManyOrigins returns the errors of all the members that cannot keep origins apart.
func (f *fanOut) CheckManyOrigins(ctx context.Context) error {
	var errs []error
	for i, m := range f.members {
		if checker, ok := optional.As[OriginChecker](m.sink); ok {
			errs = append(errs, memberError(i, checker.CheckManyOrigins(ctx)))
		}
	}
	return errors.Join(errs...)
}

// HoldsState reports whether every member holds state.
func (f *fanOut) HoldsState() bool {
	return !slices.ContainsFunc(f.members, func(m member) bool { return !holdsState(m.sink) })
}

// Version joins the versions of the members, whose order does not matter.
func (f *fanOut) Version() string {
	var versions []string
	for _, m := range f.members {
		versions = append(versions, as[Versioner](m.sink).Version())
	}
	slices.Sort(versions)
	return fmt.Sprintf("%q", versions)
}

// ServerInstance joins the instances of the members that have one.
func (f *fanOut) ServerInstance(ctx context.Context) (string, error) {
	var instances []string
	for i, m := range f.members {
		instance, err := as[ServerIdentifier](m.sink).ServerInstance(ctx)
		if err != nil {
			return "", memberError(i, err)
		}
		if instance != "" {
			instances = append(instances, instance)
		}
	}
	slices.Sort(instances)
	return strings.Join(instances, " "), nil
}

// KeepsProgress reports whether any member does.
func (f *fanOut) KeepsProgress() bool {
	return slices.ContainsFunc(f.members, func(m member) bool { return progressKeeperOf(m.sink) != nil })
}

// LoadProgress returns a sequence only if every member has recorded that one. Any other
// member would lack the documents before it.
func (f *fanOut) LoadProgress(ctx context.Context) (string, error) {
	sequences := map[string]bool{}
	var sequence string
	for i, m := range f.members {
		sequence = ""
		if keeper := progressKeeperOf(m.sink); keeper != nil {
			var err error
			if sequence, err = keeper.LoadProgress(ctx); err != nil {
				return "", memberError(i, err)
			}
		}
		sequences[sequence] = true
	}
	if len(sequences) > 1 {
		EnvFrom(ctx).Logger.WarnContext(ctx, "the job does not take over from a sink's recorded progress, since the other sinks of the fan-out need the earlier documents")
		return "", nil
	}
	return sequence, nil
}

// SaveProgress goes on to the other members after one has failed.
func (f *fanOut) SaveProgress(ctx context.Context, p FeedProgress) error {
	var errs []error
	for i, m := range f.members {
		if keeper := progressKeeperOf(m.sink); keeper != nil {
			errs = append(errs, memberError(i, keeper.SaveProgress(ctx, p)))
		}
	}
	return errors.Join(errs...)
}
