// The types of ../openapi.yaml, limited to the fields that the dashboard reads.

/** A block of config. */
type Block = Record<string, unknown>;

interface Failure {
  message: string;
  class: "transient" | "rejected" | "fatal";
  stage?: string;
  doc_id?: string;
}

interface Amount {
  files: number;
  bytes: number;
  max_bytes?: number;
}

interface Attachments {
  documents: number;
  rejected: number;
  written_back: number;
  held: number;
  chosen: Amount;
  skipped: Amount;
  stored: Amount;
  verified: Amount;
  missing: Amount;
  failed: Amount;
  by_type: Record<string, Amount>;
  by_size: Amount[];
}

interface JobState {
  status: "idle" | "running" | "stopped" | "error";
  phase: string;
  error: Failure | null;
  restart_at: string | null;
  needs_restart: boolean;
  checkpoint_age_seconds: number;
  backlog: number | null;
  pending: number;
  dead_letters: number;
  last_error: Failure | null;
  last_error_at: string | null;
  warnings: string[];
  last_progress: string | null;
  counts: Record<"read" | "replayed" | "written" | "skipped" | "superseded" | "dead_lettered" | "retries", number>;
  stages: Record<string, { calls: number; seconds: number; errors: number } | undefined>;
  source: string;
  output: string;
  dry_run: boolean;
  replicas: string[];
  attachments?: Attachments;
  origins?: { failing: number; deleted: number; behind: number; current: number } | null;
  last_verification: Verification | null;
  needs_backfill: string | null;
  doubts: string[];
}

interface Verification {
  depth: string;
  finished_at: string;
  checked: number;
  missing: number;
  stale: number;
  extra: number;
  missing_files: number;
  repaired: number;
  unrepaired: number;
  without_revision: number;
  unchecked: string[];
  withheld?: string;
}

interface Operation {
  operation_id: string;
  kind: string;
  state: "queued" | "running" | "succeeded" | "failed" | "canceled";
  progress: { phase?: string; done: number; total: number; reason?: string } | null;
  error: Failure | null;
}

interface Job {
  id: string;
  name: string;
  enabled: boolean;
  managed_by: "api" | "config" | "code";
  state: JobState;
  inputs?: Block[];
  outputs?: Block[];
  output_type?: string;
  mapping?: unknown;
  system?: Block | null;
}

interface Sample {
  at: number;
  read: number;
  written: number;
  done: number;
  dead_lettered: number;
  source_ms?: number;
  attachments_ms?: number;
  sink_ms?: number;
}

interface Checkpoint {
  position: string;
  from_beginning: boolean;
  feed: string;
  saved_at: string | null;
}

interface DeadLetter {
  id: string;
  job_id: string;
  name: string;
  doc_id: string;
  origin: string;
  rev: string;
  op: string;
  stage: string;
  class: string;
  cause: string;
  attempts: number;
  replays: number;
  failed_at: string | null;
  doc?: unknown;
  doc_base64?: string;
}

interface DeadLetterList {
  entries: DeadLetter[];
  total: number;
  next: string | null;
  unreadable: Record<string, string>;
}

interface ReplayResult {
  resolved: number;
  failed: number;
  not_running: string[];
}

interface TestResult {
  failures: { stage: string; error: string }[];
  warnings: string[];
}

interface Sampled {
  key_by_origin: boolean;
  docs: unknown[];
  summary: string;
}

interface Preview {
  mapping: unknown;
  tables: { name: string; columns: string[]; rows: unknown[][] }[];
  doc?: unknown;
  rejected?: string;
}

interface Schema {
  $ref?: string;
  $defs?: Record<string, Schema>;
  type?: string | string[];
  properties?: Record<string, Schema>;
  additionalProperties?: Schema | boolean;
  items?: Schema;
  anyOf?: Schema[];
  enum?: string[];
  examples?: string[];
  description?: string;
  default?: unknown;
  writeOnly?: boolean;
  "x-order"?: string[];
  "x-aliases"?: string[];
  "x-blank"?: boolean;
  "x-config-only"?: boolean;
  "x-main"?: boolean;
  "x-required"?: boolean;
  "x-output-type"?: string;
}

/** An input or an output, with the list that holds it. */
interface SavedEntry {
  list: string;
  id: string;
  entry: Block;
}

type Child = Node | string | number | null | undefined | false | Child[];

/** A page of the dashboard. */
interface Page {
  title: string;
  element: HTMLElement;
  /** Redraws the page. It is called after each poll. */
  refresh?: () => void | Promise<void>;
  /** Reports whether the page has unsaved changes. */
  isDirty?: () => boolean;
}
