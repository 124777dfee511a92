package testserver

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
)

// Sync Gateway has two environment variables besides SyncGateway.Variable.
const (
	// GatewayAdminVariable holds the URL of a running server's admin API.
	GatewayAdminVariable = "COUCHFLOW_TEST_SYNC_GATEWAY_ADMIN_URL"
	// GatewayProgramVariable holds the path of a program to start.
	GatewayProgramVariable = "COUCHFLOW_TEST_SYNC_GATEWAY"
)

// SyncGateway keeps its buckets in files. No package has it, so it is never
// installed: GatewayProgramVariable must name a build.
var SyncGateway = Kind{
	Name: "Sync Gateway", Variable: "COUCHFLOW_TEST_SYNC_GATEWAY_URL", programVariable: GatewayProgramVariable,
	setUp: func(_ context.Context, s *Server) error {
		adminPort, adminErr := freePort()
		metricsPort, metricsErr := freePort()
		buckets := filepath.Join(s.dir, "buckets")
		if err := errors.Join(adminErr, metricsErr, os.Mkdir(buckets, 0o700), chownToServer(buckets)); err != nil {
			return err
		}
		s.AdminURL = "http://127.0.0.1:" + adminPort
		return s.writeFile("bootstrap.json", `{
"bootstrap": {"server": "rosmar://%s", "username": "x", "password": "x", "use_tls_server": false},
"api": {"public_interface": "127.0.0.1:%s", "admin_interface": "127.0.0.1:%s", "metrics_interface": "127.0.0.1:%s",
        "admin_interface_authentication": false, "metrics_interface_authentication": false},
"auth": {"bcrypt_cost": 10}}`, buckets, s.port, adminPort, metricsPort)
	},
	command: func(*Server) *exec.Cmd { return exec.Command(os.Getenv(GatewayProgramVariable), "bootstrap.json") },
	ready: func(ctx context.Context, s *Server) error {
		return errors.Join(answersOK(ctx, s.URL), answersOK(ctx, s.AdminURL))
	},
}
