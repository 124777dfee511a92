package jobs_test

import (
	"fmt"
	"strings"

	"github.com/couchflow/couchflow/jobs"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/driver/sqlitedriver"
)

func ExampleFileJob_DDL() {
	file, err := jobs.Parse("couchflow.json", []byte(`{
		"name": "orders",
		"gateway": {"url": "http://localhost:5984/orders"},
		"output": {"mode": "sqlite", "path": "shop.db"},
		"mapping": {"tables": [{"name": "orders", "primary_key": "id", "columns": {"id": "$._id", "status": "$.status"}}]}
	}`), []driver.Driver{sqlitedriver.New()})
	if err != nil {
		panic(err)
	}
	job, err := file.Job("orders")
	if err != nil {
		panic(err)
	}
	script, err := job.DDL("")
	if err != nil {
		panic(err)
	}
	firstStatement, _, _ := strings.Cut(script, ";")
	fmt.Println(firstStatement)
	// Output:
	// CREATE TABLE "orders" (
	//   "id" TEXT NOT NULL,
	//   "status" TEXT,
	//   PRIMARY KEY ("id")
	// )
}
