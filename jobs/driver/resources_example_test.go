package driver_test

import (
	"fmt"

	"github.com/couchflow/couchflow/jobs/driver"
)

type printingPool struct{}

func (printingPool) Close() error {
	fmt.Println("the pool is closed")
	return nil
}

func ExampleShare() {
	env := driver.Env{Resources: &driver.Resources{}} // A manager passes this to each driver's Open.
	open := func() (printingPool, error) {
		fmt.Println("the pool is opened")
		return printingPool{}, nil
	}
	_, releaseFirst, _ := driver.Share(env, "db://ann:secret@server", open)
	_, releaseSecond, _ := driver.Share(env, "db://ann:secret@server", open)
	_ = releaseFirst()
	fmt.Println("the first job has stopped")
	_ = releaseSecond()
	// Output:
	// the pool is opened
	// the first job has stopped
	// the pool is closed
}
