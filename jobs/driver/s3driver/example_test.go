package s3driver_test

import (
	"fmt"

	"github.com/couchflow/couchflow/jobs"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/driver/s3driver"
)

func Example() {
	config := `{
		"name": "orders",
		"gateway": {"url": "http://localhost:5984/orders"},
		"output": {"mode": "s3", "bucket": "lake", "region": "eu-west-1"}
	}`
	file, err := jobs.Parse("config.json", []byte(config), []driver.Driver{s3driver.New()})
	if err != nil {
		panic(err)
	}
	fmt.Println(file.Jobs, file.Warnings) // It is ready for a manager's Apply.
	// Output: [orders] []
}
