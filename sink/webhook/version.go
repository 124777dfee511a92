package webhook

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// HoldsState implements [couchflow.StateHolder]. It is false even for a sink that mirrors, since
// the service may act on each request. So a pipeline sends documents again only when it is asked to.
func (*Sink) HoldsState() bool { return false }

// Version implements [couchflow.Versioner]. It covers the address, the methods and the form of the
// bodies. It cannot tell one Encode from another; use [couchflow.WithVersion] for that.
func (s *Sink) Version() string {
	c := &s.cfg
	var batch BatchFormat
	if c.Batch {
		batch = cmp.Or(c.BatchFormat, BatchLines)
	}
	return fmt.Sprintf("webhook %q %s %s type=%q delete_body=%t batch=%q encode=%t",
		s.url.withoutSecrets(), c.Method, c.DeleteMethod, c.Header.Get("Content-Type"), c.SendDeleteBody, batch, c.Encode != nil)
}

// secretParameter matches a query parameter that is, by its name, a login or part of a signature.
var secretParameter = regexp.MustCompile(`(?i)^(` +
	`[^=]*(pass(word|wd|phrase)?|pwd|secret|token|signature|auth|authorization|credentials?|jwt|hmac)|` +
	`[^=]*(api|app|access|auth|secret|private|subscription|license|functions)[-_.]?key(_?id)?|` +
	`key|code|sig|expires|s[et]|x-(amz|goog)-[^=]*)=`)

// withoutSecrets describes the address. It leaves out the secret parameters of the query. The rest
// and the path may hold a secret too, so it gives only enough of their hash to notice a change.
func (t *template) withoutSecrets() string {
	parameters := slices.DeleteFunc(strings.Split(t.query, "&"), func(parameter string) bool {
		return parameter == "" || secretParameter.MatchString(parameter) && !placeholder.MatchString(parameter)
	})
	slices.Sort(parameters)
	return fmt.Sprintf("%s/%.4x", t.root, sha256.Sum256([]byte(t.path+"?"+strings.Join(parameters, "&"))))
}
