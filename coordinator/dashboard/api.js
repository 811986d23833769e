// Calls to the API, with the token from the link that `neap dashboard` printed.

const TOKEN = "neap-token";

export class ApiError extends Error {
  /** @param {number} status @param {string} message */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** Moves a token from the address bar to local storage. Unlike a cookie, it is sent only where this page sends it. */
export function takeToken() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token) {
    localStorage.setItem(TOKEN, token);
    history.replaceState(null, "", "#/");
  }
}

export function forgetToken() {
  localStorage.removeItem(TOKEN);
}

/** @param {string} path @param {RequestInit} [options] @returns {Promise<Response>} */
export async function callApi(path, options = {}) {
  const headers = { authorization: `Bearer ${localStorage.getItem(TOKEN) ?? ""}` };
  const reply = await fetch(`v1/${path}`, { headers, signal: AbortSignal.timeout(25_000), ...options });
  if (!reply.ok) {
    const body = await reply.json().catch(() => ({}));
    throw new ApiError(reply.status, body.error ?? `the server answered ${reply.status}`);
  }
  return reply;
}

/** @template T @param {string} path @returns {Promise<T>} */
export async function get(path) {
  return (await callApi(path)).json();
}

/** @param {string} path @param {object} body @returns {Promise<Response>} */
export function post(path, body) {
  return callApi(path, { method: "POST", body: JSON.stringify(body) });
}

/** @param {unknown} error @returns {string} */
export function describe(error) {
  return error instanceof ApiError ? error.message : "the coordinator does not answer";
}
