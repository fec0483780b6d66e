// Every rank as a cell, grouped by node. A canvas, since there may be a million.

import { badge, card, count, element, show } from "./dom.js";

/** @import { JobNode } from "./types.js" */
/** @typedef {{node: string, ranks: Uint32Array, x: number, y: number, columns: number}} Block */

/** Up to this many nodes get a labelled row each. More get a small square each. */
const LABELLED_NODES = 24;
const LABEL_WIDTH = 110;
/** Cells are sized to fill about this height. */
const TARGET_HEIGHT = 400;
/** At this distance between cells, each shows its rank. */
const LARGEST_PITCH = 30;
/** Below this, a lone cell is easily missed, so states with few ranks are drawn as dots. */
const SMALL_PITCH = 10;
const MOST_DOTS = 100;
const DOT_RADIUS = 5;
/** Below this, cells touch, and a row of them is one rectangle. */
const SEPARATE_PITCH = 4;

/**
 * The ranges of a list such as "2,5-7", each with its end excluded.
 * @param {string} list
 * @returns {[number, number][]}
 */
function rangesOf(list) {
  return (list ? list.split(",") : []).map((range) => {
    const [first = 0, last = first] = range.split("-").map(Number);
    return [first, last + 1];
  });
}

/** @param {[number, number][]} ranges */
function spellOut(ranges) {
  const ranks = new Uint32Array(ranges.reduce((sum, [start, end]) => sum + end - start, 0));
  let index = 0;
  for (const [start, end] of ranges.sort((a, b) => a[0] - b[0])) {
    for (let rank = start; rank < end; rank++) ranks[index++] = rank;
  }
  return ranks;
}

export class RankGrid {
  #canvas = element("canvas", { role: "img" });
  #legend = element("div", { class: "row" });
  #pointed = element("div", { class: "pointed" });
  /** @type {Block[]} */
  #blocks = [];
  /** @type {string[]} */
  #states = [];
  /** Each rank's state, as an index into `#states`. */
  #stateOf = new Uint8Array();
  #pitch = 1;
  #drawn = "";
  root = card("Ranks", [this.#legend], this.#canvas, this.#pointed);

  constructor() {
    this.#canvas.onmousemove = (event) =>
      show(this.#pointed, this.#at(event.offsetX, event.offsetY));
    this.#canvas.onmouseleave = () => show(this.#pointed);
  }

  /**
   * @param {JobNode[]} nodes
   * @param {string} missing The ranks that others wait for.
   */
  draw(nodes, missing) {
    const width = this.#canvas.clientWidth;
    const look = JSON.stringify([nodes, missing, width, getComputedStyle(this.root).color]);
    if (look === this.#drawn) return;
    this.#drawn = look;

    this.#read(nodes, missing);
    const totals = this.#states.map(() => 0);
    for (const state of this.#stateOf) totals[state] = (totals[state] ?? 0) + 1;
    const present = this.#states
      .map((name, state) => ({ name, state, total: totals[state] ?? 0 }))
      .filter(({ total }) => total > 0)
      .sort((a, b) => b.total - a.total);
    show(this.#legend, ...present.map(({ name, total }) => badge(name, `${count(total)} ${name}`)));
    this.#canvas.ariaLabel = this.#legend.innerText;

    const pen = this.#prepare(width, this.#arrange(width));
    if (!pen) return;
    for (const { name, state, total } of present) {
      pen.fillStyle = colour(this.#legend.querySelector(`.${name}`) ?? this.root, "--tone");
      const isSmall = this.#pitch < SMALL_PITCH;
      // Those who are only waiting recede, so that those who hold them up stand out.
      pen.globalAlpha = isSmall && missing && name === "running" ? 0.35 : 1;
      this.#paint(pen, state, isSmall && total <= MOST_DOTS);
    }
  }

  /**
   * @param {JobNode[]} nodes
   * @param {string} missing
   */
  #read(nodes, missing) {
    this.#blocks = nodes.map(({ node, ranks }) => {
      return {
        node,
        ranks: spellOut(Object.values(ranks).flatMap(rangesOf)),
        x: 0,
        y: 0,
        columns: 1,
      };
    });
    this.#stateOf = new Uint8Array(this.#blocks.reduce((sum, { ranks }) => sum + ranks.length, 0));
    const lists = [...nodes.map(({ ranks }) => ranks), { missing }].flatMap((by) =>
      Object.entries(by),
    );
    this.#states = [...new Set(lists.map(([name]) => name))];
    for (const [name, list] of lists) {
      for (const range of rangesOf(list)) this.#stateOf.fill(this.#states.indexOf(name), ...range);
    }
  }

  /**
   * Places the blocks, and returns the height that they take.
   * @param {number} width
   */
  #arrange(width) {
    const fitting = Math.floor(Math.sqrt((width * TARGET_HEIGHT) / this.#stateOf.length));
    const pitch = (this.#pitch = Math.max(1, Math.min(fitting, LARGEST_PITCH)));
    const labelled = this.#blocks.length <= LABELLED_NODES;
    const gap = labelled ? 4 : Math.ceil(pitch / 2);
    const [left, right] = [labelled ? LABEL_WIDTH : DOT_RADIUS, width - DOT_RADIUS];
    const room = Math.max(1, Math.floor((right - left) / pitch));
    let [x, y, bottom] = [right, 0, DOT_RADIUS];
    for (const block of this.#blocks) {
      block.columns = labelled ? room : Math.min(room, Math.ceil(Math.sqrt(block.ranks.length)));
      if (labelled || x + block.columns * pitch > right) [x, y] = [left, bottom];
      [block.x, block.y] = [x, y];
      const height = Math.ceil(block.ranks.length / block.columns) * pitch;
      bottom = Math.max(bottom, y + Math.max(height, labelled ? 14 : 0) + gap);
      x += block.columns * pitch + gap;
    }
    return bottom + DOT_RADIUS;
  }

  /**
   * Clears and sizes the canvas, and writes the nodes' names.
   * @param {number} width
   * @param {number} height
   */
  #prepare(width, height) {
    const canvas = this.#canvas;
    [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
    canvas.style.height = `${height}px`;
    const pen = canvas.getContext("2d");
    if (!pen) return null;
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.textBaseline = "middle";
    pen.font = "12px system-ui, sans-serif";
    pen.fillStyle = colour(canvas, "--dim");
    for (const { node, y } of this.#blocks.length <= LABELLED_NODES ? this.#blocks : []) {
      pen.fillText(node, 0, y + Math.max(this.#pitch - 2, 14) / 2, LABEL_WIDTH - 8);
    }
    return pen;
  }

  /**
   * @param {CanvasRenderingContext2D} pen
   * @param {number} state
   * @param {boolean} asDots
   */
  #paint(pen, state, asDots) {
    const pitch = this.#pitch;
    if (asDots) {
      pen.beginPath();
      this.#eachRun(state, 1, (x, y) => {
        pen.moveTo(x, y);
        pen.arc(x + pitch / 2, y + pitch / 2, DOT_RADIUS, 0, 2 * Math.PI);
      });
      pen.fill();
    } else if (pitch < SEPARATE_PITCH) {
      this.#eachRun(state, Infinity, (x, y, cells) => pen.fillRect(x, y, cells * pitch, pitch));
    } else if (pitch < SMALL_PITCH) {
      this.#eachRun(state, 1, (x, y) => pen.fillRect(x, y, pitch - 1, pitch - 1));
    } else {
      pen.beginPath();
      this.#eachRun(state, 1, (x, y) => pen.roundRect(x, y, pitch - 2, pitch - 2, pitch / 6));
      pen.fill();
    }
    if (pitch === LARGEST_PITCH) {
      [pen.font, pen.textAlign] = ["600 10px system-ui, sans-serif", "center"];
      pen.fillStyle = colour(this.root, "--card");
      this.#eachRun(state, 1, (x, y, _, rank) =>
        pen.fillText(`${rank}`, x + pitch / 2 - 1, y + pitch / 2),
      );
    }
  }

  /**
   * Visits the cells of one state, up to `longest` neighbours in a row at a time.
   * @param {number} state
   * @param {number} longest
   * @param {(x: number, y: number, cells: number, firstRank: number) => void} visit
   */
  #eachRun(state, longest, visit) {
    for (const { ranks, x, y, columns } of this.#blocks) {
      for (let start = 0; start < ranks.length;) {
        const [column, row] = [start % columns, Math.floor(start / columns)];
        const limit = Math.min(start + longest, start - column + columns, ranks.length);
        let end = start;
        while (end < limit && this.#stateOf[ranks[end] ?? 0] === state) end++;
        if (end > start)
          visit(x + column * this.#pitch, y + row * this.#pitch, end - start, ranks[start] ?? 0);
        start = Math.max(end, start + 1);
      }
    }
  }

  /**
   * @param {number} pointerX
   * @param {number} pointerY
   */
  #at(pointerX, pointerY) {
    for (const { node, ranks, x, y, columns } of this.#blocks) {
      const column = Math.floor((pointerX - x) / this.#pitch);
      const row = Math.floor((pointerY - y) / this.#pitch);
      const rank = column >= 0 && column < columns ? ranks[row * columns + column] : undefined;
      if (rank !== undefined)
        return `rank ${rank} on ${node}: ${this.#states[this.#stateOf[rank] ?? 0]}`;
    }
    return "";
  }
}

/**
 * @param {Element} of
 * @param {string} name One of the style sheet's variables.
 */
function colour(of, name) {
  return getComputedStyle(of).getPropertyValue(name);
}
