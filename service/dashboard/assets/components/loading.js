// Asynchronous content. Loading and polling both recover from transient failures by themselves.

import { sleep } from "../api.js";
import { setChildren, updateChildren } from "../dom.js";
import { createAlert, createSpinner, createStack } from "./layout.js";

const RETRY_MILLISECONDS = 2000;

const latestLoads = new WeakMap();

const getRetryDelay = (error) => Math.max(RETRY_MILLISECONDS, error.retryAfterMilliseconds);

/**
 * Fills `container` with the result of `render`, or with its error. A later call for the same
 * container supersedes this one. A null `placeholder` keeps the old content meanwhile.
 */
export async function loadInto(container, render, options = {}) {
  const { signal, onSettled, placeholder = createSpinner() } = options;
  const token = Symbol();
  const isCurrent = () => latestLoads.get(container) === token && !signal?.aborted;
  latestLoads.set(container, token);
  if (placeholder) setChildren(container, placeholder);
  let content;
  try {
    content = await render();
  } catch (error) {
    if (error.name === "AbortError") return;
    const retry = () => loadInto(container, render, { ...options, placeholder: null });
    content = createAlert(error, { onRetry: error.isTransient && retry });
    if (error.isTransient) {
      setTimeout(() => isCurrent() && container.isConnected && retry(), getRetryDelay(error));
    }
  }
  if (!isCurrent()) return;
  updateChildren(container, content);
  onSettled?.();
}

export function createAsyncContent(render, options) {
  const container = createStack();
  loadInto(container, render, options);
  return container;
}

/**
 * Calls `update` every `interval` milliseconds while it resolves to true. An error appears in
 * `alertContainer` until an update succeeds, and a permanent error ends the polling.
 */
export async function pollUpdates(update, { interval, alertContainer, signal }) {
  while (!signal.aborted) {
    let delay = interval;
    try {
      const shouldContinue = await update();
      setChildren(alertContainer);
      if (!shouldContinue) return;
    } catch (error) {
      if (signal.aborted) return;
      const alert = createAlert(
        error.isTransient ? new Error(`${error.message} Retrying.`) : error,
      );
      // Replacing an equal alert would make a screen reader repeat it.
      if (alert.textContent !== alertContainer.textContent) setChildren(alertContainer, alert);
      if (!error.isTransient) return;
      delay = getRetryDelay(error);
    }
    await sleep(delay, signal).catch(() => {});
  }
}
