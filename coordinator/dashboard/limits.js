// Usage beside each limit and budget.

/** @import { Limits, Usage, View } from "./types.js" */
import { keepInAddress } from "./address.js";
import { get } from "./api.js";
import { andMore, badge, h, localTime, rounded, section, show, table } from "./dom.js";

// The limits that get a gauge. Any other that is set is listed under "Other limits".
const COLUMNS = {
  max_gpus: "GPUs",
  max_cores: "Cores",
  max_nodes: "Nodes",
  max_running_jobs: "Running jobs",
  max_active_jobs: "Unfinished jobs",
};
const MAX_ROWS = 100;

/** @param {Usage} usage */
function gauge({ used, limit }, isFull = limit !== null && used >= limit) {
  if (limit === null) return h("span", {}, rounded(used), h("span", { class: "quiet" }, " (no limit)"));
  const fill = h("span", { class: "fill" });
  fill.style.width = `${isFull ? 100 : Math.min(100, (100 * used) / limit)}%`;
  return h(
    "span",
    { class: isFull ? "gauge full" : "gauge" },
    `${rounded(used)} of ${limit}`,
    h("span", { class: "track" }, fill),
  );
}

/** @param {Record<string, Usage>} limits @param {string} where @returns {string[]} */
function others(limits, where) {
  const set = Object.entries(limits).filter(([, { limit }]) => limit !== null);
  return set.map(([key, { used, limit }]) => `${key}${where}: ${rounded(used)} of ${limit}`);
}

/** @returns {View} */
export function limitsPage() {
  const search = h("input", {
    type: "search",
    placeholder: "Find a user or bank",
    "aria-label": "Find a user or bank",
  });
  const tables = h("div", { class: "stack" });
  /** @type {Limits} */
  let all = { associations: [], banks: [], budgets: [] };

  function draw() {
    const isWanted = (/** @type {string[]} */ ...names) =>
      names.some((name) => name.toLowerCase().includes(search.value.trim().toLowerCase()));
    const users = all.associations
      .filter(({ user, bank }) => isWanted(user, bank))
      .map(({ user, bank, limits, queues, max_gpus_by_model }) => {
        const withoutColumn = Object.entries(limits).filter(([key]) => !(key in COLUMNS));
        const more = [
          ...others(Object.fromEntries(withoutColumn), ""),
          ...Object.entries(queues).flatMap(([queue, own]) => others(own, ` in ${queue}`)),
          ...others(max_gpus_by_model, " GPUs"),
        ];
        return {
          key: JSON.stringify([user, bank]),
          cells: [user, bank, ...Object.keys(COLUMNS).map((key) => gauge(limits[key])), more.join("; ")],
        };
      });
    const banks = all.banks
      .filter(({ name }) => isWanted(name))
      .map(({ name, parent, gpu_quota, gpu_quota_by_model }) => ({
        key: name,
        cells: [name, parent, gauge(gpu_quota), others(gpu_quota_by_model, " GPUs").join("; ")],
      }));
    const budgets = all.budgets
      .filter(({ user, bank }) => isWanted(user ?? "", bank))
      .map(({ user, bank, gpu_hours, used_gpu_hours, spent, renews_at }) => ({
        key: JSON.stringify([user, bank, renews_at]),
        cells: [
          user ? `${user} in ${bank}` : `the bank ${bank}`,
          gauge({ used: Number(used_gpu_hours.toFixed(2)), limit: gpu_hours }, spent),
          renews_at ? `until ${localTime(renews_at).slice(0, -3)}` : "in all",
          spent && [badge("spent"), " new guaranteed work is held"],
        ],
      }));
    const budgetTable = table(
      ["Budget of", "GPU-hours", "Period", "Note"],
      budgets.slice(0, MAX_ROWS),
      "None matches.",
    );
    const rest = (/** @type {unknown[]} */ rows) => andMore(rows, MAX_ROWS, "Search to find one.");
    show(
      tables,
      section(
        "Users",
        table(["User", "Bank", ...Object.values(COLUMNS), "Other limits"], users.slice(0, MAX_ROWS), "Nobody matches."),
        rest(users),
      ),
      section(
        "Banks",
        table(
          ["Bank", "Under", "Guaranteed GPUs", "By model"],
          banks.slice(0, MAX_ROWS),
          "There is no such bank in the policy.",
        ),
        rest(banks),
      ),
      all.budgets.length > 0 && section("Budgets", h("div", { class: "noted" }, budgetTable), rest(budgets)),
    );
  }

  keepInAddress({ search }, draw);
  return {
    element: h("div", { class: "stack" }, h("div", { class: "row" }, search), tables),
    async refresh() {
      all = await get("limits");
      draw();
    },
  };
}
