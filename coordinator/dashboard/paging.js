// Reads a listing of jobs one page at a time, with buttons to change the page.

/** @import { Job } from "./types.js" */
import { address, setInAddress } from "./address.js";
import { callApi } from "./api.js";
import { h } from "./dom.js";

/** @param {string} setting Its name in the address. @param {number} size @param {() => void} onPageChange */
export function pager(setting, size, onPageChange) {
  /** The last id before each page up to this one. @type {string[]} */
  let cursors =
    address()
      .settings.get(setting)
      ?.match(/\d{1,15}/g) ?? [];
  let [last, latest] = ["", new AbortController()];
  const [back, on] = ["Previous", "Next"].map((word) => h("button", { type: "button" }, word));
  const number = h("span", { class: "quiet" });
  const element = h("div", { class: "row", hidden: true }, back, number, on);
  back.addEventListener("click", () => (turnTo(cursors.slice(0, -1)), onPageChange()));
  on.addEventListener("click", () => (cursors.at(-1) !== last && turnTo([...cursors, last]), onPageChange()));

  /** @param {string[]} wanted */
  function turnTo(wanted) {
    cursors = wanted;
    if (element.isConnected) setInAddress(setting, cursors.join("-"));
  }

  /** Returns `null` if a later request has started. @param {Record<string, string>} query @returns {Promise<Job[] | null>} */
  async function read(query) {
    latest.abort();
    const [{ signal }, after] = [(latest = new AbortController()), cursors.at(-1)];
    const path = `jobs?${new URLSearchParams({ ...query, limit: `${size}`, ...(after && { after }) })}`;
    const reply = await callApi(path, { signal }).catch((error) => (signal.aborted ? null : Promise.reject(error)));
    /** @type {Job[]} */
    const jobs = await reply?.json().catch(() => []);
    if (!reply || signal.aborted) return null;
    if (jobs.length === 0 && after) {
      // This page's jobs have left the list, but those before it may not have.
      turnTo(cursors.slice(0, -1));
      return read(query);
    }
    last = `${jobs.at(-1)?.id}`;
    [back.disabled, on.disabled] = [cursors.length === 0, !reply.headers.has("link")];
    number.textContent = `page ${cursors.length + 1}`;
    element.hidden = back.disabled && on.disabled;
    return jobs;
  }
  return { element, read, rewind: () => turnTo([]) };
}

/** Wraps an extra refresh and ignores its errors, which the next regular one reports. @param {() => Promise<unknown>} refresh */
export function inBackground(refresh) {
  return () => refresh().catch(() => {});
}
