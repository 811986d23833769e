// The buttons to cancel, pause, resume and scale. Those that the coordinator would refuse are hidden.

/** @import { JobDetail } from "./types.js" */
import { describe, post } from "./api.js";
import { h } from "./dom.js";
import { labelOf } from "./jobs.js";

const MAX_REPLICAS = 999_999;

/** @param {() => Promise<unknown>} onChange */
export function controls(onChange) {
  const [pause, resume] = ["Pause", "Resume"].map((word) => h("button", { type: "button" }, word));
  const cancel = h("button", { type: "button", class: "danger" }, "Cancel job");
  const [min, max] = [0, 1].map((least) =>
    h("input", { type: "number", min: least, max: MAX_REPLICAS, required: true }),
  );
  const scale = h(
    "form",
    { class: "row" },
    h("label", {}, "Minimum replicas", min),
    h("label", {}, "Maximum replicas", max),
    h("button", {}, "Scale"),
  );
  const buttons = h("div", { class: "row" }, pause, resume, cancel, scale);
  const [whose, refusal] = [h("p", { class: "quiet" }), h("p", { class: "refusal", role: "alert", hidden: true })];
  const element = h("div", { class: "stack", hidden: true }, buttons, whose, refusal);
  /** @type {JobDetail} */
  let job;
  /** The changes that the page does not show yet. @type {Set<string>} */
  const underWay = new Set();

  /** @param {string} verb @param {object} body */
  async function act(verb, body = {}) {
    const change = verb + JSON.stringify(body);
    if (underWay.has(change)) return;
    underWay.add(change);
    refusal.hidden = true;
    await post(`jobs/${job.id}/${verb}`, body).then(onChange, (error) => {
      refusal.textContent = `Could not ${verb} it: ${describe(error)}.`;
      refusal.hidden = false;
    });
    underWay.delete(change);
  }

  // By a double click's second half, Pause may have taken the place of Resume.
  buttons.addEventListener(
    "click",
    (event) => {
      if (event.detail < 2 || !(event.target instanceof HTMLButtonElement)) return;
      event.preventDefault();
      event.stopPropagation();
    },
    { capture: true },
  );
  pause.addEventListener(
    "click",
    () =>
      confirm(`Pause job ${labelOf(job)} (${job.name})? It is stopped, and starts afresh when resumed.`) &&
      act("pause"),
  );
  resume.addEventListener("click", () => act("resume"));
  cancel.addEventListener(
    "click",
    () => confirm(`Cancel job ${labelOf(job)} (${job.name})? This cannot be undone.`) && act("cancel"),
  );
  scale.addEventListener("submit", (event) => {
    event.preventDefault();
    void act("scale", { min_replicas: min.valueAsNumber, max_replicas: max.valueAsNumber });
  });
  return {
    element,
    /** @param {JobDetail} latest */
    refresh(latest) {
      if (job && job.state !== latest.state) refusal.hidden = true;
      job = latest;
      element.hidden = job.finished_at !== null;
      [buttons.hidden, whose.hidden] = [!job.may_control, job.may_control];
      whose.textContent = `Only ${job.user}, a manager of the bank ${job.bank} or an administrator may change this job.`;
      pause.hidden = job.state === "paused";
      resume.hidden = !pause.hidden && !job.array?.paused;
      scale.hidden = job.kind !== "inference";
      // Keep what the user is typing, unless the job's range has changed.
      for (const [field, value] of /** @type {const} */ ([
        [min, job.request.min_replicas],
        [max, job.request.max_replicas],
      ])) {
        if (field.defaultValue !== `${value ?? ""}`) field.value = field.defaultValue = `${value ?? ""}`;
      }
    },
  };
}
