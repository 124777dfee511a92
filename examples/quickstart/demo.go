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
func demonstrate(ctx context.Context, sink table, folder string, out *console) error {
	server := couchtest.NewServer(couchtest.Config{})
	defer server.Close()
	orders := server.DB("orders")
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

	stored := make(chan string, 16)
	pipeline, err := newPipeline(orders.URL(), folder, sink, couchflow.WithAfterWrite(func(_ context.Context, c couchflow.Change) error {
		stored <- fmt.Sprintf("%s %s", c.Op, c.ID)
		return nil
	}))
	if err != nil {
		return err
	}
	if err := pipeline.CatchUp(ctx); err != nil {
		return err
	}
	for len(stored) > 0 {
		<-stored
	}
	out.say("Synced %d orders from an embedded server into SQLite.", pipeline.Status().Counts.Written)
	if err := out.showRows(ctx, sink.DB()); err != nil {
		return err
	}
	if err := showFiles(folder, out); err != nil {
		return err
	}

	out.say("\nFollowing the feed, while order:2 is shipped and order:4 deleted.")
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

func showFiles(folder string, out *console) error {
	names, err := fs.Glob(os.DirFS(folder), "attachments/[^.]*/*")
	out.say("\nCopied and verified %d attachments, to which their rows now link:", len(names))
	for _, name := range names {
		out.say("  %s", name)
	}
	return err
}

func changeOrders(ctx context.Context, orders *couchtest.DB, stored <-chan string, out *console) error {
	for _, change := range []func() (string, error){
		func() (string, error) {
			return orders.Put("order:2", `{"item":"lamp","total":34.95,"status":"shipped"}`)
		},
		func() (string, error) { return orders.Delete("order:4") },
	} {
		if _, err := change(); err != nil {
			return err
		}
		select {
		case what := <-stored:
			out.say("  arrived: %s", what)
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}
