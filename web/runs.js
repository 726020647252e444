// Records which workflow queued each run, and what the server reported for it.
//
// The front end's own `nodeOutputs` is unsuitable: it merges all runs, keeps one entry for all
// instances of a subgraph, and drops events that arrive while another workflow is active.
import { api } from "../../scripts/api.js";
import { getActiveWorkflow, getOpenWorkflows, getRootGraph, getSignatures } from "./graph.js";

const STORAGE_KEY = "Copyward.Runs.v1";
const STATE_BY_EVENT = {
  execution_start: "running",
  execution_cached: "running",
  execution_success: "completed",
  execution_error: "failed",
  execution_interrupted: "cancelled",
};

/** By prompt id, in the order of their last change of state. */
const runs = new Map();
let notifyChange;

/**
 * A run has these fields:
 *
 * - `state`: queued, running, completed, failed, cancelled, rejected (by validation), or lost
 *   (absent from the server's queue and history).
 * - `outputs`: `{ displayId, output }` by the server's node id. A loop gives a node several.
 * - `error`: `{ nodeId, message }`, if it failed.
 * - `isSynchronized`: whether the server's history has been read for it.
 * - `workflow`, `graphId`, `nodes` and `signatures`: see `describeSubmission`. They are absent
 *   until the server responds, which can be after the run's first events.
 */
function getOrCreateRun(promptId) {
  if (!runs.has(promptId)) runs.set(promptId, { promptId, state: "queued", outputs: {} });
  return runs.get(promptId);
}

function hasEnded(run) {
  return run.state !== "queued" && run.state !== "running";
}

function setState(run, state) {
  if (hasEnded(run) || run.state === state) return;
  run.state = state;
  runs.delete(run.promptId);
  runs.set(run.promptId, run);
}

function applyEvent(run, type, detail) {
  if (type in STATE_BY_EVENT) setState(run, STATE_BY_EVENT[type]);
  if (type === "execution_error") {
    run.error = { nodeId: String(detail.node_id), message: detail.exception_message.trim() };
  }
}

function recordOutput(run, nodeId, displayId, output) {
  if (output?.text) run.outputs[nodeId] = { displayId: String(displayId ?? nodeId), output };
}

/** Return the workflow's running or latest run, and the run that ended before that one. */
export function getLatestRuns(workflow) {
  const graphId = getRootGraph(workflow)?.id;
  const startedRuns = [...runs.values()].filter(
    (run) => isOwnedBy(run, workflow) && run.graphId === graphId && run.state !== "queued",
  );
  const current = startedRuns.findLast((run) => !hasEnded(run)) ?? startedRuns.at(-1);
  const previous = startedRuns.findLast((run) => run !== current && hasEnded(run));
  return { current, previous };
}

// A run restored after a reload has only the path, until its workflow is open again.
function isOwnedBy(run, workflow) {
  const isRestored = !run.workflow && run.path === workflow.path;
  if (isRestored && run.graphId === getRootGraph(workflow)?.id) run.workflow = workflow;
  return run.workflow === workflow;
}

/** Return the workflow that is being submitted, and a snapshot of its nodes. */
function describeSubmission({ output, workflow: { id: graphId } }) {
  const workflow = [getActiveWorkflow(), ...getOpenWorkflows()].find(
    (candidate) => candidate && getRootGraph(candidate)?.id === graphId,
  );
  const nodes = Object.entries(output).map(([id, { class_type, inputs, _meta }]) => {
    const links = Object.values(inputs).filter(Array.isArray);
    const sourceIds = links.map(([sourceId]) => String(sourceId));
    return [id, { type: class_type, title: _meta?.title ?? class_type, sourceIds }];
  });
  const signatures = getSignatures(getRootGraph(workflow));
  return { workflow, graphId, nodes: Object.fromEntries(nodes), signatures };
}

// No event of the front end pairs a prompt id with its workflow.
function interceptSubmissions() {
  const queuePrompt = api.queuePrompt;
  api.queuePrompt = async function (number, data, ...rest) {
    let submission;
    try {
      submission = describeSubmission(data);
    } catch (error) {
      console.warn("Copyward cannot show reports for a prompt with no open workflow.", error);
    }
    try {
      const response = await queuePrompt.call(this, number, data, ...rest);
      Object.assign(getOrCreateRun(response.prompt_id), submission);
      return response;
    } catch (error) {
      const run = getOrCreateRun(`rejected-${Date.now()}`);
      Object.assign(run, submission, { state: "rejected", isSynchronized: true });
      throw error;
    } finally {
      notifyChange();
    }
  };
}

async function fetchJson(route) {
  const response = await api.fetchApi(route);
  if (!response.ok) throw new Error(`GET ${route} returned status ${response.status}.`);
  return response.json();
}

/**
 * Complete the runs from the server's history. That has the events missed during a reload or a
 * disconnection, and the cached outputs that ComfyUI 0.3 does not send.
 */
async function synchronizeRuns() {
  const pendingRuns = [...runs.values()].filter((run) => !run.isSynchronized);
  if (!pendingRuns.length) return;
  const isIdle = (await fetchJson("/prompt")).exec_info.queue_remaining === 0;
  for (const run of pendingRuns.filter(({ state }) => isIdle || state !== "queued")) {
    const entry = (await fetchJson(`/history/${run.promptId}`))[run.promptId];
    if (entry) {
      for (const [type, detail] of entry.status?.messages ?? []) applyEvent(run, type, detail);
      for (const [nodeId, output] of Object.entries(entry.outputs)) {
        recordOutput(run, nodeId, entry.meta?.[nodeId]?.display_node, output);
      }
    } else if (!isIdle) continue;
    if (run.state === "queued") runs.delete(run.promptId); // removed from the queue
    else setState(run, "lost");
    run.isSynchronized = true;
  }
  notifyChange();
  pruneRuns();
}

/** Keep only the last ended run of each open workflow, and the runs that have not ended. */
function pruneRuns() {
  const owners = new Set();
  for (const run of [...runs.values()].reverse().filter(({ isSynchronized }) => isSynchronized)) {
    const owner = run.workflow ?? run.path;
    const isClosed = run.workflow && !getOpenWorkflows().includes(run.workflow);
    // A run with no owner may still be waiting for the response to its submission.
    if (isClosed || owners.has(owner)) runs.delete(run.promptId);
    owners.add(owner);
  }
}

function saveRuns() {
  const savedRuns = [...runs.values()].map(({ workflow, ...run }) => ({
    ...run,
    path: workflow?.path ?? run.path,
  }));
  try {
    sessionStorage.setItem(STORAGE_KEY, JSON.stringify(savedRuns));
  } catch (error) {
    console.warn("Copyward cannot keep its reports across the reload.", error);
  }
}

function restoreRuns() {
  for (const run of JSON.parse(sessionStorage.getItem(STORAGE_KEY) ?? "[]")) {
    runs.set(run.promptId, run);
  }
  sessionStorage.removeItem(STORAGE_KEY); // a later crash must not restore outdated runs
}

/** Start recording. `onChange` is called with all runs whenever one may have changed. */
export function trackRuns(onChange) {
  notifyChange = () => onChange([...runs.values()]);
  restoreRuns();
  addEventListener("pagehide", saveRuns);
  interceptSubmissions();
  for (const type of Object.keys(STATE_BY_EVENT)) {
    api.addEventListener(type, ({ detail }) => {
      applyEvent(getOrCreateRun(detail.prompt_id), type, detail);
      notifyChange();
    });
  }
  api.addEventListener("executed", ({ detail }) => {
    const run = getOrCreateRun(detail.prompt_id);
    setState(run, "running");
    recordOutput(run, detail.node, detail.display_node, detail.output);
    notifyChange();
  });
  // The server sends `status` on connecting, and after it writes a run's history.
  const synchronizeOrWarn = () =>
    synchronizeRuns().catch((error) => console.warn("Copyward cannot read the history.", error));
  api.addEventListener("status", synchronizeOrWarn);
  synchronizeOrWarn();
}
