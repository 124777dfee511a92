// Package wire encodes what leaves the process as JSON: versioned records, stored changes,
// and the envelopes that sinks send. Users keep these, so the formats may only grow.
package wire
