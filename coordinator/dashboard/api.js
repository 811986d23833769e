// Calls to the API, with the token from the link that `neap dashboard` printed.

const TOKEN = "neap-token";

export class ApiError extends Error {
  /** @param {number} status @param {string} message */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** The connection failed or timed out, as it does during a restart. */
export class NoAnswer extends Error {}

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

/** @param {unknown} cause @returns {never} */
function noAnswer(cause) {
  throw new NoAnswer("the coordinator does not answer", { cause });
}

/** @param {string} path @param {RequestInit} [options] @returns {Promise<Response>} */
export async function callApi(path, options = {}) {
  const headers = { authorization: `Bearer ${localStorage.getItem(TOKEN) ?? ""}` };
  const signal = AbortSignal.timeout(25_000);
  const reply = await fetch(`v1/${path}`, { headers, signal, ...options }).catch(noAnswer);
  // The connection can also fail in the body, so wait for all of it here.
  await reply.clone().arrayBuffer().catch(noAnswer);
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

/** Any other error is a fault of this page. @param {unknown} error @returns {error is ApiError | NoAnswer} */
export function isExpected(error) {
  return error instanceof ApiError || error instanceof NoAnswer;
}

/** @param {unknown} error @returns {string} */
export function describe(error) {
  return isExpected(error) ? error.message : "it met a script error, which the browser's console shows";
}
