package postgresdriver_test

import (
	"fmt"

	"github.com/couchflow/couchflow/jobs"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/driver/postgresdriver"
)

func Example() {
	config := `{
		"name": "orders",
		"gateway": {"url": "http://localhost:5984/orders"},
		"output": {"mode": "postgres", "host": "localhost", "database": "shop", "username": "app", "password": "secret"}
	}`
	file, err := jobs.Parse("config.json", []byte(config), []driver.Driver{postgresdriver.New()})
	if err != nil {
		panic(err)
	}
	fmt.Println(file.Jobs, file.Warnings) // It is ready for a manager's Apply.
	// Output: [orders] []
}
