package webhook

import (
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/protocol/httpx"
)

var placeholder = regexp.MustCompile(`\{[^{}]*\}`)

// A template is a URL with placeholders.
type template struct {
	root               string // the scheme and host
	path, query        string
	username, password string
}

func valuesOf(job string, c couchflow.Change) map[string]string {
	return map[string]string{
		"{doc_id}": c.ID, "{rev}": c.Rev, "{origin}": c.Origin, "{job_id}": job,
		"{database}": c.Keyspace.Database, "{scope}": c.Keyspace.Scope, "{collection}": c.Keyspace.Collection,
	}
}

// parseTemplate parses the URL of a Config. The template is never nil, even with an error.
// Errors do not quote the URL, since the path of a webhook is often its secret.
func parseTemplate(text string) (*template, error) {
	text = strings.TrimSpace(text)
	scheme, rest, _ := strings.Cut(text, "://")
	end := strings.IndexAny(rest+"/", "/?")
	if strings.ContainsAny(rest[:end], "{}") {
		return &template{}, errors.New("the URL can have placeholders only in its path and query")
	}
	u, err := httpx.ParseURL(placeholder.ReplaceAllString(text, "x"))
	if err != nil {
		return &template{}, err
	}
	t := &template{root: strings.ToLower(scheme) + "://" + u.Host, username: u.User.Username()}
	t.password, _ = u.User.Password()
	t.path, t.query, _ = strings.Cut(rest[end:], "?")

	for _, name := range placeholder.FindAllString(rest, -1) {
		if _, known := valuesOf("", couchflow.Change{})[name]; !known {
			return t, fmt.Errorf("the URL has the placeholder %s; "+
				"there are {doc_id}, {rev}, {origin}, {database}, {scope}, {collection} and {job_id}", name)
		}
	}
	// With such a character, net/url would encode the path again, and undo a %2F in an id.
	if strings.ContainsFunc(placeholder.ReplaceAllString(rest[end:], ""), needsEscaping) {
		return t, errors.New("the URL has a stray brace, a space or another character that must be percent-encoded")
	}
	return t, nil
}

func needsEscaping(r rune) bool { return r <= ' ' || r > '~' || strings.ContainsRune("\"<>\\^`{|}", r) }

// uses reports whether the template has any of the named placeholders.
func (t *template) uses(names ...string) bool {
	return slices.ContainsFunc(names, func(name string) bool { return strings.Contains(t.path+"?"+t.query, "{"+name+"}") })
}

// expand returns the URL for a change.
func (t *template) expand(job string, c couchflow.Change) (string, error) {
	values := valuesOf(job, c)
	fill := func(text string, escape func(string) string) string {
		return placeholder.ReplaceAllStringFunc(text, func(name string) string { return escape(values[name]) })
	}
	segments := strings.Split(t.path, "/")
	for i, segment := range segments {
		segments[i] = fill(segment, httpx.Escape)
		// Servers and proxies resolve "." and "..", even when they are escaped.
		if segments[i] != segment && (segments[i] == "." || segments[i] == "..") {
			return "", couchflow.Reject(fmt.Errorf("%s would make %q a segment of the URL, which names another resource", segment, segments[i]))
		}
	}
	address := t.root + strings.Join(segments, "/")
	if t.query != "" {
		address += "?" + fill(t.query, url.QueryEscape)
	}
	return address, nil
}
