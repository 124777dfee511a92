// Package origins guards a destination that tells documents apart by id alone.
package origins

import (
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/couchflow/couchflow"
)

// A Guard admits one origin: the first that it sees. The zero value is ready.
type Guard struct{ first atomic.Pointer[string] }

// Admit returns a fatal error for any other origin. The caller adds the remedy.
func (g *Guard) Admit(origin string) error {
	if g.first.Load() == nil {
		g.first.CompareAndSwap(nil, new(origin))
	}
	if first := *g.first.Load(); first != origin {
		return couchflow.Fatal(fmt.Errorf("documents from %q and %q would overwrite each other", first, origin))
	}
	return nil
}

// ByPlace is a Guard for each of several places. The zero value is ready.
type ByPlace struct{ guards sync.Map }

// Admit is [Guard.Admit] for one place.
func (b *ByPlace) Admit(place, origin string) error {
	guard, known := b.guards.Load(place)
	if !known {
		guard, _ = b.guards.LoadOrStore(place, &Guard{})
	}
	return guard.(*Guard).Admit(origin)
}
