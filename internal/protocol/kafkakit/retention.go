package kafkakit

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/errs"
)

// settingsTimeout is short, since a job can start without the topic's settings.
const settingsTimeout = 5 * time.Second

// Inspect is [Topic.Check], and also returns the warnings about the topic's retention.
func (t *Topic) Inspect(ctx context.Context, client *kgo.Client) (warnings []string, err error) {
	if err := t.Check(ctx, client); err != nil {
		return nil, err
	}
	return t.retentionWarnings(ctx, client), nil
}

// FailOnWarnings returns the error of [Topic.Inspect], or else its warnings as a fatal error.
func FailOnWarnings(warnings []string, err error) error {
	if len(warnings) > 0 {
		return couchflow.Fatal(errors.New("kafka: " + strings.Join(warnings, "; ")))
	}
	return err
}

// retentionWarnings returns a warning if the topic's retention deletes the latest records
// of documents, unless the user allows that. If the brokers do not give the topic's
// settings, it only logs a warning, since the sink and the source work without that right.
func (t *Topic) retentionWarnings(ctx context.Context, client *kgo.Client) []string {
	if t.allowsExpiry {
		return nil
	}
	settings, err := t.retentionSettings(ctx, client)
	if err != nil {
		couchflow.EnvFrom(ctx).Logger.WarnContext(ctx, "the topic's retention was not checked, since its settings could not be read; "+
			"that takes the right DescribeConfigs", "topic", t.name, "error", err)
		return nil
	}
	limits := retentionLimits(settings)
	if len(limits) == 0 {
		return nil
	}
	option := errs.SettingName(errs.WithinField(ctx, t.component), "AllowExpiringTopic")
	return []string{fmt.Sprintf("the topic %s deletes even the latest record of a document (cleanup.policy=%s, %s), "+
		"so a consumer that starts later misses documents; set cleanup.policy=compact, or set %s if you want that",
		t.name, settings["cleanup.policy"], strings.Join(limits, ", "), option)}
}

// retentionLimits returns the settings by which a topic deletes records, as name=value.
func retentionLimits(settings map[string]string) (limits []string) {
	if !strings.Contains(settings["cleanup.policy"], "delete") {
		return nil
	}
	for _, name := range []string{"retention.ms", "retention.bytes"} {
		// Kafka takes -1 for no limit, and some operators write the largest number instead.
		limit, err := strconv.ParseInt(settings[name], 10, 64)
		if err == nil && limit >= 0 && limit != math.MaxInt64 {
			limits = append(limits, name+"="+settings[name])
		}
	}
	return limits
}

// retentionSettings returns the topic's effective settings, including the brokers' defaults.
func (t *Topic) retentionSettings(ctx context.Context, client *kgo.Client) (map[string]string, error) {
	ctx, cancel := context.WithTimeout(ctx, settingsTimeout)
	defer cancel()
	resource := kmsg.NewDescribeConfigsRequestResource()
	resource.ResourceType = kmsg.ConfigResourceTypeTopic
	resource.ResourceName = t.name
	resource.ConfigNames = []string{"cleanup.policy", "retention.ms", "retention.bytes"}
	req := kmsg.NewPtrDescribeConfigsRequest()
	req.Resources = []kmsg.DescribeConfigsRequestResource{resource}

	reply, err := req.RequestWith(ctx, client)
	if errors.Is(err, kerr.SaslAuthenticationFailed) {
		return nil, kerr.SaslAuthenticationFailed // The broker's own message may quote the secret.
	}
	if err != nil {
		return nil, err
	}
	if len(reply.Resources) != 1 {
		return nil, errors.New("the broker's reply does not describe the topic")
	}
	if err := kerr.ErrorForCode(reply.Resources[0].ErrorCode); err != nil {
		return nil, err
	}
	settings := map[string]string{}
	for _, config := range reply.Resources[0].Configs {
		if config.Value != nil {
			settings[config.Name] = *config.Value
		}
	}
	return settings, nil
}
