package attachtest_test

import (
	"context"
	"fmt"
	"log"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach/attachtest"
)

// A test passes a function that returns such a target to Run. These are the steps of a case.
func ExampleTarget() {
	m := newMover("") // A handler whose source and store are maps.
	target := attachtest.Target{Handler: m, Put: m.put, Get: m.get, ReadCopy: m.readCopy, CountCopies: m.countCopies}

	ctx := context.Background()
	if err := target.Put(ctx, "site:1", map[string][]byte{"roof.png": []byte("pixels")}); err != nil {
		log.Fatal(err)
	}
	c, err := target.Get(ctx, "site:1")
	if err != nil {
		log.Fatal(err)
	}
	handled, err := target.Handler.Handle(ctx, couchflow.AttachmentRequest{Change: c, SourceDoc: c.Doc})
	if err != nil {
		log.Fatal(err)
	}
	content, err := target.ReadCopy(ctx, handled.Change, "roof.png")
	fmt.Println(string(content), err)
	// Output: pixels <nil>
}
