package attach

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/couchflow/couchflow/attach/attachsource"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/engine/optional"
	"github.com/couchflow/couchflow/internal/objects/blobkey"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
	"github.com/couchflow/couchflow/internal/protocol/httpx"
)

// Config says which files to copy where, and what to do then. Source is required,
// and so is Store outside a dry run.
type Config struct {
	// Source is the pipeline's own. On any other server, files would pass for missing.
	Source Source
	// Store stays the caller's to close. The object sink may use it too.
	Store blob.Store
	// Prefix is a folder for all keys: by default "attachments", and none if it is "/".
	Prefix string
	// Key is a template, by default "{prefix}/{doc_id}/{attachment_name}". If an
	// action removes the source's copy it must have a digest, and is by default
	// "{prefix}/{doc_id}/{digest_hex}/{attachment_name}". It may also use {digest},
	// {content_type}, {length}, {revpos} and all that the object sink's Key may.
	Key string
	// AllowMixedOrigins lets several origins keep files under the same keys, which is safe
	// only if no id is in two of them. By default the first origin to store a file owns the
	// prefix, and any other gets a fatal error, unless Key tells them apart.
	AllowMixedOrigins bool
	// DeleteCopies deletes a file's copy once the sink has the change that deleted its
	// document, or that detached or replaced the file. Files that a write-back may have moved
	// out of the source always stay. It needs a Store that is a [blob.Lister], and a Key with
	// {doc_id} before any value that changes. By default copies stay.
	DeleteCopies bool
	// SignFor, if it is set, makes the links in the sink's copy presigned URLs that last
	// so long, up to 7 days, unless the store's credentials end sooner. A write-back
	// stores only unsigned links.
	SignFor time.Duration
	// UploadTimeout is how long the store may take over a request, or over each 8 MiB
	// of a larger file. The default is 5 minutes.
	UploadTimeout time.Duration
	// Field is the member of a document that gets the links, by default
	// "attachments_external".
	Field string
	// EmbeddedField is the path of a field that holds files in base64, such as
	// "report.photos".
	EmbeddedField string
	// Recopy copies a document's files at each of its changes, even if they are stored.
	Recopy bool
	// CopyRemovedFiles also copies and links the files whose stub, blob or embedded field a
	// transformer removed from the body. It is for transformers that only reshape the body.
	CopyRemovedFiles bool

	Filter    Filter
	Fetch     Fetch
	Spool     Spool
	WriteBack WriteBack

	// OnMissing is for a file that the source no longer has. The default is SkipMissing.
	OnMissing OnMissing
	// OnPartial is for a document of which only some files were copied. The default
	// is Continue.
	OnPartial OnPartial
	// MaxAttempts is how often to try for a file that comes damaged, before its document is
	// rejected, or with RetryMissing for one that is missing. The default is 3. The
	// pipeline's Policy for StageAttachments covers all other failures.
	MaxAttempts int
	// RetryStatuses of the store are taken as transient, beside 408, 425, 429 and most of 5xx.
	RetryStatuses []int
}

// Fetch says how to download.
type Fetch struct {
	// Mode is by default attachsource.Individual. The others are used where all of a
	// document's files are needed.
	Mode attachsource.Mode
	// PerDocument and Overall limit the files that are moved at once, by default to
	// 5 and 20. Those over 8 MiB may be a fifth of Overall.
	PerDocument, Overall int
	// Timeout is how long the server may be silent. The default is 2 minutes.
	Timeout time.Duration
	// SkipDigest and SkipLength turn off those checks. The first rules out every
	// action that removes anything.
	SkipDigest, SkipLength bool

	// On Edge Server, files are skipped unless one of these two is set.

	// EdgeBlobs reads them with Edge Server's own API for blobs.
	EdgeBlobs bool
	// Upstream is the Sync Gateway that it replicates with, to read them from.
	Upstream Source
}

// Spool says where files wait between their download and their upload. They wait
// only if the store wants them whole, as HTTP does, or if Always is set; otherwise
// they stream straight through.
type Spool struct {
	// Always makes files wait for every store, so that each is verified before its upload begins.
	Always bool
	// Dir is by default a folder in the system's temporary one.
	Dir string
	// Threshold is the size up to which a file waits in memory. The default is 10 MiB.
	Threshold int64
	// MaxBytes caps what is in Dir, and a larger file is rejected. The default is 10 GiB.
	MaxBytes int64
	// TTL is how long a file whose upload failed is kept for another attempt, or for
	// the replay of its dead letter. The default is an hour.
	TTL time.Duration
}

// WriteBack says what to do to the source's document once the sink has it.
type WriteBack struct {
	// Actions are done in one write, whatever their order. Of Purge, DeleteDoc and
	// SetTTL, only the first that is there counts.
	Actions []Action
	// TTL is for SetTTL. The default is a day.
	TTL time.Duration
	// Deletes must be set with DeleteDoc or SetTTL, which come back as deletes.
	Deletes Deletes
	// Admin is for Purge: the same keyspace on Sync Gateway's admin port, or with the
	// login of a CouchDB server admin. The default is Source.
	Admin Admin
	// FailIfGone rejects a document that is deleted by the time of its write-back.
	FailIfGone bool
	// ConflictRetries is how often a write that meets another is made again at once.
	// The default is 3, and a negative number means never.
	ConflictRetries int
	// CleanUp deletes a new object whose attachment was removed or replaced by the
	// time of the write-back, unless the source's document links to it. The sink's
	// copy does until it is replaced, so this does not suit a sink that keeps history.
	CleanUp bool
}

// An Action is something to do to the source's document. Each also records the links there.
type Action string

const (
	// UpdateDoc only records the links.
	UpdateDoc Action = "update_doc"
	// DeleteAttachments removes the files that were copied.
	DeleteAttachments Action = "delete_attachments"
	// SetTTL lets the document expire, if all its files were copied. Not for CouchDB.
	SetTTL Action = "set_ttl"
	// DeleteDoc deletes the document, if all its files were copied.
	DeleteDoc Action = "delete_doc"
	// Purge removes it without a tombstone, so that replicas and phones keep theirs.
	// On Sync Gateway it can destroy a write that comes at the same moment.
	Purge Action = "purge"
)

// Deletes says whether a Delete or Remove reaches the sink. Nothing tells those
// that an action caused from the others.
type Deletes string

const (
	// IgnoreDeletes drops them all, so that the sink keeps its copies.
	IgnoreDeletes Deletes = "ignore"
	// DeliverDeletes passes them on, and most sinks then erase their copy too.
	DeliverDeletes Deletes = "deliver"
)

// OnMissing says what to do about a file that a document lists but the source lacks.
type OnMissing string

const (
	// SkipMissing records it in attachments_failed, and leaves the rest to [OnPartial].
	SkipMissing OnMissing = "skip"
	// RetryMissing does so after [Config.MaxAttempts] attempts, in case a cluster lags.
	RetryMissing OnMissing = "retry"
	// FailMissing rejects the document.
	FailMissing OnMissing = "fail"
)

// OnPartial says what to do about a document with a file that was not copied.
type OnPartial string

const (
	// Continue forgives files that are missing from the source, and no others.
	Continue OnPartial = "continue"
	// FailDoc fails the document, and leaves the files that were copied.
	FailDoc OnPartial = "fail_doc"
	// RequireAll fails it, and deletes the objects that the attempt created. With an
	// action that removes anything they stay, since another worker may rely on them.
	RequireAll OnPartial = "require_all"
)

func (w WriteBack) has(actions ...Action) bool {
	return slices.ContainsFunc(w.Actions, func(a Action) bool { return slices.Contains(actions, a) })
}

// removes reports whether the source is to lose its copy of the files.
func (w WriteBack) removes() bool { return w.has(DeleteAttachments, SetTTL, DeleteDoc, Purge) }

var fieldName = regexp.MustCompile(`^[A-Za-z][\w-]*$`)

// resolve checks c, fills in its defaults and returns its template.
func (c *Config) resolve(wrong *driverutil.List) *blobkey.Template {
	c.Prefix, c.Field = cmp.Or(c.Prefix, "attachments"), cmp.Or(c.Field, "attachments_external")
	c.UploadTimeout, c.MaxAttempts = cmp.Or(c.UploadTimeout, 5*time.Minute), cmp.Or(c.MaxAttempts, 3)
	c.RetryStatuses = slices.Clone(c.RetryStatuses)
	wrong.If(c.Source == nil, "there is no Source")
	wrong.If(c.UploadTimeout < 0 || c.MaxAttempts < 0, "UploadTimeout and MaxAttempts cannot be negative")
	wrong.If(!fieldName.MatchString(c.Field) || c.Field == failuresField, "Field must be a name of letters, digits, _ and - that starts with a letter, and not "+failuresField)
	wrong.If(!httpx.AreFailures(c.RetryStatuses), "RetryStatuses must be from 400 to 599")
	choose(wrong, "OnMissing", &c.OnMissing, SkipMissing, RetryMissing, FailMissing)
	choose(wrong, "OnPartial", &c.OnPartial, Continue, FailDoc, RequireAll)
	if c.SignFor != 0 {
		_, signs := optional.As[blob.Signer](c.Store)
		wrong.If(!signs && c.Store != nil, "SignFor needs a store that can sign URLs: S3, GCS or Azure")
		wrong.If(blobkit.CheckLifetime(c.SignFor) != nil, "SignFor must be from 1 second to 7 days")
	}
	c.Fetch.resolve(wrong)
	c.Spool.resolve(wrong)
	c.WriteBack.resolve(wrong, c.Source)

	removes := c.WriteBack.removes()
	wrong.If(removes && c.Fetch.SkipDigest, "Fetch.SkipDigest cannot be combined with an action that removes the source's copy")
	if c.Key == "" && removes {
		c.Key = "{prefix}/{doc_id}/{digest_hex}/{attachment_name}"
	}
	c.Key = cmp.Or(c.Key, "{prefix}/{doc_id}/{attachment_name}")
	key, err := blobkey.Parse(c.Key, blobkey.Options{Prefix: c.Prefix, Placeholders: blobkey.PerFile()})
	if wrong.Note("Key", err); err == nil {
		wrong.If(!key.Has("doc_id") || !key.Has("attachment_name") && !hasDigest(key), "Key needs {doc_id}, and {attachment_name} or a digest, or files would replace each other")
		wrong.If(removes && !hasDigest(key), "Key needs {digest_hex} or {digest} when the source's copy is removed, or a later file of the same name would replace the only copy")
		c.checkDeleteCopies(wrong, key)
	}
	return key
}

func hasDigest(key *blobkey.Template) bool { return key.Has("digest", "digest_hex") }

func (f *Fetch) resolve(wrong *driverutil.List) {
	f.PerDocument, f.Overall, f.Timeout = cmp.Or(f.PerDocument, 5), cmp.Or(f.Overall, 20), cmp.Or(f.Timeout, 2*time.Minute)
	choose(wrong, "Fetch.Mode", &f.Mode, attachsource.Individual, attachsource.Bulk, attachsource.Multipart)
	wrong.If(f.PerDocument < 0 || f.Overall < 0 || f.Timeout < 0, "the limits of Fetch cannot be negative")
	wrong.If(f.EdgeBlobs && f.Upstream != nil, "choose either Fetch.EdgeBlobs or Fetch.Upstream")
}

func (s *Spool) resolve(wrong *driverutil.List) {
	s.Dir = cmp.Or(s.Dir, filepath.Join(os.TempDir(), "couchflow-spool-"+strconv.Itoa(os.Getuid())))
	s.Threshold, s.MaxBytes, s.TTL = cmp.Or(s.Threshold, 10<<20), cmp.Or(s.MaxBytes, 10<<30), cmp.Or(s.TTL, time.Hour)
	wrong.If(s.Threshold < 0 || s.MaxBytes < 0 || s.TTL < 0, "the limits of Spool cannot be negative")
}

func (w *WriteBack) resolve(wrong *driverutil.List, source Source) {
	w.Actions = slices.Clone(w.Actions)
	for i := range w.Actions {
		wrong.If(w.Actions[i] == "", "WriteBack.Actions has one that is empty")
		choose(wrong, "each of WriteBack.Actions", &w.Actions[i], UpdateDoc, DeleteAttachments, SetTTL, DeleteDoc, Purge)
	}
	wrong.If(w.Deletes == "" && w.has(DeleteDoc, SetTTL),
		"delete_doc and set_ttl come back through the feed as deletes, which would erase the sink's copy too; set WriteBack.Deletes to IgnoreDeletes or DeliverDeletes")
	choose(wrong, "WriteBack.Deletes", &w.Deletes, DeliverDeletes, IgnoreDeletes)
	_, writes := optional.As[Writer](source)
	wrong.If(len(w.Actions) > 0 && source != nil && !writes, "WriteBack.Actions need a Source that is a Writer")
	wrong.If(w.TTL != 0 && !w.has(SetTTL), "WriteBack.TTL needs the action set_ttl")
	wrong.If(w.Admin != nil && !w.has(Purge), "WriteBack.Admin needs the action purge")
	wrong.If(w.CleanUp && len(w.Actions) == 0, "WriteBack.CleanUp needs an action")
	w.TTL, w.ConflictRetries = cmp.Or(w.TTL, 24*time.Hour), cmp.Or(w.ConflictRetries, 3)
	wrong.If(w.TTL < time.Second, "WriteBack.TTL must be at least a second")
	if w.Admin == nil && w.has(Purge) {
		w.Admin, _ = optional.As[Admin](source)
		wrong.If(w.Admin == nil, "the action purge needs WriteBack.Admin")
	}
}

// choose allows a value in any case, and takes the first choice for none.
func choose[T ~string](wrong *driverutil.List, field string, value *T, choices ...T) {
	*value = cmp.Or(T(strings.ToLower(string(*value))), choices[0])
	wrong.If(!slices.Contains(choices, *value), fmt.Sprintf("%s must be one of %q, not %q", field, choices, *value))
}
