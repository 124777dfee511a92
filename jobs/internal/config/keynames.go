package config

import (
	"context"
	"errors"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/settings"
	"github.com/couchflow/couchflow/internal/errs"
)

// keyNames maps each Go name that a running job passes to [errs.SettingName] to the path of
// its config key. A login's keys are not here: blocks.Auth gives them to its own provider.
type keyNames map[string]string

// WithKeys returns a context in which the job's errors name config keys instead of Go fields.
func (j *Job) WithKeys(ctx context.Context) context.Context {
	return errs.WithSettingKeys(ctx, j.keyNames)
}

// Hint returns advice about a failure that only the config can give, or "".
func (j *Job) Hint(err error) string {
	hasStateFile := j.checkpoint.File != "" || j.Locations.Letters != ""
	if hasStateFile && errors.Is(err, couchflow.ErrStateDamaged) {
		return "if the Python worker wrote that file, name a new one, since its formats cannot be read"
	}
	return ""
}

// add records the keys of the named fields. The prefix is empty, or the field that is
// passed to [errs.WithinField] followed by a dot.
func (names keyNames) add(prefix string, fields settings.FieldKeys, goNames ...string) {
	for _, goName := range goNames {
		names[prefix+goName] = fields[goName].Path
	}
}

// addDriver records the keys of all a driver's fields, except for the names that are taken.
func (names keyNames) addDriver(prefix string, fields settings.FieldKeys) {
	for goName := range fields {
		if names[prefix+goName] == "" {
			names.add(prefix, fields, goName)
		}
	}
}

func (names keyNames) addCouchSource(keys *jobKeys, fields settings.FieldKeys) {
	names.add("", fields, "ActiveOnly", "Channels", "Collection", "DocIDs", "Feed", "Filter",
		"IncludeDesignDocs", "Origin", "Revocations", "Selector", "Server", "Since")
	names["Source"] = keys.Gateway.Path
	names["Databases"] = keys.Gateway.Get("databases").Path
	names["Collections"] = keys.Gateway.Get("collections").Path
	names["WithRemoveDeletedOrigins"] = keys.Gateway.Get("on_database_deleted").Path
	names["WithPart"] = keys.Gateway.Get("parts").Path
	names["WithLease"] = "its state.url in PostgreSQL"
	names["AllLeaves"] = keys.Feed.Get("style").Path + ` "all_docs"`
	names["Session"] = sessionKey(keys.Auth.Node)
}

func (names keyNames) addOutput(fields settings.FieldKeys) {
	names.addDriver("", fields)
	names["Mapping"] = "mapping" // It is inline, or in the mapping_file.
	if template := fields["URLTemplate"]; template != nil {
		names["URL"] = template.Path // The placeholders of a URL go in its template.
	}
}

// addAttachments records the keys of the attachments block, and of the servers in it.
func (names keyNames) addAttachments(block node, fields settings.FieldKeys) {
	names.add("", fields, "Fetch.Upstream", "Store", "UploadTimeout", "DeleteCopies", "CopyRemovedFiles", "SignFor",
		"Fetch.Overall", "Spool.Dir", "Spool.MaxBytes", "WriteBack.Admin")
	names.add("Store.", fields, "AllowMixedOrigins", "Key", "Prefix")
	names["Fetch.EdgeBlobs"] = block.Get("skip_on_edge_server").Path + " set to false"

	// The admin's server and collection are the source's, so only its login has other keys.
	names["WriteBack.Admin.Session"] = sessionKey(block.Get("post_process").Get("admin_auth"))

	upstream := block.Get("edge_server_upstream")
	names["Fetch.Upstream.Server"] = upstream.Get("src").Path
	names["Fetch.Upstream.Session"] = sessionKey(upstream.Get("auth"))
	if collection := upstream.Get("collection"); collection.Given() { // Otherwise it is the source's.
		names["Fetch.Upstream.Collection"] = collection.Path
	}
}

// sessionKey returns the key with which an auth block asks for a session.
func sessionKey(auth node) string {
	method, cookie := auth.Get("method"), auth.Get("session_cookie")
	if cookie.Given() && !method.Given() {
		return cookie.Path
	}
	return method.Path + ` "session"`
}
