package alldrivers_test

import (
	"fmt"
	"os"

	"github.com/couchflow/couchflow/jobs"
	"github.com/couchflow/couchflow/jobs/driver/alldrivers"
)

func Example() {
	config := `{
		"name": "orders",
		"gateway": {"url": "http://localhost:5984/orders"},
		"output": {"mode": "postgres", "host": "localhost", "database": "shop", "username": "app", "password": "secret"}
	}`
	file, err := jobs.Parse("config.json", []byte(config), alldrivers.New(os.Stdout))
	if err != nil {
		panic(err)
	}
	fmt.Println(file.Jobs, file.Warnings) // It is ready for a manager's Apply.
	// Output: [orders] []
}
