// The front page: jobs, servers and nodes.

import { badge, card, count, dim, element, jobLink, lasted, meter, show, table } from "./dom.js";

/** @import { Connection } from "./connection.js" */
/** @import { Cluster, ClusterNode, Summary, View } from "./types.js" */

const JOBS_SHOWN = 50;
const NODES_SHOWN = 100;
const STATES = "pending launching running suspended restarting succeeded failed cancelled";

/**
 * @param {Connection} connection
 * @param {() => void} changed
 * @returns {View}
 */
export function overview(connection, changed) {
  /** @type {number[]} The `after` of each page that has been turned to. */
  const turned = [];
  /** @type {number | null} */
  let next = null;

  const filter = element(
    "select",
    { "aria-label": "State" },
    element("option", { value: "" }, "all states"),
    ...STATES.split(" ").map((state) => element("option", {}, state)),
  );
  const newer = element("button", {}, "Newer");
  const older = element("button", {}, "Older");
  const search = element("input", { type: "search", placeholder: "Find", "aria-label": "Node" });
  filter.onchange = () => {
    turned.length = 0;
    changed();
  };
  newer.onclick = () => {
    turned.pop();
    changed();
  };
  older.onclick = () => {
    if (next !== null && next !== turned.at(-1)) turned.push(next);
    changed();
  };
  search.oninput = changed;

  const tiles = element("div", { class: "tiles" });
  const [jobs, servers, nodes] = [element("div"), element("div"), element("div")];
  const side = [card("Servers", [], servers), card("Nodes", [search], nodes)];
  const columns = element(
    "div",
    { class: "columns" },
    element("div", { class: "stack" }, card("Jobs", [filter, newer, older], jobs)),
    element("div", { class: "stack" }, ...side),
  );

  async function refresh() {
    const query = { state: filter.value, after: turned.at(-1), limit: JOBS_SHOWN };
    /** @type {[Cluster, {jobs: Summary[], next: number | null}]} */
    const [cluster, page] = await Promise.all([
      connection.get("/v1/cluster"),
      connection.get("/v1/jobs", query),
    ]);
    next = page.next;
    newer.disabled = turned.length === 0;
    older.disabled = next === null;
    show(tiles, ...totals(cluster));
    show(jobs, jobTable(page.jobs));
    show(servers, serverTable(cluster));
    show(nodes, ...nodeTable(cluster.nodes.filter((node) => node.name.includes(search.value))));
  }

  return { root: element("div", { class: "stack" }, tiles, columns), refresh };
}

/** @param {Cluster} cluster */
function totals({ jobs, nodes, servers }) {
  const present = nodes.filter((node) => node.state !== "lost");
  /** @type {(field: "slots" | "used_slots") => number} */
  const sum = (field) => present.reduce((total, node) => total + node[field], 0);
  /** @type {(label: string, part: number, whole?: number) => Node} */
  const tile = (label, part, whole) => {
    const figure = element(
      "strong",
      {},
      count(part),
      whole !== undefined && dim(` of ${count(whole)}`),
    );
    return element("div", { class: "card" }, dim(label), figure);
  };
  const pending = jobs["pending"] ?? 0;
  return [
    tile(
      "Jobs under way",
      Object.values(jobs).reduce((total, some) => total + some, -pending) || 0,
    ),
    tile("Jobs pending", pending),
    tile("Slots in use", sum("used_slots"), sum("slots")),
    tile("Nodes in touch", present.length, nodes.length),
    tile("Servers up", servers.filter((server) => server.up).length, servers.length),
  ];
}

/**
 * Newest first, but children under their parent.
 * @param {Summary[]} jobs
 */
function jobTable(jobs) {
  const listed = new Set(jobs.map((job) => job.id));
  /** @type {(job: Summary, depth: number) => import("./dom.js").Child[][]} */
  const rows = (job, depth) => [
    [
      jobLink(job.id),
      jobLink(job.id, `${"\u2003".repeat(Math.max(0, depth - 1))}${depth ? "↳ " : ""}${job.name}`),
      badge(job.state),
      job.size ? count(job.size) : "",
      job.attempt,
      job.started && lasted(job.started, job.ended),
      job.exit_code,
      dim(`${lasted(job.submitted, null)} ago`),
    ],
    ...jobs
      .filter((child) => child.parent === job.id)
      .reverse()
      .flatMap((child) => rows(child, depth + 1)),
  ];
  const roots = jobs.filter((job) => job.parent === null || !listed.has(job.parent));
  const headings = ["Job", "Name", "State", "Ranks", "Attempt", "Time", "Exit", "Submitted"];
  return table(
    headings,
    roots.flatMap((job) => rows(job, 0)),
    "No jobs here.",
  );
}

/** @param {Cluster} cluster */
function serverTable({ servers, leader }) {
  const rows = servers.map(({ id, endpoint, up, lag }) => [
    id,
    new URL(endpoint).host,
    badge(!up ? "down" : id === leader ? "leader" : "follower"),
    lag === null ? "" : count(lag),
  ]);
  return table(["Id", "Address", "Role", "Lag"], rows, "This job runs standalone.");
}

/**
 * Nodes in trouble come first, so that they show however many there are.
 * @param {ClusterNode[]} nodes
 */
function nodeTable(nodes) {
  const byName = new Intl.Collator("en", { numeric: true }).compare;
  nodes.sort(
    (a, b) => Number(a.state === "up") - Number(b.state === "up") || byName(a.name, b.name),
  );
  const rows = nodes
    .slice(0, NODES_SHOWN)
    .map((node) => [node.name, badge(node.state), meter("running", node.used_slots, node.slots)]);
  const rest = nodes.length - rows.length;
  return [
    table(["Node", "State", "Slots"], rows, "No nodes here."),
    rest > 0 && element("p", { class: "empty" }, `and ${count(rest)} more`),
  ];
}
