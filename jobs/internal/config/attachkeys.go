package config

import (
	"time"

	"github.com/couchflow/couchflow/internal/encoding/settings"
	"github.com/couchflow/couchflow/jobs/internal/blocks"
)

type attachmentKeys struct {
	Enabled       bool           `json:"enabled"`
	DryRun        bool           `json:"dry_run" is:"main" doc:"Count the files, and with a destination verify them. The whole job then writes nothing."`
	Mode          string         `json:"mode" as:"Fetch.Mode" enum:"individual,bulk,multipart" default:"individual"`
	EmbeddedField string         `json:"embedded_field" doc:"The path of a field that holds files in base64."`
	CopyRemoved   bool           `json:"copy_removed_files" as:"CopyRemovedFiles" doc:"Also copy and link the files whose stubs a JSON mapping leaves out of the body."`
	Filter        fileFilterKeys `json:"filter"`
	Fetch         fetchKeys      `json:"fetch"`
	Destination   node           `json:"destination" is:"main" as:"Store" schema:"destination"`
	PostProcess   writeBackKeys  `json:"post_process"`
	OnMissing     string         `json:"on_missing_attachment" enum:"skip,retry,fail" default:"skip"`
	OnPartial     string         `json:"partial_success" enum:"continue,fail_doc,require_all" default:"continue"`
	Retry         retryKeys      `json:"retry"`
	HaltOnFailure bool           `json:"halt_on_failure" default:"true" doc:"If false, a document whose files are rejected is dead-lettered, and an outage is retried until it ends."`
	SkipOnEdge    bool           `json:"skip_on_edge_server" default:"true" doc:"If false, files are read with Edge Server's API for blobs."`
	Upstream      node           `json:"edge_server_upstream" as:"Fetch.Upstream" schema:"upstream"`
}

type upstreamKeys struct {
	gatewayKeys
	Auth blocks.Auth `json:"auth"`
}

type fileFilterKeys struct {
	Types       []string `json:"content_types" is:"main" doc:"Such as image/*. By default all."`
	RejectTypes []string `json:"reject_content_types"`
	MinSize     int64    `json:"min_size_bytes" as:"Filter.MinSize"`
	MaxSize     int64    `json:"max_size_bytes" is:"main"`
	MaxTotal    int64    `json:"max_total_bytes_per_doc"`
	Name        string   `json:"name_pattern" as:"Filter.Name" doc:"A regular expression."`
	RejectName  string   `json:"reject_name_pattern" as:"Filter.RejectName" doc:"A regular expression for the names to leave out."`
	Recopy      bool     `json:"ignore_revpos" doc:"Copy a document's files at each of its changes, even if they are stored."`
}

type fetchKeys struct {
	settings.Block
	UseBulkGet   bool          `json:"use_bulk_get" doc:"The same as the mode bulk."`
	PerDocument  int           `json:"max_concurrent_downloads" default:"5" doc:"The most downloads at once for one document."`
	Overall      int           `json:"max_concurrent_downloads_global" as:"Fetch.Overall" default:"20"`
	Timeout      time.Duration `json:"request_timeout_seconds" default:"120" doc:"How long the server may be silent."`
	VerifyDigest bool          `json:"verify_digest" as:"Fetch.SkipDigest" default:"true"`
	VerifyLength bool          `json:"verify_length" default:"true"`
	AlwaysSpool  bool          `json:"always_spool" doc:"Verify each file before its upload begins, as is always done for HTTP. Otherwise files stream through."`
	Dir          string        `json:"temp_dir" as:"Spool.Dir" is:"folder" doc:"Where spooled files wait for their upload."`
	Threshold    int64         `json:"stream_to_disk_threshold_bytes" default:"10485760" doc:"Smaller spooled files wait in memory."`
	MaxBytes     int64         `json:"temp_dir_max_bytes" as:"Spool.MaxBytes" default:"10737418240"`
	TTL          time.Duration `json:"temp_file_ttl_seconds" default:"3600"`
}

type destinationKeys struct {
	Type              string        `json:"type" is:"address" doc:"The driver, by default the output's. Its block here adds to the output's, unless it has an address or secret of its own."`
	Prefix            string        `json:"key_prefix" is:"main,blank" default:"attachments"`
	Key               string        `json:"key_template" doc:"By default {prefix}/{doc_id}/{attachment_name}, with {digest_hex} before the name if an action removes anything."`
	UploadTimeout     time.Duration `json:"upload_timeout_seconds" default:"300" doc:"The time allowed for each 8 MiB."`
	AllowMixedOrigins bool          `json:"allow_mixed_origins" doc:"Let several databases keep files under the same keys. Safe only if no id is in two of them."`
	DeleteCopies      bool          `json:"delete_copies" doc:"Delete a file's copy when its document is deleted, or the file is detached or replaced. Files that an action moved out always stay."`
	Presigned         struct {
		Enabled bool          `json:"enabled" doc:"Signs the links that the output gets. Links written back to the source are never signed."`
		SignFor time.Duration `json:"expiry_seconds" default:"604800" doc:"A link ends sooner if temporary credentials do."`
	} `json:"presigned_urls"`
}

type writeBackKeys struct {
	settings.Block
	Actions           []string      `json:"action" as:"WriteBack.Actions" enum:"none,update_doc,delete_attachments,set_ttl,delete_doc,purge" is:"main"`
	Field             string        `json:"update_field" default:"attachments_external"`
	RemoveAfterUpload bool          `json:"remove_attachments_after_upload" doc:"Adds delete_attachments to update_doc."`
	TTL               time.Duration `json:"ttl_seconds" as:"WriteBack.TTL" default:"86400"`
	AdminURL          string        `json:"admin_url" as:"WriteBack.Admin" is:"address" doc:"For purge: Sync Gateway's admin port, or CouchDB's address."`
	AdminAuth         blocks.Auth   `json:"admin_auth"`
	OnDocMissing      string        `json:"on_doc_missing" enum:"skip,fail" default:"skip"`
	ConflictRetries   int           `json:"max_conflict_retries" default:"3"`
	CleanUp           bool          `json:"cleanup_orphaned_uploads"`
}
