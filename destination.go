package couchflow

import (
	"errors"
	"fmt"

	"github.com/couchflow/couchflow/internal/engine/optional"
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
	// Layout describes what decides where a document goes, such as "3 partitions", or is
	// empty. While it differs from that of the first load, the job has a warning.
	Layout string
}

// ErrDestinationReset reports a destination that was created anew since the checkpoint,
// and so lacks the documents before it. Its class is fatal.
var ErrDestinationReset = Fatal(errors.New("the destination was reset since the checkpoint"))

func destinationOf(sink Sink) Destination {
	if identifier, ok := optional.As[DestinationIdentifier](sink); ok {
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

// layoutWarnings has a warning if the checkpoint has passed documents that were placed by
// another layout of the destination.
func (c Checkpoint) layoutWarnings(now Destination) []string {
	then := c.Destination
	isComparable := then.Name == now.Name && then.Layout != "" && now.Layout != ""
	if c.Position == "" || !isComparable || then.Layout == now.Layout {
		return nil
	}
	return []string{fmt.Sprintf("%s had %s and now has %s, so a reader can get a document's older changes after its newer ones; create it anew, and reset the checkpoint",
		now.Name, then.Layout, now.Layout)}
}
