package blocks

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/couchflow/couchflow/internal/tables/sqlsink"
	"github.com/couchflow/couchflow/jobs/driver"
)

// Set returns the setting of a key that is no secret.
func Set(key string, value any) driver.Setting {
	return driver.Setting{Key: []string{key}, Value: value}
}

// Secret returns the setting of a secret. Its value is the given one, or else the variable's.
func Secret(variable, given string, key ...string) driver.Setting {
	return driver.Setting{Key: key, Value: cmp.Or(given, os.Getenv(variable)), Variable: variable}
}

// ParseAddress parses a URL that a user has typed, and returns its query apart. It refuses
// a URL in which a part of the password would pass for the host, the path or the query.
func ParseAddress(address string) (*url.URL, url.Values, error) {
	u, err := url.Parse(strings.TrimSpace(address))
	if err != nil || strings.Contains(address, "#") || strings.Contains(u.EscapedPath(), "@") {
		return nil, nil, sqlsink.ErrMalformedURL
	}
	if u.Opaque != "" {
		return nil, nil, fmt.Errorf("the URL must start with %s://", u.Scheme)
	}
	query, err := url.ParseQuery(u.RawQuery)
	hasAtInName := strings.Contains(strings.Join(slices.Collect(maps.Keys(query)), ""), "@")
	if err != nil || hasAtInName || u.Path == "" && strings.Contains(u.RawQuery, "@") {
		return nil, nil, sqlsink.ErrMalformedURL
	}
	u.RawQuery, u.ForceQuery = "", false
	return u, query, nil
}

var (
	secretParam = regexp.MustCompile(`(?i)pass(word|wd|phrase|code|$)|pwd|^pw$|secret|token|key$|^sig$|signature|credential|` +
		`^(auth|authorization|code|jwt|hmac|bearer|session|sid)$`)
	notInVariable = regexp.MustCompile(`[^A-Z0-9]+`)
)

// TakeSecretParams removes from query the parameters whose names suggest a secret, other than
// the plain ones. It returns them as members of the block with the given key. Each one's variable is
// its name after the prefix.
func TakeSecretParams(query url.Values, plain []string, prefix string, block ...string) (secrets []driver.Setting) {
	for _, name := range slices.Sorted(maps.Keys(query)) {
		if secretParam.MatchString(name) && !slices.Contains(plain, name) {
			variable := prefix + notInVariable.ReplaceAllString(strings.ToUpper(name), "_")
			secrets = append(secrets, Secret(variable, TakeParam(query, name), slices.Concat(block, []string{name})...))
		}
	}
	return secrets
}

// TakeParam removes the named parameters from query, in any case, and returns a value of theirs.
func TakeParam(query url.Values, names ...string) (value string) {
	for _, given := range slices.Sorted(maps.Keys(query)) {
		if slices.ContainsFunc(names, func(name string) bool { return strings.EqualFold(name, given) }) {
			value = cmp.Or(value, query.Get(given))
			query.Del(given)
		}
	}
	return value
}

// EncodeQuery encodes a space as %20, because not every driver reads + as one.
func EncodeQuery(query url.Values) string { return strings.ReplaceAll(query.Encode(), "+", "%20") }

// ServerDestination returns the settings of a [Server] for the results of [ParseAddress]. The password
// gets the given variable, and any other secret one with the prefix. The plain parameters are no secrets.
func ServerDestination(u *url.URL, query url.Values, passwordVariable, prefix string, plain ...string) (driver.Destination, error) {
	if u.Host == "" && len(query) == 0 && len(u.Path) < 2 {
		return driver.Destination{}, errors.New("the URL names no server")
	}
	password, _ := u.User.Password()
	password = cmp.Or(TakeParam(query, "password", "passwd", "pwd", "pass"), password)
	user := cmp.Or(TakeParam(query, "user", "username"), u.User.Username())
	secrets := TakeSecretParams(query, plain, prefix, "params")

	public := *u
	public.User = nil
	if user != "" {
		public.User = url.User(user)
	}
	public.RawQuery = EncodeQuery(query)
	keys := []driver.Setting{Set("url", public.String()), Secret(passwordVariable, password, "password")}
	return driver.Destination{Settings: slices.Concat(keys, secrets, []driver.Setting{CreateTables()})}, nil
}

// CreateTables returns the setting with which a new job creates its tables.
func CreateTables() driver.Setting { return Set("create_tables", true) }

// ParseBucket parses a URL such as s3://bucket/prefix. The destination has the bucket under the
// given key. The login says how to log in, since the URL cannot hold a password.
func ParseBucket(address, key, login string) (driver.Destination, url.Values, error) {
	u, query, err := ParseAddress(address)
	switch {
	case errors.Is(err, sqlsink.ErrMalformedURL) && strings.Contains(address, "@"), err == nil && u.User != nil:
		return driver.Destination{}, nil, fmt.Errorf("the URL cannot hold a login; %s", login)
	case err != nil:
		return driver.Destination{}, nil, err
	case u.Host == "" || u.Port() != "":
		return driver.Destination{}, nil, fmt.Errorf("the URL must start with the name of the %s, and not with a server", key)
	}
	return driver.Destination{Settings: []driver.Setting{Set(key, u.Host)}, Prefix: strings.Trim(u.Path, "/")}, query, nil
}

// Endpoint returns the setting for the address of a store's server, or none if the address is empty.
func Endpoint(key, address string) ([]driver.Setting, error) {
	if address == "" {
		return nil, nil
	}
	if strings.ContainsAny(address, "@?") {
		return nil, errors.New("the endpoint cannot hold a login or a query")
	}
	return []driver.Setting{Set(key, address)}, nil
}

// RefuseParams returns an error if query has any parameter left. The known ones are for the message.
func RefuseParams(query url.Values, known string) error {
	if len(query) == 0 {
		return nil
	}
	return fmt.Errorf("the URL has a parameter other than %s", known)
}
