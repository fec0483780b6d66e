// One job: why it waits, its timeline, ranks, gates and output, now or at any earlier event.

import { badge, card, count, dim, element, jobLink, lasted, meter, show, table } from "./dom.js";
import { RankGrid } from "./grid.js";
import { Output } from "./output.js";
import { drawTimeline } from "./timeline.js";

/** @import { Connection } from "./connection.js" */
/** @import { Gate, Job, JobNode, Mark, Timeline, View } from "./types.js" */

const GATES_SHOWN = 50;
const CHILDREN_SHOWN = 20;

/**
 * @param {Connection} connection
 * @param {number} id
 * @param {() => void} changed
 * @returns {View}
 */
export function jobPage(connection, id, changed) {
  const path = `/v1/jobs/${id}`;
  /** @type {Timeline} */
  let timeline = { stretches: [], marks: [], stops: [] };
  /** @type {Mark | undefined} The event being replayed. Without one, the page is live. */
  let moment;
  /** @type {{at: number | undefined, job: Job, gates: Gate[], nodes: JobNode[]} | undefined} */
  let shown;
  /** When the timeline is next worth asking for. */
  let timelineDue = 0;

  const slider = element("input", { type: "range", min: "0", "aria-label": "Replay" });
  const position = element("output");
  const goLive = element("button", {}, "Latest");
  const saveTrace = element("button", {}, "Save for Perfetto");
  slider.oninput = () => {
    moment = timeline.stops.slice(0, -1)[slider.valueAsNumber];
    changed();
  };
  goLive.onclick = () => {
    moment = undefined;
    changed();
  };
  saveTrace.onclick = async () => {
    const href = URL.createObjectURL(await (await connection.open(`${path}/trace`)).blob());
    element("a", { href, download: `job-${id}.trace.json` }).click();
    URL.revokeObjectURL(href);
  };

  const [head, lanes, gates] = [element("div", { class: "stack" }), element("div"), element("div")];
  const grid = new RankGrid();
  const output = new Output(connection, id, changed);
  const scrubber = element(
    "div",
    { class: "row scrubber" },
    dim("Replay"),
    slider,
    position,
    goLive,
  );
  const root = element(
    "div",
    { class: "stack" },
    head,
    card("Timeline", [saveTrace], lanes, scrubber),
    element("div", { class: "columns" }, grid.root, card("Gates", [], gates)),
    output.root,
  );

  /** @param {number | undefined} at */
  async function load(at) {
    // First, because a job that is seen to have ended is never loaded again.
    /** @type {Job} */
    const job = await connection.get(path, { at });
    /** @type {[{gates: Gate[]}, {nodes: JobNode[]}]} */
    const [{ gates }, { nodes }] = await Promise.all([
      connection.get(`${path}/gates`, { at }),
      connection.get(`${path}/nodes`, { at }),
    ]);
    return { at, job, gates, nodes };
  }

  async function refresh() {
    const replayed = moment;
    const isSettled = shown && shown.at === replayed?.seq && (replayed || shown.job.ended);
    if (!shown || !isSettled) shown = await load(replayed?.seq);
    const { job } = shown;
    const blocking = shown.gates.find((gate) => gate.name === job.waiting_at);
    show(head, ...heading(job, replayed));
    show(gates, gateTable(shown.gates));
    grid.draw(shown.nodes, blocking?.missing ?? "");

    if (performance.now() >= timelineDue) await loadTimeline();
    show(lanes, ...drawTimeline(timeline, replayed));
    if (moment === replayed) placeSlider();
    await output.refresh(job.node_count);
  }

  /** The server reads all of the job's events for this, so a long history is asked for rarely. */
  async function loadTimeline() {
    const began = performance.now();
    timeline = await connection.get(`${path}/timeline`);
    const isComplete = timeline.stops.at(-1)?.type === "job.ended";
    timelineDue = isComplete ? Infinity : began + 10 * (performance.now() - began);
  }

  function placeSlider() {
    const { stops } = timeline;
    const stop = moment ?? stops.at(-1);
    slider.max = String(stops.length - 1);
    slider.value = String(stops.findLastIndex(({ seq }) => seq <= (stop?.seq ?? 0)));
    show(position, stop && `#${stop.seq} ${stop.type} ${stop.text}`);
    goLive.disabled = !moment;
  }

  return { root, refresh };
}

/**
 * @param {Job} job
 * @param {Mark | undefined} replayed
 */
function heading(job, replayed) {
  const now = replayed ? Date.parse(replayed.time) : Date.now();
  /** @type {(argv: (string | object)[]) => string} */
  const typed = (argv) =>
    argv.map((word) => (typeof word === "string" ? word : "\ufffd")).join(" ");
  const command = job.spec.apps.map((app) => typed(app.argv)).join(" : ");
  /** @type {(number: number, noun: string) => string} */
  const some = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
  const facts = [
    job.size > 0 && some(job.size, "rank"),
    job.node_count > 0 && some(job.node_count, "node"),
    `attempt ${job.attempt}`,
    job.started && lasted(job.started, job.ended, now),
    job.exit_code !== null && `exit status ${job.exit_code}`,
  ];
  const children = job.children.slice(-CHILDREN_SHOWN).flatMap((child) => [" ", jobLink(child)]);
  const title = element(
    "div",
    { class: "row" },
    element("h1", { title: command }, dim(`Job ${job.id} `), job.name),
    badge(job.state),
    replayed && badge("replay", `as at event ${replayed.seq}`),
    dim(facts.filter(Boolean).join(" · ")),
    job.parent !== null && dim("child of ", jobLink(job.parent)),
    children.length > 0 && dim("children", ...children),
  );
  const detail = job.failures.find((failure) => failure.ranks)?.detail;
  const explanation = element(
    "div",
    { class: `explanation ${job.waiting_at && job.state === "running" ? "waiting" : job.state}` },
    job.explanation,
    detail && element("pre", {}, detail),
  );
  return [title, explanation];
}

/** @param {Gate[]} gates */
function gateTable(gates) {
  const rows = gates
    .filter((gate, index) => gate.state !== "open" || index >= gates.length - GATES_SHOWN)
    .map((gate) => [
      element(
        "span",
        { title: gate.name },
        gate.name,
        gate.round > 0 && dim(` round ${gate.round}`),
      ),
      badge(gate.state, gate.held && gate.state === "waiting" ? "held" : gate.state),
      element(
        "span",
        { title: gate.missing && `missing ${gate.missing.slice(0, 200)}` },
        meter(gate.state, gate.arrived, gate.expected),
      ),
    ]);
  return table(["Gate", "State", "Arrived"], rows, "None until the job is mapped.");
}
