package testkafka

import (
	"strings"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// Delete deletes a fake topic.
func (topic *Topic) Delete() {
	require.NoError(topic.t, topic.Fake.DeleteTopic(topic.Name))
}

// Recreate replaces a fake topic with an empty one of the same name.
func (topic *Topic) Recreate(partitions int32) { topic.RecreateWith(partitions, keepingAllRecords()) }

// RecreateWith is Recreate with the given settings. The others have Kafka's defaults.
func (topic *Topic) RecreateWith(partitions int32, settings map[string]string) {
	topic.Delete()
	require.NoError(topic.t, topic.Fake.CreateTopic(topic.Name, partitions, settings))
	topic.Client.PurgeTopicsFromClient(topic.Name)
}

// Fail makes the fake brokers answer count requests of one kind with code. If count
// is -1, they do so until the fault is removed.
func (topic *Topic) Fail(kind kmsg.Key, code *kerr.Error, count int) *kfake.FaultHandle {
	return topic.Fake.Fault(kfake.Fault{Keys: []kmsg.Key{kind}, Err: code, Count: count})
}

// A Refusal is a way in which a broker refuses a token.
type Refusal string

const (
	// ByChallenge is Kafka's way: the reason comes as a challenge, and the error after the client's answer.
	ByChallenge Refusal = "by a challenge"
	// ByError is an error in the first reply.
	ByError Refusal = "by an error"
)

// CheckTokens makes the fake brokers answer logins by OAUTHBEARER, which kfake lacks.
// A session ends at once, so a client logs in again before each request.
//
// The function accepts is given each token, and the extensions that came with it. A refusal
// quotes the token, as a careless broker's might. A client that never logs in is not turned away.
func (topic *Topic) CheckTokens(refusal Refusal, accepts func(token string, extensions []string) bool) {
	topic.Fake.ControlKey(kmsg.SASLHandshake.Int16(), func(req kmsg.Request) (kmsg.Response, error, bool) {
		topic.Fake.KeepControl()
		reply := req.ResponseKind().(*kmsg.SASLHandshakeResponse)
		if req.(*kmsg.SASLHandshakeRequest).Mechanism != "OAUTHBEARER" {
			reply.ErrorCode = kerr.UnsupportedSaslMechanism.Code
		}
		return reply, nil, true
	})
	topic.Fake.ControlKey(kmsg.SASLAuthenticate.Int16(), func(req kmsg.Request) (kmsg.Response, error, bool) {
		topic.Fake.KeepControl()
		reply := req.ResponseKind().(*kmsg.SASLAuthenticateResponse)
		message := string(req.(*kmsg.SASLAuthenticateRequest).SASLAuthBytes)
		_, login, hasToken := strings.Cut(strings.TrimRight(message, "\x01"), "auth=Bearer ")
		fields := strings.Split(login, "\x01")
		token, extensions := fields[0], fields[1:]
		switch {
		case hasToken && accepts(token, extensions):
			reply.SessionLifetimeMillis = 1
		case hasToken && refusal == ByChallenge:
			reply.SASLAuthBytes = []byte(`{"status":"invalid_token","token":"` + token + `"}`)
		default:
			reply.ErrorCode = kerr.SaslAuthenticationFailed.Code
			reply.ErrorMessage = new("wrong audience in " + token)
		}
		return reply, nil, true
	})
}
