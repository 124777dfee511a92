package webhook

import (
	"context"
	"fmt"
	"regexp"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/errs"
)

// delimitedOrigin matches an {origin} that ends, towards the id, at a character which either is
// escaped in the origin or cannot be in the name of a database.
var delimitedOrigin = regexp.MustCompile(`\{origin\}[^{]*[/?&:;,@=].*\{doc_id\}|\{doc_id\}.*[/?&:;,@=][^}]*\{origin\}`)

// CheckManyOrigins implements [couchflow.OriginChecker]. A URL that has {doc_id} needs {origin} too.
// Any other request has the origin in a header, or in each change of its batch.
func (s *Sink) CheckManyOrigins(ctx context.Context) error {
	if !s.url.uses("doc_id") || delimitedOrigin.MatchString(s.url.path+"?"+s.url.query) {
		return nil
	}
	return s.wrap(couchflow.Fatal(fmt.Errorf("the job reads many databases, and two documents could get one address; "+
		"put {origin} in the %s, with a slash, a colon or the like between it and {doc_id}", errs.SettingName(ctx, "URL"))))
}

// admitOrigin fails if another origin has had the same addresses for its documents.
func (s *Sink) admitOrigin(ctx context.Context, baseURL, origin string) error {
	if s.url.uses("origin") {
		return nil // A guard would only take memory for each origin.
	}
	if err := s.origins.Admit(baseURL, origin); err != nil {
		return fmt.Errorf("%w; put {origin} in the %s", err, errs.SettingName(ctx, "URL"))
	}
	return nil
}
