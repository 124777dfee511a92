package stdoutdriver_test

import (
	"fmt"
	"os"

	"github.com/couchflow/couchflow/jobs"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/driver/stdoutdriver"
)

func Example() {
	config := `{
		"name": "orders",
		"gateway": {"url": "http://localhost:5984/orders"},
		"output": {"mode": "stdout"}
	}`
	file, err := jobs.Parse("config.json", []byte(config), []driver.Driver{stdoutdriver.New(os.Stdout)})
	if err != nil {
		panic(err)
	}
	fmt.Println(file.Jobs, file.Warnings) // It is ready for a manager's Apply.
	// Output: [orders] []
}
