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
)

const notEnabled = `their block does not have "enabled": true`

// buildAttachments checks the attachments block, and records how to open its handler.
func (b *jobBuilder) buildAttachments() {
	job, keys, filter, fetch := b.job, b.attachments, b.attachments.Filter, b.attachments.Fetch
	policy := keys.Retry.policy(b.decoder)
	job.addOptions(couchflow.WithPolicy(couchflow.StageAttachments, withHaltOnFailure(policy, keys.HaltOnFailure)))
	cfg := attach.Config{
		Source: job.attachmentSource(), EmbeddedField: keys.EmbeddedField, Field: keys.PostProcess.Field,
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
		WriteBack: b.writeBack(),
	}
	if apiDir := b.loader.APIDir; b.decoder.FromAPI && apiDir != "" {
		cfg.Spool.Dir = cmp.Or(fetch.Dir, filepath.Join(apiDir, ".couchflow-spool"))
	}
	if fetch.UseBulkGet && keys.Mode == "multipart" {
		b.decoder.Errorf(fetch.Get("use_bulk_get"), "it contradicts the mode multipart")
	} else if fetch.UseBulkGet {
		cfg.Fetch.Mode = attachsource.Bulk
	}
	if job.openSource != nil && b.gateway.URL == "" {
		b.decoder.Errorf(b.keys.Gateway.Get("url"), "it is required, to read attachments from")
	}
	if keys.Upstream.Given() {
		cfg.Fetch.Upstream = b.upstream()
	}

	fields := settings.FieldKeys{}.Add(b.keys.Attachments, &keys)
	store, env := b.destination(&cfg, fields)
	job.attachments = &attachmentsConfig{cfg: cfg, store: store, env: runEnv(env)}
	job.keyNames.addAttachments(b.keys.Attachments, fields)
	check := func(env driver.Env) (blob.Store, error) {
		if store != nil {
			cfg.Store, _ = openStore(store, env) // Its errors have been reported at its own block.
		}
		b.checkSpool(cfg.Store)
		handler, err := attach.New(cfg)
		if err == nil && job.multi != nil {
			b.checkKeepsOriginsApart(handler, b.keys.Attachments)
		}
		return nil, errors.Join(err, closeAll(cfg.Store))
	}
	b.decoder.Report(tryOpen(check, env), b.keys.Attachments, fields)
}

// checkSpool checks the keys about temporary files, which only some stores need.
func (b *jobBuilder) checkSpool(store blob.Store) {
	fetch := b.attachments.Fetch
	whole, ok := optional.As[blob.WholeBodyStore](store)
	spools := fetch.AlwaysSpool || ok && whole.WantsWholeBodies()
	if !spools {
		ignoreIn(b.decoder, fetch.Node)("files stream straight to this destination, unless always_spool is set",
			"temp_dir", "stream_to_disk_threshold_bytes", "temp_dir_max_bytes", "temp_file_ttl_seconds")
	} else if b.decoder.FromAPI && b.loader.APIDir == "" {
		b.decoder.Errorf(fetch.Get("temp_dir"), "large files wait on disk for this destination, and this process names no api.folder for them")
	}
}

// upstream returns the server that holds the files of an Edge Server's documents.
func (b *jobBuilder) upstream() attach.Source {
	var keys upstreamKeys
	n := b.attachments.Upstream
	b.decoder.Decode(n, &keys)
	cfg, cfgErr := keys.couchConfig(b.decoder, keys.Auth)
	if keys.Scope == "" && keys.Collection == "" && !strings.Contains(keys.Database, ".") {
		cfg.Scope, cfg.Collection = b.gateway.Scope, b.gateway.Collection
	}
	source, err := b.otherServer(cfg)
	b.decoder.Report(errors.Join(err, cfgErr), n, serverFields(n, keys.Auth))
	return source
}

// destination copies the destination's keys to cfg, and adds them to fields. It returns
// the settings of the store, or nil if there is none.
func (b *jobBuilder) destination(cfg *attach.Config, fields settings.FieldKeys) (driver.Store, driver.Env) {
	n, name, drivers := b.attachments.Destination, b.normal.storeName, b.loader.drivers
	var keys destinationKeys
	b.decoder.Decode(n.Without(name), &keys)
	fields.Add(n, &keys)
	cfg.Prefix, cfg.Key = cmp.Or(keys.Prefix, "/"), keys.Key
	cfg.UploadTimeout = keys.UploadTimeout
	cfg.AllowMixedOrigins, cfg.DeleteCopies = keys.AllowMixedOrigins, keys.DeleteCopies
	if keys.Presigned.Enabled {
		cfg.SignFor = max(keys.Presigned.SignFor, 1)
	} else if signing := n.Get("presigned_urls"); !signing.Get("enabled").Given() {
		b.decoder.Ignore(notEnabled, signing)
	}

	switch isDryRun := b.job.DryRun; {
	case isDryRun && (name == "" || !n.Given()): // The job only counts the files.
	case name == "" && b.normal.output.driver.Name == "": // The output has an error, and might have been the store.
	case name == "":
		b.decoder.Errorf(n.Get("type"), "it is required outside a dry run; this program has %s", strings.Join(drivers.names(isStore), ", "))
	case !isStore(drivers[name]):
		b.decoder.Errorf(n.Get("type"), "%s", drivers.unavailable(name, drivers.names(isStore)))
	default:
		return b.destinationStore(drivers[name], cfg, fields)
	}
	return nil, driver.Env{}
}

// destinationStore decodes and checks the settings of the destination's store.
func (b *jobBuilder) destinationStore(d driver.Driver, cfg *attach.Config, fields settings.FieldKeys) (driver.Store, driver.Env) {
	keys, n := d.Store(), b.normal.storeKeys
	b.decoder.Decode(n, keys)
	storeFields := settings.FieldKeys{}.Add(n, keys)
	if layout, ok := keys.(driver.Layout); ok && layout.KeyTemplate() != "" {
		cfg.Key = layout.KeyTemplate()
		fields["Key"] = cmp.Or(storeFields["KeyTemplate"], n)
		reason := "the block " + d.Name + " says where files go"
		b.decoder.Ignore(reason, b.attachments.Destination.Get("key_template"))
		if !strings.Contains(cfg.Key, "{prefix}") {
			cfg.Prefix = "/"
			b.decoder.Ignore(reason, b.attachments.Destination.Get("key_prefix"))
		}
	}
	env := b.trialEnv(n)
	env.ForAttachments = true
	b.decoder.Report(tryOpen(keys.Open, env), n, storeFields)
	b.job.keyNames.addDriver("Store.", storeFields)
	return keys, env
}

func (b *jobBuilder) writeBack() attach.WriteBack {
	keys := b.attachments.PostProcess
	w := attach.WriteBack{FailIfGone: keys.OnDocMissing == "fail", ConflictRetries: cmp.Or(keys.ConflictRetries, -1)}
	for _, action := range keys.Actions {
		if action != "none" && action != "" {
			w.Actions = append(w.Actions, attach.Action(action))
		}
	}
	has := func(action attach.Action) bool { return slices.Contains(w.Actions, action) }
	ignoreWithout := func(action string, ignored ...string) {
		ignoreIn(b.decoder, keys.Node)("post_process.action does not have "+action, ignored...)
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
		w.Admin = b.admin()
	} else {
		ignoreWithout("purge", "admin_url", "admin_auth")
	}
	if has(attach.DeleteDoc) || has(attach.SetTTL) {
		w.Deletes = b.deletes()
	}
	return w
}

// deletes returns what to do with the deletes that a write-back causes. The user must
// choose, unless the output has no copy to lose.
func (b *jobBuilder) deletes() attach.Deletes {
	if b.ignoresDeletes() {
		return attach.IgnoreDeletes
	}
	hasChosen := b.processing.Get("ignore_delete").Given() || b.output.OnDelete != ""
	if !hasChosen && !b.normal.output.driver.Capabilities.KeepsNoCopy {
		b.decoder.Errorf(b.attachments.PostProcess.Get("action"), "delete_doc and set_ttl come back through the feed as deletes, "+
			"which would erase the output's copy too; state processing.ignore_delete, or the output's on_delete")
	}
	return attach.DeliverDeletes
}

// admin returns the connection that purges documents. It never sends the gateway's login
// to another address.
func (b *jobBuilder) admin() attach.Admin {
	keys, source := b.attachments.PostProcess, b.job.attachmentSource()
	auth := keys.AdminAuth
	if !b.decoder.FromAPI {
		auth.Username = cmp.Or(auth.Username, os.Getenv("ATTACHMENTS_ADMIN_USERNAME"))
		auth.Password = cmp.Or(auth.Password, os.Getenv("ATTACHMENTS_ADMIN_PASSWORD"))
	}
	gateway := b.gateway
	switch {
	case b.job.Server() == nil || keys.AdminURL == "" && !auth.HasCredentials():
		return source
	case keys.AdminURL != "":
		gateway.URL = keys.AdminURL
		gateway.Database, gateway.Scope, gateway.Collection = b.job.keyspaceName(), "", ""
	case b.decoder.FromAPI:
		b.decoder.Errorf(keys.Get("admin_url"), "it is required with admin_auth")
	}
	cfg, cfgErr := gateway.couchConfig(b.decoder, auth)
	admin, err := b.otherServer(cfg)
	fields := serverFields(b.keys.Gateway, auth)
	fields["URL"] = keys.Get("admin_url")
	b.decoder.Report(errors.Join(err, cfgErr), keys.Node, fields)
	return admin
}
