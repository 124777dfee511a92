package driver_test

import (
	"fmt"
	"strings"

	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/driver/sqlitedriver"
)

func ExampleFindEngine() {
	engine, err := driver.FindEngine([]driver.Driver{sqlitedriver.New()}, "sqlite")
	if err != nil {
		panic(err)
	}
	script, err := engine.DDL(driver.Env{}) // With no Mapping, this is the table for whole documents.
	if err != nil {
		panic(err)
	}
	firstLine, _, _ := strings.Cut(script, "\n")
	fmt.Println(firstLine)
	// Output: CREATE TABLE "documents" (
}
