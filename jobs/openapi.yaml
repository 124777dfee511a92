openapi: 3.0.3
info:
  title: couchflow control API
  version: '1'
  description: |
    Any route but /_status can answer 401 or 403, and any under /api answers 503 until the
    manager runs. A secret is shown as ********, which keeps the stored one when it is sent
    back, unless an address beside it has changed. /api/schema describes the keys of inputs,
    outputs and job documents.
security: [{token: []}, {}]
paths:
  /:
    get:
      summary: The dashboard, or in a program without it links to the other routes
      responses:
        '200': {description: The page or the links, content: {text/html: {}, application/json: {}}}
        default: {$ref: '#/components/responses/Error'}
  /_status:
    get:
      summary: Health, which is open to anyone
      security: []
      responses:
        '200': {$ref: '#/components/responses/Health'}
        '503': {$ref: '#/components/responses/Health'}
        default: {$ref: '#/components/responses/Error'}
  /_metrics:
    get:
      summary: Prometheus metrics
      responses:
        '200': {description: The metrics, content: {text/plain: {}}}
        '404': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/openapi.yaml:
    get:
      summary: This file
      responses:
        '200': {description: The file, content: {application/yaml: {}}}
        default: {$ref: '#/components/responses/Error'}
  /api/schema:
    get:
      summary: The JSON Schema of config, for this program's drivers
      responses:
        '200': {$ref: '#/components/responses/Any'}
        default: {$ref: '#/components/responses/Error'}
  /api/_restart:
    post:
      summary: Restart every enabled job that was not stopped
      responses:
        '200': {$ref: '#/components/responses/All'}
        '409': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/_offline:
    post:
      summary: Drain all jobs, and keep them stopped
      responses:
        '200': {$ref: '#/components/responses/All'}
        default: {$ref: '#/components/responses/Error'}
  /api/_online:
    post:
      summary: Start every enabled job that was not stopped by itself
      responses:
        '200': {$ref: '#/components/responses/All'}
        default: {$ref: '#/components/responses/Error'}
  /api/jobs:
    get:
      summary: List the jobs
      responses:
        '200': {$ref: '#/components/responses/Jobs'}
        default: {$ref: '#/components/responses/Error'}
    post:
      summary: Create a job, which is idle until it is started
      requestBody: {$ref: '#/components/requestBodies/Job'}
      responses:
        '201': {$ref: '#/components/responses/SavedJob'}
        '400': {$ref: '#/components/responses/Error'}
        '409': {$ref: '#/components/responses/Error'}
        '413': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/jobs/{job_id}:
    parameters: [{$ref: '#/components/parameters/job_id'}]
    get:
      summary: Read a job
      responses:
        '200': {$ref: '#/components/responses/Job'}
        '404': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
    put:
      summary: Replace the members that are sent, and restart the job if it was started
      requestBody: {$ref: '#/components/requestBodies/Job'}
      responses:
        '200': {$ref: '#/components/responses/SavedJob'}
        '400': {$ref: '#/components/responses/Error'}
        '404': {$ref: '#/components/responses/Error'}
        '409': {$ref: '#/components/responses/Error'}
        '413': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
    delete:
      summary: Drain and delete a job
      parameters:
        - {name: discard_dead_letters, in: query, description: Needed if it has any., schema: {type: boolean}}
      responses:
        '200': {$ref: '#/components/responses/One'}
        '404': {$ref: '#/components/responses/Error'}
        '409': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/jobs/{job_id}/start:
    parameters: [{$ref: '#/components/parameters/job_id'}]
    post:
      summary: Start a job
      responses:
        '200': {$ref: '#/components/responses/One'}
        '404': {$ref: '#/components/responses/Error'}
        '409': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/jobs/{job_id}/stop:
    parameters: [{$ref: '#/components/parameters/job_id'}]
    post:
      summary: Drain a job, and keep it stopped
      responses:
        '200': {$ref: '#/components/responses/One'}
        '404': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/jobs/{job_id}/restart:
    parameters: [{$ref: '#/components/parameters/job_id'}]
    post:
      summary: Drain a job, and start it with its present settings
      responses:
        '200': {$ref: '#/components/responses/One'}
        '404': {$ref: '#/components/responses/Error'}
        '409': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/jobs/{job_id}/kill:
    parameters: [{$ref: '#/components/parameters/job_id'}]
    post:
      summary: Stop a job without draining it
      responses:
        '200': {$ref: '#/components/responses/One'}
        '404': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/jobs/{job_id}/state:
    parameters: [{$ref: '#/components/parameters/job_id'}]
    get:
      summary: What a job is doing
      responses:
        '200': {$ref: '#/components/responses/State'}
        '404': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/jobs/{job_id}/test:
    parameters: [{$ref: '#/components/parameters/job_id'}]
    post:
      summary: Check a job's source, destinations and stores, writing nothing
      responses:
        '200': {$ref: '#/components/responses/Tested'}
        '404': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/jobs/{job_id}/erase:
    parameters: [{$ref: '#/components/parameters/job_id'}]
    post:
      summary: Remove the rows, objects, files and dead letters of some documents, or of a whole origin
      description: The job need not run. The source is never changed. After a failure, send the request again.
      requestBody: {required: true, content: {application/json: {schema: {anyOf: [{$ref: '#/components/schemas/DocumentIDs'}, {$ref: '#/components/schemas/WholeOrigin'}]}}}}
      responses:
        '200': {description: What was removed and what is left, content: {application/json: {schema: {$ref: '#/components/schemas/Erasure'}}}}
        '400': {$ref: '#/components/responses/Error'}
        '404': {$ref: '#/components/responses/Error'}
        '409': {$ref: '#/components/responses/Error'}
        '413': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/jobs/{job_id}/verify:
    parameters: [{$ref: '#/components/parameters/job_id'}]
    post:
      summary: Begin to compare the job's output with its source
      description: The job need not run. The operation's result is a Verification.
      requestBody: {content: {application/json: {schema: {$ref: '#/components/schemas/VerifyOptions'}}}}
      responses:
        '202': {$ref: '#/components/responses/Accepted'}
        '400': {$ref: '#/components/responses/Error'}
        '404': {$ref: '#/components/responses/Error'}
        '409': {$ref: '#/components/responses/Error'}
        '413': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/jobs/{job_id}/backfill:
    parameters: [{$ref: '#/components/parameters/job_id'}]
    post:
      summary: Begin to deliver all documents again, or the given ones
      description: The job need not run. The operation's result is a Backfilled.
      requestBody: {content: {application/json: {schema: {$ref: '#/components/schemas/BackfillOptions'}}}}
      responses:
        '202': {$ref: '#/components/responses/Accepted'}
        '400': {$ref: '#/components/responses/Error'}
        '404': {$ref: '#/components/responses/Error'}
        '409': {$ref: '#/components/responses/Error'}
        '413': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/jobs/{job_id}/drift:
    parameters: [{$ref: '#/components/parameters/job_id'}]
    get:
      summary: List the paths of documents that had no column, or did not fit it
      description: The job need not run. The reply has no value and no id of any document.
      responses:
        '200': {description: The drift, content: {application/json: {schema: {$ref: '#/components/schemas/Drift'}}}}
        '404': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/jobs/{job_id}/drift/proposal:
    parameters: [{$ref: '#/components/parameters/job_id'}]
    post:
      summary: Propose the extended mapping and its DDL
      description: It reads the source and the tables, and changes nothing. The job need not run.
      responses:
        '200': {description: The proposal, content: {application/json: {schema: {$ref: '#/components/schemas/Proposal'}}}}
        '400': {$ref: '#/components/responses/Error'}
        '404': {$ref: '#/components/responses/Error'}
        '409': {$ref: '#/components/responses/Error'}
        '502': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/jobs/{job_id}/drift/accept:
    parameters: [{$ref: '#/components/parameters/job_id'}]
    post:
      summary: Give a job that was made through the API a proposed mapping
      description: |
        It creates the new columns if the job may, saves the mapping, and restarts a running job, which
        then backfills. The job stays as it was after a 409: changed if it was edited since the
        proposal, not_ready if its tables lack columns that it cannot create or it fails its check, and
        read_only if it comes from code or a file.
      requestBody: {required: true, content: {application/json: {schema: {$ref: '#/components/schemas/Acceptance'}}}}
      responses:
        '200': {$ref: '#/components/responses/SavedJob'}
        '400': {$ref: '#/components/responses/Error'}
        '404': {$ref: '#/components/responses/Error'}
        '409': {$ref: '#/components/responses/Error'}
        '413': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/jobs/{job_id}/refresh-input:
    parameters: [{$ref: '#/components/parameters/job_id'}]
    post:
      summary: Copy the job's input from its list again
      responses:
        '200': {$ref: '#/components/responses/RefreshedInput'}
        '400': {$ref: '#/components/responses/Error'}
        '404': {$ref: '#/components/responses/Error'}
        '409': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/jobs/{job_id}/refresh-output:
    parameters: [{$ref: '#/components/parameters/job_id'}]
    post:
      summary: Copy the job's output from its list again
      responses:
        '200': {$ref: '#/components/responses/RefreshedOutput'}
        '400': {$ref: '#/components/responses/Error'}
        '404': {$ref: '#/components/responses/Error'}
        '409': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/jobs/{job_id}/origins:
    parameters: [{$ref: '#/components/parameters/job_id'}]
    get:
      summary: List the databases or collections of a job that has many, failing ones first and then by name
      description: It shows what the job last saved, so any replica answers, and the job need not run. A page may be short; read on until next is null.
      parameters:
        - {name: origin, in: query, description: Only the origin with this name., schema: {type: string}}
        - {name: state, in: query, description: Only the origins in this state., schema: {type: string, enum: [failing, deleted, behind, current]}}
        - {name: limit, in: query, schema: {type: integer, minimum: 1, maximum: 1000, default: 100}}
        - {name: after, in: query, description: The next of the previous page., schema: {type: string}}
      responses:
        '200': {description: A page, content: {application/json: {schema: {$ref: '#/components/schemas/Origins'}}}}
        '400': {$ref: '#/components/responses/Error'}
        '404': {$ref: '#/components/responses/Error'}
        '409': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/jobs/{job_id}/checkpoint:
    parameters: [{$ref: '#/components/parameters/job_id'}]
    get:
      summary: Read the checkpoint
      parameters:
        - {name: origin, in: query, description: One origin of a job that has many., schema: {type: string}}
      responses:
        '200': {$ref: '#/components/responses/Checkpoint'}
        '400': {$ref: '#/components/responses/Error'}
        '404': {$ref: '#/components/responses/Error'}
        '409': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
    put:
      summary: Set the checkpoint of a job that is not running
      description: It is refused for a job with many origins, since each has a position of its own.
      requestBody: {$ref: '#/components/requestBodies/Position'}
      responses:
        '200': {$ref: '#/components/responses/Checkpoint'}
        '400': {$ref: '#/components/responses/Error'}
        '404': {$ref: '#/components/responses/Error'}
        '409': {$ref: '#/components/responses/Error'}
        '413': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
    delete:
      summary: Make a job that is not running read from the beginning
      description: With origin, only that origin is read again, and the job may be running.
      parameters:
        - {name: origin, in: query, description: One origin of a job that has many., schema: {type: string}}
      responses:
        '200': {$ref: '#/components/responses/Checkpoint'}
        '400': {$ref: '#/components/responses/Error'}
        '404': {$ref: '#/components/responses/Error'}
        '409': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/operations:
    get:
      summary: List the latest 1,000 operations, newest first. Each is kept for seven days
      parameters:
        - {name: job_id, in: query, description: Only the operations of the job with this id or name., schema: {type: string}}
      responses:
        '200': {description: The operations, content: {application/json: {schema: {$ref: '#/components/schemas/Operations'}}}}
        '404': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/operations/{id}:
    parameters: [{$ref: '#/components/parameters/id'}]
    get:
      summary: Read an operation
      responses:
        '200': {$ref: '#/components/responses/Operation'}
        '404': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
    delete:
      summary: Cancel an operation, unless it has ended. What it has done stays done
      responses:
        '200': {$ref: '#/components/responses/Operation'}
        '404': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/operations/{id}/differences:
    parameters: [{$ref: '#/components/parameters/id'}]
    get:
      summary: List the differences that a verification has found so far. It keeps the first 100,000
      parameters:
        - {name: limit, in: query, schema: {type: integer, minimum: 1, maximum: 1000, default: 100}}
        - {name: after, in: query, description: The next of the previous page., schema: {type: string}}
      responses:
        '200': {description: A page, content: {application/json: {schema: {$ref: '#/components/schemas/Differences'}}}}
        '400': {$ref: '#/components/responses/Error'}
        '404': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/inputs_changes:
    get:
      summary: List the inputs
      responses:
        '200': {$ref: '#/components/responses/Entries'}
        default: {$ref: '#/components/responses/Error'}
    post:
      summary: Replace the list with src, or add one entry
      requestBody: {$ref: '#/components/requestBodies/Entries'}
      responses:
        '200': {$ref: '#/components/responses/SavedEntries'}
        '201': {$ref: '#/components/responses/SavedEntry'}
        '400': {$ref: '#/components/responses/Error'}
        '409': {$ref: '#/components/responses/Error'}
        '413': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/inputs_changes/{id}:
    parameters: [{$ref: '#/components/parameters/id'}]
    put:
      summary: Create or replace an entry
      requestBody: {$ref: '#/components/requestBodies/Entry'}
      responses:
        '200': {$ref: '#/components/responses/SavedEntry'}
        '400': {$ref: '#/components/responses/Error'}
        '413': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
    delete:
      summary: Delete an entry. Jobs keep their copies
      responses:
        '200': {$ref: '#/components/responses/Deleted'}
        '404': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/outputs_rdbms:
    get:
      summary: List the SQL outputs
      responses:
        '200': {$ref: '#/components/responses/Entries'}
        default: {$ref: '#/components/responses/Error'}
    post:
      summary: Replace the list with src, or add one entry
      requestBody: {$ref: '#/components/requestBodies/Entries'}
      responses:
        '200': {$ref: '#/components/responses/SavedEntries'}
        '201': {$ref: '#/components/responses/SavedEntry'}
        '400': {$ref: '#/components/responses/Error'}
        '409': {$ref: '#/components/responses/Error'}
        '413': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/outputs_rdbms/{id}:
    parameters: [{$ref: '#/components/parameters/id'}]
    put:
      summary: Create or replace an entry
      requestBody: {$ref: '#/components/requestBodies/Entry'}
      responses:
        '200': {$ref: '#/components/responses/SavedEntry'}
        '400': {$ref: '#/components/responses/Error'}
        '413': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
    delete:
      summary: Delete an entry. Jobs keep their copies
      responses:
        '200': {$ref: '#/components/responses/Deleted'}
        '404': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/outputs_http:
    get:
      summary: List the HTTP outputs
      responses:
        '200': {$ref: '#/components/responses/Entries'}
        default: {$ref: '#/components/responses/Error'}
    post:
      summary: Replace the list with src, or add one entry
      requestBody: {$ref: '#/components/requestBodies/Entries'}
      responses:
        '200': {$ref: '#/components/responses/SavedEntries'}
        '201': {$ref: '#/components/responses/SavedEntry'}
        '400': {$ref: '#/components/responses/Error'}
        '409': {$ref: '#/components/responses/Error'}
        '413': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/outputs_http/{id}:
    parameters: [{$ref: '#/components/parameters/id'}]
    put:
      summary: Create or replace an entry
      requestBody: {$ref: '#/components/requestBodies/Entry'}
      responses:
        '200': {$ref: '#/components/responses/SavedEntry'}
        '400': {$ref: '#/components/responses/Error'}
        '413': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
    delete:
      summary: Delete an entry. Jobs keep their copies
      responses:
        '200': {$ref: '#/components/responses/Deleted'}
        '404': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/outputs_cloud:
    get:
      summary: List the outputs to object stores and directories
      responses:
        '200': {$ref: '#/components/responses/Entries'}
        default: {$ref: '#/components/responses/Error'}
    post:
      summary: Replace the list with src, or add one entry
      requestBody: {$ref: '#/components/requestBodies/Entries'}
      responses:
        '200': {$ref: '#/components/responses/SavedEntries'}
        '201': {$ref: '#/components/responses/SavedEntry'}
        '400': {$ref: '#/components/responses/Error'}
        '409': {$ref: '#/components/responses/Error'}
        '413': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/outputs_cloud/{id}:
    parameters: [{$ref: '#/components/parameters/id'}]
    put:
      summary: Create or replace an entry
      requestBody: {$ref: '#/components/requestBodies/Entry'}
      responses:
        '200': {$ref: '#/components/responses/SavedEntry'}
        '400': {$ref: '#/components/responses/Error'}
        '413': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
    delete:
      summary: Delete an entry. Jobs keep their copies
      responses:
        '200': {$ref: '#/components/responses/Deleted'}
        '404': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/outputs_stdout:
    get:
      summary: List the outputs to standard output
      responses:
        '200': {$ref: '#/components/responses/Entries'}
        default: {$ref: '#/components/responses/Error'}
    post:
      summary: Replace the list with src, or add one entry
      requestBody: {$ref: '#/components/requestBodies/Entries'}
      responses:
        '200': {$ref: '#/components/responses/SavedEntries'}
        '201': {$ref: '#/components/responses/SavedEntry'}
        '400': {$ref: '#/components/responses/Error'}
        '409': {$ref: '#/components/responses/Error'}
        '413': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/outputs_stdout/{id}:
    parameters: [{$ref: '#/components/parameters/id'}]
    put:
      summary: Create or replace an entry
      requestBody: {$ref: '#/components/requestBodies/Entry'}
      responses:
        '200': {$ref: '#/components/responses/SavedEntry'}
        '400': {$ref: '#/components/responses/Error'}
        '413': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
    delete:
      summary: Delete an entry. Jobs keep their copies
      responses:
        '200': {$ref: '#/components/responses/Deleted'}
        '404': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/history:
    get:
      summary: The last five minutes of each job's throughput and latency
      parameters:
        - {name: after, in: query, description: Leaves out the samples up to this time., schema: {type: integer}}
      responses:
        '200': {$ref: '#/components/responses/History'}
        '400': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/drafts/jobs/test:
    post:
      summary: Check a job that is not saved; with an id, it is a change to that job
      requestBody: {$ref: '#/components/requestBodies/Job'}
      responses:
        '200': {$ref: '#/components/responses/Tested'}
        '400': {$ref: '#/components/responses/Error'}
        '404': {$ref: '#/components/responses/Error'}
        '409': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/drafts/jobs/sample:
    post:
      summary: Sample such a job's input
      description: >-
        Reads for up to 25 seconds, and returns up to 500 documents or 512 KiB, chosen to show every kind
        and field that it read. The reply can be posted to /api/mappings/infer.
      requestBody: {$ref: '#/components/requestBodies/Job'}
      responses:
        '200': {$ref: '#/components/responses/Sampled'}
        '400': {$ref: '#/components/responses/Error'}
        '404': {$ref: '#/components/responses/Error'}
        '409': {$ref: '#/components/responses/Error'}
        '502': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/drafts/inputs_changes/test:
    post:
      summary: Check an entry that is not saved; it may keep the secrets of the one with its id
      requestBody: {$ref: '#/components/requestBodies/Entry'}
      responses:
        '200': {$ref: '#/components/responses/Tested'}
        '400': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/drafts/outputs_rdbms/test:
    post:
      summary: Check an entry that is not saved; it may keep the secrets of the one with its id
      requestBody: {$ref: '#/components/requestBodies/Entry'}
      responses:
        '200': {$ref: '#/components/responses/Tested'}
        '400': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/drafts/outputs_http/test:
    post:
      summary: Check an entry that is not saved; it may keep the secrets of the one with its id
      requestBody: {$ref: '#/components/requestBodies/Entry'}
      responses:
        '200': {$ref: '#/components/responses/Tested'}
        '400': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/drafts/outputs_cloud/test:
    post:
      summary: Check an entry that is not saved; it may keep the secrets of the one with its id
      requestBody: {$ref: '#/components/requestBodies/Entry'}
      responses:
        '200': {$ref: '#/components/responses/Tested'}
        '400': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/drafts/outputs_stdout/test:
    post:
      summary: Check an entry that is not saved; it may keep the secrets of the one with its id
      requestBody: {$ref: '#/components/requestBodies/Entry'}
      responses:
        '200': {$ref: '#/components/responses/Tested'}
        '400': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/mappings/infer:
    post:
      summary: Propose a mapping for some documents
      requestBody: {$ref: '#/components/requestBodies/Documents'}
      responses:
        '200': {$ref: '#/components/responses/Inferred'}
        '400': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/mappings/preview:
    post:
      summary: Check a mapping, and show what it makes of a document
      requestBody: {$ref: '#/components/requestBodies/Trial'}
      responses:
        '200': {$ref: '#/components/responses/Preview'}
        '400': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/dlq:
    get:
      summary: List dead letters, without their documents
      parameters:
        - {name: job_id, in: query, description: One job. By default all., schema: {type: string}}
        - {name: search, in: query, description: 'Text that the id or the cause has, in any case. The total ignores it.', schema: {type: string}}
        - {name: cause, in: query, description: 'Text that the cause has, in any case. The total ignores it.', schema: {type: string}}
        - {name: doc_id, in: query, description: Only the documents with these ids. The total ignores it., schema: {type: array, items: {type: string}}}
        - {name: origin, in: query, description: Only the documents of this origin. The total ignores it., schema: {type: string}}
        - {name: stage, in: query, description: The stage that failed. The total ignores it., schema: {type: string}}
        - {name: limit, in: query, schema: {type: integer, minimum: 1, maximum: 1000, default: 100}}
        - {name: after, in: query, description: The next of the last page., schema: {type: string}}
      responses:
        '200': {$ref: '#/components/responses/Letters'}
        '400': {$ref: '#/components/responses/Error'}
        '404': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/dlq/replay:
    post:
      summary: Replay dead letters, and wait for the outcome
      parameters:
        - {name: job_id, in: query, description: One job. By default all., schema: {type: string}}
        - {name: origin, in: query, description: One origin. It cannot go with a body., schema: {type: string}}
      requestBody: {content: {application/json: {schema: {$ref: '#/components/schemas/ReplayOptions'}}}}
      responses:
        '200': {$ref: '#/components/responses/Replayed'}
        '400': {$ref: '#/components/responses/Error'}
        '404': {$ref: '#/components/responses/Error'}
        '409': {$ref: '#/components/responses/Error'}
        '413': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/dlq/discard:
    post:
      summary: Discard dead letters, except those that have failed again since they were listed
      requestBody: {required: true, content: {application/json: {schema: {$ref: '#/components/schemas/ListedLetters'}}}}
      responses:
        '200': {description: The outcome, content: {application/json: {schema: {$ref: '#/components/schemas/Discarded'}}}}
        '400': {$ref: '#/components/responses/Error'}
        '404': {$ref: '#/components/responses/Error'}
        '413': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/dlq/{id}:
    parameters: [{$ref: '#/components/parameters/id'}]
    get:
      summary: Read a dead letter with its document
      responses:
        '200': {$ref: '#/components/responses/Letter'}
        '404': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
    delete:
      summary: Discard a dead letter
      responses:
        '200': {$ref: '#/components/responses/Deleted'}
        '404': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
  /api/dlq/{id}/retry:
    parameters: [{$ref: '#/components/parameters/id'}]
    post:
      summary: Replay one dead letter, and wait for the outcome
      responses:
        '200': {$ref: '#/components/responses/Replayed'}
        '404': {$ref: '#/components/responses/Error'}
        '409': {$ref: '#/components/responses/Error'}
        default: {$ref: '#/components/responses/Error'}
components:
  securitySchemes:
    token: {type: http, scheme: bearer}
  parameters:
    job_id: {name: job_id, in: path, required: true, schema: {type: string}}
    id: {name: id, in: path, required: true, schema: {type: string}}
  requestBodies:
    Documents: {required: true, content: {application/json: {schema: {$ref: '#/components/schemas/Documents'}}}}
    Trial: {required: true, content: {application/json: {schema: {$ref: '#/components/schemas/Trial'}}}}
    Job: {required: true, content: {application/json: {schema: {$ref: '#/components/schemas/JobChange'}}}}
    Position: {required: true, content: {application/json: {schema: {$ref: '#/components/schemas/Position'}}}}
    Entry: {required: true, content: {application/json: {schema: {$ref: '#/components/schemas/Entry'}}}}
    Entries: {required: true, content: {application/json: {schema: {anyOf: [{$ref: '#/components/schemas/Entries'}, {$ref: '#/components/schemas/Entry'}]}}}}
  responses:
    Any: {description: An object, content: {application/json: {schema: {type: object}}}}
    Error: {description: A refusal or a failure, content: {application/json: {schema: {$ref: '#/components/schemas/Error'}}}}
    Health: {description: The health, content: {application/json: {schema: {$ref: '#/components/schemas/Health'}}}}
    All: {description: Done, content: {application/json: {schema: {$ref: '#/components/schemas/All'}}}}
    One: {description: Done, content: {application/json: {schema: {$ref: '#/components/schemas/One'}}}}
    Job: {description: The job, content: {application/json: {schema: {$ref: '#/components/schemas/Job'}}}}
    Jobs: {description: The jobs, content: {application/json: {schema: {$ref: '#/components/schemas/Jobs'}}}}
    SavedJob: {description: Saved, content: {application/json: {schema: {$ref: '#/components/schemas/SavedJob'}}}}
    State: {description: The state, content: {application/json: {schema: {$ref: '#/components/schemas/State'}}}}
    Tested: {description: The outcome, content: {application/json: {schema: {$ref: '#/components/schemas/Tested'}}}}
    RefreshedInput: {description: Copied, content: {application/json: {schema: {$ref: '#/components/schemas/RefreshedInput'}}}}
    RefreshedOutput: {description: Copied, content: {application/json: {schema: {$ref: '#/components/schemas/RefreshedOutput'}}}}
    Checkpoint: {description: The checkpoint, content: {application/json: {schema: {$ref: '#/components/schemas/Checkpoint'}}}}
    Accepted: {description: The operation is queued, content: {application/json: {schema: {$ref: '#/components/schemas/Accepted'}}}}
    Operation: {description: The operation, content: {application/json: {schema: {$ref: '#/components/schemas/Operation'}}}}
    Entries: {description: The list, content: {application/json: {schema: {$ref: '#/components/schemas/Entries'}}}}
    SavedEntries: {description: Saved, content: {application/json: {schema: {$ref: '#/components/schemas/SavedEntries'}}}}
    SavedEntry: {description: Saved, content: {application/json: {schema: {$ref: '#/components/schemas/SavedEntry'}}}}
    Deleted: {description: Deleted, content: {application/json: {schema: {$ref: '#/components/schemas/Deleted'}}}}
    Letter: {description: The dead letter, content: {application/json: {schema: {$ref: '#/components/schemas/Letter'}}}}
    Letters: {description: A page, content: {application/json: {schema: {$ref: '#/components/schemas/Letters'}}}}
    Replayed: {description: The outcome, content: {application/json: {schema: {$ref: '#/components/schemas/Replayed'}}}}
    History: {description: The samples, content: {application/json: {schema: {$ref: '#/components/schemas/History'}}}}
    Sampled: {description: The sample, content: {application/json: {schema: {$ref: '#/components/schemas/Sampled'}}}}
    Inferred: {description: The mapping, content: {application/json: {schema: {$ref: '#/components/schemas/Inferred'}}}}
    Preview: {description: The outcome, content: {application/json: {schema: {$ref: '#/components/schemas/Preview'}}}}
  schemas:
    Error:
      type: object
      additionalProperties: false
      required: [status, error]
      properties:
        status: {type: string, enum: [invalid, unauthorized, forbidden, not_found, method_not_allowed, too_large, already_running, running, not_running, disabled, offline, read_only, name_taken, changed, canceled, no_process, unsupported, has_dead_letters, no_checkpoints, source_failed, proposal_failed, not_ready, unavailable, error]}
        error: {type: string}
        job_id: {type: string}
        mistakes: {type: array, items: {$ref: '#/components/schemas/Mistake'}}
    Mistake:
      type: object
      additionalProperties: false
      required: [key, message]
      properties:
        key: {type: string}
        message: {type: string}
    Operation:
      type: object
      additionalProperties: false
      required: [operation_id, kind, job_id, state, progress, error, result, created_at, updated_at]
      properties:
        operation_id: {type: string}
        kind: {type: string, enum: [replay, checkpoint, reset_origin, erase, verify, backfill]}
        job_id: {type: string}
        state: {type: string, enum: [queued, running, succeeded, failed, canceled]}
        progress: {$ref: '#/components/schemas/Progress'}
        error: {$ref: '#/components/schemas/Failure'}
        result: {type: object, nullable: true, description: 'A Verification, a Backfilled, or the members that the route which started it replies with.'}
        created_at: {type: string, format: date-time}
        updated_at: {type: string, format: date-time}
    Operations:
      type: object
      additionalProperties: false
      required: [operations]
      properties:
        operations: {type: array, items: {$ref: '#/components/schemas/Operation'}}
    Accepted:
      type: object
      additionalProperties: false
      required: [status, job_id, operation_id]
      properties:
        status: {type: string, enum: [queued]}
        job_id: {type: string}
        operation_id: {type: string}
    Progress:
      type: object
      nullable: true
      additionalProperties: false
      description: The documents of the present phase. For a replay, the dead letters that have been queued for delivery.
      required: [done, total]
      properties:
        phase: {type: string, description: 'listing, comparing or removing in a verification, and delivering in a backfill.'}
        done: {type: integer}
        total: {type: integer, description: 'An estimate, or 0 if there is none.'}
        reason: {type: string, description: Why the job does this without being asked.}
    VerifyOptions:
      type: object
      additionalProperties: false
      properties:
        depth: {type: string, enum: [revisions, contents], default: revisions}
        origin: {type: string, description: The only origin to compare. By default all.}
        repair: {type: boolean, description: 'Deliver the documents that are missing, are stale or lack a file.'}
        remove_extra: {type: boolean, description: 'Also remove those that only the output has, unless they are over a tenth of it, the source was reset, or the job began with documents in its output. It needs repair.'}
        force: {type: boolean, description: 'Lift those limits, and let a source that has gone back overwrite newer documents. It needs repair.'}
    BackfillOptions:
      type: object
      additionalProperties: false
      properties:
        doc_ids: {type: array, minItems: 1, maxItems: 1000, items: {type: string}}
        origin: {type: string, description: 'Alone, the only origin to deliver. With doc_ids, their origin, which is needed only if the source has several.'}
    Verification:
      type: object
      nullable: true
      additionalProperties: false
      required: [depth, started_at, finished_at, position, checked, missing, stale, extra, missing_files, repaired, unrepaired, changing, without_revision, intended, unchecked]
      properties:
        depth: {type: string, enum: [revisions, contents]}
        reason: {type: string, description: Why the job verified without being asked.}
        started_at: {type: string, format: date-time}
        finished_at: {type: string, format: date-time}
        position: {type: string}
        origin: {type: string, description: 'The only origin that was compared, of a job that has many.'}
        origins: {type: integer, description: The number of origins that were compared to their end. The others are in unchecked.}
        checked: {type: integer}
        missing: {type: integer, description: Documents that the output lacks.}
        stale: {type: integer, description: Those that it has at another revision or with other contents.}
        extra: {type: integer, description: Those that only the output has.}
        missing_files: {type: integer, description: Those with an attachment whose copy is absent or differs.}
        repaired: {type: integer}
        unrepaired: {type: integer}
        changing: {type: integer, description: Those that were being changed whenever they were compared.}
        without_revision: {type: integer, description: Those whose revision the output does not store. The depth revisions checks only that they are there.}
        intended:
          type: object
          description: The documents that differ on purpose, by reason.
          required: [filtered, unmapped, dead_lettered, soft_deleted, kept, moved_out]
          additionalProperties: {type: integer}
        unchecked: {type: array, description: Each part of the copy that could not be checked., items: {type: string}}
        withheld: {type: string, description: Why repairs that were asked for were not made.}
    Backfilled:
      type: object
      additionalProperties: false
      required: [delivered, removed, skipped, dead_lettered, not_found]
      properties:
        delivered: {type: integer}
        removed: {type: integer, description: Removals sent for documents that a filter does not select. The output may never have had them.}
        skipped: {type: integer}
        dead_lettered: {type: integer}
        not_found: {type: integer}
        unfinished: {type: string, description: 'Names the origins that failed, whose documents still need the backfill.'}
    Drift:
      type: object
      additionalProperties: false
      required: [job_id, paths, truncated]
      properties:
        job_id: {type: string}
        paths: {type: array, items: {$ref: '#/components/schemas/DriftPath'}}
        truncated: {type: boolean, description: The limit of 100 paths has left out others.}
    DriftPath:
      type: object
      additionalProperties: false
      required: [table, path, type, misfit]
      properties:
        table: {type: string}
        path: {type: string, description: A * stands for a member name that may itself be a value.}
        type: {type: string, enum: [string, number, boolean, object, array]}
        misfit: {type: boolean, description: 'The path has a column, which could not hold the value.'}
        count: {type: integer, description: The stored changes that had such a value. A proposal leaves it out.}
        first_seen: {type: string, format: date-time, description: A proposal leaves it out.}
    Proposal:
      type: object
      additionalProperties: false
      required: [job_id, job_version, added, ddl, remaining, notes, mapping, files]
      properties:
        job_id: {type: string}
        job_version: {type: string, nullable: true, description: 'What accepting needs, or null for a job from a config file.'}
        added: {type: array, description: 'The new columns, as table.column.', items: {type: string}}
        ddl: {type: string, description: The script that brings the tables up to the mapping.}
        remaining: {type: array, description: The paths that stay in the overflow column or are not stored., items: {$ref: '#/components/schemas/DriftPath'}}
        notes: {type: array, items: {type: string}}
        mapping: {description: The whole extended mapping.}
        files:
          type: array
          description: The new text of each file that changes, if the job has a mapping_file.
          items:
            type: object
            additionalProperties: false
            required: [path, text]
            properties: {path: {type: string}, text: {type: string}}
    Acceptance:
      type: object
      description: A whole Proposal will do. Its mapping may be edited.
      required: [job_version, mapping]
      properties:
        job_version: {type: string}
        mapping: {}
    Differences:
      type: object
      additionalProperties: false
      required: [differences, total, truncated, next]
      properties:
        differences:
          type: array
          items:
            type: object
            additionalProperties: false
            required: [doc_id, origin, kind, repaired]
            properties:
              doc_id: {type: string}
              origin: {type: string}
              kind: {type: string, enum: [missing, stale, extra, missing_files]}
              repaired: {type: boolean}
        total: {type: integer, description: The differences that are kept.}
        truncated: {type: boolean, description: 'The limit was reached, so there may be more.'}
        next: {type: string, nullable: true}
    Health:
      type: object
      additionalProperties: false
      required: [status, online, jobs]
      properties:
        status: {type: string, enum: [ok, degraded, offline, unavailable], description: 'It is degraded while a job has halted, is retrying or has warnings.'}
        online: {type: boolean}
        jobs: {type: object, description: Their number by status., additionalProperties: {type: integer}}
    All:
      type: object
      additionalProperties: false
      required: [status]
      properties:
        status: {type: string, enum: [restarted, offline, online]}
    One:
      type: object
      additionalProperties: false
      required: [status, job_id]
      properties:
        status: {type: string, enum: [started, stopped, restarted, killed, ok]}
        job_id: {type: string}
    Job:
      type: object
      required: [type, id, managed_by, state, name, enabled]
      properties:
        type: {type: string, enum: [job]}
        id: {type: string}
        managed_by: {type: string, enum: [api, config, code]}
        state: {$ref: '#/components/schemas/State'}
        name: {type: string}
        enabled: {type: boolean}
        inputs: {type: array, items: {$ref: '#/components/schemas/Entry'}}
        outputs: {type: array, items: {$ref: '#/components/schemas/Entry'}}
        output_type: {type: string, enum: [rdbms, http, cloud, stdout]}
        mapping: {nullable: true}
        system: {type: object, nullable: true}
    JobChange:
      type: object
      properties:
        input_id: {type: string, description: Copies that entry into inputs.}
        output_id: {type: string, description: Copies that entry of the output_type into outputs.}
        name: {type: string}
        enabled: {type: boolean}
        inputs: {type: array, items: {$ref: '#/components/schemas/Entry'}}
        outputs: {type: array, items: {$ref: '#/components/schemas/Entry'}}
        output_type: {type: string, enum: [rdbms, http, cloud, stdout]}
        mapping: {nullable: true}
        system: {type: object, nullable: true}
    Jobs:
      type: object
      additionalProperties: false
      required: [jobs]
      properties:
        jobs: {type: array, items: {$ref: '#/components/schemas/Job'}}
    SavedJob:
      type: object
      additionalProperties: false
      required: [status, job_id, name, warnings]
      properties:
        status: {type: string, enum: [ok]}
        job_id: {type: string}
        name: {type: string}
        warnings: {type: array, items: {type: string}}
    State:
      type: object
      additionalProperties: false
      required: [job_id, name, status, last_updated, phase, error, restart_at, restarts, needs_restart, position, checkpoint_age_seconds, backlog, pending, dead_letters, last_error, last_error_at, warnings, last_progress, counts, stages, source, output, dry_run, replicas, last_verification, needs_backfill, doubts, verifying, backfilling]
      properties:
        job_id: {type: string}
        name: {type: string}
        status: {type: string, enum: [idle, running, stopped, error]}
        last_updated: {type: string, format: date-time, nullable: true}
        phase: {type: string, enum: [idle, standby, starting, catching_up, following, retrying, draining, stopped, halted]}
        error: {$ref: '#/components/schemas/Failure'}
        restart_at: {type: string, format: date-time, nullable: true}
        restarts: {type: integer}
        needs_restart: {type: boolean, description: It runs with earlier settings.}
        position: {type: string}
        checkpoint_age_seconds: {type: number}
        backlog: {type: integer, nullable: true}
        pending: {type: integer}
        dead_letters: {type: integer, nullable: true, description: 'Null only from a guest, such as the couchflow command, that cannot count them.'}
        operations: {type: array, description: 'Those under way. Only a guest gives them.', items: {$ref: '#/components/schemas/Operation'}}
        last_error: {$ref: '#/components/schemas/Failure'}
        last_error_at: {type: string, format: date-time, nullable: true}
        warnings: {type: array, description: 'Problems that do not stop the feed, such as a channel that is not granted or a stage that rejects every document. Empty unless the job is running, or a guest replies.', items: {type: string}}
        last_progress: {type: string, format: date-time, nullable: true}
        last_verification: {$ref: '#/components/schemas/Verification'}
        needs_backfill: {type: string, nullable: true, description: 'Why earlier documents are out of date, if the job waits to be asked for a backfill.'}
        doubts: {type: array, description: Reasons to doubt the copy that no verification or backfill has settled., items: {type: string}}
        verifying: {$ref: '#/components/schemas/Progress'}
        backfilling: {$ref: '#/components/schemas/Progress'}
        counts: {$ref: '#/components/schemas/Counts'}
        attachments: {$ref: '#/components/schemas/Attachments'}
        origins: {$ref: '#/components/schemas/OriginSummary'}
        parts: {type: integer, description: The number of parts in which the job runs. Only a job that is split has it.}
        stages:
          type: object
          description: The totals of each stage that the job has.
          additionalProperties:
            type: object
            additionalProperties: false
            required: [calls, seconds, errors]
            properties: {calls: {type: integer}, seconds: {type: number}, errors: {type: integer}}
        source: {type: string, description: 'The driver, or empty if it is detected or built in code.'}
        output: {type: string, description: 'The driver, or empty if it is built in code.'}
        dry_run: {type: boolean}
        replicas: {type: array, description: "Those that have it, if the state is in PostgreSQL.", items: {type: string}}
    Failure:
      type: object
      nullable: true
      additionalProperties: false
      required: [message, class]
      properties:
        message: {type: string}
        class: {type: string, enum: [transient, rejected, fatal]}
        stage: {type: string}
        doc_id: {type: string}
    Counts:
      type: object
      additionalProperties: false
      required: [read, replayed, backfilled, written, skipped, superseded, dead_lettered, retries]
      properties:
        read: {type: integer}
        replayed: {type: integer}
        backfilled: {type: integer}
        written: {type: integer}
        skipped: {type: integer}
        superseded: {type: integer}
        dead_lettered: {type: integer}
        retries: {type: integer}
    Attachments:
      type: object
      additionalProperties: false
      required: [documents, rejected, written_back, held, chosen, skipped, stored, verified, missing, failed, by_type, by_size]
      properties:
        documents: {type: integer}
        rejected: {type: integer}
        written_back: {type: integer}
        held: {type: integer}
        chosen: {$ref: '#/components/schemas/Amount'}
        skipped: {$ref: '#/components/schemas/Amount'}
        stored: {$ref: '#/components/schemas/Amount'}
        verified: {$ref: '#/components/schemas/Amount'}
        missing: {$ref: '#/components/schemas/Amount'}
        failed: {$ref: '#/components/schemas/Amount'}
        by_type: {type: object, additionalProperties: {$ref: '#/components/schemas/Amount'}}
        by_size: {type: array, items: {$ref: '#/components/schemas/Amount'}}
    Amount:
      type: object
      additionalProperties: false
      required: [files, bytes]
      properties:
        files: {type: integer}
        bytes: {type: integer}
        max_bytes: {type: integer}
    Tested:
      type: object
      additionalProperties: false
      required: [status, failures, warnings]
      properties:
        status: {type: string, enum: [ok, failed]}
        job_id: {type: string}
        warnings: {type: array, items: {type: string}}
        failures: {type: array, items: {type: object, required: [stage, error], properties: {stage: {type: string}, error: {type: string}}}}
    RefreshedInput:
      type: object
      additionalProperties: false
      required: [status, job_id, input_id]
      properties:
        status: {type: string, enum: [ok]}
        job_id: {type: string}
        input_id: {type: string}
    RefreshedOutput:
      type: object
      additionalProperties: false
      required: [status, job_id, output_id, output_type]
      properties:
        status: {type: string, enum: [ok]}
        job_id: {type: string}
        output_id: {type: string}
        output_type: {type: string}
    Checkpoint:
      type: object
      additionalProperties: false
      required: [job_id, position, from_beginning, feed, saved_at]
      properties:
        job_id: {type: string}
        position: {type: string}
        origin: {type: string}
        from_beginning: {type: boolean}
        feed: {type: string}
        saved_at: {type: string, format: date-time, nullable: true}
    DocumentIDs:
      type: object
      additionalProperties: false
      required: [doc_ids]
      properties:
        doc_ids: {type: array, minItems: 1, maxItems: 1000, items: {type: string}}
        origin: {type: string, description: Needed only for a job that has many origins or reads from Kafka.}
    WholeOrigin:
      type: object
      additionalProperties: false
      required: [origin, all]
      properties:
        origin: {type: string}
        all: {type: boolean, enum: [true]}
    Origins:
      type: object
      additionalProperties: false
      required: [origins, next]
      properties:
        origins: {type: array, items: {$ref: '#/components/schemas/Origin'}}
        next: {type: string, nullable: true}
    Origin:
      type: object
      additionalProperties: false
      required: [origin, state, backlog, position, saved_at, problem, problem_since]
      properties:
        origin: {type: string}
        state: {type: string, enum: [failing, deleted, behind, current]}
        backlog: {type: integer, description: An estimate of the changes after the position.}
        position: {type: string}
        saved_at: {type: string, format: date-time, nullable: true}
        problem: {type: string, nullable: true, description: Why the origin is failing or counts as deleted.}
        problem_since: {type: string, format: date-time, nullable: true}
    OriginSummary:
      type: object
      nullable: true
      description: Only a job with many origins has it. It counts them by their state, and is null if they cannot be read.
      additionalProperties: false
      required: [failing, deleted, behind, current, backlog]
      properties:
        failing: {type: integer}
        deleted: {type: integer}
        behind: {type: integer}
        current: {type: integer}
        backlog: {type: integer}
    Erasure:
      type: object
      additionalProperties: false
      required: [status, job_id, rows, objects, files, dead_letters, unreachable, still_in_source]
      properties:
        status: {type: string, enum: [ok]}
        job_id: {type: string}
        rows: {type: integer}
        objects: {type: integer}
        files: {type: integer, description: Copies of attachments.}
        dead_letters: {type: integer}
        unreachable: {type: array, description: Each place that may still hold the documents., items: {type: string}}
        still_in_source: {type: array, description: The ids whose content the source still has and can deliver again., items: {type: string}}
    Position:
      type: object
      required: [position]
      properties:
        position: {oneOf: [{type: string}, {type: number}]}
    Entry:
      type: object
      properties:
        id: {type: string}
    Entries:
      type: object
      additionalProperties: false
      required: [src]
      properties:
        src: {type: array, items: {$ref: '#/components/schemas/Entry'}}
    SavedEntries:
      type: object
      additionalProperties: false
      required: [status, count, warnings]
      properties:
        status: {type: string, enum: [ok]}
        count: {type: integer}
        warnings: {type: array, items: {type: string}}
    SavedEntry:
      type: object
      additionalProperties: false
      required: [status, id, warnings]
      properties:
        status: {type: string, enum: [ok]}
        id: {type: string}
        warnings: {type: array, items: {type: string}}
    Deleted:
      type: object
      additionalProperties: false
      required: [status, id]
      properties:
        status: {type: string, enum: [ok]}
        id: {type: string}
    Letter:
      type: object
      additionalProperties: false
      required: [id, job_id, name, doc_id, origin, rev, op, stage, class, cause, attempts, replays, failed_at]
      properties:
        id: {type: string}
        job_id: {type: string}
        name: {type: string}
        doc_id: {type: string}
        origin: {type: string}
        rev: {type: string}
        op: {type: string, enum: [upsert, delete, remove]}
        stage: {type: string}
        class: {type: string}
        cause: {type: string}
        attempts: {type: integer}
        replays: {type: integer}
        failed_at: {type: string, format: date-time, nullable: true}
        doc: {nullable: true}
        doc_base64: {type: string, description: In place of a doc that is not JSON.}
    Letters:
      type: object
      additionalProperties: false
      required: [entries, total, next, unreadable]
      properties:
        entries: {type: array, items: {$ref: '#/components/schemas/Letter'}}
        total: {type: integer}
        next: {type: string, nullable: true}
        unreadable: {type: object, description: The errors of queues by job., additionalProperties: {type: string}}
    ListedLetters:
      type: object
      additionalProperties: false
      required: [entries]
      properties:
        entries:
          type: array
          minItems: 1
          maxItems: 1000
          items:
            type: object
            additionalProperties: false
            required: [id, failed_at]
            properties:
              id: {type: string}
              failed_at: {type: string, nullable: true, description: As the list gave it.}
    Discarded:
      type: object
      additionalProperties: false
      required: [status, discarded, kept]
      properties:
        status: {type: string, enum: [ok]}
        discarded: {type: integer}
        kept: {type: integer, description: Those that have failed again. One that has left the queue is in neither count.}
    ReplayOptions:
      type: object
      additionalProperties: false
      properties:
        ids: {type: array, minItems: 1, maxItems: 1000, description: Only the dead letters with these ids., items: {type: string}}
    Replayed:
      type: object
      additionalProperties: false
      required: [status, resolved, failed, not_running]
      properties:
        status: {type: string, enum: [ok]}
        resolved: {type: integer}
        failed: {type: integer}
        not_running: {type: array, description: Jobs whose letters wait for their start., items: {type: string}}
    History:
      type: object
      additionalProperties: false
      required: [now, jobs]
      properties:
        now: {type: integer, description: 'In milliseconds since 1970, like at and after.'}
        jobs: {type: object, additionalProperties: {type: array, items: {$ref: '#/components/schemas/Sample'}}}
    Sample:
      type: object
      description: Two seconds of a job. A stage that did nothing has no latency.
      additionalProperties: false
      required: [at, read, written, done, dead_lettered]
      properties:
        at: {type: integer}
        read: {type: number, description: Changes a second.}
        written: {type: number}
        done: {type: number, description: 'Also those skipped, superseded or dead-lettered.'}
        dead_lettered: {type: number}
        source_ms: {type: number, description: The mean time for a page of the backlog.}
        attachments_ms: {type: number, description: For a document.}
        sink_ms: {type: number, description: For a batch.}
    Documents:
      type: object
      required: [docs]
      properties:
        docs: {type: array, items: {type: object}}
        kind_field: {type: string, description: The field that tells kinds of document apart. By default it is found from the documents.}
        key_by_origin: {type: boolean, description: 'Put the origin in the key of every table, as a job with many origins needs.'}
    Sampled:
      type: object
      additionalProperties: false
      required: [docs, read, total, only_start, summary, key_by_origin]
      properties:
        docs: {type: array, items: {type: object}}
        read: {type: integer, description: The number of documents that docs were chosen from.}
        total: {type: integer, description: 'The number of documents that the input selects, or with only_start the number that were listed.'}
        only_start: {type: boolean, description: The time ran out before all ids were listed.}
        summary: {type: string, description: A sentence that says how much was seen.}
        key_by_origin: {type: boolean, description: The input has many origins.}
    Inferred:
      type: object
      additionalProperties: false
      required: [text]
      properties:
        text: {type: string, description: The content of a mapping file.}
    Trial:
      type: object
      required: [text]
      properties:
        text: {type: string, description: The content of a mapping file.}
        doc: {type: object}
    Preview:
      type: object
      additionalProperties: false
      required: [mapping, tables]
      properties:
        mapping: {description: 'The text as JSON, for a job document.'}
        tables:
          type: array
          description: Those in which the document has rows.
          items:
            type: object
            additionalProperties: false
            required: [name, columns, rows]
            properties: {name: {type: string}, columns: {type: array, items: {type: string}}, rows: {type: array, items: {type: array, items: {nullable: true}}}}
        doc: {type: object, description: The new body from a mapping with JSON output.}
        rejected: {type: string, description: Why the document would fail.}
