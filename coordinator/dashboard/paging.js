// Reads a listing of jobs one page at a time, with buttons to change the page.

/** @import { Job } from "./types.js" */
import { callApi } from "./api.js";
import { h } from "./dom.js";

/** @param {number} size @param {() => void} onPageChange */
export function pager(size, onPageChange) {
  /** The last id before each page up to this one. @type {number[]} */
  let cursors = [];
  let [last, asked] = [0, 0];
  const [back, on] = ["Previous", "Next"].map((word) => h("button", { type: "button" }, word));
  const number = h("span", { class: "quiet" });
  const element = h("div", { class: "row", hidden: true }, back, number, on);
  back.addEventListener("click", () => (cursors.pop(), onPageChange()));
  on.addEventListener("click", () => (cursors.at(-1) !== last && cursors.push(last), onPageChange()));
  return {
    element,
    rewind: () => void (cursors = []),
    /** Returns `null` if a later request has started. @param {Record<string, string>} query @returns {Promise<Job[] | null>} */
    async read(query) {
      const [turn, after] = [++asked, cursors.at(-1)];
      const reply = await callApi(
        `jobs?${new URLSearchParams({ ...query, limit: `${size}`, ...(after && { after: `${after}` }) })}`,
      );
      /** @type {Job[]} */
      const jobs = await reply.json();
      if (turn !== asked) return null;
      last = jobs.at(-1)?.id ?? 0;
      [back.disabled, on.disabled] = [cursors.length === 0, !reply.headers.has("link")];
      number.textContent = `page ${cursors.length + 1}`;
      element.hidden = back.disabled && on.disabled;
      return jobs;
    },
  };
}

/** Wraps an extra refresh and ignores its errors, which the next regular one reports. @param {() => Promise<unknown>} refresh */
export function inBackground(refresh) {
  return () => void refresh().catch(() => {});
}
