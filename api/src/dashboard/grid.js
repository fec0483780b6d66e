// Every rank as a cell, grouped by node. A canvas, since there may be a million.

import { badge, card, count, element, show } from "./dom.js";

/** @import { JobNode } from "./types.js" */
/** @typedef {{rank: number, state: string}} Cell */
/** @typedef {{node: string, cells: Cell[], x: number, y: number, columns: number}} Block */

/** Up to this many nodes get a labelled row each. More get a small square each. */
const LABELLED_NODES = 24;
const LABEL_WIDTH = 110;
/** Cells are sized to fill about this height. */
const TARGET_HEIGHT = 260;
const LARGEST_CELL = 30;
/** Up to this many ranks that hold the job up are ringed, if their cells are small. */
const MOST_RINGS = 100;

/**
 * The ranks of a list such as "2,5-7".
 * @param {string} list
 */
function* ranksOf(list) {
  for (const range of list ? list.split(",") : []) {
    const [first = 0, last = first] = range.split("-").map(Number);
    for (let rank = first; rank <= last; rank++) yield rank;
  }
}

export class RankGrid {
  #canvas = element("canvas", { role: "img" });
  #legend = element("div", { class: "row" });
  #pointed = element("div", { class: "pointed" });
  /** @type {Block[]} */
  #blocks = [];
  #pitch = 1;
  #drawn = "";
  root = card("Ranks", [this.#legend], this.#canvas, this.#pointed);

  constructor() {
    this.#canvas.onmousemove = ({ offsetX, offsetY }) =>
      show(this.#pointed, this.#at(offsetX, offsetY));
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

    const late = new Set(ranksOf(missing));
    /** @type {Map<string, number>} */
    const totals = new Map();
    this.#blocks = nodes.map(({ node, ranks }) => {
      /** @type {Cell[]} */
      const cells = [];
      for (const [own, list] of Object.entries(ranks)) {
        for (const rank of ranksOf(list)) {
          const state = late.has(rank) ? "missing" : own;
          cells.push({ rank, state });
          totals.set(state, (totals.get(state) ?? 0) + 1);
        }
      }
      return { node, cells: cells.sort((a, b) => a.rank - b.rank), x: 0, y: 0, columns: 1 };
    });
    const legend = [...totals].sort().map(([state, total]) => `${count(total)} ${state}`);
    show(this.#legend, ...[...totals.keys()].sort().map((state, at) => badge(state, legend[at])));
    this.#canvas.ariaLabel = legend.join(", ");
    const size = [...totals.values()].reduce((sum, total) => sum + total, 0);
    this.#paint(width, this.#arrange(width, size), totals);
  }

  /**
   * Places the blocks, and returns the height that they take.
   * @param {number} width
   * @param {number} size
   */
  #arrange(width, size) {
    const fitting = Math.floor(Math.sqrt((width * TARGET_HEIGHT) / size));
    const pitch = (this.#pitch = Math.max(1, Math.min(fitting, LARGEST_CELL)));
    const labelled = this.#blocks.length <= LABELLED_NODES;
    const gap = labelled ? 4 : Math.ceil(pitch / 2);
    let [x, y, bottom] = [0, 0, 0];
    for (const block of this.#blocks) {
      const room = Math.max(1, Math.floor((width - (labelled ? LABEL_WIDTH : 0)) / pitch));
      block.columns = labelled ? room : Math.min(room, Math.ceil(Math.sqrt(block.cells.length)));
      if (labelled || x + block.columns * pitch > width) [x, y] = [0, bottom];
      [block.x, block.y] = [labelled ? LABEL_WIDTH : x, y];
      const height = Math.ceil(block.cells.length / block.columns) * pitch;
      bottom = Math.max(bottom, y + Math.max(height, labelled ? 14 : 0) + gap);
      x += block.columns * pitch + gap;
    }
    return bottom;
  }

  /**
   * @param {number} width
   * @param {number} height
   * @param {Map<string, number>} totals
   */
  #paint(width, height, totals) {
    const [canvas, pitch] = [this.#canvas, this.#pitch];
    canvas.width = width * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    canvas.style.height = `${height}px`;
    const pen = canvas.getContext("2d");
    if (!pen) return;
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.textBaseline = "middle";
    /** @type {(of: Element, name: string) => string} */
    const colour = (of, name) => getComputedStyle(of).getPropertyValue(name);
    const paper = colour(canvas, "--card");

    pen.font = "12px system-ui, sans-serif";
    pen.fillStyle = colour(canvas, "--dim");
    for (const { node, y } of this.#blocks.length <= LABELLED_NODES ? this.#blocks : []) {
      pen.fillText(node, 0, y + Math.max(pitch - 2, 14) / 2, LABEL_WIDTH - 8);
    }

    pen.font = "600 10px system-ui, sans-serif";
    pen.textAlign = "center";
    const side = pitch - (pitch > 12 ? 3 : pitch > 3 ? 1 : 0);
    // The states with fewest ranks go last, so that their rings lie on top.
    for (const [state, total] of [...totals].sort((a, b) => b[1] - a[1])) {
      const tone = colour(this.#legend.querySelector(`.${state}`) ?? canvas, "--tone");
      const ringed = pitch < 12 && total <= MOST_RINGS && totals.size > 1;
      pen.fillStyle = pen.strokeStyle = tone;
      pen.lineWidth = 2;
      this.#each(state, (x, y, rank) => {
        if (pitch <= 12) {
          pen.fillRect(x, y, side, side);
        } else {
          pen.beginPath();
          pen.roundRect(x, y, side, side, side / 5);
          pen.fill();
        }
        if (pitch === LARGEST_CELL) {
          pen.fillStyle = paper;
          pen.fillText(String(rank), x + side / 2, y + side / 2 + 1);
          pen.fillStyle = tone;
        }
        if (ringed) {
          pen.beginPath();
          pen.arc(x + side / 2, y + side / 2, side + 6, 0, 2 * Math.PI);
          pen.stroke();
        }
      });
    }
  }

  /**
   * @param {string} wanted
   * @param {(x: number, y: number, rank: number) => void} visit
   */
  #each(wanted, visit) {
    for (const { cells, x, y, columns } of this.#blocks) {
      cells.forEach(({ rank, state }, index) => {
        if (state !== wanted) return;
        visit(
          x + (index % columns) * this.#pitch,
          y + Math.floor(index / columns) * this.#pitch,
          rank,
        );
      });
    }
  }

  /**
   * @param {number} pointerX
   * @param {number} pointerY
   */
  #at(pointerX, pointerY) {
    for (const { node, cells, x, y, columns } of this.#blocks) {
      const column = Math.floor((pointerX - x) / this.#pitch);
      const row = Math.floor((pointerY - y) / this.#pitch);
      const cell = column >= 0 && column < columns && cells[row * columns + column];
      if (cell) return `rank ${cell.rank} on ${node}: ${cell.state}`;
    }
    return "";
  }
}
