package testserver

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
)

// CouchDB is a single node with an admin.
var CouchDB = Kind{
	Name: "CouchDB", Variable: "COUCHFLOW_TEST_COUCHDB_URL",
	installName: "couchdb-3.3.1", install: fromCondaForge("couchdb=3.3.1"),
	setUp: func(_ context.Context, s *Server) error {
		// Without -name, Erlang opens no ports of its own.
		return configureCouchDB(s, "", "[couchdb]\nsingle_node = true\n[admins]\nadmin = secret\n")
	},
	command: couchDBCommand,
	ready:   func(ctx context.Context, s *Server) error { return answersOK(ctx, s.URL+"/_users") },
}

const couchDBArgs = `-kernel error_logger silent
-sasl sasl_error_logger false
+Bd -noinput
+sbwt none +sbwtdcpu none +sbwtdio none
`

// This build's default compression has been seen to damage documents.
const couchDBSettings = `[couchdb]
file_compression = none
database_dir = %[1]s/data
view_index_dir = %[1]s/data
[smoosh]
state_dir = %[1]s/data
[chttpd]
bind_address = 127.0.0.1
port = %[2]s
[log]
level = error
`

func configureCouchDB(s *Server, moreArgs, moreSettings string) error {
	s.URL = "http://admin:secret@127.0.0.1:" + s.port
	return errors.Join(
		s.writeFile("vm.args", "%s", couchDBArgs+moreArgs),
		s.writeFile("local.ini", "%s", fmt.Sprintf(couchDBSettings, s.dir, s.port)+moreSettings),
	)
}

func couchDBCommand(s *Server) *exec.Cmd {
	cmd := exec.Command(filepath.Join(s.home, "bin", "couchdb"))
	cmd.Env = []string{
		"COUCHDB_INI_FILES=" + filepath.Join(s.home, "lib/couchdb/etc/default.ini") + " " + filepath.Join(s.dir, "local.ini"),
		"COUCHDB_ARGS_FILE=" + filepath.Join(s.dir, "vm.args"),
	}
	return cmd
}

// BackUp copies the data directory of a CouchDB server. Its files are only ever
// appended to, so the server may be running.
func (s *Server) BackUp() error {
	return copyDir(filepath.Join(s.dir, "data"), filepath.Join(s.dir, "backup"))
}

// Restore replaces the data of a stopped CouchDB server with its last backup.
func (s *Server) Restore() error {
	return copyDir(filepath.Join(s.dir, "backup"), filepath.Join(s.dir, "data"))
}

// EraseShards deletes the documents of a stopped CouchDB node, as a new disk would.
func (s *Server) EraseShards() error { return os.RemoveAll(filepath.Join(s.dir, "data", "shards")) }

func copyDir(from, to string) error {
	if err := os.RemoveAll(to); err != nil {
		return err
	}
	if err := os.CopyFS(to, os.DirFS(from)); err != nil {
		return err
	}
	return filepath.WalkDir(to, func(path string, _ fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		return chownToServer(path)
	})
}
