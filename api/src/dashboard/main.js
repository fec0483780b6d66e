// Signs in, picks the page that the address names, and keeps it fresh.

import { Connection, Refusal, accepted } from "./connection.js";
import { badge, dim, element, show } from "./dom.js";
import { jobPage } from "./job.js";
import { overview } from "./overview.js";

/** @import { View } from "./types.js" */

/** Durations, lag and output change without an event. */
const TICK_MS = 1000;
const SHORTEST_PAUSE_MS = 100;
const LONGEST_PAUSE_MS = 2000;

const main = /** @type {HTMLElement} */ (document.querySelector("main"));
const link = /** @type {HTMLElement} */ (document.querySelector("#link"));

/** Trades the one-time ticket of a `forte dashboard` link for a token that only reads. */
async function redeemTicket() {
  const ticket = /^#ticket=(\w+)$/.exec(location.hash)?.[1];
  if (!ticket) return;
  history.replaceState(null, "", "/");
  const headers = { authorization: `Bearer ${ticket}` };
  const response = await accepted(await fetch("/sign-in", { method: "POST", headers }));
  /** @type {{token: string}} */
  const { token } = await response.json();
  sessionStorage.setItem("token", token);
}

/** @param {string} problem */
function askToSignIn(problem) {
  const command = element("code", {}, "forte dashboard");
  const panel = element(
    "section",
    { class: "card narrow stack" },
    element("h1", {}, "Sign in"),
    element("p", {}, "Run ", command, " and open the link that it prints."),
    problem && element("p", { class: "explanation failed" }, problem),
  );
  link.replaceChildren();
  main.replaceChildren(panel);
}

class Dashboard {
  #connection;
  /** @type {View | undefined} */
  #view;
  #busy = false;
  #stale = false;
  #signedOut = false;

  /** @param {string} token */
  constructor(token) {
    this.#connection = new Connection(token);
  }

  start() {
    const refresh = () => void this.#refresh();
    addEventListener("hashchange", () => this.#navigate());
    addEventListener("resize", refresh);
    document.addEventListener("visibilitychange", refresh);
    setInterval(refresh, TICK_MS);
    this.#navigate();
    void this.#connection.follow(refresh);
  }

  #navigate() {
    const job = /^#\/jobs\/(\d+)$/.exec(location.hash)?.[1];
    const refresh = () => void this.#refresh();
    this.#view = job
      ? jobPage(this.#connection, Number(job), refresh)
      : overview(this.#connection, refresh);
    document.title = job ? `Job ${job} · Forte` : "Forte";
    main.replaceChildren(this.#view.root);
    refresh();
  }

  /** A storm of events costs one refresh at a time, and leaves the server as long again in peace. */
  async #refresh() {
    this.#stale = true;
    if (this.#busy || this.#signedOut || document.hidden) return;
    this.#busy = true;
    while (this.#stale && !this.#signedOut) {
      this.#stale = false;
      const began = performance.now();
      await this.#load(this.#view);
      const pause = Math.min(
        Math.max(performance.now() - began, SHORTEST_PAUSE_MS),
        LONGEST_PAUSE_MS,
      );
      await new Promise((resolve) => setTimeout(resolve, pause));
    }
    this.#busy = false;
  }

  /** @param {View | undefined} view */
  async #load(view) {
    try {
      await this.#connection.learnServers();
      await view?.refresh();
      show(link, dim(new URL(this.#connection.endpoint).host, " "), badge("live"));
    } catch (error) {
      if (!(error instanceof Refusal)) {
        show(link, badge("reconnecting"));
      } else if (error.status === 401) {
        this.#signedOut = true;
        sessionStorage.clear();
        askToSignIn(error.message);
      } else if (view === this.#view) {
        this.#view = undefined;
        main.replaceChildren(element("p", { class: "explanation failed" }, error.message));
      }
    }
  }
}

// A link pasted into an open dashboard changes only the fragment.
addEventListener("hashchange", () => {
  if (location.hash.startsWith("#ticket=")) location.reload();
});

const problem = await redeemTicket().then(
  () => "",
  (/** @type {Error} */ error) => error.message,
);
const token = sessionStorage.getItem("token");
if (token) new Dashboard(token).start();
else askToSignIn(problem);
