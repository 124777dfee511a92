package driverutil

import (
	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/errs"
)

// RejectUnlessOutage marks err as a rejection, unless it tells of an outage or has another class.
// The pipeline does the same with the errors of a transformer.
func RejectUnlessOutage(err error) error {
	if errs.IsOutage(err) {
		return err
	}
	return couchflow.Reject(err)
}
