package httpdriver_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/jobs"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/driver/httpdriver"
	"github.com/couchflow/couchflow/sink/sqlite"
)

// catchUp runs a job with the default three attempts, so that a fourth needs a restart.
func catchUp(t *testing.T, db *testenv.Couch, service http.HandlerFunc) {
	t.Helper()
	server := httptest.NewServer(service)
	defer server.Close()
	config := fmt.Sprintf(`{
		"name": "orders", "gateway": {"url": %q}, "retry": {"backoff_base_seconds": 0.01},
		"output": {"mode": "http", "target_url": %q}
	}`, db.URL, server.URL)
	file, err := jobs.Parse("config.json", []byte(config), []driver.Driver{httpdriver.New()})
	require.NoError(t, err)
	state, err := sqlite.New(sqlite.Config{Path: filepath.Join(t.TempDir(), "state.db")})
	require.NoError(t, err)
	defer func() { require.NoError(t, state.Close()) }()
	manager, err := jobs.New(jobs.Config{DB: state.DB()})
	require.NoError(t, err)
	require.NoError(t, manager.Apply(file))
	require.NoError(t, manager.CatchUp(t.Context()))
}

func TestOutageOf404sOutlastsTheAttemptsOfAJob(t *testing.T) {
	db := testenv.FakeCouch(t)
	db.Fill("doc", 30) // More than are sent at once, so one is stored before the last is sent.
	var mu sync.Mutex
	attempts := 0
	catchUp(t, db, func(w http.ResponseWriter, r *http.Request) {
		mu.Lock()
		defer mu.Unlock()
		if r.URL.Path == "/doc29" {
			attempts++
		}
		if attempts > 0 && attempts <= 4 {
			http.NotFound(w, r)
		}
	})
	// A restart that another document causes can send this one once more.
	require.GreaterOrEqual(t, attempts, 5)
}

func TestAChangeKeepsItsKeyWhenTheJobRestarts(t *testing.T) {
	testenv.EachCouch(t, func(t *testing.T, db *testenv.Couch) {
		db.Fill("doc", 50)
		var mu sync.Mutex
		keys, attempts := map[string]bool{}, map[string]int{}
		catchUp(t, db, func(w http.ResponseWriter, r *http.Request) {
			mu.Lock()
			defer mu.Unlock()
			keys[r.Header.Get("Idempotency-Key")] = true
			attempts[r.URL.Path]++
			if strings.HasPrefix(r.URL.Path, "/doc3") && attempts[r.URL.Path] <= 3 {
				w.WriteHeader(http.StatusServiceUnavailable)
			}
		})
		require.Len(t, keys, 50)
	})
}
