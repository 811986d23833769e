// Shows the end of one task's output. Any bytes are shown as harmless text.

/** @import { JobDetail, Task } from "./types.js" */
import { ApiError, callApi, describe, isLoggedOut } from "./api.js";
import { h, section, show } from "./dom.js";
import { isWaiting } from "./jobs.js";
import { terminal } from "./terminal.js";

const MAX_TEXT_LENGTH = 200_000;
/** How far back to start, in turn. A progress bar makes little text of many bytes. */
const TAILS = [250_000, 2_000_000, 16_000_000];
/** A shorter reply has reached the end of one of the node's files. Two in a row have reached the end of the last. */
const FULL_REPLY_BYTES = 250_000;
const MAX_BACKLOG_BYTES = 2_000_000;
const FRAME_HEADER_BYTES = 5;

/** @param {number} job @param {number} task */
function reader(job, task) {
  let screen = terminal(MAX_TEXT_LENGTH);
  let [position, isCut, isComplete] = ["", false, false];

  /** Returns the number of bytes read. */
  async function readOnce() {
    const reply = await callApi(`tasks/${task}/output?job=${job}&${position}`);
    const [bytes, next] = [await reply.arrayBuffer(), Number(reply.headers.get("neap-next-offset"))];
    const frames = new DataView(bytes);
    isCut ||= position.startsWith("tail") ? next > bytes.byteLength : reply.headers.get("neap-dropped") !== "0";
    for (let at = 0; at + FRAME_HEADER_BYTES <= bytes.byteLength;) {
      const payload = new Uint8Array(bytes, at + FRAME_HEADER_BYTES, frames.getUint32(at + 1, true));
      screen.write(frames.getUint8(at), payload);
      at += FRAME_HEADER_BYTES + payload.length;
    }
    [position, isComplete] = [`offset=${next}`, reply.headers.get("neap-complete") === "true"];
    return bytes.byteLength;
  }

  /** Returns whether it has reached the end. @param {number} most */
  async function readOn(most) {
    for (let [left, wasShort] = [most, false]; left > 0 && !isComplete;) {
      const size = await readOnce();
      if (size === 0 || (wasShort && size < FULL_REPLY_BYTES)) return true;
      [left, wasShort] = [left - size, size < FULL_REPLY_BYTES];
    }
    return isComplete;
  }

  async function skipToEnd() {
    for (const tail of TAILS) {
      [screen, position, isCut, isComplete] = [terminal(MAX_TEXT_LENGTH), `tail=${tail}`, false, false];
      await readOn(2 * tail);
      if (!isCut || screen.read().text.length > MAX_TEXT_LENGTH / 10) return;
    }
  }

  return {
    task,
    async read() {
      // The task may write faster than this page reads.
      if (!position.startsWith("offset") || !(await readOn(MAX_BACKLOG_BYTES))) await skipToEnd();
      const shown = screen.read();
      return { text: shown.text, isCut: isCut || shown.isCut };
    },
  };
}

/** @param {Task} task */
const hasFailed = ({ exit }) =>
  exit !== null && (exit.cause === "exited" ? exit.code !== 0 : exit.cause === "launch-failed");

/** The rank that made the latest attempt fail. Others often fail because it has. @param {JobDetail} job */
export function culprit({ kind, tasks, attempt, message, exit_code }) {
  const failed = tasks.filter((task) => kind === "training" && task.attempt === attempt && hasFailed(task));
  return (
    failed.find((task) => task.exit?.out_of_memory) ??
    failed.find((task) => message?.startsWith(`rank ${task.index} `)) ??
    failed.find((task) => task.exit?.code === exit_code) ??
    failed.at(0)
  );
}

/** New text would undo a selection, or one that is being dragged. @param {HTMLElement} page */
function isBeingSelected(page) {
  const selection = getSelection();
  return page.matches(":active") || (selection?.type === "Range" && selection.containsNode(page, true));
}

export function output() {
  const choice = h("select", { "aria-label": "Task" });
  const [note, page] = [h("p", { class: "quiet" }), h("pre", { tabindex: 0, "aria-label": "The output's text" })];
  const held = h("p", { class: "quiet", hidden: true }, "New output waits while text is selected.");
  const element = section("Output", h("div", { class: "row" }, choice, note), page, held);
  /** @type {ReturnType<typeof reader> | undefined} */
  let current;
  let chosen = 0;
  choice.addEventListener("change", () => (chosen = Number(choice.value)));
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
        tasks.map((task) => {
          const words = `${role} ${task.index}, attempt ${task.attempt}${hasFailed(task) ? ", failed" : ""}`;
          return h("option", { value: task.id, "data-key": task.id }, words);
        }),
      );
      const usual = culprit(job) ?? tasks.findLast((task) => task.index === 0) ?? tasks[0];
      const task = tasks.find(({ id }) => id === chosen) ?? usual;
      choice.value = `${task.id}`;
      const isSame = current?.task === task.id;
      if (!current || !isSame) current = reader(job.id, task.id);
      try {
        const { text, isCut } = await current.read();
        if (isSame && isBeingSelected(page)) {
          // Below the text, so that nothing moves under the pointer.
          held.hidden = task.exit !== null;
          return;
        }
        const followsEnd = !isSame || page.scrollHeight - page.scrollTop - page.clientHeight < 8;
        show(page, text);
        if (followsEnd) page.scrollTop = page.scrollHeight;
        page.hidden = text === "";
        held.hidden = true;
        const isOld = task.attempt < job.attempt || isWaiting(job) || job.state === "paused";
        const notes = [
          job.kind === "training" && isOld && "This attempt is over.",
          isCut ? `This is only its end; neap logs ${job.id} has more.` : !text && "It has written nothing.",
        ];
        show(note, notes.filter(Boolean).join(" "));
      } catch (error) {
        if (!(error instanceof ApiError) || isLoggedOut(error)) throw error;
        page.hidden = true;
        note.textContent = `The output is not shown: ${describe(error)}.`;
      }
    },
  };
}
