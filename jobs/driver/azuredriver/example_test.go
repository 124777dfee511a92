package azuredriver_test

import (
	"fmt"

	"github.com/couchflow/couchflow/jobs"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/driver/azuredriver"
)

func Example() {
	config := `{
		"name": "orders",
		"gateway": {"url": "http://localhost:5984/orders"},
		"output": {"mode": "azure", "account_name": "shop", "container": "lake"}
	}`
	file, err := jobs.Parse("config.json", []byte(config), []driver.Driver{azuredriver.New()})
	if err != nil {
		panic(err)
	}
	fmt.Println(file.Jobs, file.Warnings) // It is ready for a manager's Apply.
	// Output: [orders] []
}
