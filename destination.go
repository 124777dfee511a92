package couchflow

import (
	"errors"
	"fmt"

	"github.com/couchflow/couchflow/internal/unwrap"
)

// A DestinationIdentifier is a [Sink] that can tell when its destination was deleted and
// created again. The pipeline keeps its answer in the checkpoint, and so notices that also
// if it happened while the job was stopped.
type DestinationIdentifier interface {
	// Destination is called after Start or Check has succeeded, and does no I/O.
	Destination() Destination
}

// A Destination is where a sink writes. It holds no address and no secret.
type Destination struct {
	// Name is for errors, such as "the Kafka topic orders".
	Name string
	// Instance changes when the destination of that name is created anew. It is empty
	// where that cannot be known.
	Instance string
}

// ErrDestinationReset reports a destination that was created anew since the checkpoint,
// and so lacks the documents before it. Its class is fatal.
var ErrDestinationReset = Fatal(errors.New("the destination was reset since the checkpoint"))

func destinationOf(sink Sink) Destination {
	if identifier, ok := unwrap.As[DestinationIdentifier](sink); ok {
		return identifier.Destination()
	}
	return Destination{}
}

// checkDestination returns an error if the checkpoint has passed documents that went to
// an earlier instance of the destination.
func (c Checkpoint) checkDestination(now Destination) error {
	then := c.Destination
	isComparable := then.Name == now.Name && then.Instance != "" && now.Instance != ""
	if c.Position == "" || !isComparable || then.Instance == now.Instance {
		return nil
	}
	return fmt.Errorf("%w: %s was deleted and created again, and lacks the earlier documents; reset the checkpoint to deliver them again",
		ErrDestinationReset, now.Name)
}
