package driver_test

import (
	"context"
	"fmt"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/jobs"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/driver/postgresdriver"
)

// logSettings are the keys of the output mode "log".
type logSettings struct {
	Label string `json:"label" is:"required" doc:"What to print before each id."`
}

func (s *logSettings) Open(driver.Env) (couchflow.Sink, error) {
	return couchflow.SinkFunc(func(_ context.Context, b couchflow.Batch) error {
		for _, c := range b.Changes {
			fmt.Println(s.Label, c.ID)
		}
		return nil
	}), nil
}

func Example() {
	drivers := []driver.Driver{{Name: "log", Output: func() driver.Output { return &logSettings{} }}}
	_, err := jobs.Parse("config.json", []byte(`{"gateway": {"url": "http://localhost:5984/orders"}, "output": {"mode": "log", "labels": "got"}}`), drivers)
	fmt.Println(err)
	// Output:
	// config.json:1: output.label: it is required
	// config.json:1: output.labels: the key is unknown; the nearest is label
}

func ExampleParseOutput() {
	drivers := []driver.Driver{postgresdriver.New()}
	destination, err := driver.ParseOutput(drivers, "postgres://app:secret@localhost/shop?sslmode=require")
	if err != nil {
		fmt.Println(err)
		return
	}
	for _, setting := range destination.Settings {
		if setting.Variable != "" {
			setting.Value = "${" + setting.Variable + "}"
		}
		fmt.Println(setting.Key, setting.Value)
	}
	// Output:
	// [url] postgres://app@localhost/shop?sslmode=require
	// [password] ${PGPASSWORD}
	// [create_tables] true
}
