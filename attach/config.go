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

// removesDocument reports whether the source is to lose the whole document.
func (w WriteBack) removesDocument() bool { return w.has(SetTTL, DeleteDoc, Purge) }
