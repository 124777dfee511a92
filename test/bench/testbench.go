// Package testbench holds the benchmarks that make bench runs. Each contender is a
// process of its own, built from the directory contender, so that its CPU time and
// memory are not those of the servers or the checks.
package testbench

import (
	"hash/crc32"
	"time"
)

// The contender "lookups" copies the document that a body names in ParentIDMember into its ParentMember.
const (
	ParentIDMember = "shop_id"
	ParentMember   = "shop"
)

// A Task is what a contender is to do.
type Task struct {
	Contender string
	// Source is the URL of a database. Destination is the URL of a SQL database, or the endpoint of Bucket.
	Source, Destination, Bucket string
	// Mapping is a file, and State an empty directory.
	Mapping, State string
	// Profile, if it is set, is the path prefix of a CPU and a heap profile.
	Profile string
}

// A Result is what a contender measured of itself, from its first connection on.
type Result struct {
	// MachineCPU is the CPU time of all processes, including the servers.
	Elapsed, CPU, MachineCPU time.Duration
	Allocations              uint64
	PeakMiB                  float64
	// Discarded counts the documents that were read and not stored. Sum adds up their checksums.
	Discarded, Sum uint64
	// Checked and Differences are those of a verification.
	Checked, Differences int64
}

// Checksum returns the checksum that proves that a discarded document was read.
func Checksum(doc []byte) uint64 { return uint64(crc32.ChecksumIEEE(doc)) }
