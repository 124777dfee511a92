package attach

import (
	"slices"
	"time"

	"github.com/couchflow/couchflow/attach/attachsource"
	"github.com/couchflow/couchflow/blob"
)

// Config says which files to copy where, and what to do then. Source is required,
// and so is Store outside a dry run.
type Config struct {
	// Source must be the pipeline's source. On any other server, files would seem to be missing.
	// For a source of many databases, use [ByOrigin].
	Source Source
	// Store receives the files. The caller closes it. The object sink may use it too.
	Store blob.Store
	// Prefix is a directory for all keys. The default is "attachments", and "/" means none.
	Prefix string
	// Key is a template, by default "{prefix}/{doc_id}/{attachment_name}". If an
	// action removes the source's copy it must have a digest, and is by default
	// "{prefix}/{doc_id}/{digest_hex}/{attachment_name}". It may also use {digest},
	// {content_type}, {length}, {revpos} and the placeholders of the object sink's Key.
	// With [ByOrigin], the defaults start with "{prefix}/{origin}/" unless AllowMixedOrigins is set.
	Key string
	// AllowMixedOrigins lets several origins keep files under the same keys, which is safe
	// only if no two have the same id. By default the first origin to store a file owns the
	// prefix, and any other origin gets a fatal error, unless Key tells them apart.
	AllowMixedOrigins bool
	// DeleteCopies deletes a file's copy once the sink has the change that deleted its
	// document, or that detached or replaced the file. Files that a write-back may have moved
	// out of the source always stay. It needs a Store that is a [blob.Lister], and a Key with
	// {doc_id} before any value that changes. By default copies stay.
	DeleteCopies bool
	// SignFor, if it is set, makes the links in the sink's copy presigned URLs with this
	// lifetime, up to 7 days, unless the store's credentials expire sooner. A write-back
	// stores only unsigned links.
	SignFor time.Duration
	// UploadTimeout is how long the store may take for a request, or for each 8 MiB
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

	// OnMissing applies to a file that the source lacks. The default is SkipMissing.
	OnMissing OnMissing
	// OnPartial applies to a document of which only some files were copied. The default
	// is Continue.
	OnPartial OnPartial
	// MaxAttempts is how often to download a damaged file before its document is rejected,
	// and with RetryMissing how often to ask for a missing file. The default is 3. The
	// pipeline's Policy for StageAttachments covers all other failures.
	MaxAttempts int
	// RetryStatuses are more HTTP statuses of the store to retry, beside 408, 425, 429 and most of 5xx.
	RetryStatuses []int
}

// Fetch says how to download.
type Fetch struct {
	// Mode is by default attachsource.Individual. The other modes apply only when all of a
	// document's files are needed.
	Mode attachsource.Mode
	// PerDocument and Overall limit the files that are transferred at once, by default to
	// 5 and 20. Files over 8 MiB may take a fifth of Overall.
	PerDocument, Overall int
	// Timeout is how long the server may be silent. The default is 2 minutes.
	Timeout time.Duration
	// SkipDigest and SkipLength turn off the checks of a download's digest and length.
	// SkipDigest cannot be combined with an action that removes anything.
	SkipDigest, SkipLength bool

	// EdgeBlobs reads files with Edge Server's own API for blobs. On Edge Server, files are
	// skipped unless either EdgeBlobs or Upstream is set.
	EdgeBlobs bool
	// Upstream is the Sync Gateway that an Edge Server replicates with. Files are read from it.
	Upstream Source
}

// Spool says where files wait between their download and their upload. They wait
// only if the store wants them whole, as HTTP does, or if Always is set; otherwise
// they stream straight through.
type Spool struct {
	// Always makes files wait for every store, so that each is verified before its upload begins.
	Always bool
	// Dir is by default a subdirectory of the system's temporary directory.
	Dir string
	// Threshold is the size up to which a file waits in memory. The default is 10 MiB.
	Threshold int64
	// MaxBytes limits the total size of the files in Dir. A larger file is rejected.
	// The default is 10 GiB.
	MaxBytes int64
	// TTL is how long a file whose upload failed is kept for another attempt, or for
	// the replay of its dead letter. The default is an hour.
	TTL time.Duration
}

// WriteBack says what to do to the source's document once the sink has it.
type WriteBack struct {
	// Actions are done in one write, whatever their order. Purge overrides DeleteDoc,
	// and both override SetTTL.
	Actions []Action
	// TTL is the lifetime that SetTTL gives a document. The default is a day.
	TTL time.Duration
	// Deletes must be set with DeleteDoc or SetTTL, since their results come through the feed as deletes.
	Deletes Deletes
	// Admin is for Purge: the same keyspace on Sync Gateway's admin port, or with the
	// login of a CouchDB server admin. The default is Source.
	Admin Admin
	// FailIfGone rejects a document that is deleted by the time of its write-back.
	FailIfGone bool
	// ConflictRetries is how often a write is repeated at once after a conflict.
	// The default is 3, and a negative number means never.
	ConflictRetries int
	// CleanUp deletes a new object whose attachment was removed or replaced by the
	// time of the write-back, unless the source's document links to it. The sink's
	// copy links to it until that is replaced, so this does not suit a sink that keeps history.
	CleanUp bool
}

// An Action is something to do to the source's document. Every action also records the links there.
type Action string

const (
	// UpdateDoc only records the links.
	UpdateDoc Action = "update_doc"
	// DeleteAttachments removes the files that were copied.
	DeleteAttachments Action = "delete_attachments"
	// SetTTL lets the document expire, if all its files were copied. CouchDB does not support it.
	SetTTL Action = "set_ttl"
	// DeleteDoc deletes the document, if all its files were copied.
	DeleteDoc Action = "delete_doc"
	// Purge removes the document without a tombstone, so that replicas and devices keep their copies.
	// On Sync Gateway it can destroy a write that comes at the same moment.
	Purge Action = "purge"
)

// Deletes says whether a Delete or Remove reaches the sink. The deletes that an action
// caused cannot be told from the others.
type Deletes string

const (
	// IgnoreDeletes drops all deletes, so that the sink keeps its copies.
	IgnoreDeletes Deletes = "ignore"
	// DeliverDeletes passes deletes on, and most sinks then erase their copy too.
	DeliverDeletes Deletes = "deliver"
)

// OnMissing says what to do about a file that a document lists but the source lacks.
type OnMissing string

const (
	// SkipMissing records the file in attachments_failed, and leaves the rest to [OnPartial].
	SkipMissing OnMissing = "skip"
	// RetryMissing is like SkipMissing, but only after [Config.MaxAttempts] attempts, in case a cluster lags.
	RetryMissing OnMissing = "retry"
	// FailMissing rejects the document.
	FailMissing OnMissing = "fail"
)

// OnPartial says what to do about a document with a file that was not copied.
type OnPartial string

const (
	// Continue delivers the document if its only uncopied files are missing from the source.
	Continue OnPartial = "continue"
	// FailDoc fails the document, and leaves the files that were copied.
	FailDoc OnPartial = "fail_doc"
	// RequireAll fails the document, and deletes the objects that the attempt created. With an
	// action that removes anything they stay, since another worker may rely on them.
	RequireAll OnPartial = "require_all"
)

// has reports whether any of the given actions is configured.
func (w WriteBack) has(actions ...Action) bool {
	return slices.ContainsFunc(w.Actions, func(a Action) bool { return slices.Contains(actions, a) })
}

// removes reports whether the source is to lose its copy of the files.
func (w WriteBack) removes() bool { return w.has(DeleteAttachments, SetTTL, DeleteDoc, Purge) }

// removesDocument reports whether the source is to lose the whole document.
func (w WriteBack) removesDocument() bool { return w.has(SetTTL, DeleteDoc, Purge) }
