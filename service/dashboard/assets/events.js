// A run's server-sent events, read with `fetch` because `EventSource` cannot send a key.

import { ApiError, sendRequest, sleep } from "./api.js";

const RECONNECT_MILLISECONDS = 2000;

/** Yields `[type, data]` through `end`. A dropped stream yields `offline`, and then resumes. */
export async function* streamRunEvents(runId, signal) {
  let lastStep = 0;
  while (true) {
    let retryAfter = 0;
    try {
      const headers = { "Last-Event-ID": lastStep };
      const response = await sendRequest(`runs/${runId}/events`, { headers, signal });
      for await (const [type, data] of parseEvents(response)) {
        if (type === "step") lastStep = data.step;
        yield [type, data];
        if (type === "end") return;
      }
    } catch (error) {
      if (error instanceof ApiError && !error.isTransient) throw error;
      retryAfter = error.retryAfterMilliseconds ?? 0;
    }
    signal.throwIfAborted();
    yield ["offline"];
    await sleep(Math.max(RECONNECT_MILLISECONDS, retryAfter), signal);
  }
}

async function* parseEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let remainder = "";
  for (let chunk; !(chunk = await reader.read()).done;) {
    const blocks = (remainder + chunk.value).split("\n\n");
    remainder = blocks.pop();
    for (const block of blocks) {
      // `.` and multiline `^` would treat U+2028 in the JSON as a line break.
      const getField = (name) => block.match(`(?:^|\n)${name}: ([^\n]*)`)?.[1];
      if (getField("data")) yield [getField("event"), JSON.parse(getField("data"))];
    }
  }
}
