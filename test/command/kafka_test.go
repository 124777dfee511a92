//go:build unix

package command_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testblob"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/internal/testutil/testworker"
	"github.com/couchflow/couchflow/sink/kafka"
	"github.com/couchflow/couchflow/test/testkafka"
)

const commandDir = "../../cmd/couchflow"

func TestMain(m *testing.M) {
	testblob.KeepOffClouds()
	m.Run()
}

func kafkaKeys(topic *testkafka.Topic) string {
	return fmt.Sprintf(`"brokers":%q,"topic":%q`, strings.Join(topic.Brokers, ","), topic.Name)
}

func TestKafkaWorkersShareOneFeedWhileTheyJoinAndDie(t *testing.T) {
	testenv.FullOnly(t)
	program := testenv.BuildLikeTests(t, commandDir)
	source, address, topic, dir := testenv.RealCouch(t), testsql.Postgres(t), testkafka.New(t, 12), t.TempDir()
	db := testsql.OpenPostgres(t, address)
	// Every process has both jobs: one reads for all, and all write.
	testworker.WriteConfig(t, dir, fmt.Sprintf(`{"state":{"url":%[1]q,"lease_seconds":4},"pipelines":[
		{"name":"reader","gateway":{"url":%[2]q},"output":{"mode":"kafka","kafka":{%[3]s}}},
		{"name":"writer","gateway":{"src":"kafka","kafka":{%[3]s,"group":%[4]q,"session_timeout_seconds":%[5]v}},
		 "output":{"mode":"postgres","url":%[1]q}},
		{"name":"files","gateway":{"src":"kafka","url":%[2]q,"kafka":{%[3]s,"group":"%[4]s-files","session_timeout_seconds":%[5]v}},
		 "output":{"mode":"filesystem","base_path":"out"},"attachments":{"enabled":true}}]}`,
		address, source.URL, kafkaKeys(topic), topic.Name, topic.SessionTimeout.Seconds()))
	join := func() *testworker.Process {
		return testworker.Start(t, dir, exec.CommandContext(t.Context(), program, "run", "--config", "config.json", "--listen", "127.0.0.1:0"))
	}
	// awaitMembers waits until the group has that size, and has then got further.
	awaitMembers := func(members int) {
		testenv.Eventually(t, fmt.Sprint("the group has ", members), func() bool { return topic.Members(topic.Name) == members })
		before := topic.Committed(topic.Name)
		testenv.Eventually(t, "it goes on", func() bool { return topic.Committed(topic.Name) > before+20 })
	}
	stopWriting := testworker.KeepWriting(t, source)
	workers := []*testworker.Process{join()}
	awaitMembers(1)
	workers = append(workers, join(), join())
	awaitMembers(3)
	workers[1].API().Await("writer", "replicas.#", "3")
	workers[0].Signal(syscall.SIGKILL)
	awaitMembers(2)
	workers = append(workers, join())
	awaitMembers(3)
	workers[1].Signal(syscall.SIGTERM)
	require.Zero(t, workers[1].Wait())
	awaitMembers(2)

	workers[2].Signal(syscall.SIGKILL)
	source.Put("photo", `"_attachments":{"a.txt":{"content_type":"text/plain","data":"aGk="}}`)
	stopWriting()
	testworker.AwaitEqual(t, source, db)
	testenv.Eventually(t, "the attachment has come from the original server", func() bool {
		content, _ := os.ReadFile(filepath.Join(dir, "out/attachments/photo/a.txt"))
		return string(content) == "hi"
	})
	testenv.Eventually(t, "everything is committed", func() bool { return topic.Committed(topic.Name) == topic.Size() })
	testenv.RequireSame(t, source.Docs(), testenv.Rows(t, db))
}

// BenchmarkKafkaWorkers delivers to a service that takes 50 ms a document, 16 at a time from each
// worker. It times from the first publishing, once the group has formed, to the last delivery.
func BenchmarkKafkaWorkers(b *testing.B) {
	const docs, rounds = 8000, 3
	program := testenv.Build(b, commandDir)
	rate := func(workers int) float64 {
		var mu sync.Mutex
		seen, done := map[string]bool{}, make(chan struct{})
		service := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			_, _ = io.Copy(io.Discard, r.Body)
			<-time.After(50 * time.Millisecond)
			mu.Lock()
			defer mu.Unlock()
			if !seen[r.URL.Path] {
				seen[r.URL.Path] = true
				if len(seen) == docs {
					close(done)
				}
			}
		}))
		defer service.Close()
		topic := testkafka.New(b, 12)
		for range workers {
			dir := b.TempDir()
			testworker.WriteConfig(b, dir, fmt.Sprintf(`{"name":%q,"gateway":{"src":"kafka","kafka":{%s}},"processing":{"max_concurrent":16},"output":{"mode":"http","target_url":%q}}`,
				topic.Name, kafkaKeys(topic), service.URL))
			p := testworker.Start(b, dir, exec.CommandContext(b.Context(), program, "run", "--config", "config.json"))
			defer func() { p.Signal(syscall.SIGTERM); require.Zero(b, p.Wait()) }()
		}
		testenv.Eventually(b, "the group has formed", func() bool { return topic.Members(topic.Name) == workers })
		sink, err := kafka.New(kafka.Config{Brokers: topic.Brokers, Topic: topic.Name})
		require.NoError(b, err)
		defer func() { require.NoError(b, sink.Close()) }()
		batch, began := testsql.Batch(testenv.Orders(docs)...), time.Now()
		require.NoError(b, sink.Write(b.Context(), couchflow.Batch{Changes: batch.Changes}))
		<-done
		return docs / time.Since(began).Seconds()
	}
	var one, four []float64
	for range rounds {
		one, four = append(one, rate(1)), append(four, rate(4))
	}
	slices.Sort(one)
	slices.Sort(four)
	b.ReportMetric(one[rounds/2], "docs/s-by-one")
	b.ReportMetric(four[rounds/2], "docs/s-by-four")
	b.ReportMetric(four[rounds/2]/one[rounds/2], "times")
}
