package testserver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/gofrs/flock"
)

// CacheDir returns the directory that holds the installations. For root it is outside
// the home directory, which the servers' account cannot enter.
func CacheDir() string {
	base, err := os.UserCacheDir()
	if os.Geteuid() == 0 {
		base = "/var/cache"
	} else if err != nil {
		base = os.TempDir()
	}
	return cmp.Or(os.Getenv("COUCHFLOW_TEST_CACHE"), filepath.Join(base, "couchflow-test"))
}

func (k Kind) home() string { return filepath.Join(CacheDir(), k.installName) }

// marker returns the path of the file that marks a finished installation.
func (k Kind) marker() string { return filepath.Join(k.home(), ".installed") }

// Installed reports whether Install has succeeded before.
func (k Kind) Installed() bool {
	if k.programVariable != "" {
		return os.Getenv(k.programVariable) != ""
	}
	_, err := os.Stat(k.marker())
	return err == nil
}

// Install fetches the server unless it is cached. Installations take turns, also
// across processes, since they share the caches of the package managers.
func (k Kind) Install(ctx context.Context) error {
	if k.Installed() {
		return nil
	}
	if err := os.MkdirAll(CacheDir(), 0o755); err != nil {
		return err
	}
	lock := flock.New(filepath.Join(CacheDir(), "install.lock"))
	if _, err := lock.TryLockContext(ctx, 100*time.Millisecond); err != nil {
		return err
	}
	defer func() { _ = lock.Close() }()
	if k.Installed() {
		return nil
	}
	if err := os.RemoveAll(k.home()); err != nil {
		return err
	}
	if err := k.install(ctx, k.home()); err != nil {
		return err
	}
	return os.WriteFile(k.marker(), nil, 0o644)
}

func fromCondaForge(spec string) func(context.Context, string) error {
	return func(ctx context.Context, dir string) error {
		if _, err := exec.LookPath("micromamba"); err != nil {
			return fmt.Errorf("put micromamba on the PATH, so that %s can be installed from conda-forge", spec)
		}
		return runCommand(exec.CommandContext(ctx, "micromamba", "create", "--yes", "--quiet", "--root-prefix", filepath.Join(CacheDir(), "mamba"),
			"--prefix", dir, "--override-channels", "--channel", "conda-forge", spec))
	}
}

// fromNPM installs a package and adds a link to Node.js, which may not be on the servers' PATH.
func fromNPM(spec string) func(context.Context, string) error {
	return func(ctx context.Context, dir string) error {
		node, err := exec.LookPath("node")
		if err != nil {
			return fmt.Errorf("put node and npm on the PATH, so that %s can be installed", spec)
		}
		if err := runCommand(exec.CommandContext(ctx, "npm", "install", "--prefix", dir, "--ignore-scripts", "--no-audit", "--no-fund", spec)); err != nil {
			return err
		}
		return os.Symlink(node, filepath.Join(dir, "node"))
	}
}

// fromDebian unpacks a package, and the dependencies that the system lacks, at
// the versions of the system's release. It needs no root and changes no system file.
func fromDebian(name string) func(context.Context, string) error {
	return func(ctx context.Context, dir string) error {
		if _, err := exec.LookPath("apt-get"); err != nil {
			return errors.New(name + " is installed with apt-get, which this system lacks")
		}
		state := filepath.Join(dir, "apt")
		for _, subdir := range []string{"lists/partial", "archives/partial"} {
			if err := os.MkdirAll(filepath.Join(state, subdir), 0o755); err != nil {
				return err
			}
		}
		for _, args := range [][]string{{"update"}, {"install", "--yes", "--reinstall", "--download-only", "--no-install-recommends", name}} {
			args = append(args, "-o", "Dir::State::lists="+filepath.Join(state, "lists"), "-o", "Dir::Cache="+state,
				"-o", "Dir::Cache::archives="+filepath.Join(state, "archives"), "-o", "Debug::NoLocking=1")
			if err := runCommand(exec.CommandContext(ctx, "apt-get", args...)); err != nil {
				return err
			}
		}
		packages, _ := filepath.Glob(filepath.Join(state, "archives", "*.deb"))
		for _, file := range packages {
			if err := runCommand(exec.CommandContext(ctx, "dpkg", "--extract", file, dir)); err != nil {
				return err
			}
		}
		return os.RemoveAll(state)
	}
}

// withDebianLibraries lets cmd find the libraries that fromDebian unpacked.
func withDebianLibraries(s *Server, cmd *exec.Cmd) *exec.Cmd {
	libraries, _ := filepath.Glob(filepath.Join(s.home, "usr/lib/*-linux-gnu"))
	older, _ := filepath.Glob(filepath.Join(s.home, "lib/*-linux-gnu"))
	cmd.Env = append(cmd.Env, "LD_LIBRARY_PATH="+strings.Join(append(libraries, older...), ":"))
	return cmd
}
