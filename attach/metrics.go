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
	changesWithFiles = newCounter("attachments_detected_total", "{change}", "Changes that have attachments.")
	skippedFiles     = newCounter("attachments_skipped_total", "{file}", "Files that were left in the source uncopied, by reason.")
	alreadyStored    = newCounter("attachments_already_stored_total", "{file}", "Files that the store had already.")
	missingFiles     = newCounter("attachments_missing_total", "{file}", "Files that a document lists but the source lacks.")
	partialSuccesses = newCounter("attachments_partial_success_total", "{document}",
		"Documents delivered with some files copied and some missing.")
	downloads         = newCounter("attachments_downloaded_total", "{file}", "Files downloaded and verified.")
	downloadErrors    = newCounter("attachments_download_errors_total", "{error}", "Downloads that failed.")
	digestMismatches  = newCounter("attachments_digest_mismatch_total", "{error}", "Downloads whose digest was wrong.")
	bytesDownloaded   = newCounter("attachments_bytes_downloaded_total", "", "Bytes of the files downloaded, as they came.")
	uploads           = newCounter("attachments_uploaded_total", "{file}", "Files uploaded.")
	uploadErrors      = newCounter("attachments_upload_errors_total", "{error}", "Uploads that the store failed.")
	bytesUploaded     = newCounter("attachments_bytes_uploaded_total", "", "Bytes of the files uploaded.")
	writeBacks        = newCounter("attachments_post_process_total", "{write}", "Write-backs that changed the source.")
	writeBackErrors   = newCounter("attachments_post_process_errors_total", "{error}", "Write-backs that failed.")
	writeBacksSkipped = newCounter("attachments_post_process_skipped_total", "{write}", "Write-backs that left the source as it was.")
	conflictRetries   = newCounter("attachments_conflict_retries_total", "{retry}", "Write-backs made again after a conflict.")
	staleFiles        = newCounter("attachments_stale_total", "{file}", "Files that were removed or replaced before their write-back.")
	orphanedUploads   = newCounter("attachments_orphaned_uploads_total", "{file}",
		"Stored files whose attachment or document was gone at the write-back.")
	copiesDeleted = newCounter("attachments_copies_deleted_total", "{file}",
		"Copies deleted because their document was deleted, or their file was detached or replaced.")
	tempFilesCleaned = newCounter("attachments_temp_files_cleaned_total", "{file}", "Files swept from the spool.")

	downloadTime = metrics.Histogram{Name: "attachments_download_time_seconds", Help: "Time to download one file."}
	uploadTime   = metrics.Histogram{Name: "attachments_upload_time_seconds", Help: "Time to upload one file."}
)

func newCounter(name, unit, help string) metrics.Counter {
	return metrics.Counter{Name: name, Unit: unit, Help: help}
}

// initCounters makes each series appear before its first event.
func initCounters(ctx context.Context) {
	for _, c := range []metrics.Counter{
		changesWithFiles, alreadyStored, missingFiles, partialSuccesses, downloads, downloadErrors, digestMismatches,
		bytesDownloaded, uploads, uploadErrors, bytesUploaded, writeBacks, writeBackErrors, writeBacksSkipped,
		conflictRetries, staleFiles, orphanedUploads, copiesDeleted, tempFilesCleaned,
	} {
		couchflow.EnvFrom(ctx).Metrics.Add(ctx, c, 0)
	}
	for _, reason := range []skipReason{
		skipType, skipRejectedType, skipTooSmall, skipTooLarge, skipName, skipTotalSize, skipTransformer, skipEdgeServer,
	} {
		countSkipped(ctx, reason, 0)
	}
}

func countSkipped(ctx context.Context, reason skipReason, n int64) {
	couchflow.EnvFrom(ctx).Metrics.With("reason", string(reason)).Add(ctx, skippedFiles, n)
}

func count[N int | int64](ctx context.Context, c metrics.Counter, n N) {
	if n > 0 {
		couchflow.EnvFrom(ctx).Metrics.Add(ctx, c, int64(n))
	}
}

// countFailure counts a failure, unless the pipeline is stopping.
func countFailure(ctx context.Context, c metrics.Counter) {
	if !errors.Is(ctx.Err(), context.Canceled) {
		count(ctx, c, 1)
	}
}

func countDownload(ctx context.Context, size int64, began time.Time, end error) {
	if end != io.EOF { //nolint:errorlint // Only io.EOF itself means success.
		countFailure(ctx, downloadErrors)
		if errors.Is(end, errDigest) {
			count(ctx, digestMismatches, 1)
		}
		return
	}
	count(ctx, downloads, 1)
	count(ctx, bytesDownloaded, size)
	couchflow.EnvFrom(ctx).Metrics.Observe(ctx, downloadTime, time.Since(began).Seconds())
}
