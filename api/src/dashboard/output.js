// The latest lines that a job has written.

import { Refusal } from "./connection.js";
import { card, dim, element, show } from "./dom.js";

/** @import { Connection } from "./connection.js" */
/** @import { OutputEntry, OutputPage } from "./types.js" */

const LINES_KEPT = 500;
const LONGEST_LINE = 2000;
/** How far back to start, over all nodes together. */
const TAIL_BYTES = 1 << 16;
/** Each refresh asks every node that it shows, so a larger job starts with rank 0 alone. */
const MOST_NODES = 64;
/** Terminal colours and cursor movements, which mean nothing here. */
// eslint-disable-next-line no-control-regex
const ESCAPES = /\u001b\[[0-?]*[ -/]*[@-~]/g;

export class Output {
  #filter = element("input", { placeholder: "all, or 0,4-7", size: "12", "aria-label": "Ranks" });
  #problem = dim();
  #lines = element("pre", { class: "output", tabindex: "0" });
  /** @type {Map<string, HTMLElement>} Each stream's line that has no end yet. */
  #unfinished = new Map();
  /** @type {string | undefined} */
  #cursor;
  /** @type {string | undefined} The ranks that the cursor and the lines belong to. */
  #ranks;
  #typed = "";
  #ended = false;
  #connection;
  #path;
  root = card("Output", [this.#problem, dim("Ranks"), this.#filter], this.#lines);

  /**
   * @param {Connection} connection
   * @param {number} job
   * @param {() => void} changed
   */
  constructor(connection, job, changed) {
    this.#connection = connection;
    this.#path = `/v1/jobs/${job}/output`;
    this.#filter.onchange = () => {
      this.#typed = this.#filter.value.trim().replace(/^all$/, "");
      changed();
    };
  }

  /** @param {number} nodes How many the job has. */
  async refresh(nodes) {
    if (nodes > MOST_NODES && !this.#typed) this.#filter.value = this.#typed = "0";
    if (this.#typed !== this.#ranks) {
      [this.#ranks, this.#cursor, this.#ended] = [this.#typed, undefined, false];
    }
    if (this.#ended) return;
    const tail = this.#cursor
      ? undefined
      : Math.ceil(TAIL_BYTES / Math.min(nodes || 1, MOST_NODES));
    try {
      this.#take(
        await this.#connection.get(this.#path, { rank: this.#ranks, cursor: this.#cursor, tail }),
      );
      show(this.#problem);
    } catch (error) {
      if (!(error instanceof Refusal)) throw error;
      show(this.#problem, error.message);
      this.#ended = true;
    }
  }

  /** @param {OutputPage} page */
  #take({ entries, cursor, ended }) {
    const pane = this.#lines;
    const wasAtEnd = pane.scrollTop + pane.clientHeight >= pane.scrollHeight - 4;
    if (!this.#cursor) {
      pane.replaceChildren();
      this.#unfinished.clear();
    }
    // Entries come node by node.
    entries.sort((a, b) => (a.time ?? "").localeCompare(b.time ?? ""));
    entries.slice(-LINES_KEPT).forEach((entry) => this.#add(entry));
    while (pane.childElementCount > LINES_KEPT) pane.firstChild?.remove();
    if (wasAtEnd) pane.scrollTop = pane.scrollHeight;
    // Behind a flood, skip to its end rather than read it all.
    const bytes = entries.reduce((sum, { text, base64 }) => sum + (text ?? base64 ?? "").length, 0);
    this.#cursor = entries.length > LINES_KEPT || bytes > 4 * TAIL_BYTES ? undefined : cursor;
    this.#ended = ended;
  }

  /** @param {OutputEntry} entry */
  #add({ job, attempt, node, rank, stream, text, base64, gap }) {
    if (gap) {
      this.#lines.append(
        element("div", { class: "dim" }, `[output missing from ${node}: ${gap.reason}]`),
      );
      return;
    }
    const bytes = () => Uint8Array.from(atob(base64 ?? ""), (char) => char.charCodeAt(0));
    const source = `job ${job}, attempt ${attempt}, rank ${rank} on ${node}, ${stream}`;
    const pieces = (text ?? new TextDecoder().decode(bytes())).split(/(?<=\n)/);
    for (const piece of pieces.slice(-LINES_KEPT)) {
      const attributes = { class: stream ?? "", "data-rank": String(rank), title: source };
      const line = this.#unfinished.get(source) ?? element("div", attributes);
      if (!line.isConnected) this.#lines.append(line);
      // A carriage return starts the line again, as it does for a progress bar.
      const whole = (line.textContent + piece).replace(/\r?\n$/, "").replace(ESCAPES, "");
      line.textContent = whole
        .slice(whole.lastIndexOf("\r", whole.length - 2) + 1)
        .slice(0, LONGEST_LINE);
      if (piece.endsWith("\n")) this.#unfinished.delete(source);
      else this.#unfinished.set(source, line);
    }
  }
}
