// A job's attempts and gates as bars over time, with failovers and failures across them.

import { badge, duration, element, lasted } from "./dom.js";

/** @import { Mark, Stretch, Timeline } from "./types.js" */

const GATE_LANES = 12;
const REMARKS_SHOWN = 6;

/**
 * @param {Timeline} timeline
 * @param {Mark | undefined} replayed
 */
export function drawTimeline({ stretches, marks, stops }, replayed) {
  const [first, last] = [stops[0], stops.at(-1)];
  if (!first || !last) return [];
  const start = Date.parse(first.time);
  const end = Math.max(Date.parse(last.time), last.type === "job.ended" ? start + 1 : Date.now());
  /** @type {(time: string | null) => number} */
  const percent = (time) => (time ? (100 * (Date.parse(time) - start)) / (end - start) : 100);

  /** @param {Stretch} stretch */
  function bar(stretch) {
    const { track, name, failed } = stretch;
    const tone = failed ? "failed" : track === "gate" && !stretch.end ? "waiting" : track;
    const title = `${name}: ${lasted(stretch.start, stretch.end)}`;
    const width = percent(stretch.end) - percent(stretch.start);
    const drawn = element("div", { class: `bar ${tone}`, title }, width > 15 && title);
    drawn.style.left = `min(${percent(stretch.start)}%, 100% - 4px)`;
    drawn.style.width = `${width}%`;
    return drawn;
  }

  /** @type {(mark: Mark, tone: string) => Node} */
  const rule = (mark, tone) => {
    const drawn = element("div", { class: `mark ${tone}` });
    drawn.style.left = `${percent(mark.time)}%`;
    return drawn;
  };

  const ticks = [0, 1, 2, 3, 4].map((part) =>
    element("span", {}, duration(((end - start) * part) / 4)),
  );
  const gates = Map.groupBy(
    stretches.filter(({ track }) => track === "gate"),
    ({ name }) => name,
  );
  const chart = element(
    "div",
    { class: "timeline" },
    lane("axis", "", ticks),
    lane("", "attempts", stretches.filter(({ track }) => track !== "gate").map(bar)),
    ...[...gates].slice(-GATE_LANES).map(([name, rounds]) => lane("", name, rounds.map(bar))),
    element(
      "div",
      { class: "marks" },
      ...marks.map((mark) => rule(mark, toneOf(mark))),
      replayed && rule(replayed, "replay"),
    ),
  );
  const remarks = marks
    .slice(-REMARKS_SHOWN)
    .map((mark) => badge(toneOf(mark), `${lasted(first.time, mark.time)}: ${mark.text}`));
  return [chart, remarks.length > 0 && element("div", { class: "row remarks" }, ...remarks)];
}

/**
 * @param {string} kind
 * @param {string} label
 * @param {Node[]} parts
 */
function lane(kind, label, parts) {
  const name = element("span", { title: label }, label);
  return element("div", { class: `lane ${kind}` }, name, element("div", {}, ...parts));
}

/** @param {Mark} mark */
function toneOf({ type }) {
  if (type === "job.failover") return "failover";
  if (type === "job.faulted") return "failed";
  return type === "rank.restarting" ? "restarting" : "pending";
}
