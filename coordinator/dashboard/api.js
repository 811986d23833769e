// Calls to the API, with the token from the link that `neap dashboard` printed.

import { setClockBy } from "./clock.js";
import { ownToken } from "./tokens.js";

const TIMEOUT_MS = 25_000;

export class ApiError extends Error {
  /** @param {Response} reply @param {string} message */
  constructor(reply, message) {
    super(message);
    this.status = reply.status;
    /** The leader's URL, if a standby has answered. */
    this.leader = reply.headers.get("neap-leader")?.match(/^https:.*/)?.[0];
  }
}

/** The connection failed or timed out, as it does during a restart. */
export class NoAnswer extends Error {}

/** @param {unknown} cause @returns {never} */
function noAnswer(cause) {
  throw new NoAnswer("the coordinator does not answer", { cause });
}

/** @param {string} path @param {RequestInit & {token?: string}} [options] @returns {Promise<Response>} */
export async function callApi(path, { token = ownToken(), ...options } = {}) {
  const headers = { authorization: `Bearer ${token}` };
  const signal = AbortSignal.any([AbortSignal.timeout(TIMEOUT_MS), ...(options.signal ? [options.signal] : [])]);
  const reply = await fetch(`v1/${path}`, { ...options, headers, signal }).catch(noAnswer);
  setClockBy(reply);
  // The connection can also fail in the body, so wait for all of it here.
  await reply.clone().arrayBuffer().catch(noAnswer);
  if (!reply.ok) {
    const body = await reply.json().catch(() => ({}));
    throw new ApiError(reply, body.error ?? `the server answered ${reply.status}`);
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

/** @param {unknown} error */
export function isLoggedOut(error) {
  return error instanceof ApiError && error.status === 401;
}

/** @param {unknown} error @returns {string} */
export function describe(error) {
  if (error instanceof ApiError && error.leader) return `this coordinator is a standby for ${error.leader}`;
  return isExpected(error) ? error.message : "it met a script error, which the browser's console shows";
}
