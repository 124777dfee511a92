// Withservers runs a command with the real test servers up, and their URLs in
// its environment:
//
//	go run ./internal/testutil/testserver/withservers go test ./...
//
// A server whose variable is set already is used as it is. One that cannot be
// had is reported and left out, which is a failure if CI is "true".
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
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

func run(ctx context.Context, command []string, log io.Writer) (err error) {
	if len(command) == 0 {
		return errors.New("no command to run")
	}
	leftOut := ""
	kinds := []testserver.Kind{testserver.CouchDB, testserver.PostgreSQL, testserver.PgBouncer, testserver.MySQL, testserver.MariaDB, testserver.MinIO, testserver.Azurite}
	if gateway := testserver.SyncGateway; gateway.Installed() || os.Getenv(gateway.Variable) != "" {
		kinds = append(kinds, gateway)
	} else {
		_, _ = fmt.Fprintf(log, "%s: optional, and not named by %s; only its imitation is tested\n", gateway.Name, testserver.GatewayProgramVariable)
	}
	if oracle := testserver.Oracle; os.Getenv(oracle.Variable) == "" {
		_, _ = fmt.Fprintf(log, "%s: optional, and not named by %s; only its statements are tested\n", oracle.Name, oracle.Variable)
	}
	for _, kind := range kinds {
		if os.Getenv(kind.Variable) != "" {
			_, _ = fmt.Fprintf(log, "%s: using %s\n", kind.Name, kind.Variable)
			continue
		}
		server, startErr := provide(ctx, kind, log)
		if startErr != nil {
			leftOut += fmt.Sprintf("LEFT OUT: the tests that need %s. Set %s to a server of your own, or mend this: %v\n", kind.Name, kind.Variable, startErr)
			continue
		}
		defer func() { err = errors.Join(err, server.Close()) }()
	}
	// Each test that needs nginx starts one with a configuration of its own.
	if err := testserver.Nginx("").Install(ctx); err != nil {
		leftOut += fmt.Sprintf("LEFT OUT: the tests that need nginx, which could not be installed: %v\n", err)
	}
	defer func() { _, _ = io.WriteString(log, leftOut) }() // Last, where it is seen.
	if leftOut != "" && os.Getenv("CI") == "true" {
		return errors.New("CI may leave no test out")
	}

	cmd := exec.CommandContext(ctx, command[0], command[1:]...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	cmd.Cancel = func() error { return cmd.Process.Signal(os.Interrupt) }
	return cmd.Run()
}

func provide(ctx context.Context, kind testserver.Kind, log io.Writer) (*testserver.Server, error) {
	if !kind.Installed() {
		_, _ = fmt.Fprintf(log, "%s: installing into %s\n", kind.Name, testserver.CacheDir())
	}
	if err := kind.Install(ctx); err != nil {
		return nil, err
	}
	server, err := testserver.Start(ctx, kind, os.Getenv(testserver.PostgreSQL.Variable))
	if err != nil {
		return nil, err
	}
	_, _ = fmt.Fprintf(log, "%s: running\n", kind.Name)
	if server.AdminURL != "" {
		err = os.Setenv(testserver.GatewayAdminVariable, server.AdminURL)
	}
	return server, errors.Join(err, os.Setenv(kind.Variable, server.URL))
}
