package dashboard_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"

	"github.com/couchflow/couchflow/jobs"
	"github.com/couchflow/couchflow/jobs/dashboard"
	"github.com/couchflow/couchflow/sink/sqlite"
)

func Example() {
	dir, err := os.MkdirTemp("", "example")
	if err != nil {
		panic(err)
	}
	defer func() { _ = os.RemoveAll(dir) }()
	state, err := sqlite.New(sqlite.Config{Path: filepath.Join(dir, "state.db")})
	if err != nil {
		panic(err)
	}
	defer func() { _ = state.Close() }()
	manager, err := jobs.New(jobs.Config{DB: state.DB()})
	if err != nil {
		panic(err)
	}
	handler := manager.Handler(jobs.HandlerConfig{Token: "a long secret", Dashboard: dashboard.New()})
	mux := http.NewServeMux()
	mux.Handle("/admin/sync/", http.StripPrefix("/admin/sync", handler))

	page := httptest.NewRecorder()
	mux.ServeHTTP(page, httptest.NewRequest(http.MethodGet, "/admin/sync/", nil))
	fmt.Println(page.Code, page.Header().Get("Content-Type"))
	// Output: 200 text/html; charset=utf-8
}
