package s3driver

import (
	"cmp"
	"errors"
	"os"

	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/internal/blocks"
)

func addresses() driver.Addresses {
	return driver.Addresses{Schemes: []string{"s3"}, Example: "s3://bucket/prefix", Parse: parseAddress}
}

// parseAddress records the endpoint that the environment names. Otherwise a job that is
// started without that variable would write to a bucket of the same name at Amazon.
func parseAddress(address string, _ driver.Env) (driver.Destination, error) {
	d, query, err := blocks.ParseBucket(address, "bucket", "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
	if err != nil {
		return d, err
	}
	server := cmp.Or(blocks.TakeParam(query, "endpoint", "endpoint_url"), os.Getenv("AWS_ENDPOINT_URL_S3"), os.Getenv("AWS_ENDPOINT_URL"))
	endpoint, err := blocks.Endpoint("endpoint_url", server)
	d.Settings = append(d.Settings, endpoint...)
	if region := cmp.Or(blocks.TakeParam(query, "region"), os.Getenv("AWS_REGION")); region != "" {
		d.Settings = append(d.Settings, blocks.Set("region", region))
	}
	if os.Getenv("AWS_ACCESS_KEY_ID") != "" {
		d.Settings = append(d.Settings,
			blocks.Secret("AWS_ACCESS_KEY_ID", "", "access_key_id"),
			blocks.Secret("AWS_SECRET_ACCESS_KEY", "", "secret_access_key"),
			blocks.Secret("AWS_SESSION_TOKEN", "", "session_token"))
	}
	return d, errors.Join(err, blocks.RefuseParams(query, "endpoint and region"))
}
