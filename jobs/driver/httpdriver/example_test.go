package httpdriver_test

import (
	"fmt"

	"github.com/couchflow/couchflow/jobs"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/driver/httpdriver"
)

func Example() {
	config := `{
		"name": "orders",
		"gateway": {"url": "http://localhost:5984/orders"},
		"output": {"mode": "http", "target_url": "http://localhost:8000/orders"}
	}`
	file, err := jobs.Parse("config.json", []byte(config), []driver.Driver{httpdriver.New()})
	if err != nil {
		panic(err)
	}
	fmt.Println(file.Jobs, file.Warnings) // It is ready for a manager's Apply.
	// Output: [orders] []
}
