package oracle_test

import (
	"fmt"

	"github.com/sijms/go-ora/v2/network"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/sink/oracle"
)

// A sink of your own returns Classify(err) for each error of the driver.
func ExampleClassify() {
	err := oracle.Classify(&network.OracleError{ErrCode: 942, ErrMsg: "ORA-00942: table or view does not exist"})
	fmt.Println(couchflow.ClassOf(err))
	// Output: fatal
}
