package couch

import (
	"context"

	"github.com/couchflow/couchflow/internal/protocol/httpauth"
)

// A carefulRenewer is the [httpauth.Source] of a [MultiSource]. CouchDB answers 401 to a cookie or token that
// has expired, but also to a valid one that lacks a right. So it is asked which, before the credentials
// are renewed. Otherwise each origin that is refused would cost a login.
type carefulRenewer struct {
	httpauth.Source
	db *database
}

// Renew returns nil if the server still accepts the refused credentials.
func (r carefulRenewer) Renew(ctx context.Context, refused *httpauth.Credentials) (*httpauth.Credentials, error) {
	// One more try of a wrong password would count towards a lockout.
	if d := r.db.dialect(); d != nil && d.describesDatabases && refused.Username == "" && r.isAccepted(ctx, refused) {
		return nil, nil
	}
	return r.Source.Renew(ctx, refused)
}

func (r carefulRenewer) isAccepted(ctx context.Context, credentials *httpauth.Credentials) bool {
	client := r.db.client
	whoAmI := getRequest("/_session")
	whoAmI.noCache = true
	whoAmI.roundTrip = httpauth.Client(client.anonymous, fixedCredentials{credentials}).Do
	whoAmI.skipsQueue = true // The refused request has a slot, and has given up its connection.
	var session struct{ UserCtx struct{ Name string } }
	return client.readJSON(ctx, whoAmI, &session) == nil && session.UserCtx.Name != ""
}

// fixedCredentials is an [httpauth.Source] that never renews.
type fixedCredentials struct{ credentials *httpauth.Credentials }

func (f fixedCredentials) Get(context.Context) (*httpauth.Credentials, error) {
	return f.credentials, nil
}

func (fixedCredentials) Renew(context.Context, *httpauth.Credentials) (*httpauth.Credentials, error) {
	return nil, nil
}
