package attach

import (
	"context"
	"errors"
	"io"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/metrics"
)

var (
	detected          = metrics.Counter{Name: "attachments_detected_total", Unit: "{change}", Help: "Changes that have attachments."}
	skippedFiles      = metrics.Counter{Name: "attachments_skipped_total", Unit: "{file}", Help: "Files that were left in the source uncopied, by reason."}
	alreadyStored     = metrics.Counter{Name: "attachments_already_stored_total", Unit: "{file}", Help: "Files that the store had already."}
	missingFiles      = metrics.Counter{Name: "attachments_missing_total", Unit: "{file}", Help: "Files that a document lists but the source lacks."}
	partialSuccesses  = metrics.Counter{Name: "attachments_partial_success_total", Unit: "{document}", Help: "Documents delivered with some files copied and some missing."}
	downloads         = metrics.Counter{Name: "attachments_downloaded_total", Unit: "{file}", Help: "Files downloaded and verified."}
	downloadErrors    = metrics.Counter{Name: "attachments_download_errors_total", Unit: "{error}", Help: "Downloads that failed."}
	digestMismatches  = metrics.Counter{Name: "attachments_digest_mismatch_total", Unit: "{error}", Help: "Downloads whose digest was wrong."}
	bytesDownloaded   = metrics.Counter{Name: "attachments_bytes_downloaded_total", Help: "Bytes of the files downloaded, as they came."}
	uploads           = metrics.Counter{Name: "attachments_uploaded_total", Unit: "{file}", Help: "Files uploaded."}
	uploadErrors      = metrics.Counter{Name: "attachments_upload_errors_total", Unit: "{error}", Help: "Uploads that the store failed."}
	bytesUploaded     = metrics.Counter{Name: "attachments_bytes_uploaded_total", Help: "Bytes of the files uploaded."}
	writeBacks        = metrics.Counter{Name: "attachments_post_process_total", Unit: "{write}", Help: "Write-backs that changed the source."}
	writeBackErrors   = metrics.Counter{Name: "attachments_post_process_errors_total", Unit: "{error}", Help: "Write-backs that failed."}
	writeBacksSkipped = metrics.Counter{Name: "attachments_post_process_skipped_total", Unit: "{write}", Help: "Write-backs that left the source as it was."}
	conflictRetries   = metrics.Counter{Name: "attachments_conflict_retries_total", Unit: "{retry}", Help: "Write-backs made again after a conflict."}
	staleFiles        = metrics.Counter{Name: "attachments_stale_total", Unit: "{file}", Help: "Files that were removed or replaced before their write-back."}
	orphanedUploads   = metrics.Counter{Name: "attachments_orphaned_uploads_total", Unit: "{file}", Help: "Stored files whose attachment or document was gone at the write-back."}
	copiesDeleted     = metrics.Counter{Name: "attachments_copies_deleted_total", Unit: "{file}", Help: "Copies deleted because their document was deleted, or their file was detached or replaced."}
	tempFilesCleaned  = metrics.Counter{Name: "attachments_temp_files_cleaned_total", Unit: "{file}", Help: "Files swept from the spool."}

	downloadTime = metrics.Histogram{Name: "attachments_download_time_seconds", Help: "Time to download one file."}
	uploadTime   = metrics.Histogram{Name: "attachments_upload_time_seconds", Help: "Time to upload one file."}
)

// showCounters makes each series appear before its first event.
func showCounters(ctx context.Context) {
	for _, c := range []metrics.Counter{
		detected, alreadyStored, missingFiles, partialSuccesses, downloads, downloadErrors, digestMismatches, bytesDownloaded,
		uploads, uploadErrors, bytesUploaded, writeBacks, writeBackErrors, writeBacksSkipped, conflictRetries, staleFiles, orphanedUploads, copiesDeleted, tempFilesCleaned,
	} {
		couchflow.EnvFrom(ctx).Metrics.Add(ctx, c, 0)
	}
	for _, reason := range []skipReason{otherType, rejectedType, tooSmall, tooLarge, otherName, overTotal, dropped, onEdgeServer} {
		reason.count(ctx, 0)
	}
}

func (r skipReason) count(ctx context.Context, n int64) {
	couchflow.EnvFrom(ctx).Metrics.With("reason", string(r)).Add(ctx, skippedFiles, n)
}

func countSkipped(ctx context.Context, files []*file) {
	for _, f := range only(files, skipped) {
		f.skippedFor.count(ctx, 1)
	}
}

func count[N int | int64](ctx context.Context, c metrics.Counter, n N) {
	if n > 0 {
		couchflow.EnvFrom(ctx).Metrics.Add(ctx, c, int64(n))
	}
}

// countFailure leaves out those that come of stopping.
func countFailure(ctx context.Context, c metrics.Counter) {
	if !errors.Is(ctx.Err(), context.Canceled) {
		count(ctx, c, 1)
	}
}

func countDownload(ctx context.Context, size int64, began time.Time, end error) {
	if end != io.EOF { //nolint:errorlint // Only io.EOF itself is a good end.
		if countFailure(ctx, downloadErrors); errors.Is(end, errDigest) {
			count(ctx, digestMismatches, 1)
		}
		return
	}
	count(ctx, downloads, 1)
	count(ctx, bytesDownloaded, size)
	couchflow.EnvFrom(ctx).Metrics.Observe(ctx, downloadTime, time.Since(began).Seconds())
}

func countUpload(ctx context.Context, size int64, began time.Time) {
	count(ctx, uploads, 1)
	count(ctx, bytesUploaded, size)
	couchflow.EnvFrom(ctx).Metrics.Observe(ctx, uploadTime, time.Since(began).Seconds())
}
