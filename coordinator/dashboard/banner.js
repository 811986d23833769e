// The banner that stays at the top of the window while something is wrong.

/** @import { Child } from "./dom.js" */
import { find, h, show } from "./dom.js";

/** @typedef {"page" | "coordinator" | "link" | "logout"} Source */
/** @type {Partial<Record<Source, HTMLElement | null>>} */
const messages = {};

/** Sets or clears what one source has to say. @param {Source} source @param {Child} message */
export function report(source, message) {
  messages[source] = message ? h("p", {}, message) : null;
  // A page's own error says more than the coordinator's silence.
  const stale = messages.page ?? messages.coordinator;
  // These are copies, since `show` takes apart what it is given.
  const lines = [stale, messages.link, messages.logout].flatMap((line) => line?.cloneNode(true) ?? []);
  show(find("#trouble"), lines);
  find("#trouble").hidden = lines.length === 0;
  find("main").classList.toggle("stale", Boolean(stale));
}
