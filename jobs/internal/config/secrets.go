package config

import (
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/couchflow/couchflow/internal/encoding/settings"
	"github.com/couchflow/couchflow/jobs/internal/blocks"
)

// Mask stands for a secret in the API's replies. A request that sends it back keeps the stored secret.
const Mask = "********"

// Secrets hides and restores the secrets in config. It recognizes them by their keys, and so
// also finds them in blocks that are not in use.
type Secrets struct {
	secret, address []string
	// login are the keys of a login block. Their tags say which are secret, since
	// names such as token_url only look as if they were.
	login []string
}

// Secrets returns a [Secrets] that knows the keys of all the loader's drivers.
func (l *Loader) Secrets() Secrets {
	targets := []any{&gatewayKeys{}, &inputKeys{}, &outputKeys{}, &attachmentKeys{}, &destinationKeys{}}
	for _, d := range l.drivers {
		if d.Source != nil {
			targets = append(targets, d.Source())
		}
		if d.Output != nil {
			targets = append(targets, d.Output())
		}
		if d.Store != nil {
			targets = append(targets, d.Store())
		}
	}
	return Secrets{
		secret:  settings.KeysWith("secret", targets...),
		address: settings.KeysWith("address", targets...),
		login:   settings.KeysWith("", &blocks.Auth{}),
	}
}

// These recognize the keys of drivers that the program lacks.
var (
	secretName  = regexp.MustCompile(`(?i)passw|secret|token|cookie|account_key|connection_string|^headers$|^params$`)
	addressName = regexp.MustCompile(`(?i)url`)
)

// walk visits the scalars under n, except in a mapping or a selector. A path is relative to n.
func (s Secrets) walk(n node, path string, isSecret bool, visit func(n node, path string, isSecret bool)) {
	if len(n.Children) == 0 && n.Given() {
		visit(n, path, isSecret)
	}
	for i, child := range n.Children {
		if path == "" && child.Name == "mapping" || child.Name == "selector" && !isSecret {
			continue
		}
		step := child.Name
		if n.Kind == '[' {
			step = strconv.Itoa(i)
		}
		s.walk(child, path+"/"+strconv.Quote(step), isSecret || s.isSecretKey(child.Name), visit)
	}
}

func (s Secrets) isSecretKey(key string) bool {
	if slices.Contains(s.secret, key) {
		return true
	}
	return secretName.MatchString(key) && !slices.Contains(s.login, key)
}

func (s Secrets) isAddress(n node) bool {
	return slices.Contains(s.address, n.Name) || addressName.MatchString(n.Name)
}

var (
	scheme = regexp.MustCompile(`^\s*\w+://`)
	login  = regexp.MustCompile(`^(\s*\w+://)([^:/?#]*:)?.*@`)
)

// masked returns the text to show for a value. An address is shown without its password and query.
func (s Secrets) masked(n node, isSecret bool) string {
	isDSN := !strings.Contains(n.Text, "://") && strings.ContainsAny(n.Text, "@=") && !strings.HasPrefix(n.Text, "{")
	switch {
	case isSecret, s.isAddress(n) && isDSN:
		return Mask
	case !s.isAddress(n):
		return n.Text
	}
	if _, query, _ := strings.Cut(n.Text, "?"); strings.Contains(query, "@") { // The ? may be in a password, or the @ in a query.
		return scheme.FindString(n.Text) + Mask
	}
	text, _, hasQuery := strings.Cut(login.ReplaceAllString(n.Text, "${1}${2}"+Mask+"@"), "?")
	if hasQuery {
		text += "?" + Mask
	}
	return text
}

// Hide masks the secrets in an entry or a job document.
func (s Secrets) Hide(n *settings.Node) {
	s.walk(n, "", false, func(n node, _ string, isSecret bool) {
		if text := s.masked(n, isSecret); text != n.Text {
			n.Kind, n.Text = '"', text
		}
	})
}

// Restore replaces each mask in a block with the secret in the stored block, which may be
// absent. It returns errors if any address in the block differs, since the secret would go there.
func (s Secrets) Restore(block, stored *settings.Node) settings.ValidationErrors {
	old := map[string]node{}
	s.walk(stored, "", false, func(n node, path string, _ bool) { old[path] = n })
	var restored []node
	var r settings.Reader
	s.walk(block, "", false, func(n node, path string, isSecret bool) {
		if !strings.Contains(n.Text, Mask) || !isSecret && !s.isAddress(n) {
			return
		}
		if was := old[path]; was != nil && s.masked(was, isSecret) == n.Text {
			n.Kind, n.Text = was.Kind, was.Text
			restored = append(restored, n)
		} else {
			r.Errorf(n, "it has %s in place of a secret that is not stored for it; give the secret", Mask)
		}
	})
	if !maps.Equal(s.addresses(block), s.addresses(stored)) {
		for _, n := range restored {
			r.Errorf(n, "give this secret again: a stored secret is not sent to an address that has changed")
		}
	}
	return settings.ValidationErrorsOf(r.Err())
}

// addresses returns the addresses in a block by their paths. It leaves out false,
// which forms send for a key that was absent.
func (s Secrets) addresses(block node) map[string]string {
	found := map[string]string{}
	s.walk(block, "", false, func(n node, path string, _ bool) {
		if s.isAddress(n) && n.Kind != 'f' {
			found[path] = n.Text
		}
	})
	return found
}
