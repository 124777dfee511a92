package driverutil

import (
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/couchflow/couchflow"
)

// An OriginGuard admits one origin: the first that it sees. The zero value is ready.
type OriginGuard struct{ first atomic.Pointer[string] }

// Admit returns a fatal error for any other origin. The caller adds the remedy.
func (g *OriginGuard) Admit(origin string) error {
	if g.first.Load() == nil {
		g.first.CompareAndSwap(nil, new(origin))
	}
	if first := *g.first.Load(); first != origin {
		return couchflow.Fatal(fmt.Errorf("documents from %q and %q would overwrite each other", first, origin))
	}
	return nil
}

// OriginGuards has an OriginGuard for each of several destinations. The zero value is ready.
type OriginGuards struct{ guards sync.Map }

// Admit is [OriginGuard.Admit] for one destination.
func (g *OriginGuards) Admit(destination, origin string) error {
	guard, known := g.guards.Load(destination)
	if !known {
		guard, _ = g.guards.LoadOrStore(destination, &OriginGuard{})
	}
	return guard.(*OriginGuard).Admit(origin)
}
