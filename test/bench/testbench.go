// Package testbench holds the benchmarks that make bench runs. Each contender is a
// process of its own, built from the folder contender, so that its CPU time and
// memory are not those of the servers or the checks.
package testbench

import (
	"hash/crc32"
	"time"
)

// A Task is what a contender is to do.
type Task struct {
	Contender string
	// Source is a database. Destination is one too, or the endpoint of Bucket.
	Source, Destination, Bucket string
	// Mapping is a file, and State an empty folder.
	Mapping, State string
	// Profile, if it is set, begins the names of a CPU and a heap profile.
	Profile string
}

// A Result is what a contender measured of itself, from its first connection on.
type Result struct {
	// MachineCPU is that of all processes, so it has the servers' too.
	Elapsed, CPU, MachineCPU time.Duration
	Allocations              uint64
	PeakMiB                  float64
	// Discarded counts the documents that were, and Sum adds up the Checksum of each.
	Discarded, Sum uint64
}

// Checksum stands for a document that is not kept.
func Checksum(doc []byte) uint64 { return uint64(crc32.ChecksumIEEE(doc)) }
