package config

import (
	"cmp"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach"
	"github.com/couchflow/couchflow/attach/attachsource"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/encoding/settings"
	"github.com/couchflow/couchflow/internal/engine/optional"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/source/couch"
)

const notEnabled = `their block does not have "enabled": true`

// An attachmentsBuilder builds the attachment handler of the job that its parent builds.
type attachmentsBuilder struct {
	parent  *jobBuilder
	decoder *settings.Reader
	block   node
	keys    attachmentKeys
	cfg     attach.Config
	fields  settings.FieldKeys
}

// newAttachmentsBuilder returns nil unless attachments are enabled. It does not check
// a block that has "enabled": false.
func newAttachmentsBuilder(parent *jobBuilder) *attachmentsBuilder {
	a := &attachmentsBuilder{parent: parent, decoder: parent.decoder, block: parent.keys.Attachments}
	if a.decoder.Keyword(a.block.Get("enabled")) == "false" {
		return nil
	}
	a.decoder.Decode(a.block, &a.keys)
	if !a.keys.Enabled {
		a.decoder.Ignore(notEnabled, a.block)
		return nil
	}
	a.fields = settings.FieldKeys{}.Add(a.block, &a.keys)
	return a
}

func (a *attachmentsBuilder) build() {
	job, keys, filter, fetch := a.parent.job, a.keys, a.keys.Filter, a.keys.Fetch
	policy := keys.Retry.policy(a.decoder)
	job.addOptions(couchflow.WithPolicy(couchflow.StageAttachments, withHaltOnFailure(policy, keys.HaltOnFailure)))
	a.cfg = attach.Config{
		Source: job.couch, EmbeddedField: keys.EmbeddedField, Field: keys.PostProcess.Field,
		Recopy: filter.Recopy, CopyRemovedFiles: keys.CopyRemoved,
		OnMissing: attach.OnMissing(keys.OnMissing), OnPartial: attach.OnPartial(keys.OnPartial),
		MaxAttempts: policy.MaxAttempts, RetryStatuses: keys.Retry.RetryStatuses,
		Filter: attach.Filter{
			Types: filter.Types, RejectTypes: filter.RejectTypes, Name: filter.Name, RejectName: filter.RejectName,
			MinSize: filter.MinSize, MaxSize: filter.MaxSize, MaxTotal: filter.MaxTotal,
		},
		Fetch: attach.Fetch{
			Mode: attachsource.Mode(keys.Mode), PerDocument: fetch.PerDocument, Overall: fetch.Overall, Timeout: fetch.Timeout,
			SkipDigest: !fetch.VerifyDigest, SkipLength: !fetch.VerifyLength, EdgeBlobs: !keys.SkipOnEdge && !keys.Upstream.Given(),
		},
		Spool: attach.Spool{
			Always: fetch.AlwaysSpool, Dir: fetch.Dir, Threshold: max(fetch.Threshold, 1), MaxBytes: fetch.MaxBytes, TTL: fetch.TTL,
		},
		WriteBack: a.writeBack(),
	}
	if apiDir := a.parent.loader.APIDir; a.decoder.FromAPI && apiDir != "" {
		a.cfg.Spool.Dir = cmp.Or(fetch.Dir, filepath.Join(apiDir, ".couchflow-spool"))
	}
	if fetch.UseBulkGet && keys.Mode == "multipart" {
		a.decoder.Errorf(fetch.Get("use_bulk_get"), "it contradicts the mode multipart")
	} else if fetch.UseBulkGet {
		a.cfg.Fetch.Mode = attachsource.Bulk
	}
	if job.openSource != nil && a.parent.gateway.URL == "" {
		a.decoder.Errorf(a.parent.keys.Gateway.Get("url"), "it is required, to read attachments from")
	}
	if keys.Upstream.Given() {
		a.cfg.Fetch.Upstream = a.upstream()
	}

	store, env := a.destination()
	job.attachments = &attachmentsConfig{cfg: a.cfg, store: store, env: runEnv(env)}
	check := func(env driver.Env) (blob.Store, error) {
		if store != nil {
			a.cfg.Store, _ = openStore(store, env) // Its errors have been reported at its own block.
		}
		a.checkSpool()
		_, err := attach.New(a.cfg)
		return nil, errors.Join(err, closeAll(a.cfg.Store))
	}
	a.decoder.Report(tryOpen(check, env), a.block, a.fields)
	job.keyNames.addAttachments(a.block, a.fields)
}

// checkSpool checks the keys about temporary files, which only some stores need.
func (a *attachmentsBuilder) checkSpool() {
	fetch := a.keys.Fetch
	whole, ok := optional.As[blob.WholeBodyStore](a.cfg.Store)
	spools := fetch.AlwaysSpool || ok && whole.WantsWholeBodies()
	if !spools {
		ignoreIn(a.decoder, fetch.Node)("files stream straight to this destination, unless always_spool is set",
			"temp_dir", "stream_to_disk_threshold_bytes", "temp_dir_max_bytes", "temp_file_ttl_seconds")
	} else if a.decoder.FromAPI && a.parent.loader.APIDir == "" {
		a.decoder.Errorf(fetch.Get("temp_dir"), "large files wait on disk for this destination, and this process names no api.folder for them")
	}
}

// upstream returns the server that holds the files of an Edge Server's documents.
func (a *attachmentsBuilder) upstream() attach.Source {
	var keys upstreamKeys
	n := a.keys.Upstream
	a.decoder.Decode(n, &keys)
	cfg, cfgErr := keys.couchConfig(a.decoder, keys.Auth)
	if keys.Scope == "" && keys.Collection == "" && !strings.Contains(keys.Database, ".") {
		cfg.Scope, cfg.Collection = a.parent.gateway.Scope, a.parent.gateway.Collection
	}
	source, err := couch.New(cfg)
	a.decoder.Report(errors.Join(err, cfgErr), n, serverFields(n, keys.Auth))
	return source
}

// destination copies the destination's keys to a.cfg. It returns the settings of the
// store, or nil if there is none.
func (a *attachmentsBuilder) destination() (driver.Store, driver.Env) {
	n, name, drivers := a.keys.Destination, a.parent.normal.storeName, a.parent.loader.drivers
	var keys destinationKeys
	a.decoder.Decode(n.Without(name), &keys)
	a.fields.Add(n, &keys)
	a.cfg.Prefix, a.cfg.Key = cmp.Or(keys.Prefix, "/"), keys.Key
	a.cfg.UploadTimeout = keys.UploadTimeout
	a.cfg.AllowMixedOrigins, a.cfg.DeleteCopies = keys.AllowMixedOrigins, keys.DeleteCopies
	if keys.Presigned.Enabled {
		a.cfg.SignFor = max(keys.Presigned.SignFor, 1)
	} else if signing := n.Get("presigned_urls"); !signing.Get("enabled").Given() {
		a.decoder.Ignore(notEnabled, signing)
	}

	switch isDryRun := a.parent.job.DryRun; {
	case isDryRun && (name == "" || !n.Given()): // The job only counts the files.
	case name == "" && a.parent.normal.output.driver.Name == "": // The output has an error, and might have been the store.
	case name == "":
		a.decoder.Errorf(n.Get("type"), "it is required outside a dry run; this program has %s", strings.Join(drivers.names(isStore), ", "))
	case !isStore(drivers.byName[name]):
		a.decoder.Errorf(n.Get("type"), "%s", drivers.unavailable(name, drivers.names(isStore)))
	default:
		return a.store(drivers.byName[name])
	}
	return nil, driver.Env{}
}

// store decodes and checks the settings of the destination's store.
func (a *attachmentsBuilder) store(d driver.Driver) (driver.Store, driver.Env) {
	keys, n := d.Store(), a.parent.normal.storeKeys
	a.decoder.Decode(n, keys)
	fields := settings.FieldKeys{}.Add(n, keys)
	if layout, ok := keys.(driver.Layout); ok && layout.KeyTemplate() != "" {
		a.cfg.Key = layout.KeyTemplate()
		a.fields["Key"] = cmp.Or(fields["KeyTemplate"], n)
		reason := "the block " + d.Name + " says where files go"
		a.decoder.Ignore(reason, a.keys.Destination.Get("key_template"))
		if !strings.Contains(a.cfg.Key, "{prefix}") {
			a.cfg.Prefix = "/"
			a.decoder.Ignore(reason, a.keys.Destination.Get("key_prefix"))
		}
	}
	env := a.parent.trialEnv(n)
	env.ForAttachments = true
	a.decoder.Report(tryOpen(keys.Open, env), n, fields)
	a.parent.job.keyNames.addDriver("Store.", fields)
	return keys, env
}

func (a *attachmentsBuilder) writeBack() attach.WriteBack {
	keys := a.keys.PostProcess
	w := attach.WriteBack{FailIfGone: keys.OnDocMissing == "fail", ConflictRetries: cmp.Or(keys.ConflictRetries, -1)}
	for _, action := range keys.Actions {
		if action != "none" && action != "" {
			w.Actions = append(w.Actions, attach.Action(action))
		}
	}
	has := func(action attach.Action) bool { return slices.Contains(w.Actions, action) }
	ignoreWithout := func(action string, ignored ...string) {
		ignoreIn(a.decoder, keys.Node)("post_process.action does not have "+action, ignored...)
	}
	if keys.RemoveAfterUpload && (has(attach.UpdateDoc) || has(attach.DeleteAttachments)) {
		w.Actions = append(w.Actions, attach.DeleteAttachments)
	} else if keys.RemoveAfterUpload {
		ignoreWithout("update_doc", "remove_attachments_after_upload")
	}
	if len(w.Actions) > 0 {
		w.CleanUp = keys.CleanUp
	} else {
		ignoreWithout("any action", "cleanup_orphaned_uploads", "on_doc_missing", "max_conflict_retries")
	}
	if has(attach.SetTTL) {
		w.TTL = max(keys.TTL, 1)
	} else {
		ignoreWithout("set_ttl", "ttl_seconds")
	}
	if has(attach.Purge) {
		w.Admin = a.admin()
	} else {
		ignoreWithout("purge", "admin_url", "admin_auth")
	}
	if has(attach.DeleteDoc) || has(attach.SetTTL) {
		w.Deletes = a.deletes()
	}
	return w
}

// deletes returns what to do with the deletes that a write-back causes. The user must
// choose, unless the output has no copy to lose.
func (a *attachmentsBuilder) deletes() attach.Deletes {
	b := a.parent
	if b.ignoresDeletes() {
		return attach.IgnoreDeletes
	}
	hasChosen := b.processing.Get("ignore_delete").Given() || b.output.OnDelete != ""
	if !hasChosen && !b.normal.output.driver.Capabilities.KeepsNoCopy {
		a.decoder.Errorf(a.keys.PostProcess.Get("action"), "delete_doc and set_ttl come back through the feed as deletes, "+
			"which would erase the output's copy too; state processing.ignore_delete, or the output's on_delete")
	}
	return attach.DeliverDeletes
}

// admin returns the connection that purges documents. It never sends the gateway's login
// to another address.
func (a *attachmentsBuilder) admin() attach.Admin {
	keys, source := a.keys.PostProcess, a.parent.job.couch
	auth := keys.AdminAuth
	if !a.decoder.FromAPI {
		auth.Username = cmp.Or(auth.Username, os.Getenv("ATTACHMENTS_ADMIN_USERNAME"))
		auth.Password = cmp.Or(auth.Password, os.Getenv("ATTACHMENTS_ADMIN_PASSWORD"))
	}
	gateway := a.parent.gateway
	switch {
	case source == nil || keys.AdminURL == "" && !auth.HasCredentials():
		return source
	case keys.AdminURL != "":
		gateway.URL = keys.AdminURL
		gateway.Database, gateway.Scope, gateway.Collection = source.Keyspace().String(), "", ""
	case a.decoder.FromAPI:
		a.decoder.Errorf(keys.Get("admin_url"), "it is required with admin_auth")
	}
	cfg, cfgErr := gateway.couchConfig(a.decoder, auth)
	admin, err := couch.New(cfg)
	fields := serverFields(a.parent.keys.Gateway, auth)
	fields["URL"] = keys.Get("admin_url")
	a.decoder.Report(errors.Join(err, cfgErr), keys.Node, fields)
	return admin
}
