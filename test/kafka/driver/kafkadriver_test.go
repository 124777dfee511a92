package kafkadriver_test

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testauth"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/jobs"
	"github.com/couchflow/couchflow/jobs/driver/alldrivers"
	"github.com/couchflow/couchflow/sink/sqlite"
	"github.com/couchflow/couchflow/test/testkafka"
)

// catchUp runs a config file once, and returns what it wrote to standard output.
func catchUp(t *testing.T, config string) (string, error) {
	var stdout testenv.Buffer
	err := newManager(t, config, &stdout).CatchUp(t.Context())
	return stdout.String(), err
}

func newManager(t *testing.T, config string, stdout io.Writer) *jobs.Manager {
	drivers := alldrivers.New(stdout)
	file, err := jobs.Parse("config.json", []byte(config), drivers)
	require.NoError(t, err)
	require.Empty(t, file.Warnings)
	state, err := sqlite.New(sqlite.Config{Path: filepath.Join(t.TempDir(), "state.db")})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, state.Close()) })
	manager, err := jobs.New(jobs.Config{Drivers: drivers, DB: state.DB()})
	require.NoError(t, err)
	require.NoError(t, manager.Apply(file))
	return manager
}

func readerConfig(couchURL, kafkaKeys string) string {
	return fmt.Sprintf(`{"gateway":{"url":%q},"output":{"mode":"kafka","kafka":{%s}}}`, couchURL, kafkaKeys)
}

func workerConfig(kafkaKeys string) string {
	return fmt.Sprintf(`{"gateway":{"src":"kafka","kafka":{%s}},"output":{"mode":"stdout"}}`, kafkaKeys)
}

func topicKeys(topic *testkafka.Topic) string {
	return fmt.Sprintf(`"brokers":%q,"topic":%q`, strings.Join(topic.Brokers, ","), topic.Name)
}

func TestAReaderAndAWorkerLogInWithTokens(t *testing.T) {
	issuer := testauth.NewIssuer(t, nil)
	tokenFile := filepath.Join(t.TempDir(), "token")
	require.NoError(t, os.WriteFile(tokenFile, []byte("fixed\n"), 0o600))
	for name, login := range map[string]string{
		"client credentials": fmt.Sprintf(`{"token_url":%q,"client_id":%q,"client_secret":%q}`, issuer.OAuthURL, testauth.ClientID, testauth.ClientSecret),
		"a token file":       fmt.Sprintf(`{"token_file":%q}`, tokenFile),
		"a fixed token":      `{"bearer_token":"fixed"}`,
	} {
		t.Run(name, func(t *testing.T) {
			var hasLoggedIn atomic.Bool
			topic := testkafka.NewFake(t, 1)
			topic.CheckTokens(testkafka.ByChallenge, func(token string, extensions []string) bool {
				hasLoggedIn.Store(true)
				isIssued := issuer.Accepts(&http.Request{Header: http.Header{"Authorization": {"Bearer " + token}}})
				return (isIssued || token == "fixed") && slices.Equal(extensions, []string{"logicalCluster=one"})
			})
			keys := topicKeys(topic) + `,"sasl_extensions":{"logicalCluster":"one"},"auth":` + login
			db := testenv.FakeCouch(t)
			db.Put("order:1", `"text":"`+strings.Repeat("x", 5000)+`"`)

			_, err := catchUp(t, readerConfig(db.URL, keys+`,"compression":"zstd"`))
			require.NoError(t, err)
			assert.True(t, hasLoggedIn.Swap(false), "the reader logged in")
			assert.EqualValues(t, 4, topic.Records()[0].Attrs.CompressionType(), "the record is compressed with zstd")

			stdout, err := catchUp(t, workerConfig(keys))
			require.NoError(t, err)
			assert.True(t, hasLoggedIn.Load(), "the worker logged in")
			assert.Contains(t, stdout, "order:1")
		})
	}
}

func TestARefusedClientNamesItsKeys(t *testing.T) {
	issuer := testauth.NewIssuer(t, nil)
	keys := topicKeys(testkafka.NewFake(t, 1)) + fmt.Sprintf(`,"auth":{"token_url":%q,"client_id":"id","client_secret":"hunter3"}`, issuer.OAuthURL)
	for want, config := range map[string]string{
		"output.kafka.auth.client_secret":  readerConfig(testenv.FakeCouch(t).URL, keys),
		"gateway.kafka.auth.client_secret": workerConfig(keys),
	} {
		_, err := catchUp(t, config)
		require.ErrorContains(t, err, want)
		assert.NotContains(t, err.Error(), "hunter")
	}
}

func TestLoginErrorsNameTheirKeys(t *testing.T) {
	for login, want := range map[string]string{
		`"sasl_mechanism":"oauthbearer"`:                            "kafka.sasl_mechanism: oauthbearer needs a source of tokens in auth",
		`"sasl_mechanism":"plain","auth":{"token_file":"t"}`:        "kafka.sasl_mechanism: must be oauthbearer",
		`"sasl_mechanism":"plain","username":"app"`:                 "kafka.username: username and password are both needed",
		`"username":"app","auth":{"token_file":"t"}`:                "kafka.username: username and password cannot be combined",
		`"auth":{"username":"app","password":"p"}`:                  "kafka.username: auth takes only a source of tokens",
		`"auth":{"client_id":"id","client_secret":"s"}`:             "kafka.auth.token_url: is required",
		`"auth":{"token_file":"t"},"sasl_extensions":{"a-b":"one"}`: "kafka.sasl_extensions: must have names of letters only",
	} {
		keys := `"brokers":"127.0.0.1:1","topic":"orders",` + login
		for _, config := range []string{readerConfig("http://127.0.0.1:1/db", keys), workerConfig(keys)} {
			_, err := jobs.Parse("config.json", []byte(config), alldrivers.New(io.Discard))
			assert.ErrorContains(t, err, want)
		}
	}
}

func TestAnExpiringTopicNamesTheKeyThatAllowsIt(t *testing.T) {
	topic, db := testkafka.NewFake(t, 1), testenv.FakeCouch(t)
	topic.RecreateWith(1, nil)
	for key, config := range map[string]func(kafkaKeys string) string{
		"output.kafka.allow_expiring_topic":  func(kafkaKeys string) string { return readerConfig(db.URL, kafkaKeys) },
		"gateway.kafka.allow_expiring_topic": workerConfig,
	} {
		assert.ErrorContains(t, newManager(t, config(topicKeys(topic)), io.Discard).Check(t.Context()), key)
		assert.NoError(t, newManager(t, config(topicKeys(topic)+`,"allow_expiring_topic":true`), io.Discard).Check(t.Context()))
	}
}
