// Withservers runs a command with the real test servers up, and their URLs in
// its environment:
//
//	go run ./internal/testutil/testserver/withservers go test ./...
//
// If a server's variable is set already, that server is used. A server that cannot be
// installed or started is reported and its tests are skipped, which fails if CI is "true".
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"os/signal"
	"sync"
	"syscall"

	"github.com/couchflow/couchflow/internal/testutil/testserver"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, os.Args[1:], os.Stderr)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "withservers:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, command []string, output io.Writer) (err error) {
	if len(command) == 0 {
		return errors.New("no command to run")
	}
	servers := &serverSet{log: log.New(output, "", 0)}
	defer func() { err = errors.Join(err, servers.close()) }()
	servers.startAll(ctx)
	if len(servers.failures) > 0 && os.Getenv("CI") == "true" {
		return errors.New("a server is missing, and CI must run every test")
	}

	cmd := exec.CommandContext(ctx, command[0], command[1:]...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	cmd.Cancel = func() error { return cmd.Process.Signal(os.Interrupt) }
	return cmd.Run()
}

// A serverSet holds the servers that this program has started.
type serverSet struct {
	log *log.Logger

	mu       sync.Mutex
	running  []*testserver.Server
	failures []string
}

// startAll starts the servers in parallel, and returns when each is ready or has failed.
func (s *serverSet) startAll(ctx context.Context) {
	kinds := []testserver.Kind{testserver.CouchDB, testserver.MySQL, testserver.MariaDB, testserver.MinIO, testserver.Azurite}
	if gateway := testserver.SyncGateway; gateway.Installed() || os.Getenv(gateway.Variable) != "" {
		kinds = append(kinds, gateway)
	} else {
		s.log.Printf("%s: optional, and not named by %s; only its fake is tested", gateway.Name, testserver.GatewayProgramVariable)
	}
	if oracle := testserver.Oracle; os.Getenv(oracle.Variable) == "" {
		s.log.Printf("%s: optional, and not named by %s; only its statements are tested", oracle.Name, oracle.Variable)
	}

	var starting sync.WaitGroup
	for _, kind := range kinds {
		starting.Go(func() { s.start(ctx, kind, "") })
	}
	starting.Go(func() {
		s.start(ctx, testserver.PostgreSQL, "")
		s.start(ctx, testserver.PgBouncer, os.Getenv(testserver.PostgreSQL.Variable))
	})
	starting.Go(func() {
		// Each test that needs nginx starts its own, so nginx is only installed here.
		if err := testserver.Nginx("").Install(ctx); err != nil {
			s.addFailure("nginx, which could not be installed: %v", err)
		}
	})
	starting.Wait()
}

func (s *serverSet) start(ctx context.Context, kind testserver.Kind, upstream string) {
	if os.Getenv(kind.Variable) != "" {
		s.log.Printf("%s: using %s", kind.Name, kind.Variable)
		return
	}
	if err := s.installAndRun(ctx, kind, upstream); err != nil {
		s.addFailure("%s. Set %s to a server of your own, or fix this: %v", kind.Name, kind.Variable, err)
		return
	}
	s.log.Printf("%s: running", kind.Name)
}

// installAndRun starts a server, and puts its URLs in the environment.
func (s *serverSet) installAndRun(ctx context.Context, kind testserver.Kind, upstream string) error {
	if !kind.Installed() {
		s.log.Printf("%s: installing into %s", kind.Name, testserver.CacheDir())
	}
	if err := kind.Install(ctx); err != nil {
		return err
	}
	server, err := testserver.Start(ctx, kind, upstream)
	if err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.running = append(s.running, server)
	if server.AdminURL != "" {
		err = os.Setenv(testserver.GatewayAdminVariable, server.AdminURL)
	}
	return errors.Join(err, os.Setenv(kind.Variable, server.URL))
}

func (s *serverSet) addFailure(format string, args ...any) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.failures = append(s.failures, fmt.Sprintf(format, args...))
}

// close stops the servers. It also reports the failures, at the end of the output where they are seen.
func (s *serverSet) close() error {
	errs := make([]error, len(s.running))
	var stopping sync.WaitGroup
	for i, server := range s.running {
		stopping.Go(func() { errs[i] = server.Close() })
	}
	stopping.Wait()
	for _, failure := range s.failures {
		s.log.Print("LEFT OUT: the tests that need ", failure)
	}
	return errors.Join(errs...)
}
