// Package auth supplies credentials that expire to the CouchDB source, the
// webhook sink, the HTTP store, and the Kafka sink and source.
//
// Each of those takes a [Provider] as its Config.Credentials. It keeps the
// provider's credentials until shortly before they expire. If the server answers
// 401, it asks the provider again and repeats the request once. A second 401 is
// fatal. Likewise, it is fatal if a Kafka broker refuses a token and then a new one.
package auth

import (
	"context"
	"time"
)

// Credentials are a username and password, or a bearer token.
type Credentials struct {
	// Username and Password are sent with basic authentication.
	Username, Password string
	// Token is sent as a bearer token. It cannot be combined with Username.
	Token string
	// Expires is when the credentials stop being valid. If it is zero, they are
	// kept until the server refuses them.
	Expires time.Time
}

// A Provider returns current credentials. It should not cache them: it is called
// only before the first request, shortly before the credentials expire, and after
// the server has refused them.
//
// One source, sink or store makes one call at a time, so a Provider must be safe
// for concurrent use only if several of them share it. It must return when ctx ends.
//
// An error is transient unless it is marked with couchflow.Fatal. The error's text
// appears in logs and in the job's status, so it must not contain a secret.
type Provider func(ctx context.Context) (Credentials, error)
