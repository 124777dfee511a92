package blocks

import (
	"cmp"
	"database/sql"
	"fmt"
	"maps"
	"net"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/errs"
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
	Port     uint16 `json:"port" is:"main,address" doc:"By default the engine's usual port."`
	Database string `json:"database" is:"main" doc:"The database; on Oracle, the service."`
	Username string `json:"username" alias:"user" is:"main"`
	Password string `json:"password" is:"main,secret"`
	SSL      bool   `json:"ssl" is:"main,address" doc:"Require TLS, and verify the certificate."`
	PoolMin  uint16 `json:"pool_min" doc:"Connections to keep open while idle."`
	PoolMax  uint16 `json:"pool_max" doc:"The most connections, which all the jobs that connect alike share. The default is 12."`

	Params map[string]string `json:"params" is:"secret,config_only" doc:"Secret parameters to add to the URL, such as sslpassword. Not for jobs made through the API."`
}

// Address returns the server's URL, with params added to its query. The URL must have one of
// the schemes, of which the first is the usual one. In a job made through the API it may
// have only the safe parameters, because others can name files or other hosts.
func (s Server) Address(env driver.Env, schemes, safe []string, params url.Values) (string, error) {
	u := &url.URL{Scheme: schemes[0]}
	switch {
	case s.PoolMax > 0 && s.PoolMin > s.PoolMax:
		return "", driverutil.FieldErrorf("PoolMin", "it is above %s", errs.Field("PoolMax"))
	case s.URL == "" && s.Host == "":
		return "", driverutil.FieldErrorf("Host", "it is required, unless %s is set", errs.Field("URL"))
	case s.URL != "" && !strings.Contains(s.URL, "://"):
		if env.Untrusted || len(params) > 0 || s.overridesURL() {
			return "", driverutil.FieldErrorf("URL", "it must start with %s:// here", schemes[0])
		}
		return s.URL, nil // The address is in the engine's own form.
	case s.URL != "":
		var err error
		if u, err = sqlsink.ParseURL(s.URL); err != nil {
			return "", driverutil.FieldErrorf("URL", "%w", err)
		}
		// With any other scheme, the engine would parse the text as its own form of an address.
		if !slices.Contains(schemes, u.Scheme) || u.Opaque != "" {
			return "", driverutil.FieldErrorf("URL", "it must start with %s://", schemes[0])
		}
	}
	if strings.ContainsAny(s.Host, "/@?#, ") || strings.Count(s.Host, ":") == 1 {
		return "", driverutil.FieldErrorf("Host", "it must be only a name or an IP address; put the rest in %s or %s",
			errs.Field("Port"), errs.Field("URL"))
	}
	s.override(u)
	query := u.Query()
	for name, value := range s.Params {
		query.Set(name, value)
	}
	if env.Untrusted {
		if u.Hostname() == "" || strings.ContainsAny(u.Host, "/%,@") || u.User.Username() == "" || len(u.Path) < 2 {
			return "", driverutil.FieldErrorf("Host", "a job made through the API needs one %s, a %s and a %s",
				errs.Field("Host"), errs.Field("Username"), errs.Field("Database"))
		}
		for name := range query {
			if !slices.Contains(safe, name) {
				return "", driverutil.FieldErrorf("URL", "in a job made through the API it may have only these parameters: %s", strings.Join(safe, ", "))
			}
		}
	}
	maps.Copy(query, params)
	u.RawQuery = EncodeQuery(query)
	return u.String(), nil
}

// overridesURL reports whether any key replaces a part of the URL, or adds to it.
func (s Server) overridesURL() bool {
	return s.Host+s.Database+s.Username+s.Password != "" || s.Port != 0 || s.SSL || len(s.Params) > 0
}

// override replaces each part of u that has a key of its own.
func (s Server) override(u *url.URL) {
	if s.Host != "" || s.Port != 0 {
		host, port := cmp.Or(strings.Trim(s.Host, "[]"), u.Hostname()), u.Port()
		if s.Port != 0 {
			port = strconv.Itoa(int(s.Port))
		}
		u.Host = strings.TrimSuffix(net.JoinHostPort(host, port), ":")
	}
	urlPassword, _ := u.User.Password()
	user, password := cmp.Or(s.Username, u.User.Username()), cmp.Or(s.Password, urlPassword)
	if password != "" {
		u.User = url.UserPassword(user, password)
	} else if user != "" {
		u.User = url.User(user)
	}
	if s.Database != "" {
		u.Path, u.RawPath = "/"+s.Database, ""
	}
}

// PoolKey returns the key of the pool that [Server.SizePool] sizes, for an address and the files that its login needs.
func (s Server) PoolKey(address string, files ...string) string {
	return fmt.Sprintf("%d %d %s %s", s.PoolMin, s.PoolMax, DigestFiles(files...), address)
}

// SizePool applies pool_min and pool_max to a handle that has not been used yet.
func (s Server) SizePool(env driver.Env, db *sql.DB) {
	if s.PoolMax > 0 {
		db.SetMaxOpenConns(int(s.PoolMax))
	} else if env.Resources != nil {
		db.SetMaxOpenConns(SharedPoolSize)
		db.SetMaxIdleConns(SharedPoolSize)
	}
	if s.PoolMin > 0 {
		db.SetMaxIdleConns(int(max(s.PoolMin, min(s.PoolMax, 4))))
	}
}
