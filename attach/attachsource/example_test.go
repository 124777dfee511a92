package attachsource_test

import (
	"context"
	"fmt"
	"io"
	"strings"

	"github.com/couchflow/couchflow/attach/attachsource"
	"github.com/couchflow/couchflow/source/couch"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

// This asks a source for a file, as package attach does.
func Example() {
	server := couchtest.NewServer(couchtest.Config{})
	defer server.Close()
	rev, _ := server.DB("sites").Attach("site:1", "note.bin", "application/octet-stream", strings.NewReader("hello"), 5)
	source, err := couch.New(couch.Config{URL: server.DB("sites").URL()})
	if err != nil {
		panic(err)
	}
	query := attachsource.Query{ID: "site:1", Rev: rev, Names: []string{"note.bin"}, Mode: attachsource.Individual}
	err = source.ReadAttachments(context.Background(), query, func(file attachsource.Content) error {
		content, err := io.ReadAll(file.Body)
		fmt.Println(file.Name, string(content))
		return err
	})
	if err != nil {
		panic(err)
	}
	// Output: note.bin hello
}
