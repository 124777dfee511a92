package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

// demonstrate copies sample orders from an embedded server, changes two, and copies again.
func demonstrate(ctx context.Context, opts options, out io.Writer) error {
	server := couchtest.NewServer(couchtest.Config{})
	defer server.Close()
	orders := server.DB("orders")
	opts.source = orders.URL()
	show := couchflow.WithAfterWrite(func(_ context.Context, c couchflow.Change) error {
		_, err := fmt.Fprintf(out, "  %s %s %s\n", c.Op, c.ID, c.Doc)
		return err
	})

	_, _ = fmt.Fprintln(out, "Copying three orders into SQLite, and the receipt of one into a directory:")
	for i, item := range []string{"kettle", "lamp", "rug"} {
		if _, err := orders.Put(fmt.Sprint("order:", i+1), fmt.Sprintf(`{"item":%q,"status":"new"}`, item)); err != nil {
			return err
		}
	}
	receipt := strings.NewReader("Thank you.\n")
	if _, err := orders.Attach("order:1", "receipt.txt", "text/plain", receipt, receipt.Size()); err != nil {
		return err
	}
	if err := copyDatabase(ctx, opts, out, show, couchflow.WithSequential()); err != nil {
		return err
	}

	_, _ = fmt.Fprintln(out, "\nResuming from the checkpoint, after order:2 was shipped and order:3 deleted:")
	_, putErr := orders.Put("order:2", `{"item":"lamp","status":"shipped"}`)
	_, deleteErr := orders.Delete("order:3")
	return errors.Join(putErr, deleteErr, copyDatabase(ctx, opts, out, show, couchflow.WithSequential()))
}
