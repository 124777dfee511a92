package driver

import (
	"crypto/sha256"
	"io"
	"reflect"
	"sync"
)

// Resources hold what the jobs of one manager have in common, such as pools of connections.
// Drivers use them through [Share]. The zero value is ready, and is safe for concurrent use.
type Resources struct {
	mu   sync.Mutex
	open map[resourceKey]*resource
}

type resourceKey struct {
	kind                       reflect.Type
	untrusted, machineIdentity bool
	digest                     [sha256.Size]byte // The driver's key holds secrets.
}

type resource struct {
	value io.Closer
	users int
}

// Share returns the resource that another job has opened with the same key and type, or else calls open,
// which must do no I/O and must not call Share. The component must call release when it is closed, and the last
// release closes the resource. If env has no Resources, the resource is the caller's alone.
//
// The key must hold all that decides where the resource connects, how, and as whom, including passwords and
// the contents of certificates. Jobs that differ in [Env.Untrusted] or [Env.MachineIdentity] share nothing.
func Share[T io.Closer](env Env, key string, open func() (T, error)) (value T, release func() error, err error) {
	resources := env.Resources
	if resources == nil {
		resources = &Resources{}
	}
	fullKey := resourceKey{reflect.TypeFor[T](), env.Untrusted, env.MachineIdentity, sha256.Sum256([]byte(key))}
	shared, err := resources.acquire(fullKey, func() (io.Closer, error) { return open() })
	if err != nil {
		return value, nil, err
	}
	release = sync.OnceValue(func() error {
		if isLast := resources.release(fullKey); isLast {
			return shared.Close()
		}
		return nil
	})
	return shared.(T), release, nil
}

func (r *Resources) acquire(key resourceKey, open func() (io.Closer, error)) (io.Closer, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.open[key] == nil {
		value, err := open()
		if err != nil {
			return nil, err
		}
		if r.open == nil {
			r.open = map[resourceKey]*resource{}
		}
		r.open[key] = &resource{value: value}
	}
	r.open[key].users++
	return r.open[key].value, nil
}

// release leaves the closing of the resource to its caller, since that can take long.
func (r *Resources) release(key resourceKey) (isLast bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.open[key].users--
	if r.open[key].users > 0 {
		return false
	}
	delete(r.open, key)
	return true
}
