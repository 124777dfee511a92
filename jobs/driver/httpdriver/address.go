package httpdriver

import (
	"errors"
	"strings"

	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/internal/blocks"
)

func addresses() driver.Addresses {
	return driver.Addresses{Schemes: []string{"http", "https"}, Example: "https://host/path", Parse: parseAddress}
}

// braces restores the placeholders of a template, which a URL's parser escapes.
var braces = strings.NewReplacer("%7B", "{", "%7D", "}")

func parseAddress(address string, env driver.Env) (driver.Destination, error) {
	u, query, err := blocks.ParseAddress(address)
	if err != nil {
		return driver.Destination{}, err
	}
	if u.Hostname() == "" {
		return driver.Destination{}, errors.New("the URL has no host")
	}
	urlKey, authKey, paramsKey, prefix := "target_url", "target_auth", []string{"request_options", "params"}, "WEBHOOK_"
	if env.ForAttachments {
		urlKey, authKey, paramsKey, prefix = "url_template", "auth", []string{"params"}, "UPLOAD_"
	}

	secrets := blocks.TakeSecretParams(query, nil, prefix, paramsKey...)
	login := u.User
	u.User, u.RawQuery = nil, blocks.EncodeQuery(query)
	keys := []driver.Setting{blocks.Set(urlKey, braces.Replace(u.String()))}
	if login != nil {
		password, _ := login.Password()
		secret := blocks.Secret(prefix+"PASSWORD", password, authKey, "password")
		user := driver.Setting{Key: []string{authKey, "username"}, Value: login.Username()}
		if secret.Value == "" { // Many services take an API key in place of the user's name.
			user.Variable = prefix + "USER"
		}
		keys = append(keys, user, secret)
	}
	return driver.Destination{Settings: append(keys, secrets...)}, nil
}
