package gcsdriver

import (
	"errors"

	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/internal/blocks"
)

func addresses() driver.Addresses {
	return driver.Addresses{Schemes: []string{"gs"}, Example: "gs://bucket/prefix", Parse: parseAddress}
}

func parseAddress(address string, _ driver.Env) (driver.Destination, error) {
	d, query, err := blocks.ParseBucket(address, "bucket", "set GOOGLE_APPLICATION_CREDENTIALS")
	if err != nil {
		return d, err
	}
	endpoint, err := blocks.Endpoint("endpoint_url", blocks.TakeParam(query, "endpoint", "endpoint_url"))
	d.Settings = append(d.Settings, endpoint...)
	return d, errors.Join(err, blocks.RefuseParams(query, "endpoint"))
}
