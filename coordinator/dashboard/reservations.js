// The nodes that are set aside, now or later.

/** @import { Reservation, View } from "./types.js" */
import { get } from "./api.js";
import { badge, counted, h, jobLinks, localTime, section, show, table } from "./dom.js";

const MAX_NAMED = 4;

/** @param {Reservation} reservation */
function drawRow({ name, nodes, from, until, users, banks, maintenance, reason, active, in_the_way }) {
  const holders = maintenance ? "maintenance" : [...users, ...banks.map((bank) => `the bank ${bank}`)].join(", ");
  const links = jobLinks(in_the_way.slice(0, MAX_NAMED));
  const more = in_the_way.length > MAX_NAMED && ` and ${in_the_way.length - MAX_NAMED} more`;
  return {
    key: name,
    cells: [
      name,
      badge(active ? "active" : "planned"),
      `${localTime(from).slice(0, -3)} to ${localTime(until).slice(0, -3)}`,
      h(
        "span",
        { title: nodes.join(", ") },
        nodes.length > MAX_NAMED ? counted(nodes.length, "node") : nodes.join(", "),
      ),
      `for ${holders}`,
      [reason && h("div", {}, reason), links.length > 0 && h("div", {}, "In the way: ", links, more)],
    ],
  };
}

/** @returns {View} */
export function reservations() {
  const element = h("div", { hidden: true });
  return {
    element,
    async refresh() {
      /** @type {Reservation[]} */
      const all = await get("reservations");
      const rows = table(["Name", "State", "Time", "Nodes", "Purpose", "Note"], all.map(drawRow), "");
      show(element, section("Reservations", h("div", { class: "noted" }, rows)));
      element.hidden = all.length === 0;
    },
  };
}
