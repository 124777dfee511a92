// Package blame gives a class to an error that arose while a driver ran the user's code
// on one document, such as a transform of a mapping or an encoder.
package blame

import (
	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/outage"
)

// Document marks err as a rejection, unless it tells of an outage or has another class.
// The pipeline does the same with the errors of a transformer.
func Document(err error) error {
	if outage.Is(err) {
		return err
	}
	return couchflow.Reject(err)
}
