package blocks

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/couchflow/couchflow/internal/tables/sqlsink"
	"github.com/couchflow/couchflow/jobs/driver"
)

// Tables are the keys of every SQL output.
type Tables struct {
	Table        string `json:"table" is:"main" doc:"The table for whole documents, if there is no mapping. The default is documents."`
	CreateTables bool   `json:"create_tables" is:"main" doc:"Create the mapping's missing tables, keys and columns."`
	KeyByOrigin  bool   `json:"key_by_origin" doc:"Add the column origin to the document table's key, so that several databases can share it."`

	AllowMixedOrigins bool `json:"allow_mixed_origins" doc:"Write to tables that hold another database's documents. Equal ids then overwrite each other."`
}

// Server says where a SQL server is.
type Server struct {
	URL      string `json:"url" is:"address" doc:"The whole address. Any of the keys below replaces that part of it."`
	Host     string `json:"host" is:"main,address" doc:"The server's name or address."`
	Port     uint16 `json:"port" is:"main,address" doc:"By default the engine's usual one."`
	Database string `json:"database" is:"main" doc:"The database; on Oracle, the service."`
	Username string `json:"username" alias:"user" is:"main"`
	Password string `json:"password" is:"main,secret"`
	SSL      bool   `json:"ssl" is:"main,address" doc:"Require TLS, and verify the certificate."`
	PoolMin  uint16 `json:"pool_min" doc:"Connections to keep open while idle."`
	PoolMax  uint16 `json:"pool_max" doc:"The most connections."`
}

// Address returns the server's URL, with params added to its query. An untrusted one
// may have only the safe parameters, since others name files or other hosts.
func (s Server) Address(env driver.Env, scheme string, safe []string, params url.Values) (string, error) {
	u := &url.URL{Scheme: scheme}
	switch {
	case s.PoolMax > 0 && s.PoolMin > s.PoolMax:
		return "", errors.New("PoolMin is above PoolMax")
	case s.URL == "" && s.Host == "":
		return "", errors.New("Host is required, unless there is a URL")
	case s.URL != "" && !strings.Contains(s.URL, "://"):
		if env.Untrusted || len(params) > 0 || s != (Server{URL: s.URL, PoolMin: s.PoolMin, PoolMax: s.PoolMax}) {
			return "", fmt.Errorf("URL must start with %s:// here", scheme)
		}
		return s.URL, nil // It is in the engine's own form.
	case s.URL != "":
		var err error
		if u, err = sqlsink.ParseURL(s.URL); err != nil {
			return "", err
		}
		// With any other, the engine would read it in a form of its own.
		if cmp.Or(map[string]string{"postgresql": "postgres", "mariadb": "mysql"}[u.Scheme], u.Scheme) != scheme || u.Opaque != "" {
			return "", fmt.Errorf("URL must start with %s://", scheme)
		}
	}
	if strings.ContainsAny(s.Host, "/@?#, ") || strings.Count(s.Host, ":") == 1 {
		return "", errors.New("Host is only a name or an IP address; put the rest in Port or URL")
	}
	if s.Host != "" || s.Port != 0 {
		port := u.Port()
		if s.Port != 0 {
			port = strconv.Itoa(int(s.Port))
		}
		u.Host = strings.TrimSuffix(net.JoinHostPort(cmp.Or(strings.Trim(s.Host, "[]"), u.Hostname()), port), ":")
	}
	password, _ := u.User.Password()
	if user := cmp.Or(s.Username, u.User.Username()); cmp.Or(s.Password, password) != "" {
		u.User = url.UserPassword(user, cmp.Or(s.Password, password))
	} else if user != "" {
		u.User = url.User(user)
	}
	if s.Database != "" {
		u.Path, u.RawPath = "/"+s.Database, ""
	}
	query := u.Query()
	if env.Untrusted {
		if u.Hostname() == "" || strings.ContainsAny(u.Host, "/%,@") || u.User.Username() == "" || len(u.Path) < 2 {
			return "", errors.New("a job made through the API needs one Host, a Username and a Database")
		}
		for name := range query {
			if !slices.Contains(safe, name) {
				return "", fmt.Errorf("URL may have only these parameters in a job made through the API: %s", strings.Join(safe, ", "))
			}
		}
	}
	maps.Copy(query, params)
	u.RawQuery = strings.ReplaceAll(query.Encode(), "+", "%20")
	return u.String(), nil
}

// SizePool applies the keys to a handle that has not been used.
func (s Server) SizePool(db interface {
	SetMaxOpenConns(int)
	SetMaxIdleConns(int)
}) {
	if s.PoolMax > 0 {
		db.SetMaxOpenConns(int(s.PoolMax))
	}
	if s.PoolMin > 0 {
		db.SetMaxIdleConns(int(max(s.PoolMin, min(s.PoolMax, 4))))
	}
}
