package kafkakit

import (
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/errs"
)

// OriginPlaceholder stands for the origin in the name of a sink's topic.
const OriginPlaceholder = "{origin}"

const (
	maxTopicBytes = 249
	// maxLiteralBytes leaves a template room for the hash of a long origin.
	maxLiteralBytes = 200
)

// Topics are a sink's topics, one for each origin. They have the checks of a [Topic], but make one
// request for any number of topics. They are safe for concurrent use.
type Topics struct {
	// template has the connection, and the name with the placeholder. It is never looked up.
	template *Topic

	logExpiry sync.Once

	mu     sync.Mutex
	byName map[string]*Topic
}

// ResolveTopics is like [Connection.Resolve], for a Topic that has [OriginPlaceholder].
func (c Connection) ResolveTopics(v *driverutil.Validator, deletedAdvice string) *Topics {
	name := c.Topic
	v.Refuse(len(name)-len(OriginPlaceholder) > maxLiteralBytes, "Topic", "may have at most %d characters beside %s", maxLiteralBytes, OriginPlaceholder)
	c.Topic = strings.Replace(name, OriginPlaceholder, "x", 1)
	template := c.Resolve(v, deletedAdvice)
	if template == nil {
		return nil
	}
	template.name = name
	return &Topics{template: template, byName: map[string]*Topic{}}
}

// Template returns a topic that stands for all of them. It gives the client's options and the
// cluster's id, and names the template in errors. It cannot be checked.
func (s *Topics) Template() *Topic { return s.template }

// NameFor returns the name of an origin's topic. No two origins get the same name.
func (s *Topics) NameFor(origin string) string {
	before, after, _ := strings.Cut(s.template.name, OriginPlaceholder)
	return before + escapeOrigin(origin, maxTopicBytes-len(before)-len(after)) + after
}

// escapeOrigin writes each byte that a topic's name cannot have as X and two hex digits, and X too.
// CouchDB's names have no capitals. A result over maxBytes is cut, and ends in XX and a hash.
// Users' topics have these names, so the format must never change.
func escapeOrigin(origin string, maxBytes int) string {
	var escaped []byte
	for _, b := range []byte(origin) {
		isLetter := 'a' <= b && b <= 'z' || 'A' <= b && b <= 'Z' && b != 'X'
		if isLetter || '0' <= b && b <= '9' || b == '.' || b == '_' || b == '-' {
			escaped = append(escaped, b)
		} else {
			escaped = fmt.Appendf(escaped, "X%02X", b)
		}
	}
	if len(escaped) <= maxBytes {
		return string(escaped)
	}
	hash := fmt.Sprintf("XX%.16x", sha256.Sum256([]byte(origin)))
	return string(escaped[:maxBytes-len(hash)]) + hash
}

func (s *Topics) topic(name string) *Topic {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.byName[name] == nil {
		s.byName[name] = &Topic{name: name, access: s.template.access}
	}
	return s.byName[name]
}

// Inspect is [Topic.Inspect] for the topic of the calling job's origin. If the job has no
// single origin, it tests the login, and the retention of the existing topics that fit the template.
func (s *Topics) Inspect(ctx context.Context, client *kgo.Client) (warnings []string, err error) {
	everyTopic := metadataRequest()
	everyTopic.Topics = nil
	reply, err := s.lookUp(ctx, client, everyTopic)
	if err != nil {
		return nil, err
	}
	if env := couchflow.EnvFrom(ctx); env.Origin != "" && !env.ManyOrigins {
		return s.topic(s.NameFor(env.Origin)).Inspect(ctx, client)
	}
	if err := s.template.checkAdvertised(ctx, reply.Brokers); err != nil {
		return nil, s.template.classify(ctx, client, err)
	}
	var names []string
	for _, described := range reply.Topics {
		if described.Topic != nil && s.fitsTemplate(*described.Topic) {
			names = append(names, *described.Topic)
		}
	}
	return s.expiryWarnings(ctx, client, names), nil
}

// fitsTemplate is false for every name if the template is only the placeholder, since then any topic would fit.
func (s *Topics) fitsTemplate(name string) bool {
	before, after, _ := strings.Cut(s.template.name, OriginPlaceholder)
	rest, hasPrefix := strings.CutPrefix(name, before)
	return before+after != "" && hasPrefix && len(rest) > len(after) && strings.HasSuffix(rest, after)
}

// CheckIfDue checks those of the named topics that have not passed a check in the last few seconds.
// It returns the failures of single topics by their names, or else an error about them all.
func (s *Topics) CheckIfDue(ctx context.Context, client *kgo.Client, names []string) (map[string]error, error) {
	due := map[string]*Topic{}
	for _, name := range names {
		if t := s.topic(name); t.isCheckDue() {
			due[name] = t
		}
	}
	if len(due) == 0 {
		return nil, nil
	}
	reply, err := s.lookUp(ctx, client, metadataRequest(slices.Collect(maps.Keys(due))...))
	if err != nil {
		return nil, err
	}
	failed := map[string]error{}
	var firstSeen []string
	for _, described := range reply.Topics {
		if described.Topic == nil || due[*described.Topic] == nil {
			continue
		}
		t := due[*described.Topic]
		delete(due, t.name)
		wasSeen := t.Partitions() > 0
		if err := t.checkDescription(ctx, client, described); err != nil {
			failed[t.name] = errs.OfOrigin(err)
			continue
		}
		t.markChecked()
		if !wasSeen {
			firstSeen = append(firstSeen, t.name)
		}
	}
	for name, t := range due {
		failed[name] = t.Wrap(errNotDescribed)
	}
	for _, warning := range s.expiryWarnings(ctx, client, firstSeen) {
		s.logExpiry.Do(func() { couchflow.EnvFrom(ctx).Logger.WarnContext(ctx, "the sink needs attention", "warning", warning) })
	}
	return failed, nil
}

// checkDescription checks the topic by what one broker has said about it.
func (t *Topic) checkDescription(ctx context.Context, client *kgo.Client, described kmsg.MetadataResponseTopic) error {
	err := t.update(described)
	switch {
	case !isUnknownTopic(err):
		return t.classify(ctx, client, err)
	case couchflow.EnvFrom(ctx).ManyOrigins:
		// The broker may only lag. The job tries the origin again, so the batch need not wait to be sure.
		return t.missingError()
	}
	return t.Check(ctx, client)
}

func (s *Topics) lookUp(ctx context.Context, client *kgo.Client, req *kmsg.MetadataRequest) (*kmsg.MetadataResponse, error) {
	if err := s.template.refreshToken(ctx); err != nil {
		return nil, s.template.Wrap(err)
	}
	requestCtx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	reply, err := req.RequestWith(requestCtx, client)
	if err != nil {
		return nil, s.template.classify(ctx, client, err)
	}
	s.template.clusterID.Store(reply.ClusterID)
	return reply, nil
}

// Failure classifies the error of a write to the named topics. If one of them may be gone, it
// makes their checks due, so that the next attempt finds out which.
func (s *Topics) Failure(ctx context.Context, client *kgo.Client, names []string, err error) error {
	if isUnknownTopic(err) {
		for _, name := range names {
			s.topic(name).makeCheckDue()
		}
	}
	return s.template.classify(ctx, client, err)
}

// expiryWarnings is [Topic.retentionWarnings], but has only one warning however many topics expire records.
func (s *Topics) expiryWarnings(ctx context.Context, client *kgo.Client, names []string) []string {
	slices.Sort(names)
	warnings := s.template.retentionWarnings(ctx, client, names...)
	if len(warnings) <= 1 {
		return warnings
	}
	return []string{fmt.Sprintf("%s; the same goes for %d more of the topics", warnings[0], len(warnings)-1)}
}
