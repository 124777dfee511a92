# Prometheus rules. changes_worker_job_failed exists only for the jobs that the worker
# has now, so joining with it leaves out those that were deleted or renamed.
groups:
  - name: couchflow jobs
    rules:
      - alert: CouchflowJobFailed
        expr: changes_worker_job_failed == 1
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.job_id }} has halted. Fix the cause that its status shows, and start it again."}
      - alert: CouchflowJobKeepsRestarting
        expr: increase(changes_worker_job_restarts_total[15m]) > 3
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.job_id }} cannot reach its source or destination."}
      - alert: CouchflowCheckpointStuck
        expr: changes_worker_checkpoint_age_seconds > 300
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "A change holds back {{ $labels.job_id }}. The log names its document."}
      - alert: CouchflowRejectingEverything
        expr: changes_worker_consecutive_rejections >= 100
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.job_id }} rejects every document. Its warnings name the stage and the cause."}
      - alert: CouchflowDeletesUnconfirmed
        expr: increase(changes_worker_http_unconfirmed_deletes_total[1h]) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.job_id }} counted a delete as done after a 404 that may have come from a proxy. The log names the documents."}
      - alert: CouchflowDestinationNeedsAttention
        expr: changes_worker_sink_warnings > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "The destination of {{ $labels.job_id }} may lose or mix documents. The job's warnings say why."}
      - alert: CouchflowSourceNeedsAttention
        expr: changes_worker_source_warnings > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.job_id }} runs, but may be missing documents. The warnings in its state say why."}
      - alert: CouchflowDeadLettersGrowing
        expr: changes_worker_dlq_size > 100 and on (instance, job_id) changes_worker_job_failed
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.job_id }} has over 100 dead letters. Fix their cause, and replay them."}
  - name: couchflow copies
    rules:
      - alert: CouchflowVerificationOverdue
        expr: time() - changes_worker_verification_due_timestamp_seconds > 6 * 3600
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "The verification of {{ $labels.job_id }} is over six hours late. Its operations show whether it is slow or failing."}
      - alert: CouchflowCopyDiffers
        expr: changes_worker_verification_unrepaired > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $value }} documents of {{ $labels.job_id }} differ from the source. Read the last verification's differences, and verify with repair."}
      - alert: CouchflowCopyInDoubt
        expr: changes_worker_doubts > 0
        for: 1h
        labels: {severity: warning}
        annotations: {summary: "The feed may have hidden changes from {{ $labels.job_id }}, and nothing has settled that. Its state names the doubts."}
      - alert: CouchflowUpkeepFailing
        expr: changes_worker_upkeep_failing > 0
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "A verification or backfill that {{ $labels.job_id }} began by itself keeps failing. Its warnings say why."}
      - alert: CouchflowBackfillNeeded
        expr: changes_worker_needs_backfill > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "The earlier documents of {{ $labels.job_id }} are out of date, and it waits to be asked for a backfill."}
      - alert: CouchflowBackfillStuck
        expr: changes(changes_worker_backfill_done[15m]) == 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "The backfill of {{ $labels.job_id }} makes no progress. Live changes go first, so look at the job's backlog and last error."}
      - alert: CouchflowNewDrift
        expr: changes_worker_drift_paths > changes_worker_drift_paths offset 1h unless changes_worker_backfill_done
        labels: {severity: info}
        annotations: {summary: "The documents of {{ $labels.job_id }} have new paths that no column takes. The job's drift route lists them."}
  - name: couchflow attachments
    rules:
      - alert: CouchflowSlowDownloads
        expr: histogram_quantile(0.95, sum by (job_id, le) (rate(changes_worker_attachments_download_time_seconds_bucket[5m]))) > 60
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Files of {{ $labels.job_id }} take over a minute. Look at the source and the network."}
      - alert: CouchflowUploadsFailing
        expr: rate(changes_worker_attachments_upload_errors_total[5m]) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The store of {{ $labels.job_id }} refuses files. Check the store and the credentials."}
      - alert: CouchflowDownloadsNotStored
        expr: increase(changes_worker_attachments_bytes_downloaded_total[1h]) - increase(changes_worker_attachments_bytes_uploaded_total[1h]) > 1073741824
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.job_id }} has downloaded 1 GiB more than it stored, which may fill its spool."}
  - name: couchflow process
    rules:
      - alert: CouchflowDiskFilling
        expr: changes_worker_system_disk_percent > 85
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The {{ $labels.disk }} disk is over 85% full."}
      - alert: CouchflowStateLarge
        expr: changes_worker_state_size_bytes > 2147483648
        labels: {severity: warning}
        annotations: {summary: "The state is over 2 GiB. Dead letters are the usual cause."}
