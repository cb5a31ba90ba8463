// Calls the server, and asks for its token when it requires one.

import { getElement } from "./dom.js";

const TOKEN_KEY = "askwhy-token";
let tokenRequest = null; // Concurrent calls share one dialog.

export class ApiError extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

export const hasToken = () => sessionStorage.getItem(TOKEN_KEY) !== null;

/** `path` is resolved against the page's URL, so a proxy may serve the page under a prefix. */
export const resolveUrl = (path) => new URL(`.${path}`, location.href).href;

export async function fetchJson(path, options) {
  return (await sendRequest(path, options)).json();
}

/** POST `body` as JSON, and yield each line of the response. */
export async function* streamJson(path, body, signal) {
  const headers = { "content-type": "application/json", accept: "application/x-ndjson" };
  const options = { method: "POST", body: JSON.stringify(body), headers, signal };
  const response = await sendRequest(path, options);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pendingText = "";
  try {
    for (;;) {
      const { value, done } = await reader.read().catch(throwNetworkError);
      if (done) return;
      const lines = value.split("\n");
      lines[0] = pendingText + lines[0];
      pendingText = lines.pop();
      for (const line of lines) {
        signal.throwIfAborted();
        const content = JSON.parse(line);
        if (content.failure) throw new ApiError(content.failure.message);
        yield content;
      }
    }
  } finally {
    reader.cancel().catch(() => {}); // The server stops working when the connection closes.
  }
}

async function sendRequest(path, options = {}) {
  for (;;) {
    const headers = { ...options.headers };
    if (hasToken()) headers.authorization = `Bearer ${sessionStorage.getItem(TOKEN_KEY)}`;
    const response = await fetch(resolveUrl(path), { ...options, headers }).catch(
      throwNetworkError,
    );
    if (response.ok) return response;
    if (response.status !== 401) {
      const failure = await response.json().catch(() => ({})); // A proxy's error is not JSON.
      const message = failure.message ?? `the server returned HTTP status ${response.status}`;
      throw new ApiError(message, response.status);
    }
    await (tokenRequest ??= requestToken().finally(() => (tokenRequest = null)));
  }
}

function throwNetworkError(error) {
  if (error.name === "AbortError") throw error;
  throw new ApiError("the server is unreachable; check that it is still running");
}

function requestToken() {
  const [dialog, field] = [getElement("token-dialog"), getElement("token")];
  getElement("token-error").textContent = hasToken() ? "The server refused that token." : "";
  sessionStorage.removeItem(TOKEN_KEY);
  field.value = "";
  dialog.showModal();
  return new Promise((resolve, reject) => {
    dialog.onsubmit = (event) => {
      event.preventDefault();
      sessionStorage.setItem(TOKEN_KEY, field.value.trim());
      dialog.close();
      resolve();
    };
    dialog.oncancel = () => reject(new ApiError("this server needs a token", 401));
  });
}
