package attach

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach/attachsource"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/engine/optional"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/objects/blobkey"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
	"github.com/couchflow/couchflow/internal/protocol/httpx"
)

var fieldName = regexp.MustCompile(`^[A-Za-z][\w-]*$`)

// resolve validates c, fills in its defaults and returns its key template.
func (c *Config) resolve(v *driverutil.Validator) *blobkey.Template {
	c.Prefix = cmp.Or(c.Prefix, "attachments")
	c.Field = cmp.Or(c.Field, "attachments_external")
	c.RetryStatuses = slices.Clone(c.RetryStatuses)
	v.Refuse(c.Source == nil, "Source", "it is required")
	resolveLimit(v, "UploadTimeout", &c.UploadTimeout, 5*time.Minute)
	resolveLimit(v, "MaxAttempts", &c.MaxAttempts, 3)
	v.Refuse(!fieldName.MatchString(c.Field) || c.Field == failuresField, "Field",
		"it must start with a letter, have only letters, digits, _ and -, and not be %s", failuresField)
	v.Refuse(!httpx.AreErrorStatuses(c.RetryStatuses), "RetryStatuses", "each status must be from 400 to 599")
	resolveChoice(v, "OnMissing", &c.OnMissing, SkipMissing, RetryMissing, FailMissing)
	resolveChoice(v, "OnPartial", &c.OnPartial, Continue, FailDoc, RequireAll)
	if c.SignFor != 0 {
		_, canSign := optional.As[blob.Signer](c.Store)
		v.Refuse(!canSign && c.Store != nil, "SignFor", "it needs a store that can sign URLs: S3, GCS or Azure")
		v.Refuse(blobkit.CheckLifetime(c.SignFor) != nil, "SignFor", "it must be from 1 second to 7 days")
	}
	c.Fetch.resolve(v)
	c.Spool.resolve(v)
	c.WriteBack.resolve(v, c.Source)
	c.checkByOrigin(v)
	v.Refuse(c.WriteBack.removes() && c.Fetch.SkipDigest, "Fetch.SkipDigest",
		"digests must be verified when an action removes the source's copy of a file")
	return c.resolveKey(v)
}

func (c *Config) resolveKey(v *driverutil.Validator) *blobkey.Template {
	removes := c.WriteBack.removes()
	c.Key = cmp.Or(c.Key, c.defaultKey())
	key, err := blobkey.Parse(c.Key, blobkey.Options{Prefix: c.Prefix, Placeholders: blobkey.PerFile()})
	if err != nil {
		v.Join(err)
		return nil
	}
	v.Refuse(!key.Has("doc_id") || !key.Has("attachment_name") && !hasDigest(key), "Key",
		"it needs {doc_id}, and {attachment_name} or a digest, or files would replace each other")
	v.Refuse(removes && !hasDigest(key), "Key",
		"it needs {digest_hex} or {digest} when the source's copy is removed, "+
			"or a later file of the same name would replace the only copy")
	if c.DeleteCopies {
		_, canList := optional.As[blob.Lister](c.Store)
		v.Refuse(c.Store != nil && !canList, "DeleteCopies", "it needs a store that can list: S3, GCS, Azure or a directory")
		v.Refuse(!key.GroupsByDocument(), "DeleteCopies",
			"it needs a %s with {doc_id} before any field, time or other value that changes, "+
				"or each change would list the whole prefix", errs.Field("Key"))
	}
	return key
}

func (c *Config) defaultKey() string {
	directory := "{prefix}/"
	if isByOrigin(c.Source) && !c.AllowMixedOrigins {
		directory += "{origin}/"
	}
	if c.WriteBack.removes() {
		return directory + "{doc_id}/{digest_hex}/{attachment_name}"
	}
	return directory + "{doc_id}/{attachment_name}"
}

func hasDigest(key *blobkey.Template) bool { return key.Has("digest", "digest_hex") }

func (f *Fetch) resolve(v *driverutil.Validator) {
	resolveChoice(v, "Fetch.Mode", &f.Mode, attachsource.Individual, attachsource.Bulk, attachsource.Multipart)
	resolveLimit(v, "Fetch.PerDocument", &f.PerDocument, 5)
	resolveLimit(v, "Fetch.Overall", &f.Overall, 20)
	resolveLimit(v, "Fetch.Timeout", &f.Timeout, 2*time.Minute)
	v.Refuse(f.EdgeBlobs && f.Upstream != nil, "Fetch.EdgeBlobs", "it cannot be combined with %s", errs.Field("Fetch.Upstream"))
}

func (s *Spool) resolve(v *driverutil.Validator) {
	s.Dir = cmp.Or(s.Dir, filepath.Join(os.TempDir(), "couchflow-spool-"+strconv.Itoa(os.Getuid())))
	resolveLimit(v, "Spool.Threshold", &s.Threshold, 10<<20)
	resolveLimit(v, "Spool.MaxBytes", &s.MaxBytes, 10<<30)
	resolveLimit(v, "Spool.TTL", &s.TTL, time.Hour)
}

func (w *WriteBack) resolve(v *driverutil.Validator, source Source) {
	w.Actions = slices.Clone(w.Actions)
	for i := range w.Actions {
		v.Refuse(w.Actions[i] == "", "WriteBack.Actions", "an action cannot be empty")
		resolveChoice(v, "WriteBack.Actions", &w.Actions[i], UpdateDoc, DeleteAttachments, SetTTL, DeleteDoc, Purge)
	}
	v.Refuse(w.Deletes == "" && w.has(DeleteDoc, SetTTL), "WriteBack.Deletes",
		"delete_doc and set_ttl come back through the feed as deletes, which would erase the sink's copy too; "+
			"choose IgnoreDeletes or DeliverDeletes")
	resolveChoice(v, "WriteBack.Deletes", &w.Deletes, DeliverDeletes, IgnoreDeletes)
	_, canWrite := optional.As[Writer](prototypeOf(source))
	v.Refuse(len(w.Actions) > 0 && source != nil && !canWrite, "WriteBack.Actions",
		"actions need a %s that is a Writer", errs.Field("Source"))
	v.Refuse(w.TTL != 0 && !w.has(SetTTL), "WriteBack.TTL", "it needs the action set_ttl")
	v.Refuse(w.Admin != nil && !w.has(Purge), "WriteBack.Admin", "it needs the action purge")
	v.Refuse(w.CleanUp && len(w.Actions) == 0, "WriteBack.CleanUp", "it needs an action")
	w.ConflictRetries = cmp.Or(w.ConflictRetries, 3)
	w.TTL = cmp.Or(w.TTL, 24*time.Hour)
	v.Refuse(w.TTL < time.Second, "WriteBack.TTL", "it must be at least a second")
	if w.Admin == nil && w.has(Purge) {
		w.Admin, _ = optional.As[Admin](source)
		v.Refuse(w.Admin == nil, "WriteBack.Admin", "it is required for the action purge")
	}
}

// resolveLimit gives a limit of 0 its default, and refuses a negative limit.
func resolveLimit[N ~int | ~int64](v *driverutil.Validator, field string, limit *N, defaultLimit N) {
	*limit = cmp.Or(*limit, defaultLimit)
	v.Refuse(*limit < 0, field, "it cannot be negative")
}

// resolveChoice requires a value to be among the choices, ignoring case. The first choice is the default.
func resolveChoice[T ~string](v *driverutil.Validator, field string, value *T, choices ...T) {
	*value = cmp.Or(T(strings.ToLower(string(*value))), choices[0])
	v.Refuse(!slices.Contains(choices, *value), field, "it must be one of %q, not %q", choices, *value)
}

// probeName is the document id and the object key that checks ask for.
const probeName = "couchflow-check"

// checkServers fails if a server does not answer, or cannot do what cfg asks of it. With many origins
// it asks no database, since the rights in one say nothing about the others, and must not stop them.
func checkServers(ctx context.Context, cfg *Config) error {
	server, err := prototypeOf(cfg.Source).Features(ctx)
	if err != nil {
		return err
	}
	var v driverutil.Validator
	fetch, writeBack := cfg.Fetch, cfg.WriteBack
	if writeBack.has(SetTTL) && !server.Expiry {
		v.Join(fmt.Errorf("%s cannot expire documents, which set_ttl needs", server.Name))
	}
	if writeBack.removesDocument() && couchflow.EnvFrom(ctx).Shared {
		v.Join(errors.New("delete_doc, set_ttl and purge cannot be used behind Kafka: " +
			"an older change that comes again could replace the only copy that is left"))
	}
	if server.BlobsOnly && fetch.EdgeBlobs && fetch.Mode != attachsource.Individual {
		v.Join(fmt.Errorf("%s does not support the fetch mode %s", server.Name, fetch.Mode))
	}
	if fetch.Upstream != nil {
		name := errs.SettingName(ctx, "Fetch.Upstream")
		if !server.BlobsOnly {
			v.Join(fmt.Errorf("%s is for Edge Server, and this is %s", name, server.Name))
		}
		if err := probeUpstream(errs.WithinField(ctx, "Fetch.Upstream"), fetch.Upstream); err != nil {
			return fmt.Errorf("attach: %s: %w", name, err)
		}
	}
	if writeBack.has(Purge) {
		name := errs.SettingName(ctx, "WriteBack.Admin")
		adminCtx := errs.WithinField(ctx, "WriteBack.Admin")
		if err := probeAdmin(adminCtx, writeBack.Admin); err != nil {
			return fmt.Errorf("attach: %s: %w", name, err)
		}
		admin, err := prototypeOf(writeBack.Admin).Features(adminCtx)
		if err != nil {
			return err
		}
		if !isByOrigin(writeBack.Admin) && admin.Keyspace != server.Keyspace || server.BlobsOnly {
			v.Join(fmt.Errorf("%s would purge %s on %s, but the source is %s on %s",
				name, admin.Keyspace, admin.Name, server.Keyspace, server.Name))
		}
	}
	return couchflow.Fatal(v.Err("attach"))
}

// probeUpstream asks for an id that no document has, which tests only the keyspace and the login.
func probeUpstream(ctx context.Context, upstream Source) error {
	if isByOrigin(upstream) {
		return nil
	}
	_, err := upstream.ReadDocument(ctx, probeName)
	return err
}

func probeAdmin(ctx context.Context, admin Admin) error {
	if isByOrigin(admin) {
		return nil
	}
	return admin.CheckPurge(ctx)
}
