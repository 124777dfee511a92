package kafkakit

import (
	"cmp"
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
	return t.retentionWarnings(ctx, client, t.name), nil
}

// FailOnWarnings returns the error of [Topic.Inspect], or else its warnings as a fatal error.
func FailOnWarnings(warnings []string, err error) error {
	if len(warnings) > 0 {
		return couchflow.Fatal(errors.New("kafka: " + strings.Join(warnings, "; ")))
	}
	return err
}

// retentionWarnings returns a warning for each named topic whose retention deletes the latest records
// of documents, unless the user allows that. If the brokers do not give the topics'
// settings, it only logs a warning, since the sink and the source work without that right.
func (t *Topic) retentionWarnings(ctx context.Context, client *kgo.Client, names ...string) (warnings []string) {
	if t.allowsExpiry || len(names) == 0 {
		return nil
	}
	byTopic, err := retentionSettings(ctx, client, names)
	if err != nil {
		couchflow.EnvFrom(ctx).Logger.WarnContext(ctx, "the topic's retention was not checked, since its settings could not be read; "+
			"that takes the right DescribeConfigs", "topic", t.name, "error", err)
	}
	option := errs.SettingName(errs.WithinField(ctx, t.component), "AllowExpiringTopic")
	for _, name := range names {
		settings := byTopic[name]
		if limits := retentionLimits(settings); len(limits) > 0 {
			warnings = append(warnings, fmt.Sprintf("the topic %s deletes even the latest record of a document (cleanup.policy=%s, %s), "+
				"so a consumer that starts later misses documents; set cleanup.policy=compact, or set %s if you want that",
				name, settings["cleanup.policy"], strings.Join(limits, ", "), option))
		}
	}
	return warnings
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

// retentionSettings returns the effective settings of each topic, including the brokers' defaults.
// With an error, it returns those of the topics that could be read.
func retentionSettings(ctx context.Context, client *kgo.Client, names []string) (map[string]map[string]string, error) {
	ctx, cancel := context.WithTimeout(ctx, settingsTimeout)
	defer cancel()
	req := kmsg.NewPtrDescribeConfigsRequest()
	for _, name := range names {
		resource := kmsg.NewDescribeConfigsRequestResource()
		resource.ResourceType = kmsg.ConfigResourceTypeTopic
		resource.ResourceName = name
		resource.ConfigNames = []string{"cleanup.policy", "retention.ms", "retention.bytes"}
		req.Resources = append(req.Resources, resource)
	}

	reply, err := req.RequestWith(ctx, client)
	if errors.Is(err, kerr.SaslAuthenticationFailed) {
		return nil, kerr.SaslAuthenticationFailed // The broker's own message may quote the secret.
	}
	if err != nil {
		return nil, err
	}
	if len(reply.Resources) != len(names) {
		return nil, errNotDescribed
	}
	byTopic := map[string]map[string]string{}
	var firstErr error
	for _, resource := range reply.Resources {
		if err := kerr.ErrorForCode(resource.ErrorCode); err != nil {
			firstErr = cmp.Or(firstErr, err)
			continue
		}
		settings := map[string]string{}
		for _, config := range resource.Configs {
			if config.Value != nil {
				settings[config.Name] = *config.Value
			}
		}
		byTopic[resource.ResourceName] = settings
	}
	return byTopic, firstErr
}
