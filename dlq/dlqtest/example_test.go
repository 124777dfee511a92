package dlqtest_test

import (
	"context"
	"fmt"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/dlq/dlqtest"
)

// A test passes a function that returns such a target to Run.
func ExampleTarget() {
	target := dlqtest.Target{DLQ: dlq.NewMemory()}

	putErr := target.DLQ.Put(context.Background(), []couchflow.DeadLetter{{Job: "orders", Change: couchflow.Change{ID: "order:1"}}})
	count, countErr := target.DLQ.Count(context.Background(), "orders")
	fmt.Println(count, putErr, countErr)
	// Output: 1 <nil> <nil>
}
