// The map of all GPUs, coloured by their use. It is one tab stop, and the arrow keys move within it.

/** @import { NodeTile, Overview, View } from "./types.js" */
import { keepInAddress } from "./address.js";
import { get } from "./api.js";
import { badge, counted, h, show } from "./dom.js";
import { gpuProblem, isInTrouble, kindOfGpu, NODE_FILTERS, nodeProblems, troubleTable } from "./nodes.js";

const KINDS = {
  guaranteed: "training that is never preempted",
  preemptible: "training on borrowed GPUs",
  minimum: "a model's guaranteed replicas",
  surplus: "replicas on borrowed GPUs",
  foreign: "in use by a process that is not neap's",
  unhealthy: "out of service after a fault",
  unavailable: "drained, or its node is silent",
  free: "ready for work",
};
/** With more nodes than this, their names are hidden. */
const MAX_NAMED_NODES = 64;
const byName = new Intl.Collator("en", { numeric: true });

/** @param {NodeTile} node */
function drawNode(node) {
  const { name, state, gpus } = node;
  const cells = gpus.map((gpu, index) => {
    const [{ job, idle }, is] = [gpu, kindOfGpu(node, gpu)];
    const use = `${name} GPU ${index}: ${is}${job ? `, job ${job}` : ""}${idle ? ", held but idle" : ""}`;
    const label = [use, gpuProblem(node, gpu), ...(state === "ready" ? [] : nodeProblems(node))]
      .filter(Boolean)
      .join("; ");
    const link = job ? { href: `#/jobs/${job}` } : { role: "img" };
    return h("a", {
      class: `gpu ${is}${idle ? " idle" : ""}`,
      "aria-label": label,
      title: label,
      tabindex: -1,
      ...link,
    });
  });
  const word = state !== "ready" ? state : node.reservation ? "reserved" : gpus.length === 0 && "no GPU";
  const note = word ? ` (${word})` : "";
  const title = [name, ...nodeProblems(node), ...(node.reservation ? [`reserved: ${node.reservation}`] : [])].join(
    "; ",
  );
  return [h("span", { class: "name", title }, h("span", {}, name), note), h("div", { class: "gpus" }, cells)];
}

/** @param {Overview} overview */
function drawSummary({ nodes, jobs }) {
  const gpus = nodes.flatMap((node) => node.gpus.map((gpu) => ({ is: kindOfGpu(node, gpu), idle: gpu.idle })));
  const states = Object.entries(jobs).filter(([, count]) => count > 0);
  const idle = gpus.filter((gpu) => gpu.idle).length;
  const entry = (/** @type {string} */ kind, /** @type {string} */ word, /** @type {number} */ count, title = "") =>
    h(
      "li",
      { "data-key": word, title },
      h("span", { class: `gpu ${kind}` }),
      h("b", {}, count.toLocaleString("en")),
      ` ${word}`,
    );
  const legend = Object.entries(KINDS).map(([kind, meaning]) =>
    entry(kind, kind, gpus.filter((gpu) => gpu.is === kind).length, meaning),
  );
  return {
    title: [
      h("h2", {}, `${counted(gpus.length, "GPU")} on ${counted(nodes.length, "node")}`),
      nodes.some((node) => node.simulated) && badge("simulated"),
      h(
        "a",
        { href: "#/jobs" },
        states.map(([state, count]) => `${count.toLocaleString("en")} ${state}`).join(", ") || "no jobs",
      ),
    ],
    legend: [...legend, idle > 0 && entry("free idle", "held but idle", idle)],
  };
}

/** @param {HTMLElement} from @param {string} key @returns {Element | null | undefined} */
function neighbour(from, key) {
  const node = /** @type {HTMLElement} */ (from.closest(".node"));
  const nodes = [...(node.parentElement?.querySelectorAll(".node:has(.gpu)") ?? [])].map(
    (each) => /** @type {HTMLElement} */ (each),
  );
  const at = nodes.indexOf(node);
  const perRow = nodes.filter((each) => each.offsetTop === nodes[0].offsetTop).length;
  const first = (/** @type {number} */ index) => nodes[index]?.querySelector(".gpu");
  if (key === "ArrowRight") return from.nextElementSibling ?? first(at + 1);
  if (key === "ArrowLeft") return from.previousElementSibling ?? nodes[at - 1]?.querySelector(".gpu:last-child");
  const rows = { ArrowDown: at + perRow, ArrowUp: at - perRow, Home: 0, End: nodes.length - 1 };
  return key in rows ? first(rows[/** @type {keyof typeof rows} */ (key)]) : undefined;
}

/** @param {NodeTile[]} nodes */
function drawChoices(nodes) {
  return Object.entries(NODE_FILTERS).map(([value, { words, admits }]) =>
    h("option", { value }, `${words} (${nodes.filter(admits).length.toLocaleString("en")})`),
  );
}

/** @returns {View} */
export function gpuMap() {
  const [title, legend] = [h("div", { class: "row" }), h("ul", { class: "legend" })];
  const search = h("input", { type: "search", placeholder: "Find a node", "aria-label": "Find a node" });
  const filter = h("select", {}, drawChoices([]));
  const [troubles, none] = [
    h("div", { class: "stack noted" }),
    h("p", { class: "quiet", hidden: true }, "No node matches."),
  ];
  const map = h("div", {
    class: "map",
    role: "group",
    "aria-label": "GPUs. The arrow keys move, and Enter opens the job",
  });
  const pointed = h(
    "p",
    { class: "pointed" },
    "Point at a GPU, or reach it with Tab and the arrow keys, to see its job.",
  );
  /** Each node's element, and the JSON that it shows, so that only changed nodes are redrawn. @type {Map<string, {element: HTMLElement, drawn: string}>} */
  const tiles = new Map();
  /** @type {NodeTile[]} */
  let nodes = [];
  /** @type {HTMLElement | null} */
  let stop = null;

  function draw() {
    const named = nodes.filter((node) => node.name.toLowerCase().includes(search.value.trim().toLowerCase()));
    const shown = named.filter(NODE_FILTERS[filter.value].admits);
    show(filter, drawChoices(named));
    show(troubles, troubleTable(shown));
    [troubles.hidden, none.hidden] = [!troubles.hasChildNodes(), shown.length > 0 || nodes.length === 0];
    const elements = shown.map((node) => {
      const [tile, wanted] = [
        tiles.get(node.name) ?? { element: h("div", { class: "node" }), drawn: "" },
        JSON.stringify(node),
      ];
      if (tile.drawn !== wanted) show(tile.element, drawNode(node));
      tile.element.classList.toggle("troubled", isInTrouble(node));
      tiles.set(node.name, { element: tile.element, drawn: wanted });
      return tile.element;
    });
    if (elements.length !== map.children.length || elements.some((each, at) => each !== map.children[at])) {
      map.replaceChildren(...elements);
    }
    map.classList.toggle("dense", shown.length > MAX_NAMED_NODES);
    moveTabStop(stop?.isConnected ? stop : map.querySelector(".gpu"));
  }

  /** @param {HTMLElement | null} cell */
  function moveTabStop(cell) {
    stop?.setAttribute("tabindex", "-1");
    (stop = cell)?.setAttribute("tabindex", "0");
  }

  keepInAddress({ nodes: filter, search }, draw);
  for (const kind of ["focusin", "mouseover"]) {
    map.addEventListener(kind, ({ target }) => {
      if (!(target instanceof HTMLElement && target.matches(".gpu"))) return;
      pointed.textContent = target.title;
      if (kind === "focusin") moveTabStop(target);
    });
  }
  map.addEventListener("keydown", (event) => {
    const next =
      event.target instanceof HTMLElement && event.target.matches(".gpu") && neighbour(event.target, event.key);
    if (next instanceof HTMLElement) {
      event.preventDefault();
      next.focus();
    }
  });
  const head = h("div", { class: "row" }, title, h("label", { class: "end" }, "Nodes", filter), search);
  return {
    element: h("section", { "aria-label": "GPUs" }, head, legend, map, none, pointed, troubles),
    async refresh() {
      /** @type {Overview} */
      const overview = await get("overview");
      const summary = drawSummary(overview);
      show(title, summary.title);
      show(legend, summary.legend);
      nodes = overview.nodes.sort((one, other) => byName.compare(one.name, other.name));
      draw();
    },
  };
}
