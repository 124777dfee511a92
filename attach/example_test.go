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
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/sink"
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

func ExampleByOrigin() {
	server := couchtest.NewServer(couchtest.Config{})
	defer server.Close()
	_, annErr := server.DB("userdb-616e6e").Attach("profile", "me.png", "image/png", strings.NewReader("Ann"), 3)
	_, bobErr := server.DB("userdb-626f62").Attach("profile", "me.png", "image/png", strings.NewReader("Bob"), 3)
	dir, dirErr := os.MkdirTemp("", "photos")
	defer func() { _ = os.RemoveAll(dir) }()

	users, sourceErr := couch.NewMulti(couch.MultiConfig{Config: couch.Config{URL: server.URL()}, Databases: []string{"userdb-*"}})
	store, storeErr := fileblob.New(fileblob.Config{Root: dir})
	files, filesErr := attach.New(attach.Config{Source: attach.ByOrigin(users), Store: store})
	copies := sink.NewMemory()
	pipeline, err := couchflow.New("photos",
		couchflow.WithSource(users),
		couchflow.WithAttachments(files),
		couchflow.WithSink(copies),
		couchflow.WithCheckpoints(checkpoint.NewMemory()),
	)
	if err = errors.Join(annErr, bobErr, dirErr, sourceErr, storeErr, filesErr, err); err == nil {
		err = pipeline.CatchUp(context.Background())
	}
	for _, doc := range copies.Docs() {
		fmt.Println(doc.Attachments[0].Key)
	}
	fmt.Println(err)
	// Output:
	// attachments/userdb-616e6e/profile/me.png
	// attachments/userdb-626f62/profile/me.png
	// <nil>
}
