package attach_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach"
	"github.com/couchflow/couchflow/blob/fileblob"
	"github.com/couchflow/couchflow/source/couch"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

func Example() {
	server := couchtest.NewServer(couchtest.Config{})
	defer server.Close()
	_, attachErr := server.DB("sites").Attach("site:1", "roof.png", "image/png", strings.NewReader("pixels"), 6)
	dir, dirErr := os.MkdirTemp("", "photos")
	defer func() { _ = os.RemoveAll(dir) }()

	source, sourceErr := couch.New(couch.Config{URL: server.DB("sites").URL()})
	store, storeErr := fileblob.New(fileblob.Config{Root: dir})
	files, filesErr := attach.New(attach.Config{Source: source, Store: store, Filter: attach.Filter{Types: []string{"image/*"}}})
	pipeline, err := couchflow.New("photos",
		couchflow.WithSource(source),
		couchflow.WithAttachments(files),
		couchflow.WithSink(couchflow.SinkFunc(func(_ context.Context, b couchflow.Batch) error {
			fmt.Println(b.Changes[0].Attachments[0].Key)
			return nil
		})),
	)
	if err = errors.Join(attachErr, dirErr, sourceErr, storeErr, filesErr, err); err == nil {
		err = pipeline.CatchUp(context.Background())
	}
	fmt.Println(err)
	// Output:
	// attachments/site:1/roof.png
	// <nil>
}
