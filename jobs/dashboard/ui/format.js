// Formats numbers, times and config keys for display.

const fullFormat = new Intl.NumberFormat("en");
const compactFormat = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

/** @param {number} n */
export const count = (n) => fullFormat.format(n);

/** @param {number} n */
export const compact = (n) => compactFormat.format(n < 10 ? Math.round(n * 10) / 10 : n);

/** @type {(n: number, noun: string) => string} */
export const plural = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;

/** @param {number} n */
export function bytes(n) {
  const power = Math.min(Math.floor(Math.log10(Math.max(n, 1)) / 3), 4);
  return `${Number((n / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

/** @param {number} ms */
export const latency = (ms) => (ms >= 1000 ? `${Number((ms / 1000).toPrecision(3))} s` : `${Number(ms.toPrecision(ms < 10 ? 2 : 3))} ms`);

/** @param {number} seconds */
export function duration(seconds) {
  if (seconds < 90) return `${Math.max(Math.round(seconds), 1)} s`;
  if (seconds < 5400) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86400)} days`;
}

/** @type {Record<string, string | undefined>} */
const names = {
  couchdb: "CouchDB",
  sync_gateway: "Sync Gateway",
  app_services: "App Services",
  edge_server: "Edge Server",
  postgres: "PostgreSQL",
  mysql: "MySQL",
  sqlite: "SQLite",
  gcs: "Google Cloud Storage",
  azure: "Azure Blob Storage",
  filesystem: "Directory",
  stdout: "Standard output",
  src: "Server",
  auth: "Login",
  target_auth: "Login",
  dlq: "Dead letters",
  presigned_urls: "Presigned URLs",
  post_process: "Write-back",
  sink: "Output",
  transform: "Process",
};

/** Returns the label for a config key, a driver or a stage. @param {string} key */
export function label(key) {
  const words = key
    .replaceAll("_", " ")
    .replace(/\b(url|id|iam|api|ssl|tls|ca|kms|sas|sasl|ttl|http|json|nul|s3)\b/g, (word) => word.toUpperCase());
  const text = words.replace(/ (seconds|ms|hours|bytes)$/, " ($1)");
  return Object.hasOwn(names, key) ? String(names[key]) : text.charAt(0).toUpperCase() + text.slice(1);
}

/** @param {unknown} value */
export const json = (value) => JSON.stringify(value, null, 2);

/** Parses JSON so that a number keeps its digits when it is written again. @param {string} text */
export function parseExactly(text) {
  const { rawJSON } = /** @type {{rawJSON?: (text: string) => unknown}} */ (JSON);
  /** @type {(key: string, value: unknown, context?: {source?: string}) => unknown} */
  const keep = (_, value, context) =>
    typeof value === "number" && rawJSON && context?.source && context.source !== String(value) ? rawJSON(context.source) : value;
  return /** @type {unknown} */ (JSON.parse(text, keep));
}
