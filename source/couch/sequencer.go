package couch

import (
	"cmp"
	"net/url"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
)

var _ couchflow.Sequencer = (*Source)(nil)

// Address implements [couchflow.Sequencer]. The host name is in lower case, and has no port.
func (s *Source) Address() string {
	server, _ := url.Parse(s.db.client.address) // New has parsed the address.
	host := strings.TrimSuffix(server.Host, ":"+server.Port())
	return strings.ToLower(host) + server.EscapedPath() + "/" + strings.ReplaceAll(s.db.keyspace.String(), "/", "%2F")
}

// Sequence implements [couchflow.Sequencer]. During an initial load it returns the beginning of the
// feed, since the load leaves out rows that it reads later.
func (s *Source) Sequence(position string) string {
	at := parsePosition(position)
	if at.isLoading() {
		return "0"
	}
	return cmp.Or(at.since, "0")
}

// CheckComplete implements [couchflow.Sequencer]. It asks for [Config.IncludeDesignDocs] unless there
// is a filter, and on a database of accounts for [Config.IncludeHashSettings].
func (s *Source) CheckComplete() error {
	switch {
	case !s.filter.designDocs && s.filter.query == nil:
		return driverutil.FieldErrorf("IncludeDesignDocs", "must be true, or the source leaves out design documents")
	case s.cfg.hidesPasswords() && !s.cfg.IncludeHashSettings:
		return driverutil.FieldErrorf("IncludeHashSettings", "must be true, or the source removes more than the secrets from each account")
	}
	return nil
}
