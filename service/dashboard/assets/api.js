// Requests to the service. A failure is an `ApiError` with the server's explanation.

import { h } from "./dom.js";
import { clearCredentials, getCredentials } from "./session.js";

const THROTTLE_TIMEOUT_MILLISECONDS = 60_000;
const MAX_JITTER_MILLISECONDS = 250;
const TRANSIENT_STATUSES = [0, 429, 502, 503, 504];

export class ApiError extends Error {
  /** `status` is 0 for a network failure. `retryAfter` is the header's value, in seconds. */
  constructor(status, problem, retryAfter) {
    super(problem?.detail ?? `The server responded with status ${status}.`);
    this.status = status;
    this.code = problem?.code;
    /** Validation errors, as `{ path, detail }`. */
    this.fieldErrors = problem?.errors ?? [];
    this.isTransient = TRANSIENT_STATUSES.includes(status);
    this.retryAfterMilliseconds = 1000 * (Number(retryAfter) || 0);
  }
}

const createNetworkError = () =>
  new ApiError(0, { detail: "The server cannot be reached. Check that it is still running." });

/** Resolves after a delay, or rejects as soon as `signal` aborts. */
export function sleep(milliseconds, signal) {
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    const abort = () => reject(signal.reason);
    signal?.addEventListener("abort", abort);
    setTimeout(() => resolve(signal?.removeEventListener("abort", abort)), milliseconds);
  });
}

/** Omits blank values. An array repeats its parameter. */
function buildUrl(path, query = {}) {
  const entries = Object.entries(query).filter(([, value]) => (value ?? "") !== "");
  const pairs = entries.flatMap(([name, value]) => [value].flat().map((item) => [name, item]));
  const search = new URLSearchParams(pairs).toString();
  return search ? `${path}?${search}` : path;
}

export async function fetchOrThrow(url, options) {
  const response = await fetch(url, options).catch((error) => {
    throw error.name === "AbortError" ? error : createNetworkError();
  });
  if (response.ok) return response;
  const problem = await response.json().catch(() => null);
  throw new ApiError(response.status, problem, response.headers.get("Retry-After"));
}

/** Calls `send(authorization)`. Retries a 429 after its `Retry-After`, and signs out on a 401. */
async function sendAuthorized(send, signal) {
  const key = getCredentials()?.key;
  const deadline = performance.now() + THROTTLE_TIMEOUT_MILLISECONDS;
  while (true) {
    try {
      return await send(`Bearer ${key}`);
    } catch (error) {
      if (error.status === 401 && key && key === getCredentials()?.key) {
        clearCredentials(new Error("The server no longer accepts this key. Sign in again."));
      }
      if (error.status !== 429) throw error;
      const delay = error.retryAfterMilliseconds || 1000;
      if (performance.now() + delay > deadline) throw error;
      await sleep(delay + MAX_JITTER_MILLISECONDS * Math.random(), signal);
    }
  }
}

/** Requests a path under `/v1`, with `json` or a `file` as the body. */
export function sendRequest(path, { method = "GET", query, json, file, headers, signal } = {}) {
  const send = (authorization) =>
    fetchOrThrow(buildUrl(`v1/${path}`, query), {
      method,
      signal,
      body: file ?? JSON.stringify(json),
      headers: {
        Authorization: authorization,
        "Content-Type": file ? "application/octet-stream" : "application/json",
        ...headers,
      },
    });
  return sendAuthorized(send, signal);
}

export async function fetchJson(path, options) {
  const response = await sendRequest(path, options);
  return response.json().catch((error) => {
    // A connection that drops during the body rejects with a TypeError.
    throw error instanceof TypeError ? createNetworkError() : error;
  });
}

export const postJson = (path, json, options) =>
  fetchJson(path, { method: "POST", json, ...options });

export const deleteResource = (path) => sendRequest(path, { method: "DELETE" });

/** Uses XMLHttpRequest, as `fetch` reports no progress. `onProgress` gets the fraction sent. */
export function uploadDataset(file, query, onProgress) {
  const send = (authorization) =>
    new Promise((resolve, reject) => {
      const request = new XMLHttpRequest();
      request.open("POST", buildUrl("v1/datasets", { name: file.name, ...query }));
      request.setRequestHeader("Authorization", authorization);
      request.setRequestHeader("Content-Type", "application/octet-stream");
      request.responseType = "json";
      request.upload.onprogress = (event) => onProgress?.(event.loaded / event.total);
      request.onerror = () => reject(createNetworkError());
      request.onload = () => {
        const { status, response } = request;
        if (status === 201) resolve(response);
        else reject(new ApiError(status, response, request.getResponseHeader("Retry-After")));
      };
      request.send(file);
    });
  return sendAuthorized(send);
}

export function saveBlob(blob, fileName) {
  const href = URL.createObjectURL(blob);
  h("a", { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export const downloadFile = async (path, fileName, options) =>
  saveBlob(await (await sendRequest(path, options)).blob(), fileName);
