package kafka

import (
	"context"
	"errors"
	"fmt"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/couchflow/couchflow"
)

// deletedTopicAdvice ends the errors about a topic that was deleted.
const deletedTopicAdvice = "reset the checkpoint of each job that publishes to it before you restart that job (in Go, with a new Sink), " +
	"since the topic lacks the earlier documents"

// writeError classifies an error of the client about a write to some topics.
func (s *Sink) writeError(ctx context.Context, topics []string, err error) error {
	withAdvice := func(advice string) error { return s.topic.Wrap(fmt.Errorf("%s: %w", advice, err)) }
	switch {
	case isTooLarge(err):
		// A broker refuses the records of a partition together, so the pipeline must split the batch.
		return couchflow.Reject(s.topic.Wrap(err))
	case errors.Is(err, kerr.UnsupportedCompressionType), errors.Is(err, kerr.UnsupportedForMessageFormat):
		return couchflow.Fatal(withAdvice(s.formatAdvice()))
	case errors.Is(err, kerr.InvalidRecord):
		// All our records have a key and the same form, so a broker that refuses one refuses them all.
		return couchflow.Fatal(withAdvice("the records are plain JSON, so turn off the topic's schema validation, " +
			"such as confluent.value.schema.validation"))
	case errors.Is(err, kerr.InvalidTimestamp):
		return withAdvice("this machine's clock and the broker's are too far apart")
	}
	if s.byOrigin != nil {
		return s.byOrigin.Failure(ctx, s.producer.client(), topics, err)
	}
	return s.topic.Failure(ctx, s.producer.client(), err)
}

func (s *Sink) formatAdvice() string {
	const topicFormat = "set the topic's message.format.version to 0.11 or later"
	if s.compression == "none" {
		return "the brokers refuse the format of the records; " + topicFormat
	}
	return "the brokers refuse the format of the records; set the sink's compression to none, or " + topicFormat
}

func isTooLarge(err error) bool {
	return errors.Is(err, kerr.MessageTooLarge) || errors.Is(err, kerr.RecordListTooLarge)
}
