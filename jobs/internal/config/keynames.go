package config

import (
	"context"
	"errors"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/settings"
	"github.com/couchflow/couchflow/internal/errs"
)

// This file chooses the config key for each Go name that is passed to [errs.SettingName].
// The names are listed, since blocks share many others, such as Filter and URL.
// A login's keys are not here: blocks.Auth gives them to its own provider.

// WithKeys returns a context in which the job's drivers name its config keys.
func (j *Job) WithKeys(ctx context.Context) context.Context {
	return errs.WithSettingKeys(ctx, j.keyNames)
}

// Hint returns advice about a failure that only the config can give, or "".
func (j *Job) Hint(err error) string {
	hasStateFile := j.checkpoint.File != "" || j.Places.Letters != ""
	if hasStateFile && errors.Is(err, couchflow.ErrStateDamaged) {
		return "if the Python worker wrote that file, name a new one, since its formats cannot be read"
	}
	return ""
}

// nameKeys records the key of each Go name that is among names. The prefix is empty,
// or the field that is passed to [errs.WithinField] followed by a dot.
func (d *draft) nameKeys(prefix string, names settings.Names, goNames ...string) {
	for _, goName := range goNames {
		if key := names[goName]; key != nil {
			d.job.keyNames[prefix+goName] = key.Path
		}
	}
}

// nameSourceKeys records the keys of the job's couch source.
func (d *draft) nameSourceKeys(names settings.Names) {
	d.nameKeys("", names, "ActiveOnly", "Channels", "Collection", "DocIDs", "Feed", "Filter", "IncludeDesignDocs", "Origin", "Revocations", "Selector", "Since")
	d.job.keyNames["Source"] = d.gatewayNode.Path
	d.job.keyNames["Server"] = d.gatewayNode.Get("src", "source_type").Path
	d.job.keyNames["AllLeaves"] = d.feed.Get("style").Path + ` "all_docs"`
	d.job.keyNames["Session"] = sessionKey(d.authNode)
}

// nameKafkaKeys records the keys that a Kafka source and a Kafka sink both have. The prefix
// is as for [draft.nameKeys].
func (d *draft) nameKafkaKeys(prefix string, names settings.Names) {
	d.nameKeys(prefix, names, "AllowCleartextLogin", "AllowExpiringTopic")
}

// sessionKey returns the key with which an auth block asks for a session.
func sessionKey(auth node) string {
	method, cookie := auth.Get("method"), auth.Get("session_cookie")
	if cookie.Given() && !method.Given() {
		return cookie.Path
	}
	return method.Path + ` "session"`
}

// nameOutputKeys records the keys of the job's sink, and of the store behind an object sink.
func (d *draft) nameOutputKeys(names settings.Names) {
	d.nameKeys("", names, "AllowMixedOrigins", "CreateTables", "Key", "KeyByOrigin")
	d.nameStoreKeys("", names)
	d.nameKafkaKeys("", names)
	d.nameKeys("", names, "AllowMixedOrigins", "Prefix")
	if template := names["URLTemplate"]; template != nil {
		d.job.keyNames["URL"] = template.Path // A webhook's placeholders go there.
	}
}

// nameStoreKeys records the keys of a store. The prefix is as for [draft.nameKeys].
func (d *draft) nameStoreKeys(prefix string, names settings.Names) {
	d.nameKeys(prefix, names, "Portable", "Region")
}

// nameAttachmentKeys records the keys of the attachments block, and of the servers in it.
func (d *draft) nameAttachmentKeys(keys *attachmentKeys, names settings.Names) {
	d.nameKeys("", names, "Fetch.Upstream", "Store", "UploadTimeout", "DeleteCopies", "CopyRemovedFiles")
	d.nameKeys("Store.", names, "AllowMixedOrigins", "Key", "Prefix")

	keyNames := d.job.keyNames
	keyNames["Fetch.EdgeBlobs"] = d.system.Attachments.Get("skip_on_edge_server").Path + " set to false"
	keyNames["Fetch.Overall"] = keys.Fetch.Get("max_concurrent_downloads_global").Path
	keyNames["Spool.Dir"] = keys.Fetch.Get("temp_dir").Path
	keyNames["Spool.MaxBytes"] = keys.Fetch.Get("temp_dir_max_bytes").Path

	// The admin's server and collection are the source's, so only its login has other keys.
	keyNames["WriteBack.Admin"] = keys.PostProcess.Get("admin_url").Path
	keyNames["WriteBack.Admin.Session"] = sessionKey(keys.PostProcess.Get("admin_auth"))

	upstream := keys.Upstream
	keyNames["Fetch.Upstream.Server"] = upstream.Get("src", "source_type").Path
	keyNames["Fetch.Upstream.Session"] = sessionKey(upstream.Get("auth"))
	if collection := upstream.Get("collection"); collection.Given() { // Otherwise it is the source's.
		keyNames["Fetch.Upstream.Collection"] = collection.Path
	}
}
