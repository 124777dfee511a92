// Package kafkadriver makes Kafka reachable from config.
package kafkadriver

import (
	"crypto/tls"
	"errors"
	"strings"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/internal/blocks"
	sink "github.com/couchflow/couchflow/sink/kafka"
	source "github.com/couchflow/couchflow/source/kafka"
)

// New returns the driver of kafka, an output mode and a source.
func New() driver.Driver {
	return driver.Driver{Name: "kafka", Output: func() driver.Output { return &output{} }, Source: func() driver.Source { return &input{} }}
}

type connection struct {
	Brokers       []string `json:"brokers" is:"required,address" doc:"Each as host:port."`
	Topic         string   `json:"topic" is:"required" doc:"It must exist, and should be compacted."`
	SSL           bool     `json:"ssl" is:"main,address" doc:"Require TLS. Any key about certificates implies it."`
	SASLMechanism string   `json:"sasl_mechanism" is:"main,address" enum:"plain,scram-sha-256,scram-sha-512"`
	Username      string   `json:"username" is:"main" alias:"user"`
	Password      string   `json:"password" is:"main,secret"`
	blocks.TLS
}

// resolve also takes brokers that are joined by commas, as one variable has them.
func (c connection) resolve() (brokers []string, trust *tls.Config, err error) {
	if trust, err = c.Config(); trust == nil && c.SSL {
		trust = &tls.Config{}
	}
	return strings.FieldsFunc(strings.Join(c.Brokers, ","), func(r rune) bool { return r == ',' || r == ' ' }), trust, err
}

type output struct {
	connection
	MaxRecordBytes int `json:"max_record_bytes" doc:"At most the topic's max.message.bytes. By default 1,000,012."`
}

func (o *output) Open(driver.Env) (couchflow.Sink, error) {
	brokers, trust, err := o.resolve()
	if err != nil {
		return nil, err
	}
	return sink.New(sink.Config{
		Brokers: brokers, Topic: o.Topic, TLS: trust, SASLMechanism: o.SASLMechanism, Username: o.Username, Password: o.Password, MaxRecordBytes: o.MaxRecordBytes,
	})
}

type input struct {
	connection
	Group          string        `json:"group" is:"main" doc:"The consumer group, by default the job's id."`
	SessionTimeout time.Duration `json:"session_timeout_seconds" default:"15" doc:"How long a silent worker keeps its partitions."`
}

func (i *input) Open(driver.Env) (couchflow.Source, error) {
	brokers, trust, trustErr := i.resolve()
	opened, err := source.New(source.Config{
		Brokers: brokers, Topic: i.Topic, TLS: trust, SASLMechanism: i.SASLMechanism, Username: i.Username, Password: i.Password, Group: i.Group, SessionTimeout: i.SessionTimeout,
	})
	return opened, errors.Join(trustErr, err)
}
