// Building the page. Text only ever enters it as text nodes and attributes, never as markup.

/** @typedef {Node | string | number | null | undefined | false} Child */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Record<string, string>} attributes
 * @param {...Child} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function element(tag, attributes = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...nodes(children));
  return made;
}

/** @param {Child[]} children */
function nodes(children) {
  return children.flatMap((child) => {
    if (child instanceof Node) return [child];
    return child || child === 0 ? [document.createTextNode(String(child))] : [];
  });
}

/**
 * Gives `parent` these children, keeping what has not changed, so that a refresh spoils no
 * click, selection or tooltip.
 * @param {Node} parent
 * @param {...Child} children
 */
export function show(parent, ...children) {
  const wanted = nodes(children);
  wanted.forEach((fresh, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.appendChild(fresh);
    else if (old.cloneNode().isEqualNode(fresh.cloneNode())) show(old, ...fresh.childNodes);
    else old.replaceWith(fresh);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild?.remove();
}

/**
 * @param {string} title
 * @param {Child[]} controls
 * @param {...Child} body
 */
export function card(title, controls, ...body) {
  const head = element("div", { class: "row" }, element("h2", {}, title), ...controls);
  return element("section", { class: "card", "aria-label": title }, head, ...body);
}

/**
 * @param {string[]} headings
 * @param {Child[][]} rows
 * @param {string} whenEmpty
 */
export function table(headings, rows, whenEmpty) {
  if (rows.length === 0) return element("p", { class: "empty" }, whenEmpty);
  /** @type {(tag: "th" | "td", cells: Child[]) => Node} */
  const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
  const body = element("tbody", {}, ...rows.map((cells) => row("td", cells)));
  return element("table", {}, element("thead", {}, row("th", headings)), body);
}

/**
 * @param {string} state
 * @param {string} text
 */
export function badge(state, text = state) {
  return element("span", { class: `badge ${state}` }, text);
}

/** @param {...Child} children */
export function dim(...children) {
  return element("span", { class: "dim" }, ...children);
}

/**
 * @param {number} id
 * @param {string} text
 */
export function jobLink(id, text = String(id)) {
  return element("a", { href: `#/jobs/${id}` }, text);
}

/**
 * @param {string} state
 * @param {number} part
 * @param {number} whole
 */
export function meter(state, part, whole) {
  const filled = element("span");
  filled.style.width = `${Math.min(100, (100 * part) / (whole || 1))}%`;
  const gauge = element("span", { class: `meter ${state}` }, filled);
  return element(
    "span",
    {},
    gauge,
    part === whole ? `all ${count(whole)}` : `${count(part)} of ${count(whole)}`,
  );
}

/** @param {number} number */
export function count(number) {
  return number.toLocaleString("en");
}

/** @param {number} milliseconds */
export function duration(milliseconds) {
  const seconds = Math.max(0, milliseconds) / 1000;
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  if (seconds < 7200) return `${Math.floor(seconds / 60)} min`;
  return `${Math.floor(seconds / 3600)} h ${Math.floor(seconds / 60) % 60} min`;
}

/**
 * @param {string} start
 * @param {string | null} end
 * @param {number} now
 */
export function lasted(start, end, now = Date.now()) {
  return duration((end ? Date.parse(end) : now) - Date.parse(start));
}
