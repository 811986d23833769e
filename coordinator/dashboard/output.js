// Shows the end of one task's output. Any bytes are shown as harmless text.

/** @import { JobDetail } from "./types.js" */
import { ApiError, callApi, describe } from "./api.js";
import { h, section, show } from "./dom.js";

const MAX_TEXT_LENGTH = 200_000;
const FRAME_HEADER_BYTES = 5;

/**
 * Drops colours, keeps a progress bar's last state, and escapes other control characters.
 * @param {string} text
 */
function asText(text) {
  // eslint-disable-next-line no-control-regex
  const plain = text.replace(/\x1b\[[0-9;]*[mK]/g, "");
  const lines = plain.split("\n").map((line) => line.split("\r").findLast(Boolean) ?? "");
  return lines
    .join("\n")
    .replace(/[^\P{Cc}\n\t]/gu, (code) => `\\x${code.charCodeAt(0).toString(16).padStart(2, "0")}`);
}

/** @param {number} job @param {number} task */
function reader(job, task) {
  const decoders = [new TextDecoder(), new TextDecoder()];
  let [text, position, isCut, isComplete] = ["", `tail=${MAX_TEXT_LENGTH}`, false, false];
  return {
    task,
    async read() {
      if (!isComplete) {
        const reply = await callApi(`tasks/${task}/output?job=${job}&${position}`);
        const [bytes, next] = [await reply.arrayBuffer(), Number(reply.headers.get("neap-next-offset"))];
        const frames = new DataView(bytes);
        isCut ||= position.startsWith("tail") ? next > bytes.byteLength : reply.headers.get("neap-dropped") !== "0";
        if (position.startsWith("tail")) text = "";
        for (
          let at = 0;
          at + FRAME_HEADER_BYTES <= bytes.byteLength;
          at += FRAME_HEADER_BYTES + frames.getUint32(at + 1, true)
        ) {
          const payload = new Uint8Array(bytes, at + FRAME_HEADER_BYTES, frames.getUint32(at + 1, true));
          text += decoders[frames.getUint8(at) % 2].decode(payload, { stream: true });
        }
        isCut ||= text.length > MAX_TEXT_LENGTH;
        text = text.slice(-MAX_TEXT_LENGTH);
        isComplete = reply.headers.get("neap-complete") === "true";
        position = `offset=${next}`;
        // If the task writes faster than this page reads, skip to the end again.
        if (bytes.byteLength > 2 * MAX_TEXT_LENGTH) [position, isComplete] = [`tail=${MAX_TEXT_LENGTH}`, false];
      }
      return { text: asText(text), isCut };
    },
  };
}

export function output() {
  const choice = h("select", { "aria-label": "Task" });
  const [note, page] = [h("p", { class: "quiet" }), h("pre", { tabindex: 0, "aria-label": "The output's text" })];
  const element = section("Output", h("div", { class: "row" }, choice, note), page);
  /** @type {ReturnType<typeof reader> | undefined} */
  let current;
  let hasChosen = false;
  choice.addEventListener("change", () => (hasChosen = true));
  return {
    element,
    /** @param {JobDetail} job */
    async refresh(job) {
      const tasks = job.tasks.filter((task) => task.state !== "planned");
      element.hidden = tasks.length === 0;
      if (element.hidden) return;
      const role = job.kind === "inference" ? "replica" : "rank";
      show(
        choice,
        tasks.map(({ id, index, attempt }) =>
          h("option", { value: id, "data-key": id }, `${role} ${index}, attempt ${attempt}`),
        ),
      );
      if (!hasChosen) choice.value = `${(tasks.findLast((task) => task.index === 0) ?? tasks[0]).id}`;
      if (current?.task !== Number(choice.value)) current = reader(job.id, Number(choice.value));
      try {
        const { text, isCut } = await current.read();
        const followsEnd = page.scrollHeight - page.scrollTop - page.clientHeight < 8;
        show(page, text);
        if (followsEnd) page.scrollTop = page.scrollHeight;
        page.hidden = text === "";
        note.textContent = isCut
          ? `This is only its end; neap logs ${job.id} has more.`
          : text
            ? ""
            : "It has written nothing.";
      } catch (error) {
        if (!(error instanceof ApiError) || error.status === 401) throw error;
        page.hidden = true;
        note.textContent = `The output is not shown: ${describe(error)}.`;
      }
    },
  };
}
