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

// readAttachments returns nil unless they are enabled, and only then checks their block.
func (d *draft) readAttachments() *attachmentKeys {
	n, keys := d.system.Attachments, &attachmentKeys{}
	if enabled := n.Get("enabled"); d.Word(enabled) == "false" {
		return nil
	} else if d.Object(n, nil, keys); !keys.Enabled {
		d.Unused(notEnabled, n)
		return nil
	}
	d.moreStatuses = keys.Retry.RetryStatuses
	return keys
}

func (d *draft) buildAttachments(keys *attachmentKeys) {
	if keys == nil {
		return
	}
	n, fetch := d.system.Attachments, keys.Fetch
	policy := d.policy(keys.Retry.backoffKeys, keys.Retry.Node)
	d.with(couchflow.WithPolicy(couchflow.StageAttachments, withHaltOnFailure(policy, keys.HaltOnFailure)))
	cfg := attach.Config{
		Source: d.job.couch, EmbeddedField: keys.EmbeddedField, Recopy: keys.Filter.Recopy, Field: keys.PostProcess.Field, CopyRemovedFiles: keys.CopyRemoved,
		OnMissing: attach.OnMissing(keys.OnMissing), OnPartial: attach.OnPartial(keys.OnPartial), MaxAttempts: policy.MaxAttempts, RetryStatuses: keys.Retry.RetryStatuses,
		Filter: attach.Filter{
			Types: keys.Filter.Types, RejectTypes: keys.Filter.RejectTypes, Name: keys.Filter.Name, RejectName: keys.Filter.RejectName,
			MinSize: keys.Filter.MinSize, MaxSize: keys.Filter.MaxSize, MaxTotal: keys.Filter.MaxTotal,
		},
		Fetch: attach.Fetch{
			Mode: attachsource.Mode(keys.Mode), PerDocument: fetch.PerDocument, Overall: fetch.Overall, Timeout: fetch.Timeout,
			SkipDigest: !fetch.VerifyDigest, SkipLength: !fetch.VerifyLength, EdgeBlobs: !keys.SkipOnEdge && !keys.Upstream.Given(),
		},
		Spool:     attach.Spool{Always: fetch.AlwaysSpool, Dir: fetch.Dir, Threshold: max(fetch.Threshold, 1), MaxBytes: fetch.MaxBytes, TTL: fetch.TTL},
		WriteBack: d.writeBack(keys.PostProcess),
	}
	if d.untrusted && d.Folder != "" {
		cfg.Spool.Dir = cmp.Or(cfg.Spool.Dir, filepath.Join(d.Folder, ".couchflow-spool"))
	}
	if fetch.UseBulkGet && keys.Mode == "multipart" {
		d.Mistake(fetch.Get("use_bulk_get"), "it contradicts the mode multipart")
	} else if fetch.UseBulkGet {
		cfg.Fetch.Mode = attachsource.Bulk
	}
	if d.job.openSource != nil && d.sourceConfig.URL == "" {
		d.Mistake(d.gatewayNode.Get("url"), "it is required, to read attachments from")
	}
	if keys.Upstream.Given() {
		cfg.Fetch.Upstream = d.upstream(keys.Upstream)
	}
	names := settings.Names{}.Add(n, keys)
	openStore, env := d.destination(keys, &cfg, names)
	open := func(env driver.Env) (_ *attachments, err error) {
		cfg, storeErr := cfg, error(nil)
		if openStore != nil {
			if cfg.Store, storeErr = openStore(env); storeErr != nil {
				cfg.Store = standIn{}
			}
		}
		whole, ok := optional.As[blob.WholeBodyStore](cfg.Store)
		if spools := fetch.AlwaysSpool || ok && whole.WantsWholeBodies(); env.Trial && spools && d.untrusted && d.Folder == "" {
			d.Mistake(fetch.Get("temp_dir"), "large files wait on disk for this destination, and this process names no api.folder for them")
		} else if env.Trial && !spools {
			d.Unused("files stream straight to this destination, unless always_spool is set",
				fetch.Get("temp_dir"), fetch.Get("stream_to_disk_threshold_bytes"), fetch.Get("temp_dir_max_bytes"), fetch.Get("temp_file_ttl_seconds"))
		}
		handler, err := attach.New(cfg)
		if env.Trial {
			storeErr = nil // It was blamed on its own block.
		}
		if err = errors.Join(storeErr, err); err != nil {
			return nil, errors.Join(err, closeAll(cfg.Store))
		}
		return &attachments{handler, cfg.Store}, nil
	}
	d.Blame(try(open, env), n, names)
	d.nameAttachmentKeys(keys, names)
	d.nameKeys("", names, "SignFor")
	d.job.openAttachments = func() (*attachments, error) { return open(forReal(env)) }
}

// attachments are a handler that closes its store.
type attachments struct {
	handler *attach.Handler
	store   blob.Store
}

func (a *attachments) Close() error { return closeAll(a.store) }

func (d *draft) upstream(n node) attach.Source {
	var keys upstreamKeys
	d.Object(n, nil, &keys)
	cfg, err := d.serverConfig(n, keys.gatewayKeys, n.Get("auth"), keys.Auth)
	if keys.Scope+keys.Collection == "" && !strings.Contains(keys.Database, ".") {
		cfg.Scope, cfg.Collection = d.gateway.Scope, d.gateway.Collection
	}
	source, sourceErr := couch.New(cfg)
	d.Blame(errors.Join(sourceErr, err), n, serverNames(n, n.Get("auth")))
	return source
}

// destination fills in cfg's keys. It returns no function if there is no store.
func (d *draft) destination(keys *attachmentKeys, cfg *attach.Config, names settings.Names) (func(driver.Env) (blob.Store, error), driver.Env) {
	n, dest := keys.Destination, destinationKeys{}
	name := d.Word(n.Get("type"))
	if isDryRun := d.job.DryRun; name == "" && d.outputDriver.Output == nil && (!isDryRun || n.Given()) {
		name = d.outputDriver.Name
	} else if name == "" && !isDryRun {
		d.Mistake(n.Get("type"), "it is required outside a dry run; this program has %s", strings.Join(d.names(isStore), ", "))
	}
	d.Object(n, func(other node) bool {
		if d.isModeBlock(other.Name) && other.Name != name {
			d.Unused(notInUse, other)
		}
		return d.isModeBlock(other.Name)
	}, &dest)
	names.Add(n, &dest)
	cfg.Prefix, cfg.Key, cfg.UploadTimeout = cmp.Or(dest.Prefix, "/"), dest.Key, dest.UploadTimeout
	cfg.AllowMixedOrigins, cfg.DeleteCopies = dest.AllowMixedOrigins, dest.DeleteCopies
	if dest.Presigned.Enabled {
		cfg.SignFor = max(dest.Presigned.SignFor, 1)
	} else if signing := n.Get("presigned_urls"); !signing.Get("enabled").Given() {
		d.Unused(notEnabled, signing)
	}
	if !isStore(d.drivers[name]) {
		if name != "" {
			d.Mistake(n.Get("type"), "it is %.40q, and this program has %s", name, strings.Join(d.names(isStore), ", "))
		}
		return nil, d.env(n)
	}

	own := d.drivers[name].Store()
	block := d.storeBlock(name, n.Get(name), own)
	d.Object(block, func(other node) bool {
		isOutputs := slices.Contains(topKeys(&objectKeys{}), other.Name) || other.Name == "on_delete"
		if isOutputs {
			d.Unused("they are for documents, not attachments", other)
		}
		return isOutputs
	}, own)
	if layout, ok := own.(driver.Layout); ok && layout.KeyTemplate() != "" {
		d.Unused("the block "+name+" says where files go", n.Get("key_template"))
		templates := slices.DeleteFunc(topKeys(own), func(key string) bool { return !strings.HasSuffix(key, "_template") })
		if names["Key"] = block; len(templates) == 1 {
			names["Key"] = block.Get(templates[0])
		}
		if cfg.Key = layout.KeyTemplate(); !strings.Contains(cfg.Key, "{prefix}") {
			cfg.Prefix = "/"
			d.Unused("the block "+name+" says where files go", n.Get("key_prefix"))
		}
	}
	env := d.env(block)
	env.ForAttachments = true
	storeNames := settings.Names{}.Add(block, own)
	d.Blame(try(own.Open, env), block, storeNames)
	d.nameStoreKeys("Store.", storeNames)
	return own.Open, env
}

// storeBlock adds the output's keys for the same driver to those of a destination. It
// does not where that would bring one's secret to the other's address.
func (d *draft) storeBlock(name string, block node, keys driver.Store) node {
	guarded := append(settings.Keys("secret", keys), settings.Keys("address", keys)...)
	output := d.outputNode
	if name != d.outputDriver.Name {
		output = output.Get(name)
	}
	if d.drivers[name].Output != nil || block.Where(func(n node) bool { return slices.Contains(guarded, n.Name) }).Given() {
		return block
	}
	return settings.Merge(output.Where(func(n node) bool { return slices.Contains(topKeys(keys), n.Name) }), block.Where((*settings.Node).Given))
}

func (d *draft) writeBack(keys writeBackKeys) attach.WriteBack {
	w := attach.WriteBack{FailIfGone: keys.OnDocMissing == "fail", ConflictRetries: cmp.Or(keys.ConflictRetries, -1)}
	for _, action := range keys.Actions {
		if action != "none" && action != "" {
			w.Actions = append(w.Actions, attach.Action(action))
		}
	}
	has := func(action attach.Action) bool { return slices.Contains(w.Actions, action) }
	needs := func(isThere bool, what string, names ...string) bool {
		if !isThere {
			d.ignorer(keys.Node)("post_process.action does not have "+what, names...)
		}
		return isThere
	}
	if keys.RemoveAfterUpload && needs(has(attach.UpdateDoc) || has(attach.DeleteAttachments), "update_doc", "remove_attachments_after_upload") {
		w.Actions = append(w.Actions, attach.DeleteAttachments)
	}
	w.CleanUp = needs(len(w.Actions) > 0, "any action", "cleanup_orphaned_uploads", "on_doc_missing", "max_conflict_retries") && keys.CleanUp
	if needs(has(attach.SetTTL), "set_ttl", "ttl_seconds") {
		w.TTL = max(keys.TTL, 1)
	}
	if needs(has(attach.Purge), "purge", "admin_url", "admin_auth") {
		w.Admin = d.admin(keys)
	}
	if has(attach.DeleteDoc) || has(attach.SetTTL) {
		w.Deletes = d.deletes(keys.Get("action"))
	}
	return w
}

// deletes makes the user say what becomes of the deletes that an action causes.
func (d *draft) deletes(at node) attach.Deletes {
	switch {
	case d.processing.IgnoreDelete || d.output.OnDelete == "ignore":
		return attach.IgnoreDeletes
	case !d.processing.Get("ignore_delete").Given() && d.output.OnDelete == "" && d.outputDriver.OutputType != "stdout":
		d.Mistake(at, "delete_doc and set_ttl come back through the feed as deletes, which would erase the output's copy too; state processing.ignore_delete, or the output's on_delete")
	}
	return attach.DeliverDeletes
}

// admin never has the gateway's login at another address.
func (d *draft) admin(keys writeBackKeys) attach.Admin {
	auth, authNode := keys.AdminAuth, keys.Get("admin_auth")
	if !d.untrusted {
		auth.Username, auth.Password = cmp.Or(auth.Username, os.Getenv("ATTACHMENTS_ADMIN_USERNAME")), cmp.Or(auth.Password, os.Getenv("ATTACHMENTS_ADMIN_PASSWORD"))
	}
	hasLogin := auth.HasCredentials()
	switch {
	case keys.AdminURL == "" && !hasLogin || d.job.couch == nil:
		return d.job.couch
	case keys.AdminURL == "" && d.untrusted:
		d.Mistake(keys.Get("admin_url"), "it is required with admin_auth")
	}
	gateway, keyspace := d.gateway, d.job.couch.Keyspace()
	gateway.URL, gateway.Host = cmp.Or(keys.AdminURL, d.sourceConfig.URL), ""
	if keys.AdminURL != "" {
		gateway.Database, gateway.Scope, gateway.Collection = keyspace.String(), "", ""
	}
	cfg, err := d.serverConfig(keys.Node, gateway, authNode, auth)
	source, sourceErr := couch.New(cfg)
	names := serverNames(&settings.Node{}, authNode)
	names["URL"] = keys.Get("admin_url")
	d.Blame(errors.Join(sourceErr, err), keys.Node, names)
	return source
}
