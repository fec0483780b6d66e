// The parts of the API's objects that the dashboard reads. /openapi.json has them in full.

/**
 * @typedef {object} Summary
 * @property {number} id
 * @property {string} name
 * @property {string} state
 * @property {number} attempt
 * @property {number} size
 * @property {number | null} exit_code
 * @property {number | null} parent
 * @property {string} submitted
 * @property {string | null} started
 * @property {string | null} ended
 */

/**
 * @typedef {object} JobDetails
 * @property {string} explanation
 * @property {string | null} waiting_at
 * @property {number} node_count
 * @property {number[]} children
 * @property {{detail: string, ranks: string}[]} failures
 * @property {{apps: {argv: (string | object)[]}[]}} spec
 */

/** @typedef {Summary & JobDetails} Job */

/**
 * @typedef {object} Gate
 * @property {string} name
 * @property {string} state
 * @property {number} round
 * @property {number} arrived
 * @property {number} expected
 * @property {string} missing
 * @property {boolean} held
 */

/** @typedef {{node: string, ranks: Record<string, string>}} JobNode */

/**
 * @typedef {object} Stretch
 * @property {string} track
 * @property {string} name
 * @property {number} attempt
 * @property {string} start
 * @property {string | null} end
 * @property {boolean} failed
 */

/** @typedef {{seq: number, time: string, type: string, text: string}} Mark */
/** @typedef {{stretches: Stretch[], marks: Mark[], stops: Mark[]}} Timeline */

/** @typedef {{id: number, endpoint: string, up: boolean, lag: number | null}} Server */
/** @typedef {{name: string, state: string, slots: number, used_slots: number}} ClusterNode */

/**
 * @typedef {object} Cluster
 * @property {number | null} leader
 * @property {Server[]} servers
 * @property {ClusterNode[]} nodes
 * @property {Record<string, number>} jobs
 */

/**
 * Text, bytes, or a gap.
 * @typedef {object} OutputEntry
 * @property {number} job
 * @property {number} attempt
 * @property {string} node
 * @property {number} [rank]
 * @property {string} [stream]
 * @property {string} [time]
 * @property {string} [text]
 * @property {string} [base64]
 * @property {{reason: string}} [gap]
 */

/** @typedef {{entries: OutputEntry[], cursor: string, ended: boolean}} OutputPage */

/**
 * A page of the dashboard.
 * @typedef {object} View
 * @property {HTMLElement} root
 * @property {() => Promise<void>} refresh
 */

export {};
