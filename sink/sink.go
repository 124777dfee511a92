// Package sink has the sinks that need no other system. [Typed] hands batches of your own struct
// to a function, and [Memory] keeps documents for a test.
//
// The sinks for databases, object stores, HTTP and Kafka are in the packages below this one.
package sink

import "github.com/couchflow/couchflow"

// Mirror declares that s keeps the current state of each document, as a table, a cache or a search
// index does. The pipeline then also sends a Remove for each document that stops matching its filters,
// and delivers all documents again when its settings change. The sink must accept a Remove of a document
// that it never had. Mirror returns nil for a nil sink.
func Mirror(s couchflow.Sink) couchflow.Sink {
	if s == nil {
		return nil
	}
	return mirror{s}
}

type mirror struct{ couchflow.Sink }

func (mirror) Mirrors() bool { return true }

func (m mirror) Unwrap() couchflow.Sink { return m.Sink }
