package main

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

// demonstrate syncs sample orders, and then changes them while the pipeline runs.
func demonstrate(ctx context.Context, sink sqlSink, filesDir string, out *console) error {
	server := couchtest.NewServer(couchtest.Config{})
	defer server.Close()
	orders := server.DB("orders")
	if err := addSampleOrders(orders); err != nil {
		return err
	}

	stored := make(chan string, 16)
	announce := func(_ context.Context, c couchflow.Change) error {
		stored <- fmt.Sprintf("%s %s", c.Op, c.ID)
		return nil
	}
	pipeline, err := newPipeline(orders.URL(), filesDir, sink, couchflow.WithAfterWrite(announce))
	if err != nil {
		return err
	}
	if err := pipeline.CatchUp(ctx); err != nil {
		return err
	}
	for len(stored) > 0 { // Only the later changes are shown one by one.
		<-stored
	}
	out.printLine("Synced %d orders from an embedded server into SQLite.", pipeline.Status().Counts.Written)
	if err := out.showRows(ctx, sink.DB()); err != nil {
		return err
	}
	if err := showFiles(filesDir, out); err != nil {
		return err
	}

	out.printLine("\nFollowing the feed, while order:2 is shipped and order:4 deleted.")
	running, stop := context.WithCancel(ctx)
	defer stop()
	group, running := errgroup.WithContext(running)
	group.Go(func() error { return pipeline.Run(running) })
	group.Go(func() error {
		defer stop()
		return changeOrders(running, orders, stored, out)
	})
	if err := group.Wait(); err != nil {
		return err
	}
	return out.showRows(ctx, sink.DB())
}

func addSampleOrders(orders *couchtest.DB) error {
	for i, item := range []string{"kettle", "lamp", "rug", "chair", "clock"} {
		order := fmt.Sprintf(`{"item":%q,"total":%d.95,"status":"new"}`, item, 19+15*i)
		if _, err := orders.Put(fmt.Sprintf("order:%d", i+1), order); err != nil {
			return err
		}
	}
	for _, id := range []string{"order:1", "order:3", "order:5"} {
		receipt := strings.NewReader("Thank you for " + id + ".\n")
		if _, err := orders.Attach(id, "receipt.txt", "text/plain", receipt, receipt.Size()); err != nil {
			return err
		}
	}
	return nil
}

func showFiles(filesDir string, out *console) error {
	names, err := fs.Glob(os.DirFS(filesDir), "attachments/[^.]*/*")
	out.printLine("\nCopied and verified %d attachments, to which their rows now link:", len(names))
	for _, name := range names {
		out.printLine("  %s", name)
	}
	return err
}

// changeOrders updates one order and deletes another, and waits for each change to be stored.
func changeOrders(ctx context.Context, orders *couchtest.DB, stored <-chan string, out *console) error {
	if _, err := orders.Put("order:2", `{"item":"lamp","total":34.95,"status":"shipped"}`); err != nil {
		return err
	}
	if err := showNextChange(ctx, stored, out); err != nil {
		return err
	}
	if _, err := orders.Delete("order:4"); err != nil {
		return err
	}
	return showNextChange(ctx, stored, out)
}

func showNextChange(ctx context.Context, stored <-chan string, out *console) error {
	select {
	case change := <-stored:
		out.printLine("  arrived: %s", change)
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
