// Talking to the cluster: any one server, and the next when that one fails.

/** @import { Cluster } from "./types.js" */

/** How long a server may take to begin a reply. */
const PATIENCE_MS = 5000;
const RECONNECT_MS = 500;
const RELEARN_MS = 30_000;

/** An answer that another server would give too. */
export class Refusal extends Error {
  /**
   * @param {number} status
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/**
 * @param {Response} response
 * @returns {Promise<Response>}
 */
export async function accepted(response) {
  if (response.ok) return response;
  /** @type {{error: {message: string}}} */
  const { error } = await response.json();
  throw response.status === 503
    ? new Error(error.message)
    : new Refusal(response.status, error.message);
}

export class Connection {
  /** The server in use. */
  endpoint = location.origin;
  #endpoints = [location.origin];
  #learnedAt = -Infinity;
  /** Ends everything that is under way with the server in use. */
  #leaving = new AbortController();
  #token;

  /** @param {string} token */
  constructor(token) {
    this.#token = token;
  }

  /** Finds out which servers there are to turn to, unless it has done so lately. */
  async learnServers() {
    if (performance.now() < this.#learnedAt + RELEARN_MS) return;
    /** @type {Cluster} */
    const { servers } = await this.get("/v1/cluster");
    this.#endpoints = [...new Set([location.origin, ...servers.map(({ endpoint }) => endpoint)])];
    this.#learnedAt = performance.now();
  }

  /**
   * @template T
   * @param {string} path
   * @param {Record<string, string | number | undefined>} query
   * @returns {Promise<T>}
   */
  async get(path, query = {}) {
    const url = new URLSearchParams();
    for (const [name, value] of Object.entries(query)) {
      if (value !== undefined && value !== "") url.set(name, String(value));
    }
    return (await this.open(`${path}?${url}`)).json();
  }

  /** @param {string} target */
  async open(target) {
    const leaving = this.#leaving;
    const timer = setTimeout(() => this.#leave(leaving), PATIENCE_MS);
    try {
      const headers = { authorization: `Bearer ${this.#token}` };
      const options = { headers, signal: leaving.signal };
      return await accepted(await fetch(this.endpoint + target, options));
    } catch (error) {
      if (!(error instanceof Refusal)) this.#leave(leaving);
      throw error;
    } finally {
      clearTimeout(timer);
    }
  }

  /**
   * Calls `changed` whenever a job or node changes, and whenever one might have unseen.
   * Ends when the token is refused.
   * @param {() => void} changed
   */
  async follow(changed) {
    for (;;) {
      try {
        const { body } = await this.open("/v1/events?type=job,rank,gate,node");
        const reader = body?.getReader();
        while (reader && !(await reader.read()).done) changed();
      } catch (error) {
        if (error instanceof Refusal && error.status === 401) return;
      }
      changed();
      await new Promise((resolve) => setTimeout(resolve, RECONNECT_MS));
    }
  }

  /** @param {AbortController} failed Of many requests that fail together, only one moves on. */
  #leave(failed) {
    if (failed !== this.#leaving) return;
    failed.abort();
    this.#leaving = new AbortController();
    const next = (this.#endpoints.indexOf(this.endpoint) + 1) % this.#endpoints.length;
    this.endpoint = this.#endpoints[next] ?? location.origin;
  }
}
