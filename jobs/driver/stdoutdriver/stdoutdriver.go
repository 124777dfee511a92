// Package stdoutdriver makes a stream of JSON lines reachable from config.
package stdoutdriver

import (
	"io"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/sink/stream"
)

// New returns the driver of the output mode stdout, which writes to w.
func New(w io.Writer) driver.Driver {
	// One sink for all jobs keeps their lines from interleaving.
	sink, err := stream.New(stream.Config{Writer: w})
	return driver.Driver{
		Name: "stdout", OutputType: "stdout",
		Output:       func() driver.Output { return &settings{sink, err} },
		Capabilities: driver.Capabilities{KeepsNoCopy: true},
	}
}

type settings struct {
	sink *stream.Sink
	err  error
}

func (s *settings) Open(driver.Env) (couchflow.Sink, error) { return s.sink, s.err }
