// Derives the summaries in a node's report box from a run. Uses neither the DOM nor ComfyUI's API.

const STOP_REASONS = {
  failed: "The run failed before this node reported.",
  cancelled: "The run was cancelled before this node reported.",
  rejected: "ComfyUI did not start the run. Correct the errors that it shows, and run again.",
  lost: "The connection to ComfyUI ended before this node reported. Run again.",
  completed: "The last run did not need this node, or an earlier node stopped its branch.",
};

/** The levels of a summary, most severe first. */
export const LEVELS = ["blocked", "warning", "neutral", "clear"];

function getOutputs(run, executionId) {
  const entries = Object.values(run.outputs).filter(({ displayId }) => displayId === executionId);
  return entries.map(({ output }) => output);
}

/** Return whether a node's output says that it withheld a prompt or an image. */
export function hasWithheld(output) {
  return Boolean(output.copyward_status?.some((status) => status !== "released"));
}

/** Return `{ level, heading, text }` for a node's outputs: one, or one for each loop iteration. */
export function summarizeOutputs(outputs) {
  const [texts, statuses, verdicts] = ["text", "copyward_status", "copyward_verdict"].map((key) =>
    outputs.flatMap((output) => output[key] ?? []),
  );
  const text = texts.join("\n\n");
  if (!statuses.length) return { level: "neutral", heading: "", text };
  if (outputs.some(hasWithheld)) {
    if (statuses.some((status) => status !== "refused")) {
      return { level: "blocked", heading: "Partly refused", text };
    }
    const reason = texts.length === 1 ? text.replace(/^Refused\. /, "") : text;
    return { level: "blocked", heading: "Refused", text: reason };
  }
  if (verdicts.includes("undetermined")) {
    return { level: "warning", heading: "Not checked, but passed on", text };
  }
  if (verdicts.includes("flagged")) {
    return { level: "warning", heading: "Flagged, but passed on", text };
  }
  return { level: "clear", heading: "Clear", text };
}

/** Return the execution ids of a node and of all nodes upstream of it, nearest first. */
function getUpstreamIds(run, executionId) {
  const ids = new Set([executionId]);
  for (const id of ids) for (const sourceId of run.nodes[id]?.sourceIds ?? []) ids.add(sourceId);
  return [...ids];
}

/** Return whether the node, a node upstream, or a subgraph node around either was edited. */
function isEdited(run, executionId, signatures) {
  const ids = getUpstreamIds(run, executionId).flatMap((id) =>
    id.split(":").map((_, index, parts) => parts.slice(0, index + 1).join(":")),
  );
  return ids.some((id) => signatures[id] !== run.signatures[id]);
}

function summarizeResult(run, executionId) {
  if (run.error?.nodeId === executionId) {
    return { level: "blocked", heading: "Error", text: run.error.message };
  }
  const outputs = getOutputs(run, executionId);
  if (outputs.length) return summarizeOutputs(outputs);
  if (run.state === "running") return null;
  const refusingId = getUpstreamIds(run, executionId).find((id) =>
    getOutputs(run, id).some(hasWithheld),
  );
  if (refusingId && run.state === "completed") {
    const text = `“${run.nodes[refusingId].title}” refused, so nothing reached this node.`;
    return { level: "neutral", heading: "Skipped", text };
  }
  return { level: "neutral", heading: "No result", text: STOP_REASONS[run.state] };
}

function markOutdated(summary, label) {
  const heading = summary.heading ? `${label}: ${summary.heading}` : label;
  return { ...summary, level: "neutral", heading, isOutdated: true };
}

/**
 * Return `{ level, heading, text, isOutdated }` for one instance of a node, or null if the node
 * was not in the workflow's current run.
 *
 * @param runs The result of `getLatestRuns`.
 * @param signatures The result of `getSignatures` for the workflow as it is now.
 */
export function summarizeNode({ current, previous }, { node, executionId }, signatures) {
  const includesNode = (run) => run?.nodes[executionId]?.type === node.comfyClass;
  if (!includesNode(current)) return null;
  const summary = summarizeResult(current, executionId);
  if (summary) {
    const isOutdated = isEdited(current, executionId, signatures);
    return isOutdated ? markOutdated(summary, "Before your edit") : summary;
  }
  // Keep the previous report visible: in a batch, the next run starts before it can be read.
  const outputs = includesNode(previous) ? getOutputs(previous, executionId) : [];
  if (outputs.length) return markOutdated(summarizeOutputs(outputs), "Running. Previous run");
  return { level: "neutral", heading: "Running", text: "" };
}
