// Calls the control API, at addresses relative to the page.

import { parseExactly } from "./format.js";

/** A failed API call. Its status is 0 if the server did not answer. */
export class ApiError extends Error {
  /**
   * @param {number} status
   * @param {{error?: string, status?: string, mistakes?: {key: string, message: string}[]}} body
   * @param {boolean} [needsToken]
   */
  constructor(status, body, needsToken = false) {
    super(body.error ?? `the server answered with the status ${status}`);
    this.status = status;
    this.code = body.status ?? "";
    this.fieldErrors = body.mistakes ?? [];
    this.needsToken = needsToken;
  }
}

// The token lasts as long as the tab. Dashboards under different path prefixes keep separate tokens.
const tokenKey = `couchflow token ${location.pathname}`;

export const hasToken = () => sessionStorage.getItem(tokenKey) !== null;

/** @param {string | null} token */
export const setToken = (token) => (token === null ? sessionStorage.removeItem(tokenKey) : sessionStorage.setItem(tokenKey, token));

/** A template tag that escapes the values in a URL path. @type {(parts: TemplateStringsArray, ...values: string[]) => string} */
export const path = (parts, ...values) => String.raw(parts, ...values.map(encodeURIComponent));

/** @type {(method: string, address: string, body?: unknown, signal?: AbortSignal) => Promise<string>} */
async function send(method, address, body, signal) {
  const headers = new Headers(body === undefined ? {} : { "Content-Type": "application/json" });
  if (hasToken()) headers.set("Authorization", `Bearer ${sessionStorage.getItem(tokenKey)}`);
  /** @type {Response} */
  let response;
  let text = "";
  try {
    response = await fetch(address, { method, headers, signal, body: JSON.stringify(body) });
    text = await response.text();
  } catch {
    throw new ApiError(0, { error: "the server does not answer" });
  }
  const isFromAPI = response.headers.get("Content-Type") === "application/json"; // A proxy may have answered.
  if (response.ok && isFromAPI) return text;
  throw new ApiError(response.status, isFromAPI ? JSON.parse(text) : {}, response.headers.get("WWW-Authenticate") === "Bearer");
}

/**
 * Reads status data, and gives up after ten seconds. Numbers may be rounded.
 * @template T
 * @param {string} address
 * @returns {Promise<T>}
 */
export const get = async (address) => JSON.parse(await send("GET", address, undefined, AbortSignal.timeout(10_000)));

/**
 * Calls the API without a timeout. The reply may hold documents or config, so numbers are kept exact.
 * @template T
 * @param {"GET" | "POST" | "PUT" | "DELETE"} method
 * @param {string} address
 * @param {unknown} [body]
 * @returns {Promise<T>}
 */
export const call = async (method, address, body) => /** @type {T} */ (parseExactly(await send(method, address, body)));

/** Returns an error's message, capitalized if it starts with an ordinary word. @param {unknown} error */
export function messageOf(error) {
  const text = error instanceof Error ? error.message : String(error);
  return /^[a-z]+ /.test(text) ? text.charAt(0).toUpperCase() + text.slice(1) : text;
}
