// A listing of jobs, a page at a time, so that its size does not matter.

/** @import { Job } from "./types.js" */
import { ask } from "./api.js";
import { h } from "./dom.js";

/** @param {number} size @param {() => void} onTurn */
export function pager(size, onTurn) {
  /** The last id before each page up to this one. @type {number[]} */
  let cursors = [];
  let [last, asked] = [0, 0];
  const [back, on] = ["Previous", "Next"].map((word) => h("button", { type: "button" }, word));
  const number = h("span", { class: "quiet" });
  const element = h("div", { class: "row", hidden: true }, back, number, on);
  back.addEventListener("click", () => (cursors.pop(), onTurn()));
  on.addEventListener("click", () => (cursors.at(-1) !== last && cursors.push(last), onTurn()));
  return {
    element,
    rewind: () => void (cursors = []),
    /** `null` if a later request has overtaken it. @param {Record<string, string>} query @returns {Promise<Job[] | null>} */
    async read(query) {
      const [turn, after] = [++asked, cursors.at(-1)];
      const reply = await ask(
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

/** For a refresh out of turn. The next regular one reports any trouble. @param {() => Promise<unknown>} refresh */
export function quietly(refresh) {
  return () => void refresh().catch(() => {});
}
