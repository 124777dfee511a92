package testserver

import (
	"context"
	"os/exec"
	"path/filepath"
	"strings"
)

// The logins of the object stores, which a server of your own must have too.
const (
	MinIOKey       = "testkey"
	MinIOSecret    = "testsecret"
	AzuriteAccount = "test"
	AzuriteKey     = "dGVzdHNlY3JldA=="
)

// MinIO stands in for S3. It has a key to encrypt with, named "test".
var MinIO = Kind{
	Name: "MinIO", Variable: "COUCHFLOW_TEST_MINIO_URL",
	installName: "minio-2025.01.20", install: fromCondaForge("minio-server=2025.01.20"),
	command: func(s *Server) *exec.Cmd {
		cmd := exec.Command(filepath.Join(s.home, "bin", "minio"), "server", "data", "--address", "127.0.0.1:"+s.port, "--certs-dir", "certs", "--quiet")
		cmd.Env = []string{
			"MINIO_ROOT_USER=" + MinIOKey, "MINIO_ROOT_PASSWORD=" + MinIOSecret, "MINIO_KMS_SECRET_KEY=test:" + strings.Repeat("A", 43) + "=",
			"MINIO_UPDATE=off", "MINIO_BROWSER=off", "MINIO_CALLHOME_ENABLE=off",
		}
		return cmd
	},
	ready: func(ctx context.Context, s *Server) error { return answersOK(ctx, s.URL+"/minio/health/cluster") },
}

// Azurite stands in for Azure Blob Storage. Its URL is without the account.
var Azurite = Kind{
	Name: "Azurite", Variable: "COUCHFLOW_TEST_AZURITE_URL",
	installName: "azurite-3.37.0", install: fromNPM("azurite@3.37.0"),
	command: func(s *Server) *exec.Cmd {
		cmd := exec.Command(filepath.Join(s.home, "node"), filepath.Join(s.home, "node_modules", ".bin", "azurite-blob"),
			"--blobHost", "127.0.0.1", "--blobPort", s.port, "--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent")
		cmd.Env = []string{"AZURITE_ACCOUNTS=" + AzuriteAccount + ":" + AzuriteKey}
		return cmd
	},
	ready: acceptsConnections,
}
