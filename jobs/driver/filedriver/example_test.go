package filedriver_test

import (
	"fmt"

	"github.com/couchflow/couchflow/jobs"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/driver/filedriver"
)

func Example() {
	config := `{
		"name": "orders",
		"gateway": {"url": "http://localhost:5984/orders"},
		"output": {"mode": "filesystem", "base_path": "lake"}
	}`
	file, err := jobs.Parse("config.json", []byte(config), []driver.Driver{filedriver.New()})
	if err != nil {
		panic(err)
	}
	fmt.Println(file.Jobs, file.Warnings) // It is ready for a manager's Apply.
	// Output: [orders] []
}
