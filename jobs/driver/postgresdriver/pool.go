package postgresdriver

import (
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/internal/blocks"
	"github.com/couchflow/couchflow/sink/postgres"
)

// openSink returns a sink on the pool that the job shares with the others that connect alike.
func openSink(env driver.Env, cfg postgres.Config) (couchflow.Sink, error) {
	if env.Resources == nil {
		return postgres.New(cfg)
	}
	cfg.URL = withPoolSize(cfg.URL)
	key := blocks.DigestFiles(loginFiles(env, cfg.URL)...) + cfg.URL
	sink, release, err := blocks.ShareSink(env, key, cfg, postgres.New)
	if err != nil {
		return nil, err
	}
	return pooledSink{sink, release}, nil
}

type pooledSink struct {
	*postgres.Sink
	release func() error
}

func (s pooledSink) Close() error { return s.release() }

// withPoolSize adds the default size of the pool to a connection string, in either of its forms.
func withPoolSize(address string) string {
	separator := " "
	switch isURL := strings.Contains(address, "://"); {
	case strings.Contains(address, "pool_max_conns"):
		return address
	case isURL && strings.Contains(address, "?"):
		separator = "&"
	case isURL:
		separator = "?"
	}
	return fmt.Sprint(address, separator, "pool_max_conns=", blocks.SharedPoolSize)
}

var fileParam = regexp.MustCompile(`(?:passfile|sslcert|sslkey|sslrootcert)='?([^&\s']+)`)

// loginFiles returns the files from which pgx may read a password or certificates when it opens a pool.
func loginFiles(env driver.Env, address string) (paths []string) {
	for _, match := range fileParam.FindAllStringSubmatch(address, -1) {
		if path, err := url.QueryUnescape(match[1]); err == nil {
			paths = append(paths, path)
		}
	}
	if env.Untrusted {
		return paths
	}
	for _, variable := range []string{"PGPASSFILE", "PGSSLCERT", "PGSSLKEY", "PGSSLROOTCERT"} {
		paths = append(paths, os.Getenv(variable))
	}
	if home, err := os.UserHomeDir(); err == nil {
		for _, name := range []string{".pgpass", ".postgresql/postgresql.crt", ".postgresql/postgresql.key", ".postgresql/root.crt"} {
			paths = append(paths, filepath.Join(home, name))
		}
	}
	return paths
}
