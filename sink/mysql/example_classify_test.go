package mysql_test

import (
	"fmt"

	driver "github.com/go-sql-driver/mysql"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/sink/mysql"
)

// A sink of your own returns Classify(err) for each error of the driver.
func ExampleClassify() {
	err := mysql.Classify(&driver.MySQLError{Number: 1062, Message: "Duplicate entry 'jane@example.com' for key 'patients.email'"})
	fmt.Println(couchflow.ClassOf(err), err)
	// Output: rejected Error 1062: Duplicate entry '...' for key 'patients.email'
}
