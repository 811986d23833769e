// Making and updating elements. Users' text only ever becomes a text node or an attribute's value.

/** @typedef {Node | string | number | null | undefined | false} Leaf */
/** @typedef {Leaf | Leaf[]} Child */
/** @typedef {Record<string, string | number | boolean | null | undefined>} Attributes */

/** A cell with more characters may be cut short, so it shows them all when it is pointed at. */
const LONG_CELL = 24;

/** @template {Element} T @param {T} element @param {Attributes} attributes @param {Child[]} children @returns {T} */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== null && value !== undefined && value !== false) {
      element.setAttribute(name, value === true ? "" : String(value));
    }
  }
  for (const child of children.flat()) {
    if (child || child === 0) element.append(child instanceof Node ? child : String(child));
  }
  return element;
}

/**
 * @template {keyof HTMLElementTagNameMap} K
 * @param {K} tag @param {Attributes} [attributes] @param {...Child} children @returns {HTMLElementTagNameMap[K]}
 */
export function h(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

/** Finds an element of index.html. @param {string} selector */
export const find = (selector) => /** @type {HTMLElement} */ (document.querySelector(selector));

/** @param {string} tag @param {Attributes} attributes @param {...Child} children @returns {SVGElement} */
export function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/**
 * Updates the parent's children. It changes only what differs, so that focus, selection and scrolling survive a refresh.
 * A child with a `data-key` is only ever matched with one that has the same.
 * @param {Element} parent @param {...Child} children
 */
export function show(parent, ...children) {
  reconcile(parent, h("div", {}, ...children));
}

/** @param {Node | undefined} node @returns {string | null} */
const keyOf = (node) => (node instanceof Element ? node.getAttribute("data-key") : null);

/** @param {Element} old @param {Element} wanted */
function reconcile(old, wanted) {
  const children = [...wanted.childNodes];
  const keys = new Set(children.map(keyOf));
  for (const child of [...old.children]) if (keyOf(child) !== null && !keys.has(keyOf(child))) child.remove();
  children.forEach((child, at) => {
    const present = old.childNodes[at];
    if (!present || present.nodeName !== child.nodeName || keyOf(present) !== keyOf(child)) {
      old.insertBefore(child, present ?? null);
    } else if (present instanceof Element && child instanceof Element) {
      for (const name of present.getAttributeNames()) if (!child.hasAttribute(name)) present.removeAttribute(name);
      for (const { name, value } of child.attributes) {
        if (name !== "style" && present.getAttribute(name) !== value) present.setAttribute(name, value);
      }
      if (present instanceof HTMLElement && child instanceof HTMLElement) present.style.width = child.style.width;
      reconcile(present, child);
    } else if (present.nodeValue !== child.nodeValue) {
      present.nodeValue = child.nodeValue;
    }
  });
  while (old.childNodes.length > children.length) old.lastChild?.remove();
}

/** @param {string[]} headings @param {{key: string | number, cells: Child[]}[]} rows @param {string} ifEmpty */
export function table(headings, rows, ifEmpty) {
  if (rows.length === 0) return h("p", { class: "quiet" }, ifEmpty);
  const head = h(
    "tr",
    {},
    headings.map((heading) => h("th", { scope: "col" }, heading)),
  );
  const body = rows.map(({ key, cells }) =>
    h(
      "tr",
      { "data-key": key },
      cells.map((cell) => h("td", { title: typeof cell === "string" && cell.length > LONG_CELL && cell }, cell)),
    ),
  );
  return h("div", { class: "scroll" }, h("table", {}, h("thead", {}, head), h("tbody", {}, body)));
}

/** @param {string} title @param {...Child} children */
export function section(title, ...children) {
  return h("section", { "aria-label": title, "data-key": title }, h("h2", {}, title), ...children);
}

/** Says how many rows a table leaves out, if any. @param {unknown[]} rows @param {number} shown */
export function andMore(rows, shown, advice = "") {
  return rows.length > shown && h("p", { class: "quiet" }, `And ${rows.length - shown} more. ${advice}`.trim());
}

/** @param {number[]} jobs */
export function jobLinks(jobs) {
  return jobs.flatMap((job, at) => [at > 0 && ", ", h("a", { href: `#/jobs/${job}` }, `job ${job}`)]);
}

/** @param {string} state */
export function badge(state) {
  return h("span", { class: `state ${state}` }, state);
}

/** @param {number} count @param {string} noun */
export function counted(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

/** Shortens a number of GPUs that has fractions in it. @param {number} amount */
export function rounded(amount) {
  return Number(amount.toFixed(3));
}

/** A time in the browser's zone. Swedish puts the year first. @param {string} time */
export const localTime = (time) => new Date(time).toLocaleString("sv");

/** Formats a duration in its two largest units. @param {number} seconds */
export function roughly(seconds) {
  const whole = Math.max(0, Math.floor(seconds));
  const counts = [whole / 86_400, (whole / 3600) % 24, (whole / 60) % 60, whole % 60].map(Math.floor);
  const parts = counts.map((count, at) => `${count}${"dhms"[at]}`);
  const first = counts.findIndex((count) => count > 0);
  return first < 0 ? "0s" : parts.slice(first, first + 2).join(" ");
}
